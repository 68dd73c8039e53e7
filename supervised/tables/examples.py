"""Splits a table into inputs, timestamps and a target."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from omegabuffer.supervised.columns import FeatureMatrix, encode_features, is_category, to_float_array
from omegabuffer.supervised.columns.encoding import find_missing, flatten_column
from omegabuffer.supervised.columns.outliers import mask_outlier_times
from omegabuffer.supervised.tables.table import Table


class TableExamples(NamedTuple):
    """A mask of the rows that have a time and a target, and those rows' inputs, timestamps and targets."""

    valid_mask: np.ndarray
    inputs: FeatureMatrix
    timestamps: pl.Series
    target: pl.Series | None


def read_examples(table: Table, time: str, target: str | None, ignore: Iterable[str] = ()) -> TableExamples:
    """Every column is an input but the time, the target and those to ignore."""
    timestamps = table.read_times(time)
    outcome = None if target is None else _read_target(table, target, timestamps.name)
    valid_mask = np.isfinite(to_float_array(timestamps))
    if outcome is not None:
        for element in flatten_column(outcome):
            valid_mask &= ~find_missing(element)
        outcome = outcome.filter(valid_mask)
    timestamps = timestamps.filter(valid_mask)
    if timestamps.n_unique() < 2:
        rows = "" if valid_mask.all() else " in the rows that can be used"
        raise ValueError(
            f"column {timestamps.name!r} has a single time value{rows}, and drift needs at least two"
        )

    columns = table.iterate_inputs(exclude=filter(None, [time, target, *ignore]))
    times = mask_outlier_times(to_float_array(timestamps))
    inputs = encode_features((column.filter(valid_mask) for column in columns), len(times), times)
    if outcome is None and not inputs.names:
        raise ValueError(f"the table has no column but {timestamps.name!r} that can show drift")
    return TableExamples(valid_mask, inputs, timestamps, outcome)


def _read_target(table: Table, name: str, time: str) -> pl.Series:
    column = table.read_column(name)
    if column.name == time:
        raise ValueError(f"column {time!r} cannot be both the time and the target")
    if column.null_count() == len(column):
        raise ValueError(f"column {column.name!r} is empty")
    is_text = is_category(column) and not column.dtype.is_nested()
    if is_text and column.n_unique() > max(len(column) / 2, 20):
        raise ValueError(f"column {column.name!r} cannot be a target: most of its text values are unique")
    return column
