"""Converts an estimator's weights for periods and for rows into ω, and draws rows in proportion to it."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from omegabuffer.core.history import History, Ints
from omegabuffer.weights import LOG_RANGE, MIN_WEIGHT, Floats, effective_rows, normalise

Uniform = Callable[[int], Floats]

_CANDIDATES_PER_DRAW = 4
_MIN_CANDIDATES = 512
_PROBE_COUNT = 2048
_PROBES_PER_PERIOD = 8


def resample(weights: Floats, count: int, uniform: Uniform) -> Ints:
    """Returns `count` indices in proportion to `weights`, in random order.

    This is systematic resampling: it repeats no index more often than its weight requires.
    """
    totals, numbers = weights.cumsum(), uniform(count + 1)
    points = (numbers[1:].argsort() + numbers[0]) * (totals[-1] / count)
    return totals[:-1].searchsorted(points, side="right")


class Distribution:
    """ω over the rows of a history, until the estimator's next update.

    Args:
        history: The rows.
        log_weights: One for each period, the open one included.
        row_log_weights: Returns what the rows in some slots add to their period's log weight, or is None.
        normalised: Whether ω is scaled to mean 1. If not, the rows' own terms keep their size.
    """

    def __init__(
        self,
        history: History,
        log_weights: Floats,
        row_log_weights: Callable[[History, Ints], Floats] | None,
        normalised: bool,
    ) -> None:
        self._history = history
        self._row_log_weights = row_log_weights
        self._normalised = normalised
        self.set_log_weights(log_weights)

    def set_log_weights(self, log_weights: Floats) -> None:
        """Replaces the periods' log weights after rows were added or removed."""
        self._log_weights = log_weights
        vars(self).pop("_period_weights", None)

    @property
    def is_uniform(self) -> bool:
        return self._row_log_weights is None and not self._log_weights.any()

    def compute_omega(self, slots: Ints) -> Floats:
        """Returns ω for these slots. A slot that is not indexed gets `MIN_WEIGHT`."""
        periods = self._history.periods_of(slots)
        is_indexed = periods >= 0
        omega = np.zeros(len(slots))
        if is_indexed.any():
            omega[is_indexed] = self._period_weights[0][periods[is_indexed]] * self._compute_row_factors(
                slots[is_indexed]
            )
        return np.maximum(omega, MIN_WEIGHT)

    def draw(self, count: int, uniform: Uniform) -> tuple[Ints, Floats]:
        """Draws slots in proportion to ω, and returns them with their ω."""
        if self._row_log_weights is None:
            return self._draw_by_period(uniform(count))
        slots, omega = self._draw_by_period(uniform(max(_CANDIDATES_PER_DRAW * count, _MIN_CANDIDATES)))
        factors = self._compute_row_factors(slots)
        selected = resample(factors, count, uniform)
        return slots[selected], np.maximum(omega * factors, MIN_WEIGHT)[selected]

    def compute_effective_rows(self) -> float:
        """Returns Kish's effective sample size. Per-row terms are estimated from a sample."""
        by_period = effective_rows(self._log_weights, self._history.counts)
        return by_period if self._row_log_weights is None else by_period * self._row_term_statistics[1]

    def compute_period_means(self) -> Floats:
        """Returns the mean ω of each period. Per-row terms are estimated from a sample."""
        history, weights = self._history, self._period_weights[0]
        if self._row_log_weights is None:
            return weights
        offsets = (np.arange(_PROBES_PER_PERIOD) + 0.5) / _PROBES_PER_PERIOD
        positions = history.edges[:-1, None] + (offsets * history.counts[:, None]).astype(np.int64)
        factors = self._compute_row_factors(history.slots_at(positions.ravel()))
        return weights * factors.reshape(positions.shape).mean(1)

    @cached_property
    def _period_weights(self) -> tuple[Floats, Floats]:
        """The periods' weights, with mean 1 over the rows, and their cumulative sum over the rows."""
        counts = self._history.counts
        weights = np.exp(normalise(self._log_weights, counts))
        return weights, np.concatenate([[0.0], (weights * counts).cumsum()])

    @cached_property
    def _row_term_statistics(self) -> tuple[float, float]:
        """The rows' own terms on a sample: the log of their mean, and their effective sample fraction."""
        slots, omega = self._draw_by_period((np.arange(_PROBE_COUNT) + 0.5) / _PROBE_COUNT)
        log_factors = self._compute_row_terms(slots)
        log_mean = float(log_factors.max() - normalise(log_factors).max())
        # Rows were drawn by their period's weight, so each represents 1 / weight rows of the store.
        log_omega = np.log(omega)
        fraction = effective_rows(log_omega + log_factors, 1 / omega) / effective_rows(log_omega, 1 / omega)
        return log_mean, min(fraction, 1.0)

    def _draw_by_period(self, uniform: Floats) -> tuple[Ints, Floats]:
        """One random number selects both the period and the row within it."""
        weights, totals = self._period_weights
        edges = self._history.edges
        points = uniform * totals[-1]
        periods = totals[:-1].searchsorted(points, side="right") - 1
        omega = weights[periods]
        positions = edges[periods] + ((points - totals[periods]) / omega).astype(np.int64)
        return self._history.slots_at(np.minimum(positions, edges[periods + 1] - 1)), omega

    def _compute_row_terms(self, slots: Ints) -> Floats:
        assert self._row_log_weights is not None
        return self._row_log_weights(self._history, slots)

    def _compute_row_factors(self, slots: Ints) -> Floats:
        if self._row_log_weights is None:
            return np.ones(len(slots))
        shift = self._row_term_statistics[0] if self._normalised else 0.0
        return np.exp(np.clip(self._compute_row_terms(slots) - shift, -LOG_RANGE, LOG_RANGE))
