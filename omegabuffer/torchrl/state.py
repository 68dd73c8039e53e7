"""Exports, validates and restores the part of a buffer's saved state that TorchRL does not know."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from omegabuffer.core.versions import FORMAT_VERSION, validate_version
from omegabuffer.interrupts import DeferredSignals
from omegabuffer.torchrl.checkpoint import translate_errors
from omegabuffer.torchrl.episode_ids import EpisodeCounter, Lock
from omegabuffer.torchrl.storage_sync import StorageSync
from omegabuffer.torchrl.version_1 import restore_version_1, validate_version_1

STATE_KEY = "_omegabuffer"


def export_state(sync: StorageSync, lock: Lock | None = None) -> dict[str, Any]:
    with lock or nullcontext():
        sync.poll()
    storage = sync.view.storage
    header = {"version": FORMAT_VERSION, "empty": not len(storage), "capacity": storage.max_size}
    return header | {"tracker": sync.state_dict()}


def validate_state(sync: StorageSync, state: dict[str, Any]) -> None:
    """Raises if `state` does not fit this buffer, and changes nothing."""
    storage = sync.view.storage
    with translate_errors("The checkpoint"):
        validate_version(state)
        if state["version"] == 1:
            validate_version_1(state, sync.reweighter.estimator)
        else:
            sync.reweighter.validate_state(state["tracker"]["reweighter"])
            EpisodeCounter().load_state_dict(state["tracker"]["counter"])
        has_capacity = storage.ndim > 1 or state["empty"] or state["capacity"] == storage.max_size
    if not has_capacity:
        raise ValueError(
            f"The checkpoint's storage holds {state['capacity']} rows, but this one holds "
            f"{storage.max_size}. Build the buffer with the same size. The buffer is unchanged."
        )


def restore_state(
    sync: StorageSync, state: dict[str, Any] | None, load_rows: Callable[[], None], *, has_ids: bool
) -> None:
    """Validates `state`, loads the rows, and then restores `state`.

    Args:
        sync: The buffer's.
        state: From `export_state`, or None if a stock buffer saved the rows.
        load_rows: Restores TorchRL's components.
        has_ids: Whether the saved rows have an `episode` key.
    """
    if state is not None:
        validate_state(sync, state)
    with DeferredSignals():
        load_rows()
        if state is None:
            sync.rebuild(overwrite_ids=not has_ids and sync.view.table is not None)
        elif state["version"] == 1:
            restore_version_1(sync, state)
        else:
            sync.load_state_dict(state["tracker"])
