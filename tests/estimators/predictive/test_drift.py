"""Continuous and recurring drift."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

from omegabuffer import Reweighter, TimeWeightedReplayBuffer, Transitions
from omegabuffer.estimators import PredictiveEstimator
from omegabuffer.estimators.predictive.forecast import compute_forecast
from omegabuffer.weights import effective_rows
from square import SquareStream
from synthetic import make_buffer, make_episodes, make_reweighter


def test_fast_reward_drift_is_tracked():
    rng, time = np.random.default_rng(0), np.arange(8000) // 50
    speed, target = rng.normal(size=(8000, 1)), 1.5 * np.sin(time / 2)[:, None]
    weights = make_reweighter(PredictiveEstimator(), speed, -abs(speed - target), time, 50)
    error = abs(target[:, 0] - 1.5 * np.sin(160 / 2))
    assert weights.omega(np.arange(8000)) @ error < 0.1 * error.sum()


def test_reward_drift_is_found_behind_noisy_dynamics():
    """The next state is mostly noise, and the reward follows it, with a sign that flips."""
    generator, sign = torch.Generator().manual_seed(0), 1 - 2 * (torch.arange(3000)[:, None] // 500 % 2)
    state, noise = torch.randn(2, 3000, 2, generator=generator)
    outcome = {"observation": state + noise, "reward": sign * noise[:, :1]}
    rows = TensorDict(observation=state, next=outcome, time=torch.arange(3000) // 25, batch_size=3000)
    buffer = TimeWeightedReplayBuffer(storage=LazyTensorStorage(3000), time_key="time", generator=generator)
    for episode in rows[:2750].split(25):
        buffer.extend(episode)
    assert buffer.omega()[sign[:2750, 0] < 0].sum() > 0.9 * 2750


@pytest.mark.parametrize("lead", [1, 3])
def test_forecast_extrapolates_a_circle(lead):
    angles = 0.3 * np.arange(100 + lead)
    embeddings = 10 * np.stack([np.cos(angles), np.sin(angles)], 1)
    assert (
        np.linalg.norm(compute_forecast(embeddings[:100], np.eye(2), 0.05, lead).embedding - embeddings[-1])
        < 0.5
    )


@pytest.mark.parametrize(("rows", "lead"), [(25, 3), (50, 1)])
def test_lead_is_longer_for_short_episodes(rows, lead):
    angles = 0.3 * np.arange(100)
    buffer = make_buffer(make_episodes(angles, rows))
    aim = buffer.omega().numpy() @ np.exp(1j * (angles - angles[-1])).repeat(rows)
    assert np.angle(aim) / 0.3 == pytest.approx(lead, abs=0.5)


@pytest.mark.parametrize("columns", [0, 2])
@pytest.mark.parametrize("seed", range(2))
def test_earlier_cycles_keep_their_weight(columns, seed):
    """Two outcomes leave four of an embedding's six directions free, and those must not count as drift."""
    rng, time = np.random.default_rng(seed), np.arange(5000) // 50
    angle = 2 * np.pi * time / 20
    outcome = np.c_[np.cos(angle), np.sin(angle)] + 0.02 * rng.normal(size=(5000, 2))
    weighting = make_reweighter(PredictiveEstimator(), rng.normal(size=(5000, columns)), outcome, time, 50)
    omega = weighting.omega(np.arange(5000))
    assert omega[time < 80].sum() / omega.sum() == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_unpredictable_differences_keep_uniform_weights(seed):
    embeddings = np.random.default_rng(seed).normal(scale=30, size=(300, 4))
    assert (
        effective_rows(compute_forecast(embeddings, np.eye(4), 0.05).compute_log_weights(embeddings))
        > 0.98 * 300
    )


def test_shuffled_past_is_matched_to_stationary_present():
    rng = np.random.default_rng(0)
    regimes = np.r_[rng.choice([-10.0, 0.0, 10.0], 60), [10.0] * 6]
    embeddings = regimes[:, None] * [1, 0] + 0.1 * rng.normal(size=(66, 2))
    weights = np.exp(compute_forecast(embeddings, np.eye(2), 0.05, steady=5).compute_log_weights(embeddings))
    assert weights[regimes == 10].min() > 0.7
    assert weights[regimes != 10].max() < 0.01


def compute_stale_fraction_after_shuffled_gains(seed):
    rng, env, rows = np.random.default_rng(seed), gym.make("Pendulum-v1"), []
    gains = np.r_[rng.choice([0.25, 0.5, 1.0], 30), [1.0] * 6]
    for gain in gains:
        state = env.reset(seed=int(rng.integers(2**30)))[0]
        for action in rng.uniform(-2, 2, (200, 1)):
            next_state, reward, *_ = env.step(gain * action)
            rows.append((state, action, reward, state := next_state))
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    weights = Reweighter(len(rows), lambda slots: Transitions(*(each[slots] for each in columns)), seed=seed)
    for episode, slots in enumerate(np.arange(len(rows)).reshape(-1, 200)):
        weights.add(slots, episode=episode)
    return weights.omega(np.flatnonzero(gains.repeat(200) != 1)).sum() / len(rows)


def test_shuffled_pool_of_pendulums_is_matched():
    """Uniform replay puts about 0.55 of its weight on the other gains."""
    fractions = [compute_stale_fraction_after_shuffled_gains(seed) for seed in range(5)]
    assert np.median(fractions) < 0.03
    assert np.mean(fractions) < 0.15


def test_forecast_stays_in_use_between_one_row_writes():
    def rotate_gain(state, indices):
        return np.cos(indices // 50 * 0.4)[:, None]

    stream = SquareStream().write_rows(3000, gain=rotate_gain)
    for _ in range(120):
        stream.write_rows(1, gain=rotate_gain, write_size=1)
        assert stream.weights.diagnostics()["effective_share"] < 0.6


def test_returns_to_known_regimes_are_found_under_an_adapted_policy():
    """Each regime's policy cancels its gain, so the two regimes share few (state, action) pairs."""
    stream = SquareStream().write_rows(2000).write_rows(500, gain=-1)
    stream.write_rows(1500, gain=-1, policy=lambda state: 0.7 * state)
    stream.write_rows(200, policy=lambda state: -0.7 * state)
    assert stream.changes == [40, 80]
    assert stream.get_weight_fraction(slice(2000, 4000)) < 0.02
