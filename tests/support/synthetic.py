"""Synthetic transitions with known drift."""

import contextlib
import math
import signal
import sys

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, LazyTensorStorage, Unbounded
from torchrl.envs import EnvBase

from omegabuffer import Reweighter, TimeWeightedReplayBuffer
from omegabuffer.core import Rows
from omegabuffer.estimators import Estimator


def make_episode(angle=0.0, steps=25, seed=0):
    """One episode of a point whose random actions are rotated by `angle`."""
    generator = torch.Generator().manual_seed(seed)
    action = torch.rand(steps, 2, generator=generator) * 2 - 1
    rotation = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    displacements = 0.15 * action @ rotation + 0.01 * torch.randn(steps, 2, generator=generator)
    states = torch.cat([torch.rand(1, 2, generator=generator) * 2 - 1, displacements]).cumsum(0)
    done = (torch.arange(steps) == steps - 1)[:, None]
    outcome = {
        "observation": states[1:].clone(),
        "reward": -states[1:].norm(dim=1, keepdim=True),
        "done": done,
        "terminated": torch.zeros_like(done),
    }
    return TensorDict(observation=states[:-1].clone(), action=action, next=outcome, batch_size=[steps])


def make_episodes(angles, steps=25):
    return [make_episode(angle, steps, seed) for seed, angle in enumerate(angles)]


def make_reversal_episodes(episode_count=12):
    """`episode_count` episodes with normal actions, then as many with reversed actions."""
    return make_episodes([0.0] * episode_count + [math.pi] * episode_count)


def make_buffer(writes=(), **options):
    options.setdefault("storage", LazyTensorStorage(10_000))
    options.setdefault("generator", torch.Generator().manual_seed(0))
    buffer = TimeWeightedReplayBuffer(**{"batch_size": 64, **options})
    for rows in writes:
        buffer.extend(rows)
    return buffer


def get_weight_fraction(buffer, predicate):
    """The fraction of the total weight on the rows whose episode ids satisfy `predicate`."""
    omega = buffer.omega()
    return float(omega[predicate(buffer.storage[:]["episode"].reshape(-1))].sum() / omega.sum())


def make_reweighter(estimator, given, outcome, time, write_size):
    """Feeds arrays to an estimator, with no buffer."""
    columns = [torch.as_tensor(column) for column in (given, outcome)]
    weights = Reweighter(
        len(time), lambda slots: Rows(*(column[slots] for column in columns)), estimator=estimator, seed=0
    )
    for start in range(0, len(time), write_size):
        slots = np.arange(start, min(start + write_size, len(time)))
        weights.add(slots, time=time[slots])
    return weights


class RecordingEstimator(Estimator):
    """Weights each period by its mean reward, and keeps the rows of its last update."""

    def update(self, history, rng):
        self.counts = history.counts[: history.closed]
        self.rows = history.read(history.slots_at(np.arange(history.edges[0], history.edges[history.closed])))
        means = [part.mean() for part in self.rows.outcome[:, 0].abs().split(self.counts.tolist())]
        return np.log(np.array(means, float) + 1e-30)


class FailingEstimator(Estimator):
    """Returns uniform weights, and raises `error` once when it is set."""

    error = None

    def update(self, history, rng):
        if error := vars(self).pop("error", None):
            raise error
        return np.zeros(history.closed)


def count_calls_until_signal(function, argument, call_index, number=signal.SIGINT):
    """Runs `function(argument)`, and raises a signal at its Python call `call_index`. Returns the call count.

    The signal's handler raises KeyboardInterrupt, which must reach the caller.
    """
    call_count = 0

    def count_call(frame, event, _):
        nonlocal call_count
        call_count += event == "call"
        if event == "call" and call_count == call_index:
            signal.raise_signal(number)

    previous_handler = signal.signal(number, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(count_call)
            function(argument)
            sys.setprofile(None)
            assert not 0 < call_index <= call_count, "the signal was lost"
    finally:
        sys.setprofile(None)
        assert signal.signal(number, previous_handler) is signal.default_int_handler
    return call_count


def make_wind_rows(winds, num_envs=1, length=10**9, stagger=0, seed=0):
    """[num_envs, steps] transitions of environments that run in parallel, with one wind for each step."""
    generator, steps = torch.Generator().manual_seed(seed), len(winds)
    episode_steps = (torch.arange(steps) + stagger * torch.arange(num_envs)[:, None]) % length
    done, wind = (
        (episode_steps == length - 1)[..., None],
        torch.as_tensor(winds).float().expand(num_envs, steps),
    )
    action, noise, starts = torch.randn(3, num_envs, steps + 1, 2, generator=generator)
    states, next_states = [starts[:, 0]], []
    for step in range(steps):
        next_states.append(0.5 * states[-1] + action[:, step] + wind[:, step, None] + 0.2 * noise[:, step])
        states.append(torch.where(done[:, step], starts[:, step + 1], next_states[-1]))
    state, counter = torch.stack(states[:-1], 1), done[..., 0].cumsum(1) - done[..., 0].long()
    outcome = {
        "observation": torch.stack(next_states, 1),
        "reward": -state.norm(dim=-1, keepdim=True),
        "done": done,
    }
    columns = {"observation": state, "action": action[:, :-1], "next": outcome, "wind": wind.clone()}
    columns["collector"] = {"traj_ids": counter * num_envs + torch.arange(num_envs)[:, None]}
    columns["info"] = {"counter": counter, "step": torch.arange(steps).repeat(num_envs, 1)}
    return TensorDict(columns, [num_envs, steps])


def sample_new_wind_fraction(buffer, batch_size=2000):
    batch = buffer.sample(batch_size)
    weights = batch["priority_weight"]
    return float(weights[batch["wind"] < 0].sum() / weights.sum())


class CountingEnv(EnvBase):
    """Episodes of a fixed length. `serial` identifies them, and `global_step` counts the steps taken."""

    def __init__(self, length=10, name=0):
        super().__init__()
        self.length, self.serial, self.global_step, self.episode_step = length, name * 10_000, 0, 0
        self.generator = torch.Generator().manual_seed(name)
        counter = Unbounded((1,), dtype=torch.int64)
        self.observation_spec = Composite(
            observation=Unbounded((2,)), info=Composite(serial=counter, global_step=counter)
        )
        self.reward_spec = Unbounded((1,))
        self.action_spec = Bounded(-1, 1, (2,))
        flag = Categorical(2, (1,), dtype=torch.bool)
        self.full_done_spec = Composite(done=flag, terminated=flag.clone(), truncated=flag.clone())

    def _make_observation(self, done):
        info = {"serial": torch.tensor([self.serial]), "global_step": torch.tensor([self.global_step])}
        flags = {
            "done": torch.tensor([done]),
            "terminated": torch.tensor([done]),
            "truncated": torch.tensor([False]),
        }
        return TensorDict(observation=torch.randn(2, generator=self.generator), info=info, **flags)

    def _reset(self, tensordict, **kwargs):
        self.serial, self.episode_step = self.serial + 1, 0
        return self._make_observation(False)

    def _step(self, tensordict):
        self.global_step, self.episode_step = self.global_step + 1, self.episode_step + 1
        return self._make_observation(self.episode_step == self.length).set(
            "reward", tensordict["action"][:1].clone()
        )

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)
