import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omegabuffer import Reweighter, Transitions
from omegabuffer.core.sampling import resample
from omegabuffer.estimators import Estimator
from synthetic import RecordingEstimator


class Store:
    """A ring of plain arrays. The wind reverses after 600 rows."""

    def __init__(self, capacity=1000, **options):
        self.state, self.action, self.next_state = np.zeros((3, capacity, 2), np.float32)
        self.reward, self.wind = np.zeros((2, capacity))
        self.weights, self.steps = Reweighter(capacity, self.read, seed=0, **options), 0

    def read(self, slots):
        return Transitions(self.state[slots], self.action[slots], self.reward[slots], self.next_state[slots])

    def write(self, rows, rows_per_write=1):
        for _ in range(rows // rows_per_write):
            steps = self.steps + np.arange(rows_per_write)
            slots, wind = steps % len(self.wind), np.where(steps < 600, 1, -1)
            state, action, noise = np.random.default_rng(self.steps).normal(size=(3, rows_per_write, 2))
            self.state[slots], self.action[slots], self.wind[slots] = state, action, wind
            self.next_state[slots] = state + action + wind[:, None] + 0.2 * noise
            self.reward[slots] = 1 + steps // 25 % 3
            self.weights.add(slots, episode=steps // 25)
            self.steps += rows_per_write
        return self


@pytest.mark.parametrize("rows_per_write", [1, 25, 1200])
def test_samples_come_from_current_regime(rows_per_write):
    store = Store().write(1200, rows_per_write)
    assert len(store.weights) == 1000
    assert (store.wind[store.weights.sample(2000)] == -1).mean() > 0.9
    assert store.weights.diagnostics()["times"] == list(range(8, 48))


def test_known_weights_are_normalised_reported_and_sampled_exactly():
    store = Store(estimator=RecordingEstimator()).write(300, 25)
    exact = store.reward[:300] / 2
    assert store.weights.omega(np.arange(300)) == pytest.approx(exact)
    assert store.weights.omega(np.arange(300).reshape(3, 100)).shape == (3, 100)
    assert store.weights.diagnostics()["effective_rows"] == pytest.approx(300**2 / (exact @ exact))
    assert np.bincount(store.weights.sample(600_000)) / 2000 == pytest.approx(exact, abs=0.12)


def test_row_term_multiplies_period_weight():
    class StateEstimator(RecordingEstimator):
        weighs_rows = True

        def row_log_weights(self, rows):
            return np.log(np.where(rows.given[:, 2] > 0, 4.0, 1.0))

    store = Store(estimator=StateEstimator()).write(1000, 25)
    exact = store.reward * np.where(store.state[:, 0] > 0, 4, 1)
    assert store.weights.omega(np.arange(1000)) == pytest.approx(exact / exact.mean(), rel=0.03)
    drawn = store.weights.sample(50_000)
    assert exact[drawn].mean() == pytest.approx(exact @ exact / exact.sum(), rel=0.01)
    assert store.weights.diagnostics()["effective_rows"] == pytest.approx(
        exact.sum() ** 2 / (exact @ exact), rel=0.05
    )


def test_removed_rows_are_never_sampled():
    weights = Store().write(100, 25).weights
    weights.remove(np.arange(10, 90))
    assert set(weights.sample(2000)) == {*range(10), *range(90, 100)}
    assert weights.omega(50) < 1e-9


@pytest.mark.parametrize("method", ["state_dict", "pickle"])
def test_copy_resumes_exactly(method):
    store = Store().write(710, 10)
    duplicate = pickle.loads(pickle.dumps(store))
    if method == "state_dict":
        duplicate.weights.reset()
        torch.save(store.weights.state_dict(), file := io.BytesIO())
        duplicate.weights.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert np.array_equal(
        store.write(200, 10).weights.sample(99), duplicate.write(200, 10).weights.sample(99)
    )


def test_dict_image_and_integer_observations_are_encoded():
    observation = {
        "pixels": np.zeros((30, 20, 20, 3), np.uint8),
        "cell": np.arange(30),
        "arm": np.ones((30, 2)),
    }

    def read(slots):
        now = {name: values[slots] for name, values in observation.items()}
        return Transitions(now, reward=slots, next_observation=now, terminated=slots == 29)

    weights = Reweighter(30, read, estimator=RecordingEstimator())
    weights.add(np.arange(30))
    rows = weights.estimator.rows
    assert rows.image.shape[:2] == (30, 3)
    assert rows.terminated.tolist() == [False] * 29 + [True]
    assert rows.given[:, 0].tolist() == list(range(30))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda weights: weights.add([1000]), "from 0 to 999"),
        (lambda weights: weights.omega(-1), "from 0 to 999"),
        (lambda weights: weights.add([0.5]), "integers"),
        (lambda weights: weights.add([1], time=np.nan), "time must be finite"),
        (lambda weights: weights.add([1, 2, 3], episode=[1, 2]), "2 values for 3 slots"),
        (lambda weights: weights.add([1], episode=1, time=1), "not both"),
        (lambda weights: weights.load_state_dict(Store(50).weights.state_dict()), "50 slots"),
        (lambda weights: weights.load_state_dict({**weights.state_dict(), "version": 99}), "Upgrade"),
    ],
)
def test_invalid_input_raises_and_leaves_state_unchanged(call, message):
    weights, reference = (Store().write(50, 25).weights for _ in range(2))
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(weights)
    assert np.array_equal(weights.sample(20), reference.sample(20))


def test_invalid_store_or_estimator_raises():
    class NanEstimator(Estimator):
        def update(self, history, rng):
            return np.full(history.closed, np.nan)

    with pytest.raises(RuntimeError, match="add"):
        Store().weights.sample(1)
    with pytest.raises(TypeError, match="Transitions"):
        Reweighter(5, lambda slots: slots).add([0])
    with pytest.raises(ValueError, match="next observation has shape"):
        Reweighter(5, lambda slots: Transitions(np.zeros((1, 2)), next_observation=np.zeros((1, 3)))).add([0])
    with pytest.raises(ValueError, match=r"NanEstimator\.update"):
        Store(estimator=NanEstimator()).write(25, 25)


@given(
    st.lists(st.floats(0, 100), min_size=1, max_size=30).filter(lambda w: sum(w) > 1e-3), st.integers(1, 99)
)
def test_resample_counts_are_within_one_of_expectation(weights, count):
    weights = np.array(weights)
    selected = resample(weights, count, np.random.default_rng(0).random)
    assert np.abs(np.bincount(selected, minlength=len(weights)) - count * weights / weights.sum()).max() < 1


@pytest.mark.parametrize(
    ("peer", "ours"),
    [("torch", "Reweighter(9, None)"), ("torchrl.data", "TimeWeightedReplayBuffer()")],
)
def test_import_loads_no_unneeded_heavy_module(peer, ours):
    heavy = {"torchrl", "tensordict", "polars", "gymnasium", "mujoco", "torchvision", "matplotlib"}
    code = f"import sys, {peer}; before = set(sys.modules); import omegabuffer; omegabuffer.{ours}; "
    code += f"print(sorted({heavy} & set(sys.modules) - before))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
