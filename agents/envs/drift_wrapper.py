"""Drift for any MuJoCo task."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from omegabuffer.agents.envs.physics import has_contacts, update_mass_constants
from omegabuffer.agents.envs.schedule import DriftClock, compute_phase, forward_option
from omegabuffer.agents.envs.task_info import append_task

PARAMETERS = ("mass", "friction", "gravity", "gain")
DEFAULT_PERIOD = 100


def halve_and_double(time: float) -> float:
    """The default schedule: starts at 1, and oscillates between 2 and 1/2 with a period of 100 episodes."""
    return 2 ** math.sin(compute_phase(time, DEFAULT_PERIOD))


class DriftWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Multiplies a physical parameter of a MuJoCo task by a factor that changes at each `reset`.

    The factor applies to the values the model had when it was wrapped, so it never compounds.
    `info["task"]` gains the entry log₂ factor. Episodes are counted as in the built-in environments.

    Args:
        env: A task whose unwrapped environment has a MuJoCo `model`.
        parameter: "mass" (with inertia), "friction" (of contacts), "gravity" or "gain" (actuator force).
        schedule: Gives a positive factor from the episode index times `drift_speed`. The default oscillates
            between 2 and 1/2 every 100 episodes.
        drift_speed: Multiplies the episode index; 0 stops the drift.
    """

    def __init__(
        self,
        env: gym.Env,
        parameter: str,
        *,
        schedule: Callable[[float], float] | None = None,
        drift_speed: float = 1.0,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, parameter=parameter, schedule=schedule, drift_speed=drift_speed, _disable_deepcopy=True
        )
        super().__init__(env)
        if parameter not in PARAMETERS:
            raise ValueError(f"the drift parameter must be one of {', '.join(PARAMETERS)}, not {parameter!r}")
        self._model: Any = getattr(env.unwrapped, "model", None)
        if not hasattr(self._model, "body_mass"):
            raise ValueError(f"drift={parameter!r} requires a MuJoCo task, got {env.unwrapped}")
        self.parameter = parameter
        self.schedule = schedule or halve_and_double
        self.clock = DriftClock(drift_speed)
        self._originals = [array.copy() for array in self._get_parameter_arrays()]
        self._validate_effect()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rebinds the model, because Gymnasium's MuJoCo tasks rebuild theirs when copied."""
        vars(self).update(state)
        self._model = getattr(self.env.unwrapped, "model", None)

    def _validate_effect(self) -> None:
        """Raises ValueError if scaling `parameter` has no effect on the model, or an invalid one."""
        import mujoco  # A lazy import: the point-mass tasks do not need it.

        model, task = self._model, self.env.unwrapped
        if not any(map(np.any, self._originals)) or (
            self.parameter == "friction" and not has_contacts(model)
        ):
            raise ValueError(f"{task} has no {self.parameter} to drift")
        linear_gain_types = [int(mujoco.mjtGain.mjGAIN_FIXED), int(mujoco.mjtGain.mjGAIN_AFFINE)]
        if self.parameter == "gain" and not np.isin(model.actuator_gaintype, linear_gain_types).all():
            raise ValueError(f"only the gain of motors and servos can drift, and {task} has other actuators")

    def _get_parameter_arrays(self) -> list[NDArray[np.float64]]:
        """Returns views of the model arrays that the factor multiplies."""
        model = self._model
        return {
            "mass": [model.body_mass, model.body_inertia],
            "friction": [model.geom_friction, model.pair_friction],
            "gravity": [model.opt.gravity],
            # A servo's force is gain·control + bias: scaling the gain alone would move its set point.
            "gain": [model.actuator_gainprm[:, :3], model.actuator_biasprm[:, :3]],
        }[self.parameter]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts the next episode, or episode `options["episode"]`; a seed alone restarts at episode 0."""
        if getattr(self.env.unwrapped, "model", None) is not self._model:
            raise ValueError(f"{self.env.unwrapped} replaces its model, so its {self.parameter} cannot drift")
        time = self.clock.advance(seed, options)
        factor = self.schedule(time)
        if not 0 < factor < math.inf:
            raise ValueError(f"schedule({time}) must return a positive, finite factor, got {factor}")
        for array, original in zip(self._get_parameter_arrays(), self._originals, strict=True):
            array[:] = factor * original
        if self.parameter == "mass":
            update_mass_constants(self._model)
        observation, info = self.env.reset(seed=seed, options=forward_option(self.env, options, "episode"))
        return observation, append_task(info, math.log2(factor))
