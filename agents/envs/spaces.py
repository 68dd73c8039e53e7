"""Converts between an environment's original spaces and flat float32 vectors with actions in [-1, 1]."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# A bound of at least this magnitude, such as the largest float, is treated as infinite.
MAX_ACTION_BOUND = 1e9


class StandardSpaces(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Gives an environment flat float32 observations and actions in [-1, 1]."""

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        flat: Any = spaces.flatten_space(env.observation_space)
        with np.errstate(over="ignore"):
            self.observation_space = spaces.Box(flat.low.astype(np.float32), flat.high.astype(np.float32))
        self.action_space = spaces.Box(-1, 1, env.action_space.shape, np.float32)
        self._own_observations, self._own_actions = env.observation_space, env.action_space
        self._middle, self._half_range = get_midpoint_and_half_range(env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        return flatten_observation(self._own_observations, observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        original_action = clip_action(self._own_actions, self._middle + self._half_range * action)
        observation, *rest = self.env.step(original_action)
        return flatten_observation(self._own_observations, observation), *rest  # type: ignore[return-value]


def standardise_spaces(env: gym.Env) -> gym.Env:
    """Wraps `env` in `StandardSpaces` if necessary. Raises ValueError if its spaces are unsupported."""
    observation_space, action_space = env.observation_space, env.action_space
    if message := _get_validation_error(observation_space, action_space):
        env.close()
        raise ValueError(f"{env.spec.id if env.spec else type(env.unwrapped).__name__} {message}")
    assert isinstance(action_space, spaces.Box)
    has_unit_actions = (
        (action_space.low == -1).all() and (action_space.high == 1).all() and action_space.dtype == np.float32
    )
    is_vector = isinstance(observation_space, spaces.Box) and len(observation_space.shape) == 1
    return (
        env
        if has_unit_actions and is_vector and observation_space.dtype == np.float32
        else StandardSpaces(env)
    )


def _get_validation_error(observation_space: gym.Space, action_space: gym.Space) -> str | None:
    if not (
        isinstance(action_space, spaces.Box)
        and action_space.dtype.kind == "f"
        and len(action_space.shape) == 1
    ):
        return f"must have a vector of bounded, continuous actions, but has {action_space}"
    if not (np.abs([action_space.low, action_space.high], dtype=float) < MAX_ACTION_BOUND).all():
        return f"must have bounded actions, but has {action_space}; set finite bounds"
    if not observation_space.is_np_flattenable:
        return f"must have observations of a fixed size, but has {observation_space}"
    return None


def get_original_spaces(env: gym.Env) -> tuple[gym.Space, gym.Space]:
    """Returns the observation and action spaces that `env` had before `standardise_spaces`."""
    original = env.env if isinstance(env, StandardSpaces) else env
    return original.observation_space, original.action_space


def get_midpoint_and_half_range(action_space: Any) -> tuple[np.ndarray, np.ndarray]:
    """An action a in [-1, 1] maps to midpoint + half_range · a. Equal bounds give a range of 0."""
    low, high = action_space.low.astype(float), action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


def clip_action(action_space: Any, action: np.ndarray) -> np.ndarray:
    """Returns `action`, clipped to the bounds of `action_space` and cast to its dtype."""
    return action.clip(action_space.low, action_space.high).astype(action_space.dtype)


def flatten_observation(observation_space: gym.Space, observation: Any) -> np.ndarray:
    return np.asarray(spaces.flatten(observation_space, observation), np.float32)


def serialize_space(space: gym.Space) -> tuple:
    """Returns the properties of `space` that flattening uses, as values that load without pickle."""
    match space:
        case spaces.Box():
            return "box", list(space.shape), space.dtype.name
        case spaces.MultiBinary():
            return "box", [int(n) for n in space.shape], "int8"
        case spaces.Discrete():
            return "discrete", int(space.n), int(space.start)
        case spaces.MultiDiscrete():
            return "multi-discrete", space.nvec.tolist(), space.start.tolist()
        case spaces.Text():
            return "text", space.max_length, "".join(space.character_list)
        case spaces.Dict():
            return "dict", [(key, serialize_space(subspace)) for key, subspace in space.items()]
        case spaces.Tuple():
            return "tuple", [serialize_space(subspace) for subspace in space]
        case spaces.OneOf():
            return "one-of", [serialize_space(subspace) for subspace in space.spaces]
    raise ValueError(
        f"observations in {space} cannot be saved with a policy; flatten them in the environment"
    )


def deserialize_space(description: tuple) -> gym.Space:
    """Returns a space that flattens like the one passed to `serialize_space`."""
    match description:
        case "box", shape, dtype:
            return spaces.Box(0, 1, shape, dtype)
        case "discrete", count, start:
            return spaces.Discrete(count, start=start)
        case "multi-discrete", counts, starts:
            return spaces.MultiDiscrete(counts, start=starts)
        case "text", length, characters:
            return spaces.Text(length, min_length=0, charset=characters)
        case "dict", subspaces:
            return spaces.Dict([(key, deserialize_space(subspace)) for key, subspace in subspaces])
        case "tuple", subspaces:
            return spaces.Tuple([deserialize_space(subspace) for subspace in subspaces])
        case "one-of", subspaces:
            return spaces.OneOf([deserialize_space(subspace) for subspace in subspaces])
    raise ValueError(f"{description!r} is not a serialised space")
