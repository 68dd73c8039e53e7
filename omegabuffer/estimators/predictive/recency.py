"""The recency factor: once the policy has changed, recent rows count for more."""

from dataclasses import dataclass

import numpy as np

from omegabuffer.estimators.predictive.encoding import Layout, RobustScaler, Table
from omegabuffer.estimators.predictive.state import Stateful
from omegabuffer.weights import Floats

_HELD_OUT_ROWS = 200
_FITTED_ROWS = 400
_RATE = 0.2
# Between these gains, in nats a row, recency takes effect.
_MIN_GAIN, _FULL_GAIN = 0.05, 0.15
_RIDGE = 5.0
_MIN_VARIANCE = 0.01


@dataclass
class PolicyTest(Stateful):
    """Tests whether recent rows predict the newest rows' actions better than old rows do.

    Attributes:
        gain: The running mean of their lead, in nats a row.
        tested_at: The sampled row count at the last test.
    """

    gain: float = 0.0
    tested_at: int = 0

    @property
    def strength(self) -> float:
        """From 0 if the policy has not changed, to 1 if it clearly has."""
        return min(max((self.gain - _MIN_GAIN) / (_FULL_GAIN - _MIN_GAIN), 0.0), 1.0)

    def test_rows(self, rows: Table, layout: Layout, sampled_count: int, rng: np.random.Generator) -> None:
        """Tests the newest of these rows, if a test is due after `sampled_count` rows."""
        end = len(rows) - _HELD_OUT_ROWS
        is_due = sampled_count >= self.tested_at + min(max(sampled_count // 16, _HELD_OUT_ROWS), 1000)
        if not is_due or end < 2 * _FITTED_ROWS or not layout.actions:
            return
        old = rows[rng.integers(end // 2, size=_FITTED_ROWS)]
        recent = rows[rng.integers(end - max(end // 10, _FITTED_ROWS), end, _FITTED_ROWS)]
        scaler = RobustScaler.fit(np.concatenate([old, recent])[::2])
        held_out = scaler.transform(rows[end:])
        then, now = (
            _compute_log_likelihood(scaler.transform(part), held_out, layout) for part in (old, recent)
        )
        self.gain += _RATE * (min(max(now - then, -0.5), 1.0) - self.gain)
        self.tested_at = sampled_count


def compute_recency(masses: Floats, fraction: float, halvings: float) -> Floats:
    """Returns a factor for each period: 1 - `fraction` for all, and the rest by geometric decay.

    Age is measured in the periods' `masses`, so rows that the world has contradicted do not count as time.
    """
    ages = 1 - (masses.cumsum() - masses / 2) / masses.sum()
    decay = np.exp2(-halvings * ages)
    return 1 - fraction + fraction * decay * (masses.sum() / (decay @ masses))


def _compute_log_likelihood(fitted: Table, tested: Table, layout: Layout) -> float:
    """Scores a Gaussian policy that is linear in the state, or that ignores it if that scores better."""
    mean = fitted[:, : layout.given].mean(0)
    actions, states = np.split(fitted[:, : layout.given] - mean, [layout.actions], axis=1)
    new_actions, new_states = np.split(tested[:, : layout.given] - mean, [layout.actions], axis=1)
    gram = states.T @ states + (_RIDGE + layout.states) * np.eye(layout.states)
    linear, scores = np.linalg.solve(gram, states.T @ actions), []
    for slopes in (linear, 0 * linear):
        variance = np.square(actions - states @ slopes).mean(0) + _MIN_VARIANCE
        errors = np.minimum(np.square(new_actions - new_states @ slopes) / variance, 9)
        scores.append(-0.5 * float((errors.mean(0) + np.log(variance)).sum()))
    return max(scores)
