"""Samples in proportion to a prioritized sampler's priority times ω, by importance resampling."""

from typing import NamedTuple

import numpy as np
import torch
from torchrl.data.replay_buffers import PrioritizedSampler

from omegabuffer.core.history import Ints
from omegabuffer.core.sampling import Uniform, resample
from omegabuffer.torchrl import compat
from omegabuffer.torchrl.schema import OMEGA, PRIORITY_WEIGHT
from omegabuffer.torchrl.storage_sync import StorageSync
from omegabuffer.weights import Floats

_CANDIDATES_PER_DRAW = 2
_OMEGA_CANDIDATES_PER_PRIORITY_CANDIDATE = 4
MIN_CANDIDATES = 256


class Candidates(NamedTuple):
    """Slots, their ω and priorities, and the weights that make them a sample by ω alone."""

    slots: Ints
    omega: Floats
    priorities: Floats
    weights: Floats


class Priorities:
    """A sampler's current priorities p^α, scaled to mean 1."""

    def __init__(self, sampler: PrioritizedSampler, sync: StorageSync) -> None:
        self._sampler = sampler
        self._sync = sync
        size = len(sync.view.storage)
        total, self._min = compat.get_priority_sum_and_min(sampler, size)
        self._mean = total / size

    def get_values(self, slots: Ints) -> Floats:
        return compat.get_priorities(self._sampler, torch.from_numpy(slots)).numpy(force=True) / self._mean

    def compute_importance_weights(self, priorities: Floats) -> Floats:
        """Returns the sampler's own importance weights, which do not depend on ω."""
        return (priorities * (self._mean / self._min)) ** -self._sampler.beta

    def sample_candidates(self, count: int, uniform: Uniform) -> Candidates:
        """Samples `count` slots by ω, and some more by priority, to cover the modes of both."""
        sync, view = self._sync, self._sync.view
        extra_count = count // _OMEGA_CANDIDATES_PER_PRIORITY_CANDIDATE
        by_priority = view.to_slots(PrioritizedSampler.sample(self._sampler, view.storage, extra_count)[0])
        by_omega, omega = sync.sample_slots(count, uniform)
        slots = np.concatenate([by_priority, by_omega])
        omega, priorities = np.concatenate([sync.compute_omega(by_priority), omega]), self.get_values(slots)
        return Candidates(slots, omega, priorities, omega / (count * omega + extra_count * priorities))


def sample_prioritized(
    sampler: PrioritizedSampler, sync: StorageSync, batch_size: int, uniform: Uniform
) -> compat.Batch:
    view, priorities = sync.view, Priorities(sampler, sync)
    count = max(_CANDIDATES_PER_DRAW * batch_size, MIN_CANDIDATES)
    slots, omega, priority, weights = priorities.sample_candidates(count, uniform)
    chosen = resample(weights * priority, batch_size, uniform)
    info = {OMEGA: omega[chosen], PRIORITY_WEIGHT: priorities.compute_importance_weights(priority[chosen])}
    return view.to_index(slots[chosen]), {key: view.to_weights(info[key]) for key in info}
