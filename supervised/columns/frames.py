"""Reads arrays, tensors and pandas or polars data frames as inputs, times and targets."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from omegabuffer.supervised.columns.encoding import (
    FeatureMatrix,
    encode_features,
    find_missing,
    flatten_column,
    format_cell,
    is_category,
    to_float_array,
)
from omegabuffer.supervised.columns.parsing import parse_input, parse_times
from omegabuffer.supervised.columns.text import Notation

# A wider array of finite numbers holds pixels or embeddings, and is used as it is.
_MAX_TABULAR_COLUMNS = 256


@dataclass(frozen=True)
class ParsedTimes:
    """Marks times that are already parsed, so that `read_times` does not reinterpret numbers as dates."""

    column: pl.Series


def read_times(t: Any) -> pl.Series:
    """Returns `t` as a series with one number or date for each row."""
    if isinstance(t, ParsedTimes):
        return t.column
    columns = list(_iterate_columns(t, "t", categories=False))
    if len(columns) != 1:
        raise ValueError(f"t must have one value a row, not {len(columns)}.")
    try:
        column = parse_times(columns[0].alias("t"), Notation())
    except ValueError as error:
        raise ValueError(f"{error}. In Python, convert t to dates first.") from None
    if is_category(column):
        raise ValueError(f"t must be numbers, dates or text like '2024-01-31', not {columns[0][0]!r}.")
    times = to_float_array(column)
    _reject_missing(~np.isfinite(times), "t")
    if not len(times) or times.min() == times.max():
        raise ValueError(f"t needs at least two different times to show drift, but has {min(len(times), 1)}.")
    return column


def read_inputs(x: Any, times: np.ndarray) -> FeatureMatrix:
    if not isinstance(x, FeatureMatrix) and not _is_frame(x):
        x = _to_2d_array(x, "x")
    if len(x) != len(times):
        raise ValueError(f"x has {len(x)} rows, but t has {len(times)}.")
    if isinstance(x, FeatureMatrix):
        return x
    is_wide = isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.shape[1] > _MAX_TABULAR_COLUMNS
    if is_wide and np.isfinite(x.sum()):
        return FeatureMatrix.from_array(x)
    columns = (
        parse_input(column, Notation()) if column.dtype == pl.String else column
        for column in _iterate_columns(x, "x")
    )
    return encode_features(columns, len(times), times)


def read_targets(y: Any, row_count: int) -> list[pl.Series]:
    """Returns each column of `y`, as numbers or as labels."""
    targets = []
    for column in _iterate_columns(y, "y"):
        if len(column) != row_count:
            raise ValueError(f"y has {len(column)} rows, but t has {row_count}.")
        if column.dtype == pl.String and column.cast(pl.Float64, strict=False).count() == column.count():
            column = parse_input(column, Notation())
        _reject_missing(find_missing(column), "y")
        targets.append(column)
    return targets


def _reject_missing(is_missing: np.ndarray, name: str) -> None:
    if is_missing.any():
        raise ValueError(f"{name} is missing or infinite at row {is_missing.argmax()}. Drop such rows first.")


def _is_frame(values: Any) -> bool:
    return isinstance(values, pl.DataFrame | pl.Series) or hasattr(values, "iloc")


def _to_2d_array(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):  # A tensor. NumPy has no bfloat16.
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy(force=True)
    if np.ma.is_masked(values):
        values = _fill_masked(values)
    array = values.toarray() if hasattr(values, "toarray") else np.asarray(values)
    if not array.ndim or not len(array):
        raise ValueError(f"{name} must have one or more rows, but has shape {array.shape}.")
    return array.reshape(len(array), -1)


def _fill_masked(values: np.ma.MaskedArray) -> np.ndarray:
    """Replaces masked entries with the missing value of their dtype."""
    if values.dtype.kind in "biuf":
        return values.astype(float).filled(np.nan)
    if values.dtype.kind in "mM":
        return values.filled(values.dtype.type("NaT", "s"))
    filled = values.data.astype(object)
    filled[values.mask] = None
    return filled


def _iterate_columns(values: Any, name: str, *, categories: bool = True) -> Iterator[pl.Series]:
    """Yields scalar columns. Without `categories`, a pandas category is read as its values."""
    for column in _iterate_series(values, name, categories=categories):
        yield from flatten_column(column)


def _iterate_series(values: Any, name: str, *, categories: bool) -> Iterator[pl.Series]:
    if isinstance(values, pl.DataFrame):
        yield from values
    elif isinstance(values, pl.Series):
        yield values
    elif hasattr(values, "to_series"):  # A pandas index.
        yield from _iterate_series(values.to_series(), name, categories=categories)
    elif _is_frame(values):
        # Column by column, because polars needs pyarrow to take a pandas frame whole.
        for label, column in values.items() if values.ndim > 1 else [(values.name, values)]:
            label = name if label is None else label
            if hasattr(column.dtype, "categories"):
                if categories:
                    names = pl.Series(
                        str(label), [*map(format_cell, column.dtype.categories), None], pl.String
                    )
                    yield names.gather(column.cat.codes.to_numpy()).cast(pl.Categorical)
                    continue
                column = column.astype(object).infer_objects()
            if hasattr(column.dtype, "freq"):
                column = column.dt.to_timestamp()
            elif getattr(column.dtype, "tz", None):
                column = column.dt.tz_convert(None)
            is_numpy_dtype = isinstance(column.dtype, np.dtype) and column.dtype != object
            yield _to_series(
                str(label), column.to_numpy() if is_numpy_dtype else column.to_numpy(object, na_value=None)
            )
    else:
        array = _to_2d_array(values, name)
        for index, column in enumerate(array.T):
            yield _to_series(name if array.shape[1] == 1 else f"{name}[{index}]", column)


def _to_series(name: str, values: np.ndarray) -> pl.Series:
    if values.dtype.kind == "c":
        raise ValueError(f"{name} holds complex numbers.")
    if values.dtype.kind in "mM":
        return pl.Series(name, values.astype(f"{values.dtype.kind}8[us]"))
    if values.dtype != object:
        return pl.Series(name, values.astype(str) if values.dtype.kind == "S" else values)
    cells = [_normalize_cell(cell) for cell in values]
    if any(isinstance(cell, datetime.datetime) for cell in cells):
        return pl.Series(name, cells, dtype=pl.Datetime("us", "UTC"))
    return pl.Series(name, cells, strict=False)


def _normalize_cell(cell: Any) -> Any:
    """Returns None for NaN, NaT, pandas' NA and a masked entry, and a list for an array."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    # NA has no truth value, and importing pandas to compare with it would be slow.
    return None if type(cell).__name__ == "NAType" or cell != cell else cell
