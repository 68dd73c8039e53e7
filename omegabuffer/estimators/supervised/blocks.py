"""A bounded sample of a history, in blocks of time that are each split into an earlier and a later half.

Rows with equal times are assigned to the halves at random. Predicting each half from all earlier halves then
evaluates a weighting rule on held-out rows, both within a time step and across time steps.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from omegabuffer.core.history import MIN_PERIOD_ROWS, History, Ints
from omegabuffer.core.transitions import Rows
from omegabuffer.weights import Floats

MAX_BLOCKS = 256
_MIN_ROWS = 64
_MAX_ROWS = 2**17
_MAX_VALUES = 2**25
_IMAGE_SIDE = 8
_PROJECTION_SIZE = 32
_MAX_UNPROJECTED_COLUMNS = 64
_SAMPLE_ROW_COUNT = 1024
_STATIONARY_COLUMN_SCALE = 0.15
_EMBEDDING_SIZE = 4


@dataclass(frozen=True)
class Blocks:
    """The sampled rows, oldest first.

    Attributes:
        half: Each row's half; its block is `half // 2`.
        block_by_period: The block of each period of the history.
        row_counts: The number of history rows in each block, before sampling.
        ends: Each block's latest tick.
        times: Each half's time, in the user's units.
        row_ticks, period_ticks: The tick of each sampled row, and of each period.
    """

    given: Tensor
    outcome: Tensor
    half: Tensor
    block_by_period: Ints
    row_counts: Tensor
    ends: Tensor
    times: Tensor
    row_ticks: Tensor
    period_ticks: Floats

    def __len__(self) -> int:
        return len(self.row_counts)

    def move_boundary(self, row: int) -> "Blocks":
        """Returns blocks in which the earlier periods of `row`'s block belong to the previous block."""
        block, tick = int(self.half[row]) // 2, float(self.row_ticks[row])
        is_earlier = (self.block_by_period == block) & (self.period_ticks < tick)
        if not block or not is_earlier.any():
            return self
        ends = self.ends.clone()
        ends[block - 1] = self.period_ticks[is_earlier].max()
        return replace(self, block_by_period=self.block_by_period - is_earlier, ends=ends)


def extract_inputs(rows: Rows) -> Tensor:
    """Returns `rows.given` on the CPU, followed by the downsampled `rows.image` if there is one."""
    if rows.image is None:
        return rows.given.cpu()
    return torch.cat([rows.given, adaptive_avg_pool2d(rows.image, _IMAGE_SIDE).flatten(1)], 1).cpu()


