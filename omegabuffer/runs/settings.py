"""Helpers for settings dataclasses. Imports nothing slow, so that the command line can use it."""

import json
from collections.abc import Collection, Mapping
from dataclasses import field, fields
from numbers import Real
from pathlib import Path
from typing import Any

# These affect at most rounding, so they may differ between runs that are compared or resumed.
RUNTIME_SETTINGS = (
    "device",
    "threads",
    "eager",
    "checkpoint_seconds",
    "plot",
    "progress",
    "tensorboard",
    "video",
)


def define_setting(
    default: Any, help_text: str, choices: tuple[str, ...] | None = None, *, metavar: str | None = None
) -> Any:
    """Returns a dataclass field that is also a command-line option; see `omegabuffer.cli.options`."""
    return field(default=default, metadata={"help": help_text, "choices": choices, "metavar": metavar})


def validate_choices(settings: Any) -> None:
    """Raises ValueError if a setting, or an item of a tuple, is not one of its choices."""
    for setting in fields(settings):
        value, choices = getattr(settings, setting.name), setting.metadata["choices"]
        if choices and value is not None:
            for item in value if isinstance(value, tuple | list) else [value]:
                if item not in choices:
                    raise ValueError(f"{setting.name} must be one of {', '.join(choices)}, not {item!r}")


def serialize_settings(settings: Any) -> dict[str, Any]:
    """Returns the contents of `settings.json`. `out` is omitted, so that the directory can be moved."""
    values = {
        setting.name: getattr(settings, setting.name) for setting in fields(settings) if setting.name != "out"
    }
    return json.loads(json.dumps(values, default=_convert_to_json_value))


def _convert_to_json_value(value: Any) -> Any:
    return value.item() if isinstance(value, Real) and hasattr(value, "item") else format_value(value)


def format_value(value: Any) -> str:
    """Returns `value` as text. A function becomes "name()", which is never resolved back to code."""
    return f"{getattr(value, '__name__', 'function')}()" if callable(value) else str(value)


def validate_resume_settings(
    settings: Any, saved: Mapping[str, Any], directory: Path, mutable_names: Collection[str] = ()
) -> None:
    """Raises ValueError if `settings` differ from `saved`, ignoring mutable and runtime settings."""
    # A setting that an earlier release did not have counts as its default.
    previous = {setting.name: setting.default for setting in fields(settings)} | dict(saved)
    changes = [
        f"{name} was {previous[name]}, now {value}"
        for name, value in serialize_settings(settings).items()
        if name not in (*RUNTIME_SETTINGS, *mutable_names) and previous[name] != value
    ]
    if changes:
        raise ValueError(
            f"{directory} contains a run with other settings ({'; '.join(changes)}): "
            "repeat its settings to resume it, or choose another directory"
        )


def split_fault_schedule(text: str) -> list[tuple[int, dict[str, str]]]:
    """Splits "STEP KEY=VALUE ...; STEP ..." into each entry's step and its unparsed values."""
    try:
        entries = [entry.split() for entry in text.split(";") if entry.strip()]
        return [(int(step), dict(pair.split("=") for pair in pairs)) for step, *pairs in entries]
    except (ValueError, AttributeError) as error:
        raise ValueError(
            f"fault_schedule must be 'STEP KEY=VALUE ...' entries separated by ';', got {text!r}"
        ) from error


def get_first_fault_step(settings: Mapping[str, Any]) -> int | None:
    """Returns the step from which a run is scored: `fault_step`, or its schedule's first change."""
    if not settings.get("fault_schedule"):
        return settings.get("fault_step")
    return next((step for step, _ in split_fault_schedule(settings["fault_schedule"]) if step), 0)
