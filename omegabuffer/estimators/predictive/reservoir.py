"""A bounded sample of each period's encoded rows, so that training does not read the store."""

from collections.abc import Callable
from typing import Any

import numpy as np

from omegabuffer.core.history import Flags, Ints, Regrouping, compute_stratified_positions
from omegabuffer.estimators.predictive.encoding import Table
from omegabuffer.weights import Floats

_CAPACITY = 32_768
# When the reservoir is full, the newest rows are all kept and the older ones are thinned to this many in all.
_NEWEST_ROWS = 4096
_THINNED_ROWS = 20_480


class Reservoir:
    """Rows in write order, with at least one for each period.

    Attributes:
        counts: The number of rows that it holds of each period.
    """

    def __init__(self) -> None:
        self.counts: Ints = np.zeros(0, np.int64)
        self._table: Table = np.zeros((0, 0), np.float32)
        self._sources: Ints = np.zeros((0, 2), np.int64)
        self._start = self._end = 0

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def rows(self) -> Table:
        return self._table[self._start : self._end]

    @property
    def slots(self) -> Ints:
        return self._sources[self._start : self._end, 0]

    @property
    def env_indices(self) -> Ints:
        return self._sources[self._start : self._end, 1]

    @property
    def periods(self) -> Ints:
        return np.arange(len(self)).repeat(self.counts)

    def append(self, rows: Table, slots: Ints, env_indices: Ints, counts: Ints) -> None:
        if len(self.rows) + len(rows) > _CAPACITY:
            self._thin_old_periods()
        if self._end + len(rows) > len(self._table):
            size = len(self.rows) + len(rows)
            self._table = self._table.reshape(len(self._table), rows.shape[1])
            self._compact_rows(slice(None), size + min(size, _NEWEST_ROWS))
        added = slice(self._end, self._end + len(rows))
        self._table[added], self._sources[added] = rows, np.column_stack([slots, env_indices])
        self._end += len(rows)
        self.counts = np.concatenate([self.counts, counts])

    def find_window_start(self, row_count: int) -> int:
        """Returns the latest period from which at least `row_count` rows follow, or 0."""
        totals = self.counts[::-1].cumsum()
        return max(len(self) - 1 - int(totals.searchsorted(row_count)), 0)

    def draw_rows(self, periods: Ints, count: int, rng: np.random.Generator) -> Table:
        """Returns `count` evenly spaced rows of each period in turn; a shorter period repeats rows."""
        return self.rows[self._find_indices(periods, np.full(len(periods), count), rng.random(len(periods)))]

    def regroup(self, regrouping: Regrouping) -> None:
        kept = regrouping.kept[: len(self)]
        merged = regrouping.merged_periods[regrouping.merged_periods + 1 < len(self)]
        has_rows = kept.copy()
        has_rows[merged + 1] = True
        evicted_count = int((~has_rows).sum())
        if has_rows[evicted_count:].all():
            self._start += int(self.counts[:evicted_count].sum())
        else:
            self._compact_rows(has_rows.repeat(self.counts), len(self._table))
        self.counts[merged] += self.counts[merged + 1]
        self.counts = self.counts[kept]

    def reload_rows(self, is_stored: Flags, read_rows: Callable[[Ints], Table]) -> None:
        """Reads the rows `is_stored` again, after they were edited in the store."""
        indices = np.flatnonzero(is_stored)
        for chunk in np.array_split(indices, len(indices) // _NEWEST_ROWS + 1):
            self.rows[chunk] = read_rows(self.slots[chunk])

    def get_arrays(self) -> list[np.ndarray]:
        """Returns the arguments with which `append` rebuilds this reservoir."""
        return [self.rows, self.slots, self.env_indices, self.counts]

    def _thin_old_periods(self) -> None:
        old_count, counts = self.find_window_start(_NEWEST_ROWS), self.counts.copy()
        counts[:old_count] = np.minimum(counts[:old_count], _THINNED_ROWS // max(old_count, 1))
        indices = self._find_indices(np.arange(len(self)), counts, np.full(len(self), 0.5))
        self._compact_rows(indices, len(self._table))
        self.counts = counts

    def _find_indices(self, periods: Ints, counts: Ints, offsets: Floats) -> Ints:
        lengths = self.counts[periods]
        return compute_stratified_positions(self.counts.cumsum()[periods] - lengths, lengths, counts, offsets)

    def _compact_rows(self, selection: Any, size: int) -> None:
        rows, sources = self.rows[selection], self._sources[self._start : self._end][selection]
        self._table, self._sources = (
            np.empty((size, rows.shape[1]), np.float32),
            np.empty((size, 2), np.int64),
        )
        self._table[: len(rows)], self._sources[: len(rows)] = rows, sources
        self._start, self._end = 0, len(rows)
