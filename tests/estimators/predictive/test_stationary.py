"""Streams in which no row becomes stale."""

import numpy as np
import pytest
import torch

from omegabuffer import Reweighter, Transitions
from omegabuffer.core import Rows
from omegabuffer.estimators import PredictiveEstimator, PredictiveSettings
from omegabuffer.estimators.predictive.calibration import Calibration
from omegabuffer.estimators.predictive.recency import compute_recency
from square import SquareStream, compute_effective_fraction
from synthetic import make_reweighter


def steer_to_origin(state):
    return -0.7 * state


def test_stationary_stream_is_uniform(stream):
    assert stream.weights.is_uniform
    assert stream.changes == []
    assert stream.weights.diagnostics()["drift_evidence"] == 0


@pytest.mark.parametrize("rate", [0.1, 0.01])
def test_calibration_gives_requested_false_alarm_rate(rate):
    settings, calibration, alarms = PredictiveSettings(false_alarm_rate=rate), Calibration(), []
    for value in np.random.default_rng(0).exponential(0.3, 20_000):
        alarms.append(value > calibration.compute_threshold(settings, 0.0, settings.long_window_rows))
        calibration.record_value(value, 1.0, settings)
    assert np.mean(alarms) == pytest.approx(rate, rel=0.4)


def test_hundred_noise_outcomes_stay_uniform():
    noise = torch.randn(2, 3000, 100, generator=torch.Generator().manual_seed(0))
    weights = Reweighter(3000, lambda slots: Rows(*noise[:, slots]), seed=0)
    for episode, slots in enumerate(np.arange(3000).reshape(-1, 25)):
        weights.add(slots, episode=episode)
        assert weights.is_uniform


def test_covariate_shift_is_not_drift():
    rng, time = np.random.default_rng(0), np.arange(4000) // 25
    given = rng.normal(np.sin(time / 20)[:, None], 1, size=(4000, 3))
    outcome = np.tanh(given) + 0.1 * rng.normal(size=given.shape)
    assert make_reweighter(PredictiveEstimator(), given, outcome, time, 25).is_uniform


def test_first_sparse_reward_is_not_a_change():
    rng = np.random.default_rng(0)
    state, action = rng.uniform(-1, 1, (2, 8000, 2))
    state[5000:] += 0.15
    reward = 1.0 * (state[:, 0] > 1.02)
    weights = Reweighter(
        8000,
        lambda slots: Transitions(state[slots], action[slots], reward[slots], (state + action)[slots]),
        seed=0,
    )
    for episode, slots in enumerate(np.arange(8000).reshape(-1, 100)):
        weights.add(slots, episode=episode)
    assert weights.diagnostics()["changes"] == []


@pytest.mark.parametrize("stride", [1, 3])
def test_sensor_dropout_is_not_a_change_and_hides_none(stream, stride):
    def drop_sensor(state, next_state):
        state[::stride, 0] = next_state[::stride, 0] = np.nan

    assert stream.write_rows(1500, corrupt=drop_sensor).weights.is_uniform
    assert stream.write_rows(1000, corrupt=drop_sensor, gain=-1).changes == [90]


def test_rewritten_rewards_are_not_a_change(stream):
    stream.reward *= -1
    assert stream.write_rows(600, reward_sign=-1).weights.is_uniform


def test_rewriting_old_rewards_after_a_change_restores_their_weight(stream):
    assert stream.write_rows(600, reward_sign=-1).changes == [60]
    stream.reward[:3000] *= -1
    assert stream.write_rows(200, reward_sign=-1).weights.is_uniform


def test_policy_change_favours_recent_rows_and_keeps_half_of_each_weight():
    stream = SquareStream(settings=PredictiveSettings(recency_rows=4000)).write_rows(3000)
    stream.write_rows(1500, policy=steer_to_origin)
    assert stream.changes == []
    # Half of the weight is uniform, and half of the rest lies on the newest fortieth of the rows.
    assert stream.get_weight_fraction(slice(-4500 // 40, None)) == pytest.approx(0.5 / 40 + 0.25, abs=0.02)
    assert stream.omega.min() == pytest.approx(0.5, abs=0.01)


def test_recency_is_weak_with_few_rows(stream):
    stream.write_rows(1500, policy=steer_to_origin)
    assert stream.omega[-100:].mean() > 1.5
    assert compute_effective_fraction(stream.omega) > 0.8


def test_recency_restarts_after_change():
    stream = SquareStream(settings=PredictiveSettings(recency_rows=4000)).write_rows(3000)
    stream.write_rows(1500, policy=steer_to_origin).write_rows(600, policy=steer_to_origin, gain=-1)
    assert stream.changes == [90]
    assert compute_effective_fraction(stream.omega[4500:]) > 0.95


def test_recency_has_mean_one_and_measures_age_in_weight():
    factors = compute_recency(np.array([5.0, 0.0, 0.0, 5.0]), 0.5, 2)
    assert factors[[0, 3]] == pytest.approx([0.5 + 1 / 3, 0.5 + 2 / 3])
