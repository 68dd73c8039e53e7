"""The parameters of a fault, and their validation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

WHOLE_REWARD = "all"


@dataclass
class Fault:
    """A change to an environment. `Fault()` changes nothing. `FaultWrapper` documents the fields."""

    gains: dict[int, float] = field(default_factory=dict)
    swaps: dict[int, int] = field(default_factory=dict)
    delay: int = 0
    sensor_offsets: dict[int, float] = field(default_factory=dict)
    reverse_reward: str | None = None
    target_speed: float | None = None
    payload: dict[int | str, float] = field(default_factory=dict)
    friction: float = 1.0
    gravity: float = 1.0
    wind: float = 0.0
    joint_ranges: dict[int | str, float] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, arguments: Mapping[str, Any]) -> "Fault":
        """Validates `arguments`, and converts them to plain Python values. None selects a default."""
        names = [parameter.name for parameter in fields(cls)]
        if unknown := [name for name in arguments if name not in names]:
            raise ValueError(f"{unknown[0]!r} is not a fault parameter; they are {', '.join(names)}")
        return cls(**{name: _convert_argument(name, x) for name, x in arguments.items() if x is not None})

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields that differ from their defaults."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Fault(), name)}


def parse_schedule(schedule: Sequence[Mapping[str, Any]]) -> list[tuple[int, Fault]]:
    """Returns the start step and the fault of each entry of `schedule`."""
    if not all(isinstance(entry, Mapping) and "step" in entry for entry in schedule):
        raise ValueError(f"schedule must be a list of dictionaries that each have a 'step', got {schedule!r}")
    steps = [validate_step_count("step", entry["step"]) for entry in schedule]
    if any(later <= earlier for earlier, later in pairwise(steps)):
        raise ValueError(f"the steps of a fault schedule must increase, got {steps}")
    faults = [Fault.from_dict({name: entry[name] for name in entry if name != "step"}) for entry in schedule]
    if not any(fault.to_dict() for fault in faults):
        raise ValueError("a fault requires a parameter that has an effect, such as gains or reverse_reward")
    return list(zip(steps, faults, strict=True))


def validate_step_count(name: str, value: Any) -> int:
    """Returns `value` as an int. Raises ValueError unless it is a non-negative integer."""
    if not isinstance(value, Integral) or value < 0:
        raise ValueError(f"a fault's {name} must be a non-negative integer, got {value!r}")
    return int(value)


def _convert_argument(name: str, value: Any) -> Any:
    if name == "delay":
        return validate_step_count(name, value)
    if name == "reverse_reward":
        if not isinstance(value, str):
            raise ValueError(f"reverse_reward must be {WHOLE_REWARD!r} or a key of info, got {value!r}")
        return value or None
    if not isinstance(getattr(Fault(), name), dict):
        return _convert_number(name, value)
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dictionary, got {value!r}")
    if name == "swaps":
        return {_convert_key(first): _convert_key(second) for first, second in value.items()}
    return {_convert_key(key): _convert_number(name, number) for key, number in value.items()}


def _convert_key(key: Any) -> Any:
    """JSON, and so a saved `EnvSpec`, turns an integer key into a string."""
    return int(key) if isinstance(key, Integral) or (isinstance(key, str) and key.isdecimal()) else key


def _convert_number(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise ValueError(f"{name} must be finite and numeric, got {value!r}")
    if name in ("friction", "joint_ranges") and value <= 0:
        raise ValueError(f"{name} must be positive, got {value!r}")
    if name in ("gravity", "payload") and value < 0:
        raise ValueError(f"{name} must be non-negative, got {value!r}")
    return float(value)
