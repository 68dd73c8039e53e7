"""Collects episodes, and converts their transitions to buffer rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from omegabuffer.agents import envs
from omegabuffer.agents.agent import SupportsAct
from omegabuffer.agents.envs.schedule import set_position
from omegabuffer.agents.envs.task_info import get_task
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.units import Units

# Without a time limit, an episode is logged at this interval, and an evaluation stops after it.
MAX_SEGMENT_STEPS = 1000


class Transition(NamedTuple):
    """One step, with scaled observations and an unscaled reward."""

    observation: np.ndarray
    action: np.ndarray
    reward: float
    next_observation: np.ndarray
    terminated: bool
    done: bool
    step_count: int


class RolloutCollector:
    """Steps a run's environment, one episode at a time.

    Attributes:
        env: The environment.
        units: The scales of its observations and rewards.
        max_steps: The most steps that one `collect_steps` call yields; None if `env` has a time limit.
        in_episode: Whether an episode has started and not yet ended.
    """

    def __init__(
        self, settings: Settings, *, units: Units | None = None, render_mode: str | None = None
    ) -> None:
        self.env = envs.make(settings.env, render_mode=render_mode, **settings.get_env_options())
        self.units = units or Units.from_env(self.env, settings)
        self.max_steps = None if envs.has_time_limit(self.env) else MAX_SEGMENT_STEPS
        self.in_episode = False

    def reset(self, episode: int, step: int, seed: int) -> np.ndarray | None:
        """Starts the episode with index `episode` at run step `step`. Returns its hidden task, or None."""
        set_position(self.env, episode=episode, step=step)
        observation, info = self.env.reset(seed=seed)
        self._observation = self._scale_observation(observation)
        self._history: np.ndarray | None = None
        self._step_count, self.in_episode = 0, True
        return get_task(info)

    def collect_steps(
        self, agent: SupportsAct, *, explore: bool = True, random_actions: bool = False
    ) -> Iterator[Transition]:
        """Yields transitions until the current episode ends, or until `max_steps` are yielded."""
        units, first_step = self.units, self._step_count
        if agent.history_steps and self._history is None:
            feature_count = units.action_size + 1 + units.observation_size
            self._history = np.zeros((agent.history_steps, feature_count), np.float32)
        while self.in_episode and self._step_count - first_step != self.max_steps:
            observation = self._observation
            if random_actions:
                action = self.env.np_random.uniform(-1, 1, units.action_size).astype(np.float32)
            else:
                action = np.array(agent.act(observation, self._history, explore=explore), np.float32)
            if not np.isfinite(action).all():
                raise ValueError(
                    "agent.act returned NaN or infinity: an observation is not finite, or training diverged"
                )
            # Pass a copy, because the environment may modify it in place.
            next_observation, reward, terminated, truncated, _ = self.env.step(action.copy())
            self._observation, self.in_episode = (
                self._scale_observation(next_observation),
                not (terminated or truncated),
            )
            reward = float(np.asarray(reward).item())
            if self._history is not None:
                self._history[:-1] = self._history[1:]
                self._history[-1] = np.concatenate([action, [reward * units.reward_scale], observation])
            self._step_count += 1
            yield Transition(
                observation,
                action,
                reward,
                self._observation,
                bool(terminated),
                not self.in_episode,
                self._step_count - 1,
            )

    def close(self) -> None:
        self.env.close()

    def _scale_observation(self, observation: np.ndarray) -> np.ndarray:
        return np.multiply(observation, self.units.observation_scale, dtype=np.float32)


def stack_transitions(transitions: list[Transition], run_step: int, reward_scale: float) -> TensorDict:
    """Returns `transitions` under TorchRL's keys. `run_step` is the run step of the first one."""
    observation, action, reward, next_observation, terminated, done, step_count = (
        torch.from_numpy(np.array(column)) for column in zip(*transitions, strict=True)
    )
    if not all(column.isfinite().all() for column in (observation, action, reward, next_observation)):
        raise ValueError(f"an observation, action or reward is NaN or infinite soon after step {run_step}")
    next_columns = {
        "observation": next_observation,
        "reward": (reward * reward_scale).float()[:, None],
        "terminated": terminated[:, None],
        "done": done[:, None],
    }
    columns = {
        "observation": observation,
        "action": action,
        "step_count": step_count,
        "run_step": torch.arange(run_step, run_step + len(transitions)),
        "next": next_columns,
    }
    return TensorDict(columns, batch_size=[len(transitions)])
