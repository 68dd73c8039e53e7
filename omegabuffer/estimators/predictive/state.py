"""Converts the estimator's dataclasses to and from values that `torch.load(weights_only=True)` reads."""

from dataclasses import fields
from typing import Any, ClassVar

import numpy as np
import torch


class Stateful:
    """The base of dataclasses whose fields are arrays, plain values, containers or other `Stateful`s."""

    classes: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Stateful.classes[cls.__name__] = cls


def dump_state(value: Any) -> Any:
    """Returns a copy of `value` that holds only tensors and plain values."""
    if isinstance(value, Stateful):
        members = {field.name: getattr(value, field.name) for field in fields(value)}  # type: ignore[arg-type]
        return {"class": type(value).__name__, **dump_state(members)}
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, dict):
        return {key: dump_state(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump_state(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def load_state(state: Any) -> Any:
    """Inverts `dump_state`. Tuples become lists."""
    if isinstance(state, torch.Tensor):
        return state.numpy(force=True).copy()
    if isinstance(state, list):
        return [load_state(item) for item in state]
    if not isinstance(state, dict):
        return state
    members = {key: load_state(item) for key, item in state.items() if key != "class"}
    return Stateful.classes[state["class"]](**members) if "class" in state else members
