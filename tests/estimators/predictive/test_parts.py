import numpy as np
import pytest
import torch

from omegabuffer import Transitions
from omegabuffer.core.history import Regrouping
from omegabuffer.estimators.predictive.network import Network
from omegabuffer.estimators.predictive.reservoir import Reservoir
from square import SquareStream


def test_reservoir_is_bounded_and_keeps_rows_with_their_periods_and_slots():
    reservoir = Reservoir()
    for period in range(600):
        reservoir.append(np.full((100, 1), period, np.float32), *np.full((2, 100), period), np.array([100]))
    assert len(reservoir.rows) <= 32_768
    assert reservoir.counts[-40:].min() == 100
    assert np.array_equal(reservoir.rows[:, 0], reservoir.periods)
    reservoir.regroup(Regrouping(np.arange(600) != 5, np.array([4]), np.array([0.5])))
    reservoir.regroup(Regrouping(~np.isin(np.arange(599), [0, 2])))
    assert [set(reservoir.slots[reservoir.periods == period]) for period in range(4)] == [
        {1},
        {3},
        {4, 5},
        {6},
    ]
    assert np.array_equal(reservoir.rows[:, 0], reservoir.slots)


def test_network_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    network, inputs = Network.create(3, 5, 2, rng), rng.normal(size=(7, 3))
    network.arrays = network.arrays.astype(np.float64)

    def compute_loss(step):
        return np.square(Network(network.shapes, network.arrays + step).predict(inputs)[0] - 1).sum() / 2

    expected = [
        (compute_loss(step) - compute_loss(-step)) / 2e-6 for step in 1e-6 * np.eye(network.arrays.shape[1])
    ]
    network.train_step(inputs, lambda outputs: outputs - 1, 0.0)
    assert 10 * network.arrays[2] == pytest.approx(expected, abs=1e-6)


def test_encoding_marks_actions_and_missing_values():
    observation = torch.tensor([[1.0, torch.nan], [2.0, 3.0]])
    rows = Transitions({"a": observation}, torch.ones(2, 1), torch.ones(2)).encode()
    assert rows.actions == (0, 1)
    assert rows.given.tolist() == [[1, 1, 0], [1, 2, 3]]
    assert rows.is_missing.nonzero().tolist() == [[0, 2]]


@pytest.mark.parametrize("seed", range(6))
def test_weights_stay_valid_under_random_writes_changes_and_removals(seed):
    rng, num_envs = np.random.default_rng(seed), (1, 1, 3)[seed % 3]
    stream, gain = SquareStream(capacity=(45, 700, 1500)[seed // 2]), 1
    for _ in range(14):
        gain = rng.choice([gain, -gain, 3])
        write_size = int(rng.choice([1, 7, 60, 300])) * num_envs
        stream.write_rows(300, gain=gain, write_size=min(write_size, 300), num_envs=num_envs)
        stream.weights.remove(rng.integers(stream.capacity, size=rng.choice([0, 0, 0, 5, 3000])))
        assert np.isfinite(stream.omega).all()
        if len(stream.weights):
            assert (stream.weights.history.periods_of(stream.weights.sample(50)) >= 0).all()
            assert np.isfinite(stream.weights.resemblance(5)[1]).all()
