"""The stored rows in order of arrival, partitioned into a bounded number of periods.

A *slot* is a row's index in its store. A *position* is its rank in order of arrival. A *period* is a range
of positions, usually one episode. Estimators read rows and keep their results period by period, so that
their cost is independent of the row count. The last period is the present.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from omegabuffer.core.transitions import Rows
from omegabuffer.weights import Floats

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

MIN_PERIOD_ROWS = 20
# Layers batch this many written rows for each `add`: it is cheaper, and fewer cannot close a period.
ROWS_PER_ADD = MIN_PERIOD_ROWS - 1
MAX_PERIOD_ROWS = 100
_MAX_PARALLEL_STEPS = 50
_MIN_PARALLEL_PERIODS = 16
MAX_PERIOD_COUNT = 2048
MAX_ROW_COUNT = 2**31 - 1


def compute_stratified_positions(starts: Ints, lengths: Ints, counts: Ints, offsets: Floats) -> Ints:
    """Returns `counts` evenly spaced positions in each range in turn, shifted by `offsets` strides."""
    ranks = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    steps = (ranks + offsets.repeat(counts)) * (lengths / counts).repeat(counts)
    return starts.repeat(counts) + steps.astype(np.int64)


class Regrouping(NamedTuple):
    """Describes an eviction or merge of periods, so that per-period arrays can be updated.

    Attributes:
        kept: Whether each of the former periods remains.
        merged_periods: The former periods that were merged with their successors.
        merge_fractions: The fraction of each merged pair's rows that the later period had.
    """

    kept: Flags
    merged_periods: Ints = np.zeros(0, np.int64)
    merge_fractions: Floats = np.zeros(0)

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        """Regroups an array with a row for each of the first periods. Merged rows are averaged."""
        if len(self.merged_periods):
            covered = self.merged_periods + 1 < len(values)
            earlier, merge_fractions = self.merged_periods[covered], self.merge_fractions[covered]
            values = values.copy()
            values[earlier] += (merge_fractions * (values[earlier + 1] - values[earlier]).T).T
        return values[self.kept[: len(values)]]


class History:
    """An index over a store of rows. It takes 8 bytes a row. Estimators only read it.

    Args:
        read: Returns the rows in the given slots.
        capacity: The maximum row count of the store.

    Attributes:
        edges: Period i holds the positions from `edges[i]` up to `edges[i + 1]`.
        times: The episode or timestamp of each period's middle row. The user supplies it, so it may jump or
            restart: display it, but never order periods by it.
        ticks: Each period's monotonic time, which increases by 1 with each new period or timestamp.
        is_open: Whether the last period still accepts rows.
        rows_seen: The total number of rows ever added.
        last_write_rows: The number of rows in the latest write.
        num_envs: The number of parallel environments in the latest write.
    """

    def __init__(self, read: Callable[[Ints], Rows], capacity: int) -> None:
        self._read = read
        self.capacity = min(capacity, MAX_ROW_COUNT)
        self.edges: Ints = np.zeros(1, np.int64)
        self.times: Floats = np.zeros(0)
        self.ticks: Floats = np.zeros(0)
        self.is_open = False
        self.rows_seen = self.last_write_rows = 0
        self.num_envs = 1
        self._last_time = 0.0
        # Inverse permutations: a ring from position to slot, and from slot to its ring index or -1.
        self._ring = np.zeros(0, np.int32)
        self._ring_index_by_slot = np.zeros(0, np.int32)

    def __len__(self) -> int:
        return int(self.edges[-1] - self.edges[0])

    @property
    def counts(self) -> Ints:
        """The number of rows in each period."""
        return self.edges[1:] - self.edges[:-1]

    @property
    def closed(self) -> int:
        """The number of periods that are complete; they come first."""
        return len(self.times) - self.is_open

    def slots_at(self, positions: Ints) -> Ints:
        return self._ring[positions % self.capacity].astype(np.int64)

    def periods_of(self, slots: Ints) -> Ints:
        """Returns each slot's period, or -1 where the slot holds no indexed row."""
        is_known = self._contains(slots)
        if is_known.all():
            return self._find_periods(self._get_positions(slots))
        periods = np.full(len(slots), -1)
        periods[is_known] = self._find_periods(self._get_positions(slots[is_known]))
        return periods

    def get_env_indices(self, slots: Ints) -> Ints:
        """Returns the parallel environment of each indexed row. Environments take turns within a write."""
        return self._get_positions(slots) % self.num_envs

    def read(self, slots: Ints) -> Rows:
        """Reads indexed rows from the store."""
        return self._read_with_ticks(slots, self._find_periods(self._get_positions(slots)))

    def draw(self, count: int, rng: np.random.Generator) -> Rows:
        """Reads `count` rows, drawn uniformly."""
        return self.read(self.slots_at(rng.integers(self.edges[0], self.edges[-1], count)))

    def draw_within(self, periods: Ints, count: int | Ints, rng: np.random.Generator) -> Rows:
        """Reads `count` evenly spaced rows of each period in turn; a shorter period repeats rows."""
        counts = np.broadcast_to(count, len(periods))
        return self._read_with_ticks(self.sample_slots(periods, counts, rng), periods.repeat(counts))

    def sample_slots(self, periods: Ints, counts: Ints, rng: np.random.Generator) -> Ints:
        """Returns the slots of the rows that `draw_within` reads."""
        starts, offsets = self.edges[periods], rng.random(len(periods))
        return self.slots_at(compute_stratified_positions(starts, self.counts[periods], counts, offsets))

    def append(self, slots: Ints, times: Floats, *, counts_episodes: bool = True, num_envs: int = 1) -> bool:
        """Indexes new rows, and returns whether that completed a period.

        Args:
            slots: Distinct slots that hold no indexed row, in chronological order.
            times: The rows' episodes or timestamps. Periods end where these change.
            counts_episodes: Whether `times` are episodes. A long episode is split into several periods, but
                rows that arrive together with one timestamp stay together.
            num_envs: How many environments run in parallel. They share periods.
        """
        start = int(self.edges[-1])
        self._reserve_capacity(int(slots.max()) + 1, min(start + len(slots), self.capacity))
        self._assign_positions(np.arange(start, start + len(slots)), slots)
        ends, is_open = self._find_period_ends(times, counts_episodes, num_envs)
        self._extend_periods(ends, times, counts_episodes)
        self.is_open = is_open
        self.rows_seen += len(slots)
        self.last_write_rows, self.num_envs = len(slots), num_envs
        return len(ends) > 1 or not is_open

    def remove(self, slots: Ints) -> Regrouping | None:
        """Removes the rows in these distinct slots, and reports any periods that became empty.

        The cost grows with their distance from the oldest row.
        """
        slots = slots[self._contains(slots)]
        if not len(slots):
            return None
        removed_positions = np.sort(self._get_positions(slots))
        self._ring_index_by_slot[slots] = -1
        oldest = self.edges[0]
        if removed_positions[-1] - oldest >= len(removed_positions):
            older = self.slots_at(np.arange(oldest, removed_positions[-1]))
            older = older[self._ring_index_by_slot[older] >= 0]
            self._assign_positions(
                np.arange(oldest + len(removed_positions), removed_positions[-1] + 1), older
            )
        moved = self.edges[: self.edges.searchsorted(removed_positions[-1], side="right")]
        moved += len(removed_positions) - removed_positions.searchsorted(moved)
        occupied = self.counts > 0
        if occupied.all():
            return None
        self.is_open = self.is_open and bool(occupied[-1])
        return self._apply_regrouping(Regrouping(occupied))

    def merge(self, embeddings: Floats | None) -> Regrouping:
        """Merges the adjacent pairs with the lowest Ward cost, except among the newest periods.

        Args:
            embeddings: [periods, k] for the first periods; the closest are merged first. Without them,
                the smallest periods are.
        """
        counts = self.counts.astype(np.float64)
        earlier = np.arange(self.rows_seen % 2, len(counts) - MAX_PERIOD_COUNT // 4, 2)
        merge_fractions = counts[earlier + 1] / (counts[earlier] + counts[earlier + 1])
        distances = np.full(len(earlier), np.inf)
        if embeddings is not None:
            is_known = earlier[earlier + 1 < len(embeddings)]
            distances[: len(is_known)] = np.square(embeddings[is_known] - embeddings[is_known + 1]).sum(1)
        sizes = counts[earlier] * merge_fractions
        selected = np.lexsort((sizes, sizes * distances))[: len(earlier) // 4]
        kept = np.ones(len(counts), bool)
        kept[earlier[selected] + 1] = False
        return self._apply_regrouping(Regrouping(kept, earlier[selected], merge_fractions[selected]))

    def state_dict(self) -> dict[str, Any]:
        arrays = {key: torch.tensor(getattr(self, name), device="cpu") for key, name in _ARRAYS.items()}
        return (
            arrays
            | {key: getattr(self, name) for key, name in _SCALARS.items()}
            | {"num_envs": self.num_envs}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, name in (_ARRAYS | _SCALARS).items():
            setattr(self, name, state[key].numpy(force=True).copy() if key in _ARRAYS else state[key])
        self.num_envs = state.get("num_envs", 1)  # Format version 2 has none.

    def _read_with_ticks(self, slots: Ints, periods: Ints) -> Rows:
        return self._read(slots)._replace(time=torch.from_numpy(self.ticks[periods]))

    def _find_period_ends(
        self, times: Floats, counts_episodes: bool, num_envs: int
    ) -> tuple[list[int], bool]:
        """Returns where periods end among new rows, and whether the last of them stays open."""
        new_row_count = len(times)
        # A large write gets a proportional number of periods, so that it does not displace older ones.
        proportional_rows = min(
            (len(self) + new_row_count) // MAX_PERIOD_COUNT, new_row_count // (MAX_PERIOD_COUNT // 4)
        )
        # A period spans some steps of each environment, so that estimator cost is independent of num_envs.
        # It stays a small part of the store, though, because a change shows only across several periods.
        steps = min(MIN_PERIOD_ROWS + num_envs // 2, _MAX_PARALLEL_STEPS)
        steps = max(min(steps, (len(self) + new_row_count) // num_envs // _MIN_PARALLEL_PERIODS), 1)
        min_rows = max(MIN_PERIOD_ROWS, steps * num_envs, proportional_rows)
        max_rows = max(MAX_PERIOD_ROWS, steps * num_envs, 4 * proportional_rows)
        can_split_anywhere = counts_episodes or num_envs > 1

        ends, end = [], int(self.edges[-2] - self.edges[-1]) if self.is_open else 0
        if num_envs > 1 and new_row_count - end < min_rows:
            # No period can end yet, so only the largest time matters.
            times = times.max(keepdims=True)
        boundaries = self._find_time_boundaries(times, counts_episodes, num_envs)
        while True:
            index = boundaries.searchsorted(end + min_rows)
            boundary = int(boundaries[index]) if index < len(boundaries) else new_row_count
            if can_split_anywhere and boundary - end >= max_rows + min_rows:
                boundary = max(end + max_rows, 0)
            if boundary == new_row_count:
                break
            ends.append(end := boundary)
        # A write that is long enough to be a period is closed at once, so that a change in it shows early.
        return [*ends, new_row_count], new_row_count - end < (
            min_rows if new_row_count >= min_rows else max_rows
        )

    def _find_time_boundaries(self, times: Floats, counts_episodes: bool, num_envs: int) -> Ints:
        """Returns the offsets of the rows at which time advances."""
        rounds = np.floor(times / num_envs) if counts_episodes else times
        timestamps = np.concatenate([[self._last_time], rounds])
        if num_envs > 1:
            # Parallel environments are not synchronized, so time is their running maximum.
            timestamps = np.maximum.accumulate(timestamps)
        self._last_time = float(timestamps[-1])
        return np.flatnonzero(timestamps[1:] != timestamps[:-1])

    def _extend_periods(self, ends: list[int], times: Floats, counts_episodes: bool) -> None:
        base = int(self.edges[-1])
        if self.is_open:
            self.edges[-1] += ends[0]
        offsets = np.array(ends if self.is_open else [0, *ends])
        if len(offsets) == 1:
            return
        middles = times[(offsets[:-1] + offsets[1:]) // 2]
        previous = np.concatenate([self.times[-1:] if len(self.times) else [np.nan], middles[:-1]])
        last_tick = self.ticks[-1] if len(self.ticks) else -1.0
        self.edges = np.concatenate([self.edges, base + offsets[1:]])
        self.times = np.concatenate([self.times, middles])
        self.ticks = np.append(self.ticks, last_tick + np.cumsum((middles != previous) | counts_episodes))

    def _apply_regrouping(self, regrouping: Regrouping) -> Regrouping:
        self.edges = self.edges[np.append(regrouping.kept, True)]
        self.times = self.times[regrouping.kept]
        self.ticks = regrouping.apply(self.ticks)
        return regrouping

    def _contains(self, slots: Ints) -> Flags:
        if slots.max(initial=0) < len(self._ring_index_by_slot):
            return self._ring_index_by_slot[slots] >= 0
        is_contained = slots < len(self._ring_index_by_slot)
        is_contained[is_contained] = self._ring_index_by_slot[slots[is_contained]] >= 0
        return is_contained

    def _get_positions(self, slots: Ints) -> Ints:
        return self.edges[0] + (self._ring_index_by_slot[slots] - self.edges[0]) % self.capacity

    def _find_periods(self, positions: Ints) -> Ints:
        return self.edges.searchsorted(positions, side="right") - 1

    def _assign_positions(self, positions: Ints, slots: Ints) -> None:
        ring_indices = positions % self.capacity
        self._ring[ring_indices] = slots
        self._ring_index_by_slot[slots] = ring_indices

    def _reserve_capacity(self, slot_count: int, ring_size: int) -> None:
        def grow_array(array: NDArray[np.int32], size: int) -> NDArray[np.int32]:
            if size <= len(array):
                return array
            return np.pad(array, (0, min(2 * size, self.capacity) - len(array)), constant_values=-1)

        self._ring_index_by_slot, self._ring = (
            grow_array(self._ring_index_by_slot, slot_count),
            grow_array(self._ring, ring_size),
        )


# The attribute that each key of a saved state holds.
_ARRAYS = {
    "edges": "edges",
    "times": "times",
    "ticks": "ticks",
    "ring": "_ring",
    "place": "_ring_index_by_slot",
}
_SCALARS = {
    "capacity": "capacity",
    "is_open": "is_open",
    "rows_seen": "rows_seen",
    "last_reading": "_last_time",
}
