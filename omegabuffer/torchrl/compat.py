"""Every private name of TorchRL and tensordict that we use. Each has a contract test in `test_compat.py`."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection, is_tensorclass
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data.replay_buffers import (
    ConsumingSampler,
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    RoundRobinWriter,
    Sampler,
    SliceSampler,
    Storage,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
    TensorStorage,
    Writer,
)
from torchrl.data.replay_buffers.storages import _collate_id

from omegabuffer.torchrl.schema import Key

Batch = tuple[Any, dict[Any, Any]]

STATE_PARTS = ("_storage", "_sampler", "_writer", "_transforms", "_batch_size")
# The entry of a pickled buffer's attributes that holds its sampler.
SAMPLER_ATTRIBUTE = "_sampler"
_PRIORITY_TREES = ("_sum_tree", "_min_tree")


class StatelessHookSampler(Sampler):
    """A `Sampler` base class that exposes TorchRL's private `_empty` hook as `clear`."""

    @abstractmethod
    def clear(self) -> None:
        """Resets the sampler's state. Called by `ReplayBuffer.empty`."""

    def _empty(self) -> None:
        self.clear()


class BufferBase(TensorDictReplayBuffer):
    """A `TensorDictReplayBuffer` that exposes the internals that we need under our own names."""

    # Whether the writer's `mark_update` callback reports this buffer's own write.
    _is_storing = False

    def _after_init(self) -> None:
        """Called once the storage, sampler and writer exist."""
        raise NotImplementedError

    def _sample_batch(self, batch_size: int) -> Batch:
        """Returns the rows and the info of one batch. Prefetching threads call it too."""
        raise NotImplementedError

    def _ensure_init(self) -> None:
        if not self._initialized:
            self._init()

    def _sample_stock_batch(self, batch_size: int) -> Batch:
        return super()._sample(batch_size)

    @property
    def _thread_lock(self) -> AbstractContextManager[Any]:
        return self._replay_lock

    @property
    def _process_lock(self) -> AbstractContextManager[Any]:
        """Not reentrant. It locks nothing unless the buffer is shared."""
        return self._write_lock

    @property
    def _generator(self) -> torch.Generator | None:
        return self._rng

    @property
    def _active_sampler(self) -> Any:
        """The sampler that TorchRL calls, also from an ensemble."""
        return self._sampler

    @_active_sampler.setter
    def _active_sampler(self, sampler: Any) -> None:
        self._sampler = sampler

    @property
    def _active_transform(self) -> Any:
        return self._transform if len(self._transform) else None

    @property
    def _has_plain_storage(self) -> bool:
        storage = self._storage
        is_flat = type(storage) in (LazyTensorStorage, TensorStorage) and storage.ndim == 1
        return is_flat and type(storage._storage) is TensorDict and not self._writer.tracks_generations

    @property
    def _has_plain_batches(self) -> bool:
        """Whether a batch is only the sampled rows of a plain storage, so that `gather_rows` may read it."""
        has_extras = self._sample_unit or self._pin_memory or self._prefetch or len(self._transform)
        return not has_extras and self._collate_fn is _collate_id and self._has_plain_storage

    def _sample_without_info(self, batch_size: int | None, **options: Any) -> Any:
        """Skips TorchRL's slow copy of the info into the rows."""
        return ReplayBuffer.sample(self, batch_size, **options)

    def _allows_column_writes(self, rows: Any, is_one_slot: bool) -> bool:
        """Returns whether `_store_columns` is equivalent to `_store_rows` for these rows."""
        storage, sampler = self._storage, self._sampler
        if type(self._writer) is not TensorDictRoundRobinWriter or not self._has_plain_storage:
            return False
        if (
            storage._compilable
            or hasattr(storage, "_slot_generations")
            or isinstance(sampler, ConsumingSampler)
        ):
            return False
        slot_shape = rows.shape if is_one_slot else rows.shape[1:]
        if slot_shape != storage._storage.shape[1:] or rows.get(self.priority_key, None) is not None:
            return False
        return not isinstance(sampler, PrioritizedSampler) if is_one_slot else len(rows) <= storage.max_size

    def _store_columns(self, columns: list[tuple[Tensor, Tensor]], slot_count: int | None) -> Any:
        """Copies each source to its destination column at the cursor, without reading from their device.

        Returns the index on the host. A `slot_count` of None writes one slot, as `add` does.
        """
        storage, writer, count = self._storage, self._writer, slot_count or 1
        with self._write_lock:
            start, capacity = writer._cursor, storage.max_size
            index_column = storage._storage.get("index")
            if slot_count is None:
                index: Any = start
                for destination, source in columns:
                    destination[start] = source
                index_column[start].fill_(start)
            else:
                index = torch.arange(start, start + count, device="cpu")
                head_count = min(count, capacity - start)
                index = index % capacity if head_count < count else index
                device_index = index.to(index_column.device, non_blocking=True)
                columns = [*columns, (index_column, device_index.view(-1, *[1] * (index_column.ndim - 1)))]
                for destination, source in columns:
                    if head_count < count:
                        # The source may be a view of the slots that are about to be overwritten.
                        source, tail = source.clone().split([head_count, count - head_count])
                        destination[: count - head_count] = tail
                    destination[start : start + head_count] = source
            writer._cursor, writer._write_count = (start + count) % capacity, writer._write_count + count
            storage._len = min(storage._len + count, capacity)
            storage._set_last_cursor((start + count - 1) % capacity)
            storage._last_cursor = index
            storage._bump_mutation_revision()
            for buffer in storage._attached_entities:
                (ReplayBuffer.mark_update if buffer is self else type(buffer).mark_update)(buffer, index)
            (self._sampler.add if slot_count is None else self._sampler.extend)(index)
        self._notify_replay_state_change()
        return index

    def _store_rows(self, rows: TensorDictBase, is_one_slot: bool, update_priority: bool) -> Any:
        """Runs what follows the transform in `add` or `extend`. A failure restores the cursor and length."""
        storage, writer = self._storage, self._writer
        can_restore = isinstance(writer, RoundRobinWriter) and isinstance(storage, TensorStorage)
        counters = (writer._cursor, writer._write_count, storage._len) if can_restore else None
        self._is_storing = True
        try:
            index = self._add(rows) if is_one_slot else self._extend(rows)
        except BaseException:
            if counters and not self.shared:
                writer._cursor, writer._write_count, storage._len = counters
            raise
        finally:
            del self._is_storing
        if is_one_slot and index is not None:
            self._set_index_in_td(rows, index)
            self.update_tensordict_priority(rows)
        elif (
            not is_one_slot
            and update_priority
            and (priority := rows.get(self.priority_key, None)) is not None
        ):
            self.update_priority(index, priority)
        return index

    @contextmanager
    def _pause(self, sampler: Sampler) -> Iterator[None]:
        """Waits for prefetching and pending updates, blocks other threads, and activates `sampler`."""
        with self._futures_lock:
            self.synchronize()
            with self._replay_lock:
                previous = self._sampler
                try:
                    self._sampler = sampler
                    yield
                finally:
                    self._sampler = previous

    def _init(self) -> None:
        if not self.initialized:
            super()._init()
            self._after_init()

    def _sample(self, batch_size: int) -> Batch:
        return self._sample_batch(batch_size)

    # TorchRL pickles prefetched batches, and unpickling can run code. They are sampled again instead.
    def _dump_prefetch_state(self, path: Path, prefetch_state: dict[str, Any]) -> None:
        return None

    def _load_prefetch_state(self, path: Path) -> None:
        return None


