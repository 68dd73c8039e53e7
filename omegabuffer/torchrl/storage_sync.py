"""Keeps the core's index equal to the storage's slots, whichever buffer or process wrote them."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data.replay_buffers import Storage, Writer

from omegabuffer.core import Reweighter, Rows
from omegabuffer.core.history import MAX_ROW_COUNT, ROWS_PER_ADD, Ints
from omegabuffer.core.sampling import Uniform
from omegabuffer.estimators import Estimator
from omegabuffer.interrupts import DeferredSignals
from omegabuffer.torchrl import compat
from omegabuffer.torchrl.episode_ids import PADDING, EpisodeCounter, Lock
from omegabuffer.torchrl.episode_numbering import number_stored_rows
from omegabuffer.torchrl.inference import infer_schema, validate_outcomes
from omegabuffer.torchrl.row_reader import read_times, read_transitions, sort_by_timestamp
from omegabuffer.torchrl.schema import Key, Markers, Schema, Tensors, format_keys
from omegabuffer.torchrl.storage_view import Index, StorageView, is_accelerator
from omegabuffer.torchrl.version_2 import has_version_2_features
from omegabuffer.weights import Floats

# "write": one numbered write. "found": any number of those. "external": one write of another buffer.
# "deferred": one write on an accelerator. The last two have yet to be numbered.
Source = Literal["write", "found", "external", "deferred"]

# An accelerator is read after this many writes, or once this fraction of its rows is pending.
_MAX_DEFERRED_WRITES = 16
_MAX_DEFERRED_FRACTION = 1 / 32


class PendingWrite(NamedTuple):
    """Slots that are not in the core's index yet.

    Attributes:
        slots: In write order. -1 is a row that the writer rejected.
        source: How they were written.
        steps: The steps of each environment if they are parallel, else 0.
    """

    slots: Ints
    source: Source
    steps: int = 0


class StorageSync:
    """Owns a storage's schema, episode counter and `Reweighter`.

    A shared buffer has a copy in each process. A copy that has never been read only numbers and writes rows.
    One that is read finds those rows behind the writer's shared cursor, so it alone trains its estimator.
    """

    def __init__(
        self,
        storage: Storage,
        writer: Writer,
        estimator: Estimator,
        feature_keys: Sequence[Key] | None,
        time_key: Key | None,
        seed: int,
    ) -> None:
        self.view, self.writer = StorageView(storage), writer
        self.feature_keys, self.time_key = feature_keys, time_key
        self.counter = EpisodeCounter()
        self.reweighter = Reweighter(1, self._read_rows, estimator=estimator, seed=seed)
        self.pending_row_count = 0
        self._pending: list[PendingWrite] = []
        self._schema: Schema | None = None
        self._input_schema: Schema | None = None
        self._write_count = self._size = 0
        self._has_unnumbered_writes = False
        self.is_shared, self._reader_pid = False, 0
        # A load may end before the storage or the writer is restored, so `poll` completes it.
        self._incomplete_load: Literal["stateless", "version_2"] | None = None

    @property
    def schema(self) -> Schema:
        """The schema of the first rows. The storage must not be empty."""
        if self._schema is None:
            self._schema = self._infer_schema(self.view.get_example_rows())
        return self._schema

    @property
    def is_uniform(self) -> bool:
        """Whether every stored row is indexed and has the same weight."""
        reweighter = self.reweighter
        return reweighter.is_uniform and len(reweighter) == self._size * self.view.steps_per_slot

    @property
    def is_flush_due(self) -> bool:
        """Whether enough rows are pending to be worth indexing now."""
        if not is_accelerator(self.view.device):
            return self.pending_row_count >= self.reweighter.rows_per_add
        if self.pending_row_count < ROWS_PER_ADD:
            return False
        max_row_count = _MAX_DEFERRED_FRACTION * len(self.reweighter)
        return len(self._pending) >= _MAX_DEFERRED_WRITES or self.pending_row_count >= max_row_count

    @property
    def tracks_writes(self) -> bool:
        return not self.is_shared or self._reader_pid == os.getpid()

    def set_shared(self, is_shared: bool, counters: Tensor | None = None) -> None:
        """Sets whether other processes may write. `counters` is another process's `counter.shared`."""
        self.is_shared = is_shared
        if is_shared:
            self.counter.shared = self.counter.shared.share_memory_() if counters is None else counters

    def set_writer(self, writer: Writer) -> None:
        self.writer, self._write_count = writer, compat.get_write_count(writer)

    # Before a write

    def validate_rows(self, rows: TensorDictBase, tensors: Tensors, *, check_values: bool) -> Schema:
        """Raises if `rows` do not fit the schema, and returns it. The first rows that pass define it."""
        if self._schema is None and not len(self.view.storage):
            validate_outcomes(schema := self._infer_schema(rows))
        else:
            schema = self.schema
        schema.validate_shapes(tensors, rows.ndim, all_keys=self.view.table is not None)
        if check_values and (invalid := schema.find_invalid_rows(tensors, rows.shape)):
            raise ValueError(
                f"{format_keys(*invalid)} holds NaN or infinite values. Drop or replace those rows, "
                "or leave the key out of feature_keys. Nothing was written."
            )
        self._schema = schema
        return schema

    def infer_input_schema(self, rows: TensorDictBase) -> Schema:
        """Returns the schema of the first rows before the transform, which only delimits their episodes."""
        self._input_schema = self._input_schema or infer_schema(rows, None, self.time_key)
        return self._input_schema

    # After a write

    def record_write(self, index: Index, source: Source, steps: int = 0) -> None:
        """Queues the slots that a writer in this process returned."""
        view, write_count = self.view, compat.get_write_count(self.writer)
        slots, size = view.to_slots(index).reshape(-1), len(view.storage)
        if self.is_shared and (write_count - self._write_count) * view.envs_shape.numel() > len(slots):
            return  # Another process has written too, so `poll` must find these rows by the cursor.
        if size < self._size:
            self._clear_index()
        self._queue_write(PendingWrite(slots, source, steps))
        self._write_count, self._size = write_count, size
        if is_accelerator(view.device) and len(self.reweighter) + self.pending_row_count > size:
            # Samples do not wait for a flush there, and must not get these slots with their old weights.
            self.reweighter.remove(view.to_rows(slots[slots >= 0]))

    def poll(self) -> None:
        """Queues the writes that no callback reported. The caller holds the buffer's process lock."""
        write_count, size = compat.get_write_count(self.writer), len(self.view.storage)
        if (write_count, size) == (self._write_count, self._size) and not self._incomplete_load:
            return
        with DeferredSignals():
            if self._incomplete_load == "stateless":
                self.rebuild(overwrite_ids=None)
                return
            if self._incomplete_load and size and not has_version_2_features(self.schema, self.feature_keys):
                self._queue_all_slots()
            self._incomplete_load = None
            if write_count < self._write_count or size < self._size:
                self._clear_index()
                self._write_count = self._size = 0
            num_envs = self.view.envs_shape.numel()
            if slot_count := min((write_count - self._write_count) * num_envs, size):
                slots = (compat.get_cursor(self.writer) * num_envs + np.arange(-slot_count, 0)) % size
                self._queue_write(PendingWrite(slots, "found"))
            elif size > self._size:
                self._queue_write(PendingWrite(np.arange(self._size, size), "external"))
            self._write_count, self._size = write_count, size

    def prepare_read(self, lock: Lock | None = None, *, allow_pending: bool = False) -> None:
        """Polls under `lock`, and flushes. With `allow_pending`, an accelerator is read only when due."""
        self._reader_pid = os.getpid()
        with lock or nullcontext():
            self.poll()
        is_deferrable = allow_pending and len(self.reweighter) and is_accelerator(self.view.device)
        if not is_deferrable or self.is_flush_due:
            self.flush()

    def flush(self) -> None:
        """Adds the pending writes to the core, which trains the estimator."""
        if not self._pending:
            return
        with DeferredSignals():
            self.number_pending_writes()
            writes, self._pending, self.pending_row_count = self._pending, [], 0
            try:
                self._add_to_core(writes)
            except BaseException:
                # The core may be half updated, so it is rebuilt from the storage at the next flush.
                self._queue_all_slots()
                raise

    def number_pending_writes(self) -> None:
        """Writes the episode ids of external and deferred writes, and validates the deferred ones."""
        if not self._has_unnumbered_writes:
            return
        with DeferredSignals():
            deferred = [write.slots for write in self._pending if write.source == "deferred"]
            for position, (slots, source, _) in enumerate(self._pending):
                if source in ("external", "deferred"):
                    # A tensor storage keeps a slot's old id if another buffer writes a row without one.
                    is_stale = self.counter.has_assigned_all_ids and self.view.table is not None
                    overwrite = is_stale or source == "deferred"
                    steps = number_stored_rows(
                        self.counter, self.schema, self.view, slots[slots >= 0], overwrite=overwrite
                    )
                    self._pending[position] = PendingWrite(slots, "write", steps)
            self._has_unnumbered_writes = False
            if deferred:
                self._reject_invalid_rows(np.concatenate(deferred))

    def rebuild(
        self, storage: Storage | None = None, slots: Ints | None = None, *, overwrite_ids: bool | None = False
    ) -> None:
        """Infers the schema, numbers the episodes and trains a reset estimator on the stored rows.

        Args:
            storage: Replaces the current storage.
            slots: The stored slots, oldest first, if the writer's cursor does not give their order.
            overwrite_ids: Whether to replace stored episode ids. If None, only ids that we assigned.
        """
        self.view, self._schema = StorageView(self.view.storage if storage is None else storage), None
        self._incomplete_load = self._input_schema = None
        overwrite = self.counter.has_assigned_all_ids if overwrite_ids is None else overwrite_ids
        self.counter.reset()
        self._queue_all_slots(slots)
        for write in self._pending:
            number_stored_rows(self.counter, self.schema, self.view, write.slots, overwrite=overwrite)
        self.flush()

    # Reading

    def compute_omega(self, slots: Ints) -> Floats:
        """Returns ω for `slots`. That of a trajectory is the mean of its rows'."""
        omega = self.reweighter.omega(self.view.to_rows(slots.reshape(-1)))
        steps = self.view.steps_per_slot
        return (omega if steps == 1 else omega.reshape(-1, steps).mean(1)).reshape(slots.shape)

    def sample_slots(self, count: int, uniform: Uniform) -> tuple[Ints, Floats]:
        """Samples slots in proportion to ω, and returns them with their ω."""
        rows, omega = self.reweighter.draw(count, uniform)
        steps = self.view.steps_per_slot
        return (rows, omega) if steps == 1 else (rows // steps, self.compute_omega(rows // steps))

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        self.number_pending_writes()
        schema = self.schema._asdict() | {"markers": tuple(self.schema.markers)} if self._size else None
        return {
            "reweighter": self.reweighter.state_dict(),
            "counter": self.counter.state_dict(),
            "arrivals": [[torch.from_numpy(slots.copy()), *rest] for slots, *rest in self._pending],
            "seen": [self._write_count, self._size],
            "schema": schema,
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Restores `state_dict()` without reading the storage. With None, the next `poll` rebuilds."""
        self.view, self._schema = StorageView(self.view.storage), None
        if state is None:
            self._incomplete_load = "stateless"
            return
        self.reweighter.restore(state["reweighter"])
        self.counter.load_state_dict(state["counter"])
        self._has_unnumbered_writes = False
        self._pending = [PendingWrite(slots.numpy(force=True), *rest) for slots, *rest in state["arrivals"]]
        self.pending_row_count = sum(len(write.slots) for write in self._pending)
        self._write_count, self._size = state["seen"]
        self._incomplete_load = None if "schema" in state else "version_2"
        if (schema := state.get("schema")) and self.feature_keys is None:
            self._schema = Schema(
                **schema | {"markers": Markers(*schema["markers"]), "time_key": self.time_key}
            )

    def _infer_schema(self, rows: TensorDictBase) -> Schema:
        has_own_ids = self.counter.has_assigned_all_ids
        return infer_schema(rows, self.feature_keys, self.time_key, has_own_ids=has_own_ids)

    def _queue_write(self, write: PendingWrite) -> None:
        self._pending.append(write)
        self.pending_row_count += len(write.slots) * self.view.steps_per_slot
        self._has_unnumbered_writes |= write.source in ("external", "deferred")

    def _clear_index(self) -> None:
        self.reweighter.reset()
        self._pending, self.pending_row_count = [], 0

    def _queue_all_slots(self, slots: Ints | None = None) -> None:
        storage = self.view.storage
        self._clear_index()
        self._write_count, self._size = compat.get_write_count(self.writer), len(storage)
        if self._size:
            oldest = compat.get_oldest_index(storage, self.writer) * self.view.envs_shape.numel()
            slots = np.roll(np.arange(self._size), -oldest) if slots is None else slots
            self._queue_write(PendingWrite(slots, "found"))

    def _reject_invalid_rows(self, slots: Ints) -> None:
        """Marks stored rows with NaN or infinity as padding, and raises if there are any."""
        schema, get = self.schema, self.view.make_getter(slots)
        columns = compat.get_leaves(self.view.table)
        keys = [
            key for key in (*schema.feature_keys, schema.time_key) if key and columns[key].is_floating_point()
        ]
        tensors = {key: get(key) for key in (*keys, *schema.markers.keys)}
        if invalid := schema.find_invalid_rows(tensors, [len(slots)]):
            slots = slots[torch.stack(list(invalid.values())).any(0).numpy(force=True)]
            self.view.write_ids(schema.episode_key, slots, torch.full((len(slots),), PADDING))
            raise ValueError(
                f"{format_keys(*invalid)} holds NaN or infinite values in {len(slots)} recent rows, from "
                f"index {slots[0]}. They now have episode {PADDING} and no weight. All other rows are kept."
            )

    def _add_to_core(self, writes: list[PendingWrite]) -> None:
        view, reweighter = self.view, self.reweighter
        if not reweighter.history.rows_seen:
            # A storage's capacity is final only after its first write.
            reweighter.reset(min(view.storage.max_size * view.steps_per_slot, MAX_ROW_COUNT))
        parts = [self._order_by_step(write) for write in writes]
        if not len(rows := np.concatenate(parts)):
            return
        times, valid_mask = read_times(view, self.schema, rows, has_user_ids=self.counter.has_user_ids)
        if not valid_mask.all():
            reweighter.remove(rows[~valid_mask])
            rows, times = rows[valid_mask], times[valid_mask]
        if self.time_key is None:
            reweighter.add(rows, episode=times, num_envs=self.counter.num_envs)
            return
        # Timestamps order the rows within each write, unless those are steps of parallel environments.
        edges = np.append(0, valid_mask.cumsum())[np.cumsum([0, *map(len, parts)])]
        for write, start, end in zip(writes, edges[:-1], edges[1:], strict=True):
            if end - start > 1 and not write.steps:
                order, times[start:end] = sort_by_timestamp(
                    times[start:end], is_one_write=write.source != "found"
                )
                rows[start:end] = rows[start:end][order]
        reweighter.add(rows, time=times, num_envs=self.counter.num_envs)

    def _order_by_step(self, write: PendingWrite) -> Ints:
        """Returns a write's rows step by step, and within a step from environment 0 to n - 1."""
        rows = self.view.to_rows(write.slots)
        if write.steps > 1 and self.view.storage.ndim == 1 and not len(rows) % write.steps:
            rows = rows.reshape(-1, write.steps).T.ravel()
        return rows[rows >= 0]

    def _read_rows(self, rows: Ints) -> Rows:
        return read_transitions(self.view, self.schema, rows, self.counter.num_envs)
