"""Selects the rows that a test compares."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from omegabuffer.core.history import History, Ints
from omegabuffer.estimators.predictive.encoding import Table
from omegabuffer.estimators.predictive.reservoir import Reservoir
from omegabuffer.estimators.predictive.settings import PredictiveSettings

# A window is searched for a change point together with the rows before it, up to this many windows in all.
SPAN_WINDOWS = 3
_PAIR_COUNT = 16
_PAIR_ROWS = 24


class Context(NamedTuple):
    """What a job may read. `read_rows` returns the encoded rows in some slots, as they are stored now."""

    history: History
    reservoir: Reservoir
    read_rows: Callable[[Ints], Table]
    settings: PredictiveSettings
    tolerance: float
    rng: np.random.Generator

    def read_positions(self, positions: Ints) -> Table:
        return self.read_rows(self.history.slots_at(positions.ravel()))


class Window(NamedTuple):
    """The rows of one test.

    Attributes:
        kind: "short" or "long" for the rows of all environments, or "env" for those of one.
        reference: The earlier rows.
        rows: The `size` newest rows, after some that precede them.
        slots: The slot of each of `rows`.
    """

    kind: str
    reference: Table
    rows: Table
    slots: Ints
    size: int


def select_reference(indices: Ints, size: int, rng: np.random.Generator) -> Ints:
    """Returns up to `size` of `indices`: half from the latest `size`, and half from all earlier ones."""
    if len(indices) <= size:
        return indices
    earlier = (np.arange(size // 2) + rng.random(size // 2)) * ((len(indices) - size) / (size // 2))
    return np.concatenate([indices[np.unique(earlier.astype(np.int64))], indices[-size::2]])


def select_window(context: Context, kind: str, indices: Ints, rows_since_change: int) -> Window | None:
    """Returns the newest window of the reservoir's rows `indices`, or None if there are too few."""
    short, reservoir = context.settings.short_window_rows, context.reservoir
    size = min(context.settings.long_window_rows, len(indices) // 3) if kind == "long" else short
    if size > rows_since_change or len(indices) < 1.75 * short or (kind == "long" and size < 2 * short):
        return None
    reference = select_reference(indices[:-size], max(size, 2 * short), context.rng)
    span = indices[-min(SPAN_WINDOWS * size, rows_since_change) :]
    return Window(kind, reservoir.rows[reference], reservoir.rows[span], reservoir.slots[span], size)


def select_env_window(context: Context, env_index: int, start: int) -> Window | None:
    """Reads a short window of one environment's rows since period `start` from the store."""
    size = context.settings.short_window_rows
    positions = find_positions(context.history, start, np.array([env_index]))[:, 0]
    if len(positions) < 1.75 * size:
        return None
    reference, span = select_reference(positions[:-size], 2 * size, context.rng), positions[-2 * size :]
    rows = context.read_positions(np.concatenate([reference, span]))
    return Window("env", rows[: len(reference)], rows[len(reference) :], context.history.slots_at(span), size)


def find_positions(history: History, start: int, env_indices: Ints, max_steps: int | None = None) -> Ints:
    """Returns [steps, environments], the closed positions from period `start`, thinned to `max_steps`."""
    count = history.num_envs
    first, end = (
        -(-int(history.edges[min(start, history.closed)]) // count),
        int(history.edges[history.closed]) // count,
    )
    stride = 1 if max_steps is None else max(-(-(end - first) // max_steps), 1)
    return np.arange(first, end, stride)[:, None] * count + env_indices


def select_period_pairs(periods: Ints, rng: np.random.Generator) -> Ints | None:
    """Returns [pairs, 2, rows], indices into `periods` that sample adjacent row ranges, or None for too few.

    A pair is the two halves of a period, or two periods if they are short.
    """
    edges = np.flatnonzero(np.diff(periods, prepend=-1, append=-1))
    if len(edges) <= _PAIR_COUNT // 2:
        return None
    first = rng.choice(len(edges) - 2, min(_PAIR_COUNT, len(edges) - 2), replace=False)
    starts, ends = edges[first], edges[first + 1]
    lengths = np.where(ends - starts < 2 * _PAIR_ROWS, edges[first + 2], ends) - starts
    offsets = (np.arange(2 * _PAIR_ROWS).reshape(2, -1) + rng.random()) / (2 * _PAIR_ROWS)
    return starts[:, None, None] + (offsets * lengths[:, None, None]).astype(np.int64)