def get_saved_columns(state: dict[str, Any]) -> Any:
    """Returns the storage's part of a buffer's state dict: its columns by key, or its list of rows."""
    return state["_storage"]["_storage"]


def drop_unavailable_generator(state: dict[str, Any]) -> dict[str, Any]:
    """Removes the state of a GPU generator if this machine has no GPU."""
    on_gpu = (state.get("_rng") or (None, "cpu"))[1] != "cpu"
    return {**state, "_rng": None} if on_gpu and not torch.accelerator.is_available() else state


def get_table(storage: Storage) -> Any:
    """Returns the one TensorDict behind a tensor storage that has been written to."""
    if not isinstance(storage, TensorStorage):
        return None
    if not storage.initialized and len(storage):
        storage.get(0)  # Attaches to the memory that another process allocated.
    return storage._storage


def set_table(storage: TensorStorage, table: TensorDictBase) -> None:
    storage._storage, storage._storage_keys = table, None


def get_oldest_index(storage: Storage, writer: Writer) -> int:
    """Returns the index of a round-robin storage's oldest row along its first dimension."""
    if not storage._is_full:
        return 0
    newest = storage._last_cursor_index
    return getattr(writer, "_cursor", 0) or (0 if newest is None else int(newest) + 1)


def get_write_count(writer: Writer) -> int:
    """Returns how many writes a round-robin writer has made, in all processes; 0 for other writers."""
    return writer._write_count if isinstance(writer, RoundRobinWriter) else 0


