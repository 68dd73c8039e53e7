"""Each baseline against its published rule, and the context's histories."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from omegabuffer.agents.replay import gather_histories
from omegabuffer.agents.rollout import stack_transitions
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.trainer import Trainer, make_replay


def make_rows(start, stop, episode_steps=25):
    """Rows whose observation is their step in the run, counted from 1."""
    step = torch.arange(start, stop)
    value, done_flags = step[:, None] + 1.0, torch.zeros(len(step), 1, dtype=torch.bool)
    outcome = {"observation": value + 1, "reward": 2 * value, "terminated": done_flags, "done": done_flags}
    columns = {"observation": value, "action": -value, "run_step": step, "step_count": step % episode_steps}
    return TensorDict(columns | {"next": outcome}, [len(step)])


def build_replay(replay, **settings):
    return make_replay(Settings(env="rotate", replay=replay, **settings).filled(), feature_count=2, seed=0)


def sample_ages(replay, *, capacity, sample_count, **settings):
    """Returns the ages of rows sampled from a ring buffer that has wrapped around."""
    replay, written_count = build_replay(replay, capacity=capacity, **settings), capacity + capacity // 3
    replay.write(make_rows(0, capacity))
    replay.write(make_rows(capacity, written_count))
    return written_count - 1 - replay.buffer.sample(sample_count)["run_step"]


@pytest.mark.parametrize(
    ("replay", "rule"),
    [
        ("uniform", lambda age: age >= 0),
        ("window", lambda age: age < 7),
        ("geometric", lambda age: 2 ** (10 * (119 - age) / 120)),
    ],
)
def test_sampled_ages_match_expected_distribution(replay, rule):
    fractions = (
        sample_ages(replay, capacity=120, sample_count=200_000, window=7).bincount(minlength=120) / 200_000
    )
    expected = rule(torch.arange(120))
    torch.testing.assert_close(fractions, expected / expected.sum(), atol=0.002, rtol=0)
    assert (fractions > 0).tolist() == (expected > 0).tolist()


@pytest.mark.parametrize(("row_count", "newest_weight"), [(5000, 2.1), (10_000, 6.7), (20_000, 14.4)])
def test_recency_matches_documented_weights(row_count, newest_weight):
    decay = 2 ** (-40 * min(row_count / 15_000, 1) ** 2 * np.arange(row_count) / row_count)
    weights = 0.5 + 0.5 * decay / decay.mean()
    assert weights[0] == pytest.approx(newest_weight, abs=0.06)
    ages = sample_ages("recency", capacity=row_count, sample_count=200_000)
    cdf = ages.bincount(minlength=row_count).cumsum(0) / 200_000
    np.testing.assert_allclose(cdf, weights.cumsum() / row_count, atol=0.004)


def test_ere_window_shrinks_with_each_update():
    ages = sample_ages("ere", capacity=30_000, sample_count=10 * 2000, batch_size=2000).view(10, -1)
    window_sizes = np.maximum(30_000 * 0.996 ** (100 * np.arange(1, 11)), 5000)
    np.testing.assert_allclose(ages.amax(1), window_sizes, rtol=0.005)


def test_oracle_samples_by_distance_from_current_task():
    replay = build_replay("oracle", oracle_width=0.5)
    for episode, task in enumerate([0.0, 0.5, 9.0]):
        replay.begin_episode(np.float32([task]))
        replay.write(make_rows(25 * episode, 25 * episode + 25))
    replay.begin_episode(np.float32([0]))
    fractions = (replay.buffer.sample(40_000)["run_step"] // 25).bincount(minlength=3) / 40_000
    np.testing.assert_allclose(fractions, np.array([1, np.exp(-0.5), 0]) / (1 + np.exp(-0.5)), atol=0.01)
    replay.begin_episode(np.float32([1000]))
    assert (replay.buffer.sample(100)["run_step"] >= 50).all()


def test_prioritized_replay_oversamples_large_errors_with_importance_weights():
    replay = build_replay("prioritized", capacity=100, steps=1000)
    rows = make_rows(0, 20)
    replay.write(rows)
    batch = next(replay.iterate_batches(1, 500))
    replay.update_priorities(1 + 99.0 * (batch.observation.flatten() == 4))
    assert replay.buffer.sampler.beta == pytest.approx(0.7)
    batch = replay.buffer.sample(2000)
    assert batch["index"].bincount().argmax() == 3
    assert batch["index"][batch["priority_weight"].argmin()] == 3


def test_two_sample_upweights_rows_similar_to_newest():
    replay = build_replay("two-sample")
    replay.write(make_rows(0, 1000).apply(lambda x: x / 500 if x.is_floating_point() else x))
    batch = replay._sample_rows(200)
    torch.testing.assert_close(batch["priority_weight"].view(200, -1).mean(1), torch.ones(200))
    step, weight = batch["run_step"][-1280:], batch["priority_weight"][-1280:]
    assert weight[step >= 900].min() > 1.5 * weight[step < 300].max()
    assert batch["run_step"].float().mean() == pytest.approx(500, abs=10)


def test_histories_are_zero_before_episode_start_and_for_overwritten_rows():
    replay = build_replay("uniform", capacity=100)
    replay.write(make_rows(0, 100))
    replay.write(make_rows(100, 110))
    stored = replay.buffer.storage[:]
    (histories,) = gather_histories(stored, torch.arange(100)[None], 15)
    for index, step in enumerate(stored["run_step"].tolist()):
        first = max(step - step % 25, 10)
        value = torch.tensor([float(s + 1) * (s >= first) for s in range(step - 15, step + 1)])
        torch.testing.assert_close(histories[index], torch.stack([-value, 2 * value, value], 1))


def test_sampled_history_equals_history_passed_to_act(monkeypatch):
    trainer = Trainer(
        Settings(env="rotate", agent="sac-context", replay="uniform", reward_scale=0.5).filled()
    )
    acted_histories, act = [], trainer.agent.act
    monkeypatch.setattr(
        trainer.agent,
        "act",
        lambda x, history, **_: acted_histories.append(history.copy()) or act(x, history),
    )
    trainer.collector.reset(0, 0, 0)
    trainer.replay.write(stack_transitions(list(trainer.collector.collect_steps(trainer.agent)), 0, 0.5))
    batch = next(trainer.replay.iterate_batches(2, 0))
    steps = torch.cdist(batch.action, trainer.replay.buffer[:]["action"]).argmin(1)
    np.testing.assert_allclose(batch.history[:, :-1], np.array(acted_histories)[steps], rtol=1e-6)
