"""The scaling between an environment's original values and the agent's inputs and outputs."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from omegabuffer.agents.envs.spaces import deserialize_space, get_original_spaces, serialize_space
from omegabuffer.agents.settings import Settings


@dataclass
class Units:
    """The environment's original spaces, and the factors that scale its values to about unit magnitude.

    Attributes:
        observation_space: Before flattening.
        action_space: Before rescaling to [-1, 1].
        observation_scale: Multiplies a flattened observation.
        reward_scale: Multiplies a reward.
    """

    observation_space: gym.Space
    action_space: Any
    observation_scale: np.ndarray
    reward_scale: float

    @classmethod
    def from_env(cls, env: gym.Env, settings: Settings) -> "Units":
        """Returns the units of a run. `env` must come from `envs.make`."""
        scale = getattr(env.unwrapped, "observation_scale", 1) if settings.size == "small" else 1
        ones = np.ones(env.observation_space.shape or (), np.float32)
        return cls(*get_original_spaces(env), ones * np.asarray(scale, np.float32), settings.reward_scale)

    @property
    def observation_size(self) -> int:
        return len(self.observation_scale)

    @property
    def action_size(self) -> int:
        return len(self.action_space.low)

    def to_dict(self) -> dict[str, Any]:
        """Returns plain Python values, which load without pickle."""
        actions = self.action_space
        return {
            "observation_space": serialize_space(self.observation_space),
            "action_space": (actions.low.tolist(), actions.high.tolist(), actions.dtype.name),
            "observation_scale": self.observation_scale.tolist(),
            "reward_scale": float(self.reward_scale),
        }

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> "Units":
        low, high, dtype = state["action_space"]
        actions = gym.spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        scale = np.array(state["observation_scale"], np.float32)
        return cls(deserialize_space(state["observation_space"]), actions, scale, state["reward_scale"])

    def load_observation_scale(self, trained: "Units") -> None:
        """Copies `trained.observation_scale`. Raises ValueError if the sizes of the spaces differ."""
        saved_sizes, sizes = ((units.observation_size, units.action_size) for units in (trained, self))
        if saved_sizes != sizes:
            raise ValueError(
                f"the saved agent has {saved_sizes[0]} observations and {saved_sizes[1]} actions, "
                f"but the environment has {sizes[0]} and {sizes[1]}"
            )
        self.observation_scale = trained.observation_scale
