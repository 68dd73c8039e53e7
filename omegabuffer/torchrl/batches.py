"""Adds the weights to a sampled batch without overwriting the user's keys."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right
from torchrl.data.replay_buffers import PrioritizedSampler, Sampler

from omegabuffer.torchrl import compat
from omegabuffer.torchrl.schema import FALLBACK_GROUP, OMEGA, PRIORITY_WEIGHT
from omegabuffer.torchrl.storage_view import StorageView

_FALLBACK_OMEGA = (FALLBACK_GROUP, OMEGA)


def resolve_key_conflicts(rows: Any, info: dict[Any, Any], sampler: Sampler) -> dict[Any, Any]:
    """Returns `info`, adjusted so that setting it on `rows` loses none of the user's values."""
    keys = rows.keys() if isinstance(rows, TensorDictBase) else ()
    if OMEGA in keys:
        info[_FALLBACK_OMEGA] = info.pop(OMEGA)
    # A prioritized sampler replaces this key in a stock buffer too.
    if PRIORITY_WEIGHT in keys and not isinstance(sampler, PrioritizedSampler):
        weights = rows.get(PRIORITY_WEIGHT)
        info[PRIORITY_WEIGHT] = weights * expand_as_right(info[PRIORITY_WEIGHT].to(weights.device), weights)
    return info


def gather_batch(view: StorageView, index: Any, info: dict[Any, Any], sampler: Sampler) -> compat.Batch:
    """Reads the rows at a flat index of a plain storage, and sets `info` on them as TorchRL would."""
    slots = (index[0] if isinstance(index, tuple) else index).to(view.device)
    rows = compat.gather_rows(view.table, slots)
    info = resolve_key_conflicts(rows, info, sampler)
    columns = {**info, "index": slots[:, None] if isinstance(index, tuple) else slots}
    if rows.ndim > 1:
        columns = {key: expand_as_right(value, rows) for key, value in columns.items()}
    compat.set_columns(rows, {key: value.to(view.device) for key, value in columns.items()})
    return rows, {**info, "index": index}


def move_weights(batch: Any, device: torch.device) -> None:
    """TorchRL moves weights to the device that the storage reports, which need not be that of its rows."""
    if isinstance(batch, TensorDictBase) and batch.device is None:
        for key in (OMEGA, _FALLBACK_OMEGA, PRIORITY_WEIGHT):
            if (weights := batch.get(key, None)) is not None:
                batch.set(key, weights.to(device))


def find_weight_keys(rows: TensorDictBase) -> tuple[NestedKey, ...]:
    """Returns the keys of our weights if `rows` is a sampled batch. Stored, they would go stale."""
    keys = rows.keys()
    if PRIORITY_WEIGHT not in keys or "index" not in keys:
        return ()
    omega_key = OMEGA if rows.get(_FALLBACK_OMEGA, None) is None else _FALLBACK_OMEGA
    return () if rows.get(omega_key, None) is None else (omega_key, PRIORITY_WEIGHT)
