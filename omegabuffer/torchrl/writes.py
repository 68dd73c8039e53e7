"""Transforms, validates and numbers the rows of one `add` or `extend`, before anything is stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tensordict import TensorDictBase, is_tensorclass
from torch import Tensor

from omegabuffer.torchrl import compat
from omegabuffer.torchrl.batches import find_weight_keys
from omegabuffer.torchrl.episode_ids import Lock
from omegabuffer.torchrl.episode_numbering import number_rows
from omegabuffer.torchrl.schema import EPISODE, FALLBACK_GROUP, Key, Tensors, validate_timestamps
from omegabuffer.torchrl.storage_sync import StorageSync
from omegabuffer.torchrl.storage_view import is_accelerator


class PreparedWrite(NamedTuple):
    """Rows that are ready to be stored. `rows` may be the caller's object, and must not be modified.

    Attributes:
        rows: The transformed rows.
        updates: Tensors that replace or add to those of `rows`: detached values and episode ids.
        columns: If the rows can be copied key by key, the destination and the source of each key.
        steps: As in `PendingWrite`.
        is_deferred: Whether validating the values and numbering the episodes is left to a later flush.
    """

    rows: TensorDictBase
    updates: Tensors
    columns: list[tuple[Tensor, Tensor]] | None = None
    steps: int = 0
    is_deferred: bool = False


def prepare_write(
    sync: StorageSync,
    rows: Any,
    transform: Any,
    dim_extend: int | None,
    lock: Lock,
    allows_columns: Callable[[Any], bool],
) -> PreparedWrite | None:
    """Returns None if `transform` holds all rows back.

    Args:
        sync: The buffer's.
        rows: The user's. They are not modified.
        transform: The buffer's transform, or None.
        dim_extend: The dimension of `rows` along which the storage grows, or None if they are one slot.
        lock: Guards the episode counter against other processes.
        allows_columns: Returns whether the buffer can store the transformed rows key by key.
    """
    if not isinstance(rows, TensorDictBase):
        if not is_tensorclass(rows):
            raise TypeError(
                f"The buffer stores TensorDicts, not {type(rows).__name__}. Wrap the rows in one."
            )
        rows = rows.to_tensordict(retain_none=False)
    if dim_extend is not None and not rows.ndim:
        raise ValueError(
            "extend() needs a TensorDict with a batch_size. Set it, or write one row with add()."
        )
    if weight_keys := find_weight_keys(rows):
        rows = rows.exclude(*weight_keys)
    time_dim = None if sync.view.storage.ndim == 1 else rows.ndim if dim_extend is None else dim_extend
    ids, steps = None, 0
    if transform is not None:
        rows = rows.copy()
        if rows.numel():
            # A transform may delay rows, or drop the keys that delimit their episodes.
            input_schema, tensors = sync.infer_input_schema(rows), compat.get_leaves(rows)
            sync.number_pending_writes()
            ids, steps = number_rows(sync.counter, input_schema, tensors, rows.shape, time_dim, lock)
            rows.set(input_schema.episode_key, ids.to(next(iter(tensors.values()), ids).device))
        if (rows := compat.apply_inverse(transform, rows)) is None:
            return None
    if not rows.numel():
        return PreparedWrite(rows, {})

    plain_tensors = compat.get_plain_leaves(rows)
    tensors = plain_tensors or compat.get_leaves(rows)
    # Detaching keeps the caller's graph out of the storage.
    updates = {key: value.detach() for key, value in tensors.items() if value.requires_grad}
    tensors |= updates
    destinations = (
        compat.get_plain_leaves(sync.view.table) if plain_tensors and allows_columns(rows) else None
    )
    key = sync.schema.episode_key if destinations else ()
    if destinations and destinations.keys() != {*tensors, key, ("index",)}:
        destinations = None
    has_user_ids = key in tensors or sync.counter.has_user_ids
    is_flat = bool(destinations) and not has_user_ids and rows.ndim == (dim_extend is not None)
    is_deferred = is_flat and not sync.is_shared and is_accelerator(next(iter(tensors.values())).device)

    schema = sync.validate_rows(rows, tensors, check_values=not is_deferred)
    key = schema.episode_key
    _validate_episode_key(rows, tensors, key)
    if not is_deferred and (ids is None or key not in tensors):
        if ids is None or ids.shape != rows.shape:
            sync.number_pending_writes()
            ids, steps = number_rows(sync.counter, schema, tensors, rows.shape, time_dim, lock)
        if key not in tensors:
            tensors[key] = updates[key] = _match_stored_ids(sync, key, ids, next(iter(tensors.values()), ids))
    tensors.pop(("index",), None)
    columns = [(destinations[key], value) for key, value in tensors.items()] if destinations else None
    return PreparedWrite(rows, updates, columns, steps, is_deferred)


def _validate_episode_key(rows: TensorDictBase, tensors: Tensors, key: Key) -> None:
    if key in tensors:
        validate_timestamps(key, tensors, rows.ndim)
        if not tensors[key].isfinite().all():
            raise ValueError(f"{EPISODE!r} holds NaN or infinite values. Nothing was written.")
    elif key == (EPISODE,) and EPISODE in rows.keys():  # noqa: SIM118
        raise ValueError(
            f"{EPISODE!r} is not an episode id in these rows, but it was in earlier rows. Write your key "
            f"from the first row on, and the id moves to {(FALLBACK_GROUP, EPISODE)}. Nothing was written."
        )


def _match_stored_ids(sync: StorageSync, key: Key, ids: Tensor, example: Tensor) -> Tensor:
    """Converts `ids` to the stored column's type and shape, which the user's earlier ids may have set."""
    table = sync.view.table
    if (
        table is not None
        and (column := table.get(key, None)) is not None
        and (column.ndim, column.dtype) != (table.ndim, ids.dtype)
    ):
        ids = ids.to(column.dtype).reshape(ids.shape + column.shape[table.ndim :])
    return ids.to(example.device)
