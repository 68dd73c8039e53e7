"""Reads and extends the hidden task vector in the info that `reset` returns."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# The vector's key when the environment uses "task" for something that is not numeric, such as a name.
_FALLBACK_KEY = "hidden_task"


def get_task(info: dict[str, Any]) -> np.ndarray | None:
    """Returns the hidden task as a float32 vector, or None if `info` has no numeric one."""
    task = info.get(_get_task_key(info))
    return None if task is None else np.array(task, np.float32).ravel()


def append_task(info: dict[str, Any], values: ArrayLike) -> dict[str, Any]:
    """Returns a copy of `info` with `values` appended to its hidden task vector."""
    task = get_task(info)
    vector = np.concatenate([() if task is None else task, np.ravel(values)], dtype=np.float32)
    return info | {_get_task_key(info): vector}


def _get_task_key(info: dict[str, Any]) -> str:
    try:
        is_numeric = np.asarray(info.get("task", ())).dtype.kind in "biuf"
    except ValueError:  # A ragged sequence.
        is_numeric = False
    return "task" if is_numeric else _FALLBACK_KEY
