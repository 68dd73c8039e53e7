"""The base class of the built-in environments: fixed-length episodes, each with one hidden task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from omegabuffer.agents.envs.schedule import DriftClock

Vector = NDArray[np.float32]


class DriftingEnv(gym.Env[Vector, Vector], ABC):
    """An environment whose hidden task is set at each `reset`.

    It implements truncation and action validation itself, so it needs no wrappers.

    Attributes:
        episode_steps: Steps until an episode is truncated.
        observation_scale: Factors that scale each observation to about unit magnitude. The agent applies
            them; observations are returned unscaled.
        clock: The position in the drift schedule.
    """

    episode_steps: int

    def __init__(
        self,
        *,
        action_size: int,
        observation_scale: Sequence[float],
        observation_bound: float = math.inf,
        drift_speed: float,
        render_mode: str | None,
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        self.render_mode = render_mode
        self.clock = DriftClock(drift_speed)
        self.observation_scale = np.array(observation_scale, np.float32)
        self.observation_space = gym.spaces.Box(
            -observation_bound, observation_bound, self.observation_scale.shape, np.float32
        )
        self.action_space = gym.spaces.Box(-1, 1, (action_size,), np.float32)
        self._action_shape = (action_size,)
        self._steps: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Vector, dict[str, Any]]:
        """Starts the next episode, or episode `options["episode"]`; a seed alone restarts at episode 0.

        Returns:
            The observation, and an info whose "task" is the hidden task as a vector. The Euclidean distance
            between two such vectors measures how much the tasks differ.
        """
        time = self.clock.advance(seed, options)
        super().reset(seed=seed)
        self._steps = 0
        task = self._start_episode(time)
        return self._get_observation(), {"task": np.array(task, np.float32)}

    def step(self, action: ArrayLike) -> tuple[Vector, float, bool, bool, dict[str, Any]]:
        """Applies an action, clipped to [-1, 1]."""
        if self._steps is None:
            raise gym.error.ResetNeeded("call reset() before step()")
        array = np.asarray(action)
        if array.shape != self._action_shape:
            raise ValueError(f"action must have shape {self._action_shape}, not {array.shape}")
        # On short vectors, Python floats are several times faster than NumPy calls.
        values = array.tolist()
        for index, value in enumerate(values):
            if not -1.0 <= value <= 1.0:
                if math.isnan(value):
                    raise ValueError(f"action contains NaN: {values}")
                values[index] = math.copysign(1.0, value)
        reward, info = self._apply_action(values)
        self._steps += 1
        return self._get_observation(), reward, False, self._steps >= self.episode_steps, info

    @abstractmethod
    def _start_episode(self, time: float) -> ArrayLike:
        """Sets the task for `time` and the initial state. Returns the task vector."""

    @abstractmethod
    def _apply_action(self, action: list[float]) -> tuple[float, dict[str, Any]]:
        """Advances the state by one step. Returns the reward and the info."""

    @abstractmethod
    def _get_observation(self) -> Vector:
        """Returns the current observation as a new array."""