def sample_blocks(history: History, rng: np.random.Generator) -> Blocks:
    groups = _group_periods(history)
    first_row = history.read(history.slots_at(history.edges[:1]))
    width = extract_inputs(first_row).shape[1] + first_row.outcome.shape[1]
    max_block_rows = max(min(_MAX_ROWS, _MAX_VALUES // width) // len(groups), _MIN_ROWS)
    block_by_period = np.empty(len(history.times), np.int64)
    size = min(max_block_rows * len(groups), len(history))
    given, sampled_row_count = (
        extract_inputs(first_row).new_empty(size, width - first_row.outcome.shape[1]),
        0,
    )
    outcome, half, row_counts, ends, midpoints, ticks = [], [], [], [], [], []
    for block, periods in enumerate(groups):
        block_by_period[periods] = block
        positions = np.concatenate([np.arange(*history.edges[period : period + 2]) for period in periods])
        rows = history.read(
            history.slots_at(rng.choice(positions, min(max_block_rows, len(positions)), replace=False))
        )
        order = rows.time.cpu().argsort(stable=True)
        given[sampled_row_count : sampled_row_count + len(order)] = extract_inputs(rows)[order]
        sampled_row_count += len(order)
        outcome.append(rows.outcome.cpu()[order])
        half.append(2 * block + (2 * torch.arange(len(order)) >= len(order)))
        ticks.append(rows.time.cpu()[order])
        row_counts.append(len(positions))
        midpoints += [positions.min() + quarters * len(positions) // 4 for quarters in (1, 3)]
        ends.append(float(rows.time.max()))
    times = history.times[history.edges.searchsorted(midpoints, side="right") - 1]
    return Blocks(
        given[:sampled_row_count],
        torch.cat(outcome),
        torch.cat(half),
        block_by_period,
        torch.tensor(row_counts).float(),
        torch.tensor(ends, dtype=torch.float64).cummax(0).values,
        torch.from_numpy(times).cummax(0).values,
        torch.cat(ticks),
        history.ticks,
    )


def sum_by_group(group: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(int(group.max()) + 1, *values.shape[1:]).index_add_(0, group, values)


def find_predictive_directions(x: Tensor, half: Tensor, targets: Tensor) -> Tensor:
    """Returns a projection of standardised `x` onto the directions that covary most with `targets`.

    Covariances are computed within each half, so a relation that changes its sign is retained.
    """
    if x.shape[1] <= _MAX_UNPROJECTED_COLUMNS:
        return torch.eye(x.shape[1], dtype=x.dtype)
    # Target encoding: one direction holds the mean effect of every one-hot column.
    effects = x.new_zeros(x.shape[1], 0)
    sample = x[:: 1 + len(x) // _SAMPLE_ROW_COUNT]
    is_indicator = ((sample == sample.amin(0)) | (sample == sample.amax(0))).all(0)
    if is_indicator.sum() > _PROJECTION_SIZE:
        targets = targets - targets.mean(0)
        effects = is_indicator[:, None] * (x.T @ targets) / x.norm(dim=0).square().clamp(min=1)[:, None]
        targets = targets - x @ effects
        effects = effects / (x @ effects).std(0).clamp(min=1e-3)
    sizes = half.bincount().tolist()
    pairs = zip(x.split(sizes), targets.split(sizes), strict=True)
    moments = torch.stack([(y - y.mean(0)).T @ part / len(y) ** 0.5 for part, y in pairs])
    scores = moments.square().sum((0, 1)) + moments.sum(0).square().sum(0)
    return torch.cat([effects, _build_projection(x, moments.flatten(0, 1), scores)], 1)


def find_drifting_directions(x: Tensor, block: Tensor) -> Tensor:
    """Returns a projection of standardised `x` onto the directions that differ most between blocks.

    Columns with a stationary mean and deviation are scaled down, so that they cannot dominate the projection.
    """
    roots = block.bincount()[:, None].clamp(min=1).sqrt()
    means, deviations = (
        sum_by_group(block, v - v.mean(0)) / v.std(0).clamp(min=1e-3) / roots for v in (x, x.abs())
    )
    chi_square = torch.maximum(means.square().sum(0), deviations.square().sum(0))
    scale = torch.where(
        chi_square > float(chdtri(len(roots) - 1, 0.01 / x.shape[1])), 1, _STATIONARY_COLUMN_SCALE
    ).float()
    return scale[:, None] * _build_projection(x, means * scale, chi_square)


def _build_projection(x: Tensor, moments: Tensor, scores: Tensor) -> Tensor:
    if x.shape[1] <= _PROJECTION_SIZE:
        return torch.eye(x.shape[1], dtype=x.dtype)
    mixed = single = (torch.arange(x.shape[1])[:, None] == scores.topk(_PROJECTION_SIZE // 2).indices).float()
    # A few rounds of subspace iteration cost little however wide x is.
    for _ in range(4):
        mixed = torch.linalg.qr(moments.T @ (moments @ mixed)).Q
    directions = torch.cat([single, mixed], 1)
    return directions / (x @ directions).std(0).clamp(min=0.1)


class Embeddings:
    """A noisy vector for each half, reduced to its leading principal components.

    Args:
        vectors: [halves, k], each a mean over the half's rows.
        sizes: The halves' numbers of rows.
    """

    def __init__(self, vectors: Tensor, sizes: Tensor) -> None:
        self._sizes = sizes.float()
        centred = vectors - self._sizes @ vectors / sizes.sum()
        axes = torch.linalg.svd(centred * self._sizes.sqrt()[:, None], full_matrices=False).Vh[
            :_EMBEDDING_SIZE
        ]
        self._vectors = centred @ axes.T
        self._total_variance = (self._sizes @ self._vectors.square().sum(1) / sizes.sum()).clamp(min=1e-12)
        squared_differences = (self._vectors[::2] - self._vectors[1::2]).square().sum(1)
        self._noise_per_row = (squared_differences / (1 / self._sizes[::2] + 1 / self._sizes[1::2])).median()

    def compute_distances(self, half_count: int, radius: int = 0) -> Tensor:
        """Returns denoised, normalised squared distances between the blocks of the first `half_count` halves.

        Each block is averaged with the blocks within `radius` of it.
        """
        block = torch.arange(half_count) // 2
        is_neighbor = (block.unique()[:, None] - block).abs() <= radius
        weights = is_neighbor * self._sizes[:half_count]
        rows = weights.sum(1)
        vectors = weights @ self._vectors[:half_count] / rows[:, None]
        noise = 2 * self._noise_per_row / rows
        return (torch.cdist(vectors, vectors).square() - noise - noise[:, None]).relu() / self._total_variance

    def build_post_change_masks(self, half_count: int, count: int) -> Tensor:
        """Returns [count, blocks] masks of the blocks after each change point of a binary segmentation."""
        block, sizes = torch.arange(half_count) // 2, self._sizes[:half_count]
        # Cumulative sums from the newest block backwards.
        rows = sum_by_group(block, sizes).flip(0).cumsum(0)
        totals = sum_by_group(block, sizes[:, None] * self._vectors[:half_count]).flip(0).cumsum(0)
        lengths, length = [], len(rows)
        for _ in range(count):
            if length > 1:
                suffix_totals, fraction = totals[: length - 1], rows[: length - 1] / rows[length - 1]
                squared_differences = (suffix_totals - fraction[:, None] * totals[length - 1]).square().sum(1)
                length = int((squared_differences / (fraction * (1 - fraction))).argmax()) + 1
            lengths.append(length)
        # The block after a change point may still hold some rows from before the change.
        return torch.arange(len(rows)).flip(0) < (torch.tensor(lengths)[:, None] - 1).clamp(min=1)


def _group_periods(history: History) -> list[list[int]]:
    """Groups periods into blocks from the newest backwards, so that the newest block is complete."""
    size = max(_MIN_ROWS, len(history) // MAX_BLOCKS)
    counts = history.counts
    groups: list[list[int]] = [[]]
    rows = 0
    for period in reversed(range(len(counts))):
        if rows >= size or (rows >= MIN_PERIOD_ROWS and counts[period] >= size):
            groups.append([])
            rows = 0
        groups[-1].append(int(period))
        rows += counts[period]
    if rows < MIN_PERIOD_ROWS and len(groups) > 1:
        remainder = groups.pop()
        groups[-1] += remainder
    return groups[::-1]
