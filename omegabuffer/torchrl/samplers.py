"""Applies ω exactly once: in the sampler's distribution where that is possible, or else as a loss weight."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    Sampler,
    SamplerWithoutReplacement,
    SliceSampler,
    Storage,
    StreamingSliceSampler,
)

from omegabuffer.core.sampling import Uniform
from omegabuffer.torchrl import compat
from omegabuffer.torchrl.checkpoint import STATE_FILE, translate_errors
from omegabuffer.torchrl.priorities import sample_prioritized
from omegabuffer.torchrl.schema import OMEGA, PRIORITY_WEIGHT
from omegabuffer.torchrl.slices import sample_slices, sample_streaming_slices
from omegabuffer.torchrl.state import STATE_KEY, export_state, validate_state
from omegabuffer.torchrl.storage_sync import StorageSync
from omegabuffer.torchrl.storage_view import Index
from omegabuffer.weights import Floats


def _sample_rows(sampler: Sampler, sync: StorageSync, batch_size: int, uniform: Uniform) -> compat.Batch:
    slots, omega = sync.sample_slots(batch_size, uniform)
    return sync.view.to_index(slots), {OMEGA: sync.view.to_weights(omega)}


# Keyed by the `sample` method, so that a subclass that overrides it keeps its own distribution.
_WEIGHTED_RULES: dict[Any, Callable[[Any, StorageSync, int, Uniform], compat.Batch | None]] = {
    RandomSampler.sample: _sample_rows,
    PrioritizedSampler.sample: sample_prioritized,
    SliceSampler.sample: sample_slices,
    PrioritizedSliceSampler.sample: sample_slices,
    StreamingSliceSampler.sample: sample_streaming_slices,
}
_FLAT = {RandomSampler, SamplerWithoutReplacement, PrioritizedSampler, SliceSampler, PrioritizedSliceSampler}


def has_flat_output(sampler: Sampler) -> bool:
    """Returns whether `sampler` is one of TorchRL's that return a flat index and an info of that length."""
    return type(sampler) in _FLAT and getattr(sampler, "output_layout", "flat") == "flat"


def sample_weighted(sampler: Sampler, sync: StorageSync, batch_size: int) -> compat.Batch:
    """Returns an index, and an info that has a `priority_weight` if the loss must apply one."""
    is_normalised = sync.reweighter.estimator.normalised
    rule = _WEIGHTED_RULES.get(type(sampler).sample) if is_normalised else None
    sync.prepare_read(allow_pending=rule is _sample_rows)
    if not len(sync.reweighter):
        raise RuntimeError(
            "Cannot sample from an empty storage. Fill the empty buffer with extend() or add() first."
        )
    if rule is not None:
        if sync.is_uniform:
            return sampler.sample(sync.view.storage, batch_size)
        if batch := rule(sampler, sync, batch_size, partial(_sample_uniform, sampler)):
            return batch
    index, info = sampler.sample(sync.view.storage, batch_size)
    omega = _compute_omega(sync, index)
    weights = torch.as_tensor(info.get(PRIORITY_WEIGHT, 1.0), device=omega.device)
    return index, {**info, OMEGA: omega, PRIORITY_WEIGHT: weights * omega}


def add_weights(sync: StorageSync, index: Index, info: dict[Any, Any]) -> dict[Any, Any]:
    """Completes `info` with the two weights that every batch has, and returns it."""
    if OMEGA not in info:
        info[OMEGA] = _compute_omega(sync, index)
    if PRIORITY_WEIGHT not in info:
        info[PRIORITY_WEIGHT] = torch.ones_like(info[OMEGA])
    return info


def _compute_omega(sync: StorageSync, index: Any) -> torch.Tensor:
    if sync.is_uniform and (isinstance(index, tuple) or sync.view.storage.ndim == 1):
        # The index may be on an accelerator, so only its shape is read.
        shape = np.shape(index[0] if isinstance(index, tuple) else index)
        return torch.ones(shape, dtype=torch.float32, device=sync.view.device)
    return sync.view.to_weights(sync.compute_omega(sync.view.to_slots(index)))


def _sample_uniform(sampler: Sampler, count: int) -> Floats:
    generator = compat.get_generator(sampler)
    device = "cpu" if generator is None else generator.device
    return torch.rand(count, generator=generator, dtype=torch.float64, device=device).numpy(force=True)


class WeightedSampler(Sampler):
    """A mixin that weights a sampler by ω, and saves the estimator with it.

    A `ReplayBufferEnsemble` samples and saves a member through its sampler, without calling the buffer.
    TorchRL also selects behaviour by the sampler's class, so `derive_sampler` subclasses the user's.
    """

    __slots__ = ("_owner", "_sync", "base")
    base: Sampler
    _sync: StorageSync
    _owner: compat.BufferBase

    @torch.compiler.disable
    def sample(self, storage: Storage, batch_size: int) -> compat.Batch:
        index, info = sample_weighted(self.base, self._sync, batch_size)
        # An ensemble stacks its members' infos, so this one has only a stock sampler's keys.
        return index, {key: value for key, value in info.items() if key != OMEGA}

    def state_dict(self) -> dict[str, Any]:
        return {**self.base.state_dict(), STATE_KEY: export_state(self._sync)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load_own_state(state_dict.get(STATE_KEY))
        self.base.load_state_dict({key: value for key, value in state_dict.items() if key != STATE_KEY})

    def dumps(self, path: Path) -> None:
        self.base.dumps(path)
        Path(path).mkdir(exist_ok=True)
        torch.save(export_state(self._sync), Path(path, STATE_FILE))

    def loads(self, path: Path) -> None:
        file = Path(path, STATE_FILE)
        with translate_errors(f"The checkpoint at {path}"):
            state = torch.load(file, map_location="cpu", weights_only=True) if file.exists() else None
        self._load_own_state(state)
        self.base.loads(path)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A copied ensemble gets the sampler of its copied member.
        return getattr, (self._owner, compat.SAMPLER_ATTRIBUTE)

    def _load_own_state(self, state: dict[str, Any] | None) -> None:
        # The rows are loaded already, so if `state` is rejected, the index must be rebuilt from them.
        self._sync.load_state_dict(None)
        if state is not None:
            validate_state(self._sync, state)
            self._sync.load_state_dict(state["tracker"])


def derive_sampler(sampler: Sampler, sync: StorageSync, owner: compat.BufferBase) -> WeightedSampler:
    """Returns an instance of a weighted subclass of `type(sampler)`, which shares its attributes."""
    base = get_base_sampler(sampler)
    base_class: type = type(base)
    derived: Any = object.__new__(_derive_class(base_class))
    derived.__dict__ = vars(base)
    derived.base, derived._sync, derived._owner = base, sync, owner
    return derived


def get_base_sampler(sampler: Sampler) -> Sampler:
    return sampler.base if isinstance(sampler, WeightedSampler) else sampler


@cache
def _derive_class(base: type) -> type:
    return type(base)(f"Weighted{base.__name__}", (WeightedSampler, base), {"__module__": __name__})
