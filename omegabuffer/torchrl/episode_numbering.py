"""Applies the episode counter to tensors: to rows before they are written, or to rows in the storage."""

from contextlib import nullcontext

import numpy as np
import torch
from tensordict import lazy_stack
from torch import Tensor

from omegabuffer.core.history import Ints
from omegabuffer.torchrl import compat
from omegabuffer.torchrl.episode_boundaries import read_boundaries, select_checksum_columns
from omegabuffer.torchrl.episode_ids import EpisodeCounter, Lock
from omegabuffer.torchrl.inference import infer_markers
from omegabuffer.torchrl.schema import Key, Schema, Tensors
from omegabuffer.torchrl.storage_view import StorageView

_CHUNK_ROW_COUNT = 2**19


def number_rows(
    counter: EpisodeCounter,
    schema: Schema,
    tensors: Tensors,
    shape: torch.Size,
    time_dim: int | None,
    lock: Lock,
    chain: list[Tensor] | None = None,
) -> tuple[Tensor, int]:
    """Returns the rows' episode ids, and the steps of each environment if they are parallel, else 0.

    Args:
        counter: The buffer's.
        schema: That of the rows.
        tensors: The rows. If they have episode ids, those are returned.
        shape: Their leading dimensions.
        time_dim: For a multidimensional storage, the dimension of `shape` that counts steps, or `len(shape)`
            if the rows are one step. Otherwise None.
        lock: Guards `counter` against other processes.
        chain: The checksum columns of `schema.chain_keys`, if `tensors` lacks those keys.
    """
    if chain is None:
        has_chain = all(key in tensors for key in schema.chain_keys)
        chain = [select_checksum_columns(tensors[key], len(shape)) for key in schema.chain_keys if has_chain]
    last_dim = max(len(shape) - 1, 0)
    step_dim = last_dim if time_dim is None else time_dim
    boundaries = read_boundaries(tensors, chain, infer_markers(tuple(tensors)), shape, step_dim)
    ids, steps = counter.assign_ids(boundaries, lock, is_parallel=time_dim is not None)
    if (user_ids := tensors.get(schema.episode_key)) is not None:
        with lock:
            counter.record_user_ids(int(user_ids.max()))
        return user_ids, steps
    if step_dim >= last_dim:
        return torch.from_numpy(ids.reshape(shape)), steps
    ids = ids.reshape(*shape[:step_dim], *shape[step_dim + 1 :], -1)
    return torch.from_numpy(ids).movedim(-1, step_dim), steps


def number_stored_rows(
    counter: EpisodeCounter, schema: Schema, view: StorageView, slots: Ints, *, overwrite: bool
) -> int:
    """Sets the missing episode ids of `slots`, or all with `overwrite`. Returns `steps` as above."""
    keys = [*schema.markers.keys, *([] if overwrite else [schema.episode_key])]
    table, time_dim = view.table, 0 if view.storage.ndim > 1 else None
    chunks, steps = _split_slots(view, schema.episode_key, slots) if len(slots) else [], 0
    for chunk in chunks:
        if table is None:
            batch = lazy_stack(view.get_items(chunk)).select(*keys, *schema.chain_keys, strict=False)
            tensors, shape, chain = compat.get_leaves(batch.reshape(-1)), torch.Size([batch.numel()]), None
        else:
            rows, columns = view.to_rows(chunk), compat.get_leaves(table)
            shape = torch.Size([len(rows) // view.envs_shape.numel(), *view.envs_shape])
            chain = [select_checksum_columns(columns[key], table.ndim) for key in schema.chain_keys]
            chain = [view.select_rows(column, rows).unflatten(0, shape) for column in chain]
            columns = {key: columns[key] for key in keys if key in columns}
            tensors = {key: view.select_rows(columns[key], rows).unflatten(0, shape) for key in columns}
        ids, steps = number_rows(counter, schema, tensors, shape, time_dim, nullcontext(), chain)
        if schema.episode_key not in tensors:
            view.write_ids(schema.episode_key, chunk, ids)
    return steps if len(chunks) == 1 else 0


def _split_slots(view: StorageView, episode_key: Key, slots: Ints) -> list[Ints]:
    """Splits a table's slots to bound memory, and a list's where they could not be stacked."""
    if view.table is None:
        layouts = [(item.numel(), item.get(episode_key, None) is None) for item in view.get_items(slots)]
        return np.split(slots, np.flatnonzero(np.diff(layouts, axis=0).any(1)) + 1)
    num_envs = view.envs_shape.numel()
    chunk_size = max(_CHUNK_ROW_COUNT // view.steps_per_slot // num_envs, 1) * num_envs
    return [slots[start : start + chunk_size] for start in range(0, len(slots), chunk_size)]
