"""The abrupt changes in a user's table, as columns to add and as a list to print."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from omegabuffer.changes import find_changes
from omegabuffer.supervised.columns import format_cell, format_number
from omegabuffer.supervised.tables import Table
from omegabuffer.weights import Floats

RANK, SIZE, CONFIDENCE = "change_rank", "change_size", "change_confidence"
ADDED_COLUMNS = ("prediction", "p_change", RANK, SIZE, CONFIDENCE)
# Time and memory grow with the square of the number of inputs.
_MAX_INPUTS = 1000
_MAX_PRINTED_CHANGES = 50


@dataclass(frozen=True)
class TableChanges:
    """The result of `find_table_changes`. Each array has an entry for every row, in the file's order."""

    columns: dict[str, np.ndarray]
    times: np.ndarray
    y: np.ndarray
    summary: str

    def get_output_columns(self) -> dict[str, np.ndarray | pl.Series]:
        """Returns the columns to append to the table."""
        return {**self.columns, RANK: pl.Series(self.columns[RANK], nan_to_null=True).cast(pl.Int64)}


def find_table_changes(
    table: Table, target: str, time: str | None, *, ignore: Iterable[str] = (), sensitivity: float = 0.5
) -> TableChanges:
    """`find_changes` for a table. Every column is an input but the time, the target and those to ignore."""
    target = table.resolve_name(target)
    y = table.numbers(target)
    if np.isinf(y).any():
        raise ValueError(f"column {target!r} is infinite in row {np.isinf(y).argmax() + 1}")
    timestamps = _read_timestamps(table, time, target) if time else None
    times = np.arange(1, len(y) + 1) if timestamps is None else timestamps.to_numpy()
    inputs = table.encode_inputs(exclude=filter(None, [target, time, *ignore]))
    if len(inputs.names) > _MAX_INPUTS:
        raise ValueError(
            f"the columns make {len(inputs.names):,} inputs, over the limit of {_MAX_INPUTS:,}; --ignore some"
        )

    order = times.argsort(kind="stable")
    found = find_changes(inputs[order], y[order], sensitivity=sensitivity)
    columns = {name: np.full(len(y), np.nan) for name in ADDED_COLUMNS}
    columns["prediction"][order], columns["p_change"][order] = found.prediction, found.p_change.round(6)
    for rank, (step, size, confidence) in enumerate(found.changes, start=1):
        for name, value in ((RANK, rank), (SIZE, size), (CONFIDENCE, round(confidence, 6))):
            columns[name][order[step]] = value

    lines = [*_format_listing(list_changes(columns[RANK], columns[SIZE], columns[CONFIDENCE], timestamps))]
    labelled_rows = order[~np.isnan(y[order])]
    if len(labelled_rows) > 1:
        errors: Floats = abs(columns["prediction"] - y)
        errors = errors[labelled_rows[1:]]
        error = errors.mean()
        steps: Floats = np.diff(y[labelled_rows])
        naive_error = np.abs(steps).mean()
        lines.append(
            f"Mean absolute error {error:.4g}; repeating the previous target gives {naive_error:.4g}."
        )
    return TableChanges(columns, times, y, "\n".join(lines))


def list_changes(
    rank: np.ndarray, size: np.ndarray, confidence: np.ndarray, timestamps: pl.Series | None
) -> list[list[str]]:
    """Returns a header row and a row of text for each change, in order of `rank`."""
    rows: list[int] = np.flatnonzero(rank > 0).tolist()
    rows.sort(key=lambda row: float(rank[row]))
    listing = [["row", "size", "confidence"]]
    listing += [
        [str(row + 1), "+" * bool(size[row] > 0) + format_number(size[row]), f"{confidence[row]:.3f}"]
        for row in rows
    ]
    if timestamps is None:
        return listing
    times = [timestamps.name, *(format_cell(timestamps[row]) for row in rows)]
    return [[time, *cells] for time, cells in zip(times, listing, strict=True)]


def _read_timestamps(table: Table, time: str, target: str) -> pl.Series:
    timestamps = table.read_times(time)
    if timestamps.name == target:
        raise ValueError(f"{target!r} cannot be both --time and --target")
    if timestamps.has_nulls():
        raise ValueError(
            f"column {timestamps.name!r} is empty in row {timestamps.is_null().arg_true()[0] + 1}"
        )
    return timestamps


def _format_listing(rows: list[list[str]]) -> Iterator[str]:
    count, printed_rows = len(rows) - 1, rows[: 1 + _MAX_PRINTED_CHANGES]
    if not count:
        yield "Found no abrupt change."
        return
    yield f"Found {count:,} abrupt changes, largest first:" if count > 1 else "Found 1 abrupt change:"
    widths = [max(map(len, column)) for column in zip(*printed_rows, strict=True)]
    for row in printed_rows:
        yield "  " + "  ".join(map(str.rjust, row, widths))
    if count > _MAX_PRINTED_CHANGES:
        yield f"  Those are the largest {_MAX_PRINTED_CHANGES}; the column {RANK} has all."
