"""Drifting environments. Importing this registers them with Gymnasium, under `omegabuffer/`."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from omegabuffer.agents.envs.base import DriftingEnv
from omegabuffer.agents.envs.drift_wrapper import DriftWrapper
from omegabuffer.agents.envs.fault_wrapper import FaultWrapper
from omegabuffer.agents.envs.spaces import standardise_spaces

__all__ = ["NAMES", "DriftWrapper", "FaultWrapper", "has_time_limit", "make"]

_TASKS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "rotate": ("omegabuffer/Rotate-v0", "point_mass:PointMassEnv", {"task": "rotate", "period": 160}),
    "rotate-fast": ("omegabuffer/RotateFast-v0", "point_mass:PointMassEnv", {"task": "rotate", "period": 40}),
    "switch": ("omegabuffer/Switch-v0", "point_mass:PointMassEnv", {"task": "switch", "period": 40}),
    "goal": ("omegabuffer/Goal-v0", "point_mass:PointMassEnv", {"task": "goal", "period": 160}),
    "windvel": ("omegabuffer/WindVel-v0", "windvel:WindVelEnv", {}),
    "dclaw": ("omegabuffer/DClaw-v0", "dclaw:DClawEnv", {"period": 2}),
    "dclaw-slow": ("omegabuffer/DClawSlow-v0", "dclaw:DClawEnv", {"period": 215}),
}
NAMES = tuple(_TASKS)
_IDS = {alias: env_id for name, (env_id, _, _) in _TASKS.items() for alias in (name, env_id)}

for _id, _entry_point, _options in _TASKS.values():
    gym.register(_id, f"{__name__}.{_entry_point}", kwargs=_options)


def make(
    name: str | Callable[[], gym.Env],
    *,
    drift_speed: float = 1.0,
    render_mode: str | None = None,
    **options: Any,
) -> gym.Env:
    """Builds an environment with flat float32 observations and actions in [-1, 1].

    Args:
        name: One of `NAMES`, the id of a Gymnasium environment with continuous actions, or a function that
            returns such an environment.
        drift_speed: Multiplies the episode index; 0 stops the drift.
        render_mode: None or "rgb_array". Ignored if `name` is a function.
        **options: Arguments of the environment. For a MuJoCo task of Gymnasium's or your own, `drift`
            ("mass", "friction", "gravity" or "gain") applies `DriftWrapper`, and `schedule` is passed on to
            it. For any task, `fault` is a dictionary of arguments for `FaultWrapper`.

    Example:
        >>> env = make("rotate")
        >>> env.reset(seed=0, options={"episode": 40})[1]["task"].round()
        array([0., 1.], dtype=float32)
    """
    drift, fault = options.pop("drift", None), options.pop("fault", None)
    schedule = options.pop("schedule", None) if drift else None
    if render_mode is not None and not callable(name):
        options["render_mode"] = render_mode

    if isinstance(name, str) and name in _IDS:
        env = _make_built_in(name, drift, drift_speed, options)
    else:
        if drift is None and drift_speed not in (0, 1):
            raise ValueError(f"{name} does not drift, so drift_speed={drift_speed} requires drift")
        env = _make_from_function(name, **options) if callable(name) else _make_registered(name, options)
        if drift is not None:
            env = DriftWrapper(env, drift, schedule=schedule, drift_speed=drift_speed)
    # The fault is applied inside the rescaling, so a gain of 0 gives 0 in the original action units.
    return standardise_spaces(FaultWrapper(env, **fault) if fault else env)


def has_time_limit(env: gym.Env) -> bool:
    """Whether the environment is known to end every episode."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return isinstance(env, gym.wrappers.TimeLimit | DriftingEnv)


def _make_built_in(name: str, drift: str | None, drift_speed: float, options: dict[str, Any]) -> gym.Env:
    if drift is not None:
        raise ValueError(
            f"{name} has built-in drift; drift={drift!r} applies only to Gymnasium's MuJoCo tasks"
        )
    if "max_episode_steps" in options:
        raise ValueError(f"{name} has episodes of a fixed length, so max_episode_steps is not supported")
    return gym.make(_IDS[name], drift_speed=drift_speed, **options).unwrapped


def _make_from_function(
    function: Callable[..., gym.Env], max_episode_steps: int | None = None, **options: Any
) -> gym.Env:
    env = function(**options)
    if not isinstance(env, gym.Env):
        raise ValueError(f"the env function must return a gymnasium.Env, not {type(env).__name__}")
    return gym.wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env


def _make_registered(env_id: str, options: dict[str, Any]) -> gym.Env:
    try:
        return gym.make(env_id, **{"disable_env_checker": True, **options})
    except gym.error.DependencyNotInstalled as error:
        raise ModuleNotFoundError(f"{env_id}: {error}") from error
    except gym.error.Error as error:
        raise ValueError(
            f"{env_id!r} is neither one of {', '.join(NAMES)} nor a usable Gymnasium id: {error}"
        ) from error
