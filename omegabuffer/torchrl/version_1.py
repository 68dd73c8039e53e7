"""Migrates format version 1. Rows are indexed again, and the paper's classifier keeps its optimizer."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from omegabuffer.core.history import Ints
from omegabuffer.core.reweighter import enable_float32_autograd, validate_estimator_class
from omegabuffer.estimators import Estimator, PaperEstimator, PredictiveEstimator, SupervisedEstimator

if TYPE_CHECKING:
    from omegabuffer.torchrl.storage_sync import StorageSync

# These estimators were redesigned, so they are refitted on the rows.
REFITTED = (PredictiveEstimator, SupervisedEstimator)


def validate_version_1(state: dict[str, Any], estimator: Estimator) -> None:
    """Raises what `restore_version_1` would, and changes nothing."""
    saved = state["weighting"]
    validate_estimator_class(saved["estimator_class"], estimator)
    _convert_counter(state["clock"])
    _get_slots_in_write_order(state)
    if not isinstance(estimator, REFITTED):
        with enable_float32_autograd():
            copy.deepcopy(estimator).load_state_dict(saved["estimator"])


def restore_version_1(sync: "StorageSync", state: dict[str, Any]) -> None:
    """Restores our part of a buffer whose rows have been loaded."""
    from torchrl.data.replay_buffers import RoundRobinWriter

    reweighter = sync.reweighter
    if state["empty"]:
        sync.rebuild()
        return
    # Version 1 stored the user's timestamps in `episode` as well as under their own key.
    has_timestamps = sync.time_key not in (None, ("episode",))
    slots = None if isinstance(sync.writer, RoundRobinWriter) else _get_slots_in_write_order(state)
    sync.rebuild(slots=slots, overwrite_ids=has_timestamps)
    restored = sync.state_dict()
    if not has_timestamps:
        restored["counter"] = _convert_counter(state["clock"])
    rebuilt, saved = restored["reweighter"], state["weighting"]["estimator"]
    # Version 1 omitted some observations in compact rows. A classifier that lacks their columns is refitted.
    shape = isinstance(reweighter.estimator, PaperEstimator) and rebuilt["estimator"]["shape"]
    if not isinstance(reweighter.estimator, REFITTED) and (not shape or shape == saved["shape"]):
        rebuilt["estimator"] = saved
        # The saved classifier reads time in the user's units.
        rebuilt["history"]["ticks"] = torch.tensor(np.maximum.accumulate(reweighter.history.times))
    sync.load_state_dict(restored)


def _get_slots_in_write_order(state: dict[str, Any]) -> Ints:
    history = state["weighting"]["history"]
    edges, ring = np.asarray(history["edges"]), np.asarray(history["ring"])
    indexed = ring[np.arange(edges[0], edges[-1]) % history["capacity"]]
    slots = np.concatenate([indexed, *state["waiting"]]).astype(np.int64)
    return slots[slots >= 0]


def _convert_counter(legacy: dict[str, Any]) -> dict[str, Any]:
    columns = ("source", "key", "episode", "rows", "checksum", "done", "serial")
    unfinished = [dict(zip(columns, row, strict=True)) for row in legacy["unfinished"]]
    tails = {name: [row[name] for row in unfinished] for name in columns}
    tails["checksum"] = [np.nan if value is None else value for value in tails["checksum"]]
    shared = [*legacy["counters"], False]
    return {"shared": shared, "tails": tails, "chained": legacy["chained"], "serial": legacy["serial"]}
