"""Samples slices in proportion to a slice sampler's own probability of each, times the mean ω of its rows.

Rows are drawn by ω, each proposes a slice that contains it, and the slices are resampled to correct for how
they were proposed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torchrl.data.replay_buffers import PrioritizedSampler, SliceSampler

from omegabuffer.core.history import Ints
from omegabuffer.core.sampling import Uniform, resample
from omegabuffer.torchrl import compat
from omegabuffer.torchrl.priorities import MIN_CANDIDATES, Priorities
from omegabuffer.torchrl.schema import PRIORITY_WEIGHT
from omegabuffer.torchrl.storage_sync import StorageSync
from omegabuffer.torchrl.storage_view import StorageView

_CANDIDATES_PER_SLICE = 8


class _Positions(NamedTuple):
    """The positions of some rows in their trajectories.

    Attributes:
        offsets: Each row's step in its trajectory.
        lengths: That trajectory's length.
        min_length: A lower bound of all trajectories' lengths.
        get_slots: Maps indices of these rows, and steps of their trajectories, to slots.
    """

    offsets: Ints
    lengths: Ints
    min_length: int
    get_slots: Callable[[Ints, Ints], Ints]


def sample_slices(
    sampler: SliceSampler, sync: StorageSync, batch_size: int, uniform: Uniform
) -> compat.Batch | None:
    """Returns what `sampler.sample` would, or None if no slice fits among the rows that ω favours."""
    view = sync.view
    slice_length, count = compat.get_slice_shape(sampler, batch_size)
    candidates = max(_CANDIDATES_PER_SLICE * count, MIN_CANDIDATES)
    priorities = Priorities(sampler, sync) if isinstance(sampler, PrioritizedSampler) else None
    if priorities is None:
        anchors, weights = sync.sample_slots(candidates, uniform)[0], np.ones(candidates)
    else:
        anchors, _, _, weights = priorities.sample_candidates(candidates, uniform)
    positions = _locate_rows(sampler, view, anchors, batch_size) if view.steps_per_slot == 1 else None
    if positions is None:
        return None

    sizes = np.minimum(positions.lengths, slice_length)
    first, last = _compute_start_range(sampler, positions.lengths, sizes)
    lowest = np.maximum(first, positions.offsets - sizes + 1)
    start_counts = np.maximum(np.minimum(last, positions.offsets) - lowest + 1, 0)
    starts = lowest + (uniform(len(anchors)) * start_counts).astype(np.int64)
    ends, starts = np.minimum(starts + sizes, positions.lengths), np.clip(starts, 0, positions.lengths - 1)
    weights *= start_counts / np.maximum(ends - starts, 1)
    if sampler.strict_length:
        weights *= sizes == slice_length
    if priorities is None:
        # The sampler picks a trajectory uniformly, and then a start within it.
        weights /= last - first + 1
    else:
        priority = priorities.get_values(positions.get_slots(np.arange(len(anchors)), starts))
        weights *= priority
    if not weights.any():
        return None

    chosen = resample(weights, count, uniform)
    lengths = (ends - starts)[chosen]
    valid_mask = np.arange(slice_length) < lengths[:, None]
    # Padding repeats a slice's last row.
    steps = starts[chosen, None] + np.minimum(np.arange(slice_length), lengths[:, None] - 1)
    are_full = bool(valid_mask.all())
    # The sampler returns a mask whenever a slice could be short, even if none is.
    may_be_short = not sampler.strict_length and priorities is None and positions.min_length < slice_length
    is_padded = (sampler.pad_output or sampler.output_layout == "batch_time") and (
        may_be_short or not are_full
    )
    kept = valid_mask | is_padded
    index = view.to_index(positions.get_slots(chosen[:, None], steps)[kept])
    index, info = compat.finalize_slices(
        sampler,
        view.storage,
        torch.stack(index if isinstance(index, tuple) else (index,), -1),
        slice_length if are_full else view.to_device(lengths),
        count,
        view.to_device(valid_mask) if is_padded else None,
    )
    if priorities is not None:
        importance = priorities.compute_importance_weights(priority[chosen]).repeat(kept.sum(1))
        info[PRIORITY_WEIGHT] = view.to_weights(importance).view(index[0].shape)
    return index, info


def sample_streaming_slices(
    sampler: SliceSampler, sync: StorageSync, batch_size: int, uniform: Uniform
) -> compat.Batch | None:
    """A `StreamingSliceSampler` returns each new slice once. ω weights the rest of the batch."""
    queued_row_count = min(compat.count_queued_slices(sampler) * sampler.slice_len, batch_size)
    if queued_row_count == batch_size:
        return sampler.sample(sync.view.storage, batch_size)
    remainder = sample_slices(sampler, sync, batch_size - queued_row_count, uniform)
    if remainder is None or not queued_row_count:
        return remainder
    index, info = sampler.sample(sync.view.storage, queued_row_count)
    return (
        tuple(map(torch.cat, zip(index, remainder[0], strict=True))),
        {key: torch.cat([info[key], remainder[1][key]]) for key in info},
    )


def _compute_start_range(sampler: SliceSampler, lengths: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Returns the first and last step at which a slice may start. With `span`, it may overhang."""
    left, right = sampler.span
    if isinstance(sampler, PrioritizedSampler):
        first, last = np.zeros_like(sizes), lengths - sizes + right
    else:
        first = 1 - sizes if left is True else np.full_like(sizes, -left)
        last = lengths - (right + 1 if right else sizes)
    return first, lengths - 1 if right is True else np.clip(last, 0, lengths - 1)


def _locate_rows(sampler: SliceSampler, view: StorageView, slots: Ints, batch_size: int) -> _Positions | None:
    if not sampler.fragmented:
        return _locate_contiguous_rows(sampler, view, slots)
    runs = compat.get_fragmented_trajectories(sampler, view.storage, batch_size)
    if runs is None:
        return None
    ordered, firsts, lengths = (part.numpy(force=True) for part in runs)
    ranks = np.zeros(len(view.storage), np.int64)
    ranks[ordered] = np.arange(len(ordered))
    trajectories = firsts.searchsorted(ranks[slots], side="right") - 1
    firsts = firsts[trajectories]
    return _Positions(
        ranks[slots] - firsts, lengths[trajectories], 0, lambda rows, steps: ordered[firsts[rows] + steps]
    )


def _locate_contiguous_rows(sampler: SliceSampler, view: StorageView, slots: Ints) -> _Positions:
    starts, lengths = compat.get_contiguous_trajectories(sampler, view.storage)
    num_envs, height = view.envs_shape.numel(), view.storage.shape[0]
    first_slots = view.to_slots(starts).reshape(-1)
    start_steps, start_envs = (first_slots, 0) if num_envs == 1 else np.divmod(first_slots, num_envs)
    steps, envs = np.divmod(slots, num_envs)
    # Ranks run down one environment's column after the other.
    ranks = start_envs * height + start_steps
    order = ranks.argsort(kind="stable")
    ranks = ranks[order]
    trajectories = ranks.searchsorted(envs * height + steps, side="right") - 1
    # A row above its column's first start belongs to the last trajectory there, which wraps around.
    wrapped = (trajectories < 0) | (ranks[trajectories] < envs * height)
    trajectories[wrapped] = ranks.searchsorted((envs[wrapped] + 1) * height) - 1
    firsts = start_steps[order[trajectories]]
    return _Positions(
        (steps - firsts) % height,
        lengths.numpy(force=True)[order[trajectories]],
        int(lengths.min()),
        lambda rows, offsets: (firsts[rows] + offsets) % height * num_envs + envs[rows],
    )
