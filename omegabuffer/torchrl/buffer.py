"""The replay buffer. It routes TorchRL's calls to the modules for writes, sampling and checkpoints."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data.replay_buffers import Sampler, Storage, Writer

from omegabuffer.core.estimator import validate_estimator
from omegabuffer.core.versions import deserialize_state, serialize_state
from omegabuffer.estimators import Estimator, PaperEstimator, PredictiveEstimator
from omegabuffer.interrupts import DeferredSignals
from omegabuffer.torchrl import checkpoint, compat
from omegabuffer.torchrl.batches import find_weight_keys, gather_batch, move_weights, resolve_key_conflicts
from omegabuffer.torchrl.checkpoint_validation import has_column, validate_checkpoint
from omegabuffer.torchrl.inference import validate_outcomes
from omegabuffer.torchrl.samplers import (
    add_weights,
    derive_sampler,
    get_base_sampler,
    has_flat_output,
    sample_weighted,
)
from omegabuffer.torchrl.schema import EPISODE, to_key, to_nested_key
from omegabuffer.torchrl.state import STATE_KEY, export_state, restore_state
from omegabuffer.torchrl.storage_sync import StorageSync
from omegabuffer.torchrl.storage_view import Index
from omegabuffer.torchrl.writes import prepare_write
from omegabuffer.weights import Floats

_PRESETS: dict[str, type[Estimator]] = {"default": PredictiveEstimator, "paper": PaperEstimator}
_MAX_EXTERNAL_ROW_COUNT = 16_384


class TimeWeightedReplayBuffer(compat.BufferBase):
    """A `TensorDictReplayBuffer` that weights each row by its likelihood under the current conditions.

    It trains its estimator as rows arrive. A sampled batch has three more keys: `episode`, the episode id;
    `omega`, the row's weight; and `priority_weight`, the factor that the loss must still apply. ω weights the
    sampling distribution, that of a prioritized or slice sampler too. With other samplers it multiplies
    `priority_weight`.

    Args:
        feature_keys: The keys that the estimator reads. By default, the observations, actions and rewards.
        time_key: The key of your own timestamps, any real numbers. They order the rows within one write, and
            label the diagnostics.
        estimator: An estimator with other settings than the preset's.
        preset: "default", or "paper" for the method as published: uniform sampling, and ω clipped at 1.
        **kwargs: Every argument of `TensorDictReplayBuffer`.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.data import LazyTensorStorage
        >>> buffer = TimeWeightedReplayBuffer(storage=LazyTensorStorage(1000), batch_size=4)
        >>> outcome = {"observation": torch.randn(10, 3), "reward": torch.randn(10, 1)}
        >>> _ = buffer.extend(TensorDict(observation=torch.randn(10, 3), next=outcome, batch_size=10))
        >>> buffer.sample()["omega"]
        tensor([1., 1., 1., 1.])
        >>> buffer.get_feature_keys()["outcomes"]
        [('next', 'reward'), ('next', 'observation')]
    """

    def __init__(
        self,
        *,
        feature_keys: Sequence[NestedKey] | None = None,
        time_key: NestedKey | None = None,
        estimator: Estimator | None = None,
        preset: Literal["default", "paper"] = "default",
        delayed_init: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if preset not in _PRESETS:
            raise ValueError(f"preset must be 'default' or 'paper', not {preset!r}.")
        self.estimator = _PRESETS[preset]() if estimator is None else validate_estimator(estimator)
        if preset == "paper" and not isinstance(self.estimator, PaperEstimator):
            raise ValueError("preset='paper' needs a PaperEstimator. Leave out either preset or estimator.")
        if isinstance(feature_keys, str):
            feature_keys = [feature_keys]
        if feature_keys is not None and not len(feature_keys):
            raise ValueError("feature_keys is empty. Name at least one key, or leave it out to infer them.")
        self.feature_keys = None if feature_keys is None else [to_key(key) for key in feature_keys]
        self.time_key = None if time_key is None else to_key(time_key)
        self._sync: StorageSync
        super().__init__(delayed_init=delayed_init, **kwargs)

    # Writing

    @torch.compiler.disable
    def add(self, data: TensorDictBase) -> int:
        """Writes one row, one trajectory, or one step of several environments."""
        return self._write_rows(data, is_one_slot=True, update_priority=True)

    @torch.compiler.disable
    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> Tensor:
        """Writes rows. Ctrl-C and other signals take effect after the write is complete."""
        return self._write_rows(tensordicts, is_one_slot=False, update_priority=update_priority is not False)

    def __setitem__(self, index: Any, value: Any) -> None:
        """Replaces rows. They keep their position in write order and, unless they have one, their episode."""
        if not isinstance(value, TensorDictBase) or not len(self.storage):
            super().__setitem__(index, value)
            return
        with DeferredSignals(), self._thread_lock:
            view, key = self._prepare_read().view, self._sync.schema.episode_key
            # A tensor storage keeps the keys that `value` lacks, but a list replaces whole items.
            is_list = view.table is None and not isinstance(index, str | tuple)
            slots = np.atleast_1d(np.arange(len(self.storage))[index]) if is_list else np.zeros(0, np.int64)
            ids = [item.get(key).flatten()[0] for item in view.get_items(slots)]
            super().__setitem__(index, value.exclude(*find_weight_keys(value)).copy())
            for slot, item, episode_id in zip(slots, view.get_items(slots), ids, strict=True):
                if item.get(key, None) is None:
                    view.write_ids(key, np.array([slot]), episode_id.repeat(item.numel()))

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes all rows, and resets the episode ids and the estimator."""
        with DeferredSignals(), self._thread_lock:
            super().empty(empty_write_count=empty_write_count)
            self._sync.rebuild()

    @torch.compiler.disable
    def mark_update(self, index: Any) -> None:
        """Records a write by another buffer on the same storage."""
        super().mark_update(index)
        with DeferredSignals(), self._thread_lock:
            if self._is_storing:
                return
            self._sync.record_write(index, "external")
            # That buffer may write indefinitely while this one is idle, so the queue is bounded.
            if self._sync.pending_row_count > _MAX_EXTERNAL_ROW_COUNT:
                self._sync.flush()

    # Reading

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        **options: Any,
    ) -> Any:
        """Returns a batch, as `TensorDictReplayBuffer.sample` does."""
        if not return_info and include_info is None and self._uses_fast_gather:
            return self._sample_without_info(batch_size, **options)
        result = super().sample(batch_size, return_info, include_info, **options)
        batch = result[0] if return_info else result
        if (device := self._sync.view.device).type != "cpu":
            move_weights(batch, device)
        key = to_nested_key(self._sync.schema.episode_key)
        if return_info and isinstance(batch, TensorDictBase) and key in batch.keys(True):
            # Callers such as `OfflineToOnlineReplayBuffer` find the keys that a buffer added in the info.
            result[1][key] = batch.get(key)
        return result

    def __getitem__(self, index: Any) -> Any:
        self._ensure_init()
        with self._thread_lock:
            self._sync.number_pending_writes()
        return super().__getitem__(index)

    def omega(self, index: Index | None = None) -> Tensor:
        """Returns the current ω of the rows at `index`, or of all stored rows in the storage's order."""
        with self._thread_lock:
            sync = self._prepare_read()
            if not len(self.storage):
                return torch.zeros(0)
            slots = np.arange(len(self.storage)) if index is None else sync.view.to_slots(index).reshape(-1)
            return sync.view.to_weights(sync.compute_omega(slots))

    def diagnostics(self) -> dict[str, Any]:
        """Returns `Reweighter.diagnostics()` for the stored rows."""
        with self._thread_lock:
            return self._prepare_read().reweighter.diagnostics()

    def resemblance(self, size: int = 200) -> tuple[Floats, Floats]:
        """Returns up to `size` stored times, and their pairwise similarity in [0, 1]."""
        with self._thread_lock:
            return self._prepare_read().reweighter.resemblance(size)

    def get_feature_keys(self) -> dict[str, list[NestedKey]]:
        """Returns the role of each stored tensor.

        Returns:
            `inputs` and `outcomes`, which the estimator reads; `actions`, which are among the inputs;
            `next_from_following_row`, the inputs whose next value is read from the episode's following row;
            `episode_markers`; and `ignored`.
        """
        with self._thread_lock:
            if not len(self.storage):
                raise RuntimeError("The keys are inferred from the first rows. Call extend() or add() first.")
            return self._sync.schema.describe_keys()

    # Replacing components

    @property
    def sampler(self) -> Sampler:
        self._ensure_init()
        return get_base_sampler(self._active_sampler)

    def set_sampler(self, sampler: Sampler) -> Sampler:
        self._ensure_init()
        return get_base_sampler(super().set_sampler(derive_sampler(sampler, self._sync, self)))

    def set_writer(self, writer: Writer) -> Writer:
        previous = super().set_writer(writer)
        self._sync.set_writer(writer)
        return previous

    def set_storage(self, storage: Storage, collate_fn: Callable[..., Any] | None = None) -> Storage:
        previous = super().set_storage(storage, collate_fn)
        compat.move_attachment(self, previous, storage)
        self._sync.rebuild(storage)
        return previous

    def share(self, shared: bool = True) -> "TimeWeightedReplayBuffer":
        super().share(shared)
        if self.initialized:
            self._sync.set_shared(shared)
        return self

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        with self._pause_for_checkpoint():
            state = export_state(self._sync, self._process_lock)
            return {**super().state_dict(), STATE_KEY: state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores `state_dict()`. A stock buffer's rows get episode ids."""
        with checkpoint.translate_errors("The state"):
            for part in compat.STATE_PARTS:
                state_dict[part]
        columns, load = compat.get_saved_columns(state_dict), super().load_state_dict
        with self._pause_for_checkpoint():
            restore_state(
                self._sync,
                state_dict.get(STATE_KEY),
                lambda: load(compat.drop_unavailable_generator(state_dict)),
                has_ids=isinstance(columns, list) or EPISODE in columns,
            )

    def dumps(self, path: str | Path) -> None:
        """Saves the buffer in a directory. A save that fails or is killed leaves the previous one intact."""
        with self._pause_for_checkpoint():
            state, generator = export_state(self._sync, self._process_lock), self._generator
            with checkpoint.stage_save(
                Path(path).absolute(), state, self._sync.view.memmap_directory
            ) as target:
                if not state["empty"]:
                    super().dumps(target)
                if generator is not None and generator.device.type != "cpu":
                    # TorchRL would load this state into a CPU generator, which rejects it.
                    shutil.rmtree(target / "rng_state", ignore_errors=True)

    def loads(self, path: str | Path) -> None:
        """Restores what `dumps` of this or a stock buffer wrote, and executes none of it as code."""
        directory, load, empty = Path(path).absolute(), super().loads, super().empty
        if not directory.is_dir():
            raise FileNotFoundError(f"There is no checkpoint at {directory}. Pass the path given to dumps().")
        with self._pause_for_checkpoint(), checkpoint.lock_directory(directory):
            state = validate_checkpoint(directory)
            load_rows = empty if state and state["empty"] else lambda: load(directory)
            restore_state(self._sync, state, load_rows, has_ids=has_column(directory, EPISODE))

    def __getstate__(self) -> dict[str, Any]:
        """Pickles TorchRL's objects as they are, and ours as a versioned state."""
        with self._pause_for_checkpoint():
            own_state = (
                serialize_state(export_state(self._sync, self._process_lock)),
                self._sync.counter.shared,
            )
            state = {**super().__getstate__(), STATE_KEY: own_state}
        del state["_sync"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        serialized, counters = state.pop(STATE_KEY)
        own_state = deserialize_state(serialized)
        self._restore_attributes(state).load_state_dict(own_state["tracker"])
        self._sync.set_shared(self.shared, counters)

    # Hooks of `compat.BufferBase`

    def _after_init(self) -> None:
        self._create_sync()
        if len(self.storage):
            validate_outcomes(self._sync.schema)
        self._sync.rebuild()

    @torch.compiler.disable
    def _sample_batch(self, batch_size: int) -> compat.Batch:
        sync, sampler = self._sync, self.sampler
        if self.shared:
            # This trains the estimator outside the process lock, for which collectors wait.
            with self._thread_lock:
                sync.prepare_read(self._process_lock, allow_pending=True)
        if self._uses_fast_gather:
            with self._thread_lock, self._process_lock:
                index, info = sample_weighted(sampler, sync, batch_size)
                return gather_batch(sync.view, index, add_weights(sync, index, info), sampler)
        rows, info = self._sample_stock_batch(batch_size)
        with self._thread_lock:
            add_weights(sync, info["index"], info)
        if sync.view.table is None and isinstance(rows, TensorDictBase):
            # A batch from a list is a view of its items, which must not receive the weights.
            rows = rows.copy()
        return rows, resolve_key_conflicts(rows, info, sampler)

    # Shared steps

    @property
    def _uses_fast_gather(self) -> bool:
        return self.initialized and has_flat_output(self.sampler) and self._has_plain_batches

    def _create_sync(self) -> None:
        seed = torch.initial_seed() if self._generator is None else self._generator.initial_seed()
        self._sync = StorageSync(
            self.storage, self.writer, self.estimator, self.feature_keys, self.time_key, seed
        )
        self._sync.set_shared(self.shared)
        self._active_sampler = derive_sampler(self._active_sampler, self._sync, self)

    def _restore_attributes(self, attributes: dict[str, Any]) -> StorageSync:
        """Sets a pickled buffer's attributes, and returns a `StorageSync` with an empty index."""
        super().__setstate__(attributes)
        self._create_sync()
        return self._sync

    def _pause_for_checkpoint(self) -> AbstractContextManager[None]:
        """The buffer saves our state itself, so TorchRL is given the user's sampler."""
        return self._pause(self.sampler)

    def _prepare_read(self) -> StorageSync:
        self._ensure_init()
        self._sync.prepare_read(self._process_lock)
        return self._sync

    def _write_rows(self, rows: Any, *, is_one_slot: bool, update_priority: bool) -> Any:
        self._ensure_init()
        sync, lock = self._sync, self._process_lock
        with DeferredSignals(), self._thread_lock:
            if sync.tracks_writes:
                with lock:
                    sync.poll()
            dim_extend = None if is_one_slot else self.dim_extend
            allows_columns = partial(self._allows_column_writes, is_one_slot=is_one_slot)
            write = prepare_write(sync, rows, self._active_transform, dim_extend, lock, allows_columns)
            if write is None:
                return torch.zeros((0, self.storage.ndim), dtype=torch.long)
            if write.columns is None:
                rows = write.rows.copy()
                for key, value in write.updates.items():
                    rows.set(key, value)
                index = self._store_rows(rows, is_one_slot, update_priority)
            else:
                index = self._store_columns(write.columns, None if is_one_slot else len(write.rows))
            if sync.tracks_writes and index is not None:
                with lock:
                    sync.record_write(index, "deferred" if write.is_deferred else "write", write.steps)
                if sync.is_flush_due:
                    sync.flush()
        device = write.rows.device
        return index.to(device, non_blocking=True) if write.columns and device and not is_one_slot else index
