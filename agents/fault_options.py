"""Converts the `fault_*` settings, which are text, to the arguments of `FaultWrapper`."""

from typing import TYPE_CHECKING, Any

from omegabuffer.runs.settings import split_fault_schedule

if TYPE_CHECKING:
    from omegabuffer.agents.settings import Settings

# Each is the setting `fault_NAME`, and a key in `fault_schedule`. The value is a type, or a description.
_FORMATS: dict[str, Any] = {
    "gains": "MOTOR:GAIN pairs, as in '0:-1,3:0.5'",
    "swaps": "MOTOR:MOTOR pairs, as in '0:1'",
    "delay": int,
    "sensor_offsets": "INDEX:OFFSET pairs, as in '1:0.2'",
    "reward": str,
    "target_speed": float,
    "payload": "BODY:KILOGRAMS pairs, as in 'torso:5'",
    "friction": float,
    "gravity": float,
    "wind": float,
    "joint_ranges": "JOINT:FACTOR pairs, as in 'foot_joint:0.5'",
}
SINGLE_FAULT_SETTINGS = ("fault_step", *(f"fault_{name}" for name in _FORMATS))


def get_fault_arguments(settings: "Settings") -> dict[str, Any]:
    """Returns the keyword arguments of `FaultWrapper`; empty if `settings` has no fault."""
    values = {name: getattr(settings, f"fault_{name}") for name in _FORMATS}
    arguments = _parse_parameters({name: value for name, value in values.items() if value not in (None, "")})
    if settings.fault_step is not None:
        arguments["step"] = settings.fault_step
    if settings.fault_schedule:
        arguments["schedule"] = [
            {"step": step, **_parse_parameters(parameters)}
            for step, parameters in split_fault_schedule(settings.fault_schedule)
        ]
    return arguments


def _parse_parameters(values: dict[str, Any]) -> dict[str, Any]:
    return {
        "reverse_reward" if name == "reward" else name: _parse_value(name, x) for name, x in values.items()
    }


def _parse_value(name: str, value: Any) -> Any:
    if name not in _FORMATS:
        raise ValueError(f"fault_schedule has the unknown key {name!r}; the keys are {', '.join(_FORMATS)}")
    value_format = _FORMATS[name]
    try:
        if callable(value_format):
            return value_format(value) if isinstance(value, str) else value
        convert = int if name == "swaps" else float
        pairs = [pair.rsplit(":", 1) for pair in value.split(",")]
        parsed = {key.strip(): convert(number) for key, number in pairs}
    except (ValueError, AttributeError) as error:
        expected = f"of type {value_format.__name__}" if callable(value_format) else value_format
        raise ValueError(f"fault_{name} must be {expected}, got {value!r}") from error
    if len(parsed) < len(pairs):
        raise ValueError(f"fault_{name} repeats a key in {value!r}")
    return parsed
