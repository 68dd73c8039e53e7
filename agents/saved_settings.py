"""Reads the settings of a saved run, for a run that resumes it or is initialised from it."""

from collections.abc import Set
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegabuffer.agents.defaults import PAPER_DEFAULTS
from omegabuffer.agents.fault_options import SINGLE_FAULT_SETTINGS
from omegabuffer.runs.directory import SETTINGS_FILE, read_settings

if TYPE_CHECKING:
    from omegabuffer.agents.settings import Settings

# These are specific to one environment, so a run with another `env` does not inherit them.
_ENV_SETTINGS = {"drift", "drift_speed", "episode_steps", "fault_schedule", *SINGLE_FAULT_SETTINGS}


def read_agent_settings(run_directory: Path) -> dict[str, Any]:
    """Returns the contents of `settings.json`. Raises ValueError unless `train` wrote it."""
    saved = read_settings(run_directory)
    if not isinstance(saved.get("env"), str):
        raise ValueError(f"{run_directory / SETTINGS_FILE} does not contain the settings of a training run")
    return saved


def read_inherited_settings(settings: "Settings", given_names: Set[str]) -> dict[str, Any]:
    """Returns saved values for the settings not in `given_names`, from `settings.out` or `settings.init`."""
    omitted = {setting.name for setting in fields(settings)} - given_names - {"out", "progress"}
    omitted |= {name for name in PAPER_DEFAULTS if getattr(settings, name) is None}
    if settings.out is not None and Path(settings.out, SETTINGS_FILE).exists():
        directory = Path(settings.out)
        saved = read_agent_settings(directory)
    elif settings.init is not None and omitted:
        directory = Path(settings.init)
        saved = read_agent_settings(directory) | {"random_steps": 0, "random_episodes": 0}
        if "env" not in omitted and settings.env_name != saved["env"]:
            omitted -= _ENV_SETTINGS
        # A schedule and a single fault are mutually exclusive, so a given one replaces the saved other.
        if "fault_schedule" in given_names:
            omitted -= set(SINGLE_FAULT_SETTINGS)
        elif not given_names.isdisjoint(SINGLE_FAULT_SETTINGS):
            omitted -= {"fault_schedule"}
    else:
        return {}
    if "env" in omitted and is_user_code(saved["env"]):
        raise ValueError(f"the environment of {directory}, {saved['env']}, is user code: pass it as env")
    return {name: value for name, value in saved.items() if name in omitted}


def is_user_code(env_name: str) -> bool:
    """Returns whether `env_name` names a function, or is an id like "module:Task-v0" that imports a module.

    Such an environment must be passed by the caller, so that loading a run never executes code.
    """
    return env_name.endswith("()") or ":" in env_name
