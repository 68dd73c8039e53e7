"""Validates the values in `Settings`."""

import math
from dataclasses import fields
from numbers import Real
from typing import TYPE_CHECKING, Any

from omegabuffer.agents.defaults import WRITE_STEPS
from omegabuffer.agents.fault_options import get_fault_arguments
from omegabuffer.runs.settings import validate_choices

if TYPE_CHECKING:
    from omegabuffer.agents.settings import Settings

_NON_NEGATIVE_SETTINGS = {
    "drift_speed",
    "fault_step",
    "fault_delay",
    "fault_gravity",
    "seed",
    "gamma",
    "random_steps",
    "random_episodes",
    "eval_episodes",
    "checkpoint_seconds",
}
_SIGNED_SETTINGS = {"fault_wind", "fault_target_speed"}


def validate_settings(settings: "Settings") -> None:
    """Raises ValueError if a setting has an invalid type or is out of range."""
    if not isinstance(settings.env, str) and not callable(settings.env):
        raise ValueError("env must be a name, or a function that returns a new environment when called")
    validate_choices(settings)
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if setting.type in (int, float) and value is not None and setting.name not in _SIGNED_SETTINGS:
            _validate_number(setting.name, value)
    if settings.capacity < WRITE_STEPS:
        raise ValueError(f"capacity must be at least {WRITE_STEPS} rows; for fewer, use replay='window'")


def validate_combinations(settings: "Settings") -> None:
    """Raises ValueError if settings conflict. Call it after omitted settings are inherited."""
    fault_names = get_fault_arguments(settings).keys()
    if "schedule" in fault_names and len(fault_names) > 1:
        raise ValueError("fault_schedule cannot be combined with fault_step or another fault setting")
    if fault_names - {"schedule"} and ("step" not in fault_names or len(fault_names) == 1):
        raise ValueError(
            "a fault requires fault_step, and a fault setting such as fault_gains or fault_reward"
        )
    if settings.context is not None and settings.agent != "sac-context":
        raise ValueError(f"context={settings.context!r} requires agent='sac-context', got {settings.agent!r}")


def _validate_number(name: str, value: Any) -> None:
    allows_zero = name in _NON_NEGATIVE_SETTINGS
    if not (isinstance(value, Real) and (0 < float(value) < math.inf or (allows_zero and value == 0))):
        sign = "non-negative" if allows_zero else "positive"
        raise ValueError(f"{name} must be a finite, {sign} number, got {value}")
    if name in ("gamma", "tau") and float(value) > 1:
        raise ValueError(f"{name} must be at most 1, got {value}")
