"""Reads any TorchRL storage as numbered rows, each one transition.

A *slot* is a flat index into the storage. It holds one row, or a trajectory of `steps_per_slot` rows.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack
from torch import Tensor
from torchrl.data.replay_buffers import Storage

from omegabuffer.core.history import Ints
from omegabuffer.torchrl import compat
from omegabuffer.torchrl.schema import Key

Index = int | Tensor | tuple[Tensor, ...]
Getter = Callable[[Key], Tensor]

# Trajectories in a list may differ in length. Each is resampled to this length, or the first one's if longer.
_MIN_LIST_STEPS = 32
_EXAMPLE_SLOT_COUNT = 32


def to_matrix(value: Tensor, row_count: int) -> np.ndarray:
    """Returns a tensor as [row_count, columns] in NumPy, which has no bfloat16."""
    return (
        (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).reshape(row_count, -1)
    )


def is_accelerator(device: torch.device) -> bool:
    """Returns whether reading a tensor on `device` blocks the host."""
    return device.type != "cpu"


class StorageView:
    """Indexes a storage. It caches the layout but no values, so make a new one if the layout may change."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @property
    def table(self) -> TensorDictBase | None:
        """The TensorDict behind a tensor storage that has been written to."""
        return compat.get_table(self.storage)

    @property
    def memmap_directory(self) -> Path | None:
        table = self.table
        is_mapped = table is not None and table.is_memmap() and table.saved_path
        return Path(table.saved_path) if table is not None and is_mapped else None

    @property
    def envs_shape(self) -> torch.Size:
        """The storage's dimensions after the one along which it grows."""
        table = self.table if self.storage.ndim > 1 else None
        return torch.Size() if table is None else table.shape[1 : self.storage.ndim]

    @cached_property
    def steps_per_slot(self) -> int:
        """The number of rows in each slot. The storage must not be empty."""
        first = self._get_first_slot()
        return max(first.numel(), _MIN_LIST_STEPS if first.ndim and self.table is None else 1)

    @cached_property
    def device(self) -> torch.device:
        """The device of the rows, which `TensorStorage` may misreport. The storage must not be empty."""
        tensors = compat.get_leaves(self._get_first_slot()).values()
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def to_slots(self, index: Index) -> Ints:
        """Converts the index of a writer or a sampler to slots, keeping its shape."""
        if isinstance(index, tuple):
            index = index[0] if len(index) == 1 == self.storage.ndim else torch.stack(index, -1)
        array = index.numpy(force=True) if isinstance(index, Tensor) else np.asarray(index)
        if self.storage.ndim == 1:
            return array.astype(np.int64)
        return np.ravel_multi_index(
            tuple(np.moveaxis(array, -1, 0)), (self.storage.max_size, *self.envs_shape)
        )

    def to_index(self, slots: Ints) -> Tensor | tuple[Tensor, ...]:
        """Converts slots to a sampler's index."""
        if self.storage.ndim == 1:
            return self.to_device(slots)
        return tuple(map(self.to_device, np.unravel_index(slots, (self.storage.max_size, *self.envs_shape))))

    def to_rows(self, slots: Ints) -> Ints:
        """Returns the rows in `slots`, slot by slot."""
        steps = self.steps_per_slot
        return slots if steps == 1 else (slots[:, None] * steps + np.arange(steps)).ravel()

    def to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device, non_blocking=True)

    def to_weights(self, weights: np.ndarray) -> Tensor:
        return self.to_device(weights.astype(np.float32))

    def make_getter(self, rows: Ints, shifts: Ints | int = 0) -> Getter:
        """Returns a function that reads one key at `rows + shifts`, clipped to the storage or list item."""
        table, steps = self.table, self.steps_per_slot
        if table is None and steps > 1:
            items = [item.reshape(-1) for item in self.get_items(rows // steps)]
            lengths = np.array([len(item) for item in items])
            offsets = np.clip(rows % steps * lengths // steps + shifts, 0, lengths - 1).tolist()
            return lambda key: torch.stack(
                [item.get(key)[at] for item, at in zip(items, offsets, strict=True)]
            )
        if isinstance(shifts, np.ndarray) or shifts:
            rows = np.clip(rows + shifts, 0, len(self.storage) * steps - 1)
        if table is None:
            items = self.get_items(rows)
            return lambda key: torch.stack([item.get(key) for item in items])
        return lambda key: self.select_rows(table.get(key), rows)

    def select_rows(self, column: Tensor, rows: Ints) -> Tensor:
        """Indexes a tensor whose leading dimensions are those of `table`."""
        shape = getattr(self.table, "shape", ())
        if len(shape) == 1:
            return column.detach().index_select(0, self.to_device(rows))
        return column.detach()[tuple(map(self.to_device, np.unravel_index(rows, shape)))]

    def get_items(self, slots: Ints) -> list[TensorDictBase]:
        """Returns the contents of `slots` of a list storage."""
        distinct, inverse = np.unique(slots, return_inverse=True)
        items = [self.storage.get(slot) for slot in distinct.tolist()]
        return [items[at] for at in inverse.tolist()]

    def get_example_rows(self) -> TensorDictBase:
        """Returns rows for schema inference. In a list it takes several to show which keys are ragged."""
        if self.table is not None:
            return self._get_first_slot()
        slots = np.linspace(0, len(self.storage) - 1, _EXAMPLE_SLOT_COUNT).astype(np.int64)
        slots = np.union1d(slots, np.arange(min(len(self.storage), _EXAMPLE_SLOT_COUNT)))
        return lazy_stack([item[(0,) * item.ndim] for item in self.get_items(slots)])

    def write_ids(self, key: Key, slots: Ints, ids: Tensor) -> None:
        """Sets `key` of stored rows, adding the column if necessary. `ids` are given slot by slot."""
        storage: Any = self.storage
        if (table := self.table) is None:
            for slot, item, row_ids in zip(
                slots, self.get_items(slots), ids.view(len(slots), -1), strict=True
            ):
                storage.set(int(slot), item.copy().set(key, row_ids.view(item.shape)), set_cursor=False)
            return
        if table.get(key, None) is None:
            if self.memmap_directory and getattr(storage, "scratch_dir", None):
                table.make_memmap(key, table.shape, dtype=torch.int64)
            else:
                # The TensorDict may be the caller's, so the key goes on a shallow copy.
                table = table.copy().set(key, torch.zeros(table.shape, dtype=torch.int64, device=self.device))
            compat.set_table(storage, table)
        column = table.get(key)
        column[self.to_index(slots)] = ids.to(column).reshape(len(slots), *column.shape[storage.ndim :])

    def _get_first_slot(self) -> TensorDictBase:
        table = self.table
        return self.storage.get(0) if table is None else table[(0,) * self.storage.ndim]
