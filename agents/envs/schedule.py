"""The episode and step counters, and the schedule functions of the drifting environments."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import gymnasium as gym


class DriftClock:
    """Converts calls to `reset` into the drift time that selects an episode's hidden task.

    Args:
        drift_speed: Multiplies the episode index; 0 stops the drift.
    """

    _pending_episode: int | None = None

    def __init__(self, drift_speed: float = 1.0) -> None:
        if not 0 <= drift_speed < math.inf:
            raise ValueError(f"drift_speed must be a finite number, 0 or more, not {drift_speed!r}")
        self.drift_speed = drift_speed
        self.next_episode = 0

    def set_episode(self, episode: int) -> None:
        """Sets the episode index of the next `reset`, whether or not that has a seed."""
        self._pending_episode = episode

    def advance(self, seed: int | None, options: dict[str, Any] | None) -> float:
        """Starts an episode and returns its drift time, given the arguments of `reset`.

        `options["episode"]` sets the episode index. Otherwise a `seed` resets the index to 0, because
        Gymnasium requires a seeded reset to be deterministic.
        """
        default = self.next_episode if seed is None else 0
        if self._pending_episode is not None:
            default, self._pending_episode = self._pending_episode, None
        episode = (options or {}).get("episode", default)
        if not isinstance(episode, Integral) or episode < 0:
            raise ValueError(f'options["episode"] must be an integer, 0 or more, not {episode!r}')
        self.next_episode = int(episode) + 1
        return int(episode) * self.drift_speed


@dataclass
class StepClock:
    """The number of environment steps so far, from which `FaultWrapper` selects a fault."""

    step_count: int = 0


def set_position(env: gym.Env, *, episode: int | None = None, step: int | None = None) -> None:
    """Sets the `episode` index and the `step` count of the next `reset`, in each layer of `env` that has one.

    Unlike `reset(options=...)`, this passes nothing through a user's environment or wrappers.
    """
    for layer in _iterate_layers(env):
        clock = getattr(layer, "clock", None)
        if episode is not None and isinstance(clock, DriftClock):
            clock.set_episode(episode)
        if step is not None and isinstance(clock, StepClock):
            clock.step_count = step


def forward_option(env: gym.Env, options: dict[str, Any] | None, name: str) -> dict[str, Any] | None:
    """Applies the option `name` ("episode" or "step") to `env`, and returns the remaining `options`."""
    if not options or name not in options:
        return options
    set_position(env, **{name: options[name]})
    return {key: value for key, value in options.items() if key != name} or None


def _iterate_layers(env: gym.Env) -> Iterator[gym.Env]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def validate_period(period: float) -> float:
    """Returns `period`. Raises ValueError unless it is positive and finite."""
    if not 0 < period < math.inf:
        raise ValueError(f"period must be a positive number of episodes, not {period!r}")
    return period


def compute_phase(time: float, period: float) -> float:
    """Returns the angle at `time` of a rotation with a period of `period` episodes."""
    return math.tau * time / period


def get_task_index(time: float, period: float, task_count: int) -> int:
    """Returns the active task's index, when `task_count` tasks cycle with `period` episodes each."""
    # Rounding keeps a product such as 0.58 * 100 = 57.99999999999999 from being an episode late.
    return int(round(time / period, 9)) % task_count
