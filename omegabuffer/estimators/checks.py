"""The conformance suite: what every estimator must do for the buffer to be right."""

import copy
import io
import pickle
from collections.abc import Callable

import numpy as np
import torch

from omegabuffer.core import History, Reweighter, Rows
from omegabuffer.core.estimator import Estimator
from omegabuffer.core.history import MAX_PERIOD_COUNT, Ints

EstimatorFactory = Callable[[], Estimator]

_EPISODE_ROWS = 25


def check_estimator(make_estimator: EstimatorFactory) -> None:
    """Raises AssertionError unless the estimators from `make_estimator` satisfy the contract."""
    for check in CHECKS:
        check(make_estimator)


class _Stream:
    """A ring of rows whose outcome flips its sign every 12 episodes, and a `Reweighter` on it."""

    def __init__(self, estimator: Estimator, capacity: int = 500, given: int = 2) -> None:
        self.given = torch.zeros(capacity, given, dtype=torch.float32)
        self.outcome = torch.zeros(capacity, 2, dtype=torch.float32)
        self.weights = Reweighter(capacity, self.read, estimator=estimator, seed=0)
        self.row_count = 0

    def read(self, slots: Ints) -> Rows:
        return Rows(self.given[slots], self.outcome[slots])

    def write_episodes(self, episode_count: int, episodes_per_write: int = 1) -> "_Stream":
        for _ in range(episode_count // episodes_per_write):
            steps = self.row_count + np.arange(episodes_per_write * _EPISODE_ROWS)
            slots, episodes = steps % len(self.given), steps // _EPISODE_ROWS
            inputs, noise = np.random.default_rng(self.row_count).normal(size=(2, len(steps), 2))
            signs = np.where(episodes // 12 % 2, -1, 1)[:, None]
            index = torch.from_numpy(slots)
            self.given[index] = torch.from_numpy(inputs[:, : self.given.shape[1]]).float()
            self.outcome[index] = torch.from_numpy(signs * (1 + inputs) + 0.1 * noise).float()
            self.weights.add(slots, episode=episodes)
            self.row_count += len(steps)
        return self

    def get_omega(self) -> np.ndarray:
        return self.weights.omega(np.arange(min(self.row_count, len(self.given))))


def _assert_valid_weights(stream: _Stream) -> None:
    omega, diagnostics = stream.get_omega(), stream.weights.diagnostics()
    assert np.isfinite(omega).all() and (omega > 0).all(), "weights must be finite and positive"
    if stream.weights.estimator.normalised:
        assert abs(omega.mean() - 1) < 0.1, "normalised weights must have mean 1"
    assert diagnostics["drift_evidence"] >= 0, "evidence must not be negative"
    times, similarity = stream.weights.resemblance(10)
    assert similarity.shape == (len(times),) * 2, "resemblance must give a square matrix"
    assert ((similarity >= 0) & (similarity <= 1)).all(), "resemblance must lie between 0 and 1"


def check_weights_are_valid_from_first_period(make_estimator: EstimatorFactory) -> None:
    for given in (0, 2):
        stream = _Stream(make_estimator(), given=given)
        for episode_count in (1, 1, 16):
            _assert_valid_weights(stream.write_episodes(episode_count))


def check_period_eviction_and_merging(make_estimator: EstimatorFactory) -> None:
    _assert_valid_weights(_Stream(make_estimator(), capacity=260).write_episodes(30))
    quarter = MAX_PERIOD_COUNT // 4
    stream = _Stream(make_estimator(), capacity=6 * quarter * _EPISODE_ROWS).write_episodes(
        5 * quarter, episodes_per_write=quarter
    )
    _assert_valid_weights(stream.write_episodes(2))


def check_randomness_uses_given_generator(make_estimator: EstimatorFactory) -> None:
    before = torch.get_rng_state(), pickle.dumps(np.random.get_state())
    first, second = (_Stream(make_estimator()).write_episodes(18).get_omega() for _ in range(2))
    assert np.array_equal(first, second), "one seed must give the same weights"
    assert torch.equal(before[0], torch.get_rng_state()), "torch's global generator must not be used"
    assert before[1] == pickle.dumps(np.random.get_state()), "NumPy's global generator must not be used"


def check_state_dict_resumes_exactly(make_estimator: EstimatorFactory) -> None:
    original, loaded = (
        _Stream(make_estimator()).write_episodes(15),
        _Stream(make_estimator()).write_episodes(15),
    )
    loaded.weights.reset()
    file = io.BytesIO()
    torch.save(state := original.weights.state_dict(), file)
    duplicate = copy.deepcopy(original)
    original.write_episodes(8)
    # Loading the live state too shows whether it was a copy.
    for saved in (torch.load(io.BytesIO(file.getvalue()), weights_only=True), state):
        resumed = copy.deepcopy(loaded)
        resumed.weights.load_state_dict(saved)
        assert np.array_equal(resumed.write_episodes(8).get_omega(), original.get_omega()), (
            "state_dict must include all learned state"
        )
    assert np.array_equal(duplicate.write_episodes(8).get_omega(), original.get_omega()), (
        "a copy must match the original"
    )


def check_initial_state_resets_estimator(make_estimator: EstimatorFactory) -> None:
    reused = _Stream(make_estimator()).write_episodes(18)
    reused.weights.reset()
    reused.row_count = 0
    assert np.array_equal(
        reused.write_episodes(15).get_omega(), _Stream(make_estimator()).write_episodes(15).get_omega()
    ), "load_state_dict must replace all that was learned"


def check_history_is_not_mutated(make_estimator: EstimatorFactory) -> None:
    class UniformEstimator(Estimator):
        def update(self, history: History, rng: np.random.Generator) -> np.ndarray:
            return np.zeros(history.closed)

    actual, expected = (
        _Stream(estimator).write_episodes(24).weights.history
        for estimator in (make_estimator(), UniformEstimator())
    )
    assert vars(actual).keys() == vars(expected).keys(), "an estimator must not set attributes on the history"
    for name in ("edges", "times", "ticks"):
        assert np.array_equal(getattr(actual, name), getattr(expected, name)), f"history.{name} is read-only"


CHECKS = [
    check
    for name, check in dict(globals()).items()
    if name.startswith("check_") and check is not check_estimator
]