def get_cursor(writer: RoundRobinWriter) -> int:
    return writer._cursor


def move_attachment(buffer: ReplayBuffer, previous: Storage, storage: Storage) -> None:
    """Points the buffer's callbacks and its writer at `storage`, which `set_storage` does not do."""
    if buffer in previous._attached_entities:
        previous._attached_entities.remove(buffer)
    storage.attach(buffer)
    buffer.writer.register_storage(storage)
    buffer.writer._empty(empty_write_count=False)


def apply_inverse(transform: Any, rows: TensorDictBase) -> TensorDictBase | None:
    with _set_dispatch_td_nn_modules(True):
        return transform.inv(rows)


def get_plain_leaves(rows: Any, prefix: Key = ()) -> dict[Key, Tensor] | None:
    """Returns the tensors by their full keys, or None unless `rows` is only TensorDicts of dense tensors."""
    if type(rows) is not TensorDict:
        return None
    leaves = {}
    for name, value in rows._tensordict.items():
        if isinstance(value, Tensor) and not value.is_nested:
            leaves[*prefix, name] = value
        elif (group := get_plain_leaves(value, (*prefix, name))) is not None:
            leaves |= group
        else:
            return None
    return leaves


def get_leaves(rows: Any, prefix: Key = ()) -> dict[Key, Tensor]:
    """Returns the tensors of a TensorDict or tensorclass by their full keys, without the ragged ones."""
    rows = rows._tensordict if is_tensorclass(rows) else rows
    leaves = {}
    for name in rows.keys():  # noqa: SIM118
        if isinstance(rows, LazyStackedTensorDict) and -1 in rows.get_item_shape(name):
            continue
        value = rows.get(name)
        if isinstance(value, Tensor) and not value.is_nested:
            leaves[*prefix, name] = value
        elif is_tensor_collection(value) and not is_non_tensor(value):
            leaves |= get_leaves(value, (*prefix, name))
    return leaves


def gather_rows(table: Any, index: Tensor) -> TensorDictBase:
    """Returns `table[index]` in half the time."""
    if type(table) is not TensorDict or table._has_names():
        return table[index]
    columns: dict[Any, Any] = {
        key: value.index_select(0, index)
        if isinstance(value, Tensor) and not value.is_nested
        else gather_rows(value, index)
        for key, value in table._tensordict.items()
    }
    return TensorDict._new_unsafe(columns, torch.Size([len(index), *table.shape[1:]]), device=table.device)


def set_columns(rows: Any, columns: dict[Any, Tensor]) -> None:
    """Sets tensors that are known to have one entry for each row, on the rows' device, without checks."""
    for key, value in columns.items():
        if isinstance(key, str):
            rows._tensordict[key] = value
        else:
            rows.set(key, value)


def get_generator(sampler: Sampler) -> torch.Generator | None:
    return sampler._rng


def get_priorities(sampler: PrioritizedSampler, slots: Tensor) -> Tensor:
    """Returns p^α for these slots."""
    return torch.as_tensor(sampler._sum_tree[slots.to(sampler.device)])


def get_priority_sum_and_min(sampler: PrioritizedSampler, size: int) -> tuple[float, float]:
    """Returns the sum and the minimum of p^α over the first `size` slots."""
    ends = (0, size) if sampler.device.type == "cpu" else torch.tensor([0, size], device=sampler.device)
    return float(sampler._sum_tree.query(*ends)), float(sampler._min_tree.query(*ends))


def get_prioritized_state(sampler: PrioritizedSampler) -> dict[str, Any]:
    """Returns `PrioritizedSampler.state_dict(sampler)`, with a "priorities" tensor in place of the trees."""
    state = PrioritizedSampler.state_dict(sampler)
    leaves = torch.as_tensor(sampler._sum_tree[torch.arange(sampler._max_capacity)])
    scalars = {name: value for name, value in state.items() if name not in _PRIORITY_TREES}
    return scalars | {"priorities": leaves[leaves > 0]}


def load_prioritized_state(
    sampler: PrioritizedSampler, state: dict[str, Any], load: Callable[[dict[str, Any]], None]
) -> None:
    """Loads a result of `get_prioritized_state`. `load` is the base class's bound `load_state_dict`."""
    trees = {name: getattr(sampler, name) for name in _PRIORITY_TREES}
    for tree in trees.values():
        tree[torch.arange(len(state["priorities"]))] = state["priorities"]
    load(state | trees)


def get_slice_shape(sampler: SliceSampler, batch_size: int) -> tuple[int, int]:
    """Returns the length and the number of the slices in a batch."""
    return sampler._adjusted_batch_size(batch_size * (sampler._batch_size_multiplier or 1))


def get_contiguous_trajectories(sampler: SliceSampler, storage: Storage) -> tuple[Tensor, Tensor]:
    """Returns each trajectory's first index, [trajectories, storage.ndim], and its length."""
    starts, _, lengths = sampler._get_stop_and_length(storage)
    return starts, lengths


def get_fragmented_trajectories(
    sampler: SliceSampler, storage: Storage, batch_size: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Returns the slots in trajectory order, and each trajectory's offset and length; None if none fits."""
    return sampler._fragmented_index.runs() if sampler.can_sample(storage, batch_size) else None


def count_queued_slices(sampler: SliceSampler) -> int:
    """Returns how many new slices a `StreamingSliceSampler` has yet to return."""
    return len(sampler._queued_slices)


def finalize_slices(
    sampler: SliceSampler,
    storage: Storage,
    index: Tensor,
    lengths: int | Tensor,
    count: int,
    mask: Tensor | None,
) -> Batch:
    """Lays slices out and flags their ends as the sampler would.

    Args:
        sampler: The user's.
        storage: The buffer's.
        index: [rows, storage.ndim], slice after slice.
        lengths: The length of all slices, or of each.
        count: How many slices there are.
        mask: [count, padded length], False in padding; None if slices are not padded.
    """
    return sampler._finalize_index(
        index=index,
        num_slices=count,
        seq_length=lengths,
        target_seq_length=None if mask is None else mask.shape[1],
        mask_flat=None if mask is None else mask.flatten(),
        storage=storage,
    )


class PlainMean:
    """Replaces a loss's reduction, so that weights give mean(w·l) and not sum(w·l) / sum(w)."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss

    def install(self) -> None:
        self.loss._reduce_loss = self

    def __call__(self, terms: Tensor, *args: Any, weights: Tensor | None = None, **kwargs: Any) -> Tensor:
        if weights is not None:
            if weights.shape != terms.shape:
                weights = self.loss._expand_loss_mask(weights, terms)
            terms = terms * weights
        return type(self.loss)._reduce_loss(self.loss, terms, *args, **kwargs)
