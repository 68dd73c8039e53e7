"""Encodes numeric, categorical and temporal columns, with missing values, as a feature matrix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from omegabuffer.weights import Floats

# The most frequent categories need two rows each. The others, up to MAX_CATEGORIES, need more.
_TOP_CATEGORY_COUNT, _MIN_TAIL_CATEGORY_ROWS, MAX_CATEGORIES = 32, 20, 256
# Up to this many distinct values outside the inlier range with this margin are sentinels, such as -9999.
_MAX_SENTINELS, _SENTINEL_MARGIN = 4, 10.0
_MAX_NUMERIC_CLASSES = 16
_MAX_ARRAY_LENGTH = 4096
_SAMPLE_ROW_COUNT = 2**14
_MICROSECONDS_PER_DAY = 86_400e6


@dataclass(frozen=True)
class FeatureMatrix:
    """Model inputs. Indexing by rows returns their dense matrix; one-hot columns are expanded only then.

    Attributes:
        compact: [rows, k]: numbers, and one code for each column of categories.
        names: A name for each feature.
        columns: The name of the column that each feature comes from.
        compact_indices: The column index of each feature in `compact`.
        codes: The code that each feature indicates, or -1 for a number.
        time_like_columns: The columns that were excluded because they are a function of time.
    """

    compact: np.ndarray
    names: list[str]
    columns: list[str]
    compact_indices: np.ndarray
    codes: np.ndarray
    time_like_columns: list[str] = field(default_factory=list)

    @classmethod
    def from_array(cls, matrix: np.ndarray) -> "FeatureMatrix":
        names = [f"x[{index}]" for index in range(matrix.shape[1])]
        return cls(matrix, names, names, np.arange(len(names)), np.full(len(names), -1))

    def __len__(self) -> int:
        return len(self.compact)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        indicators = self.codes >= 0
        if not indicators.any():
            return self.compact[rows]
        values = self.compact[rows].take(self.compact_indices, axis=1)
        return np.equal(values, self.codes, out=values, where=indicators, casting="unsafe")


def is_category(column: pl.Series) -> bool:
    return not (
        column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype in (pl.Boolean, pl.Null)
    )


def is_label(target: pl.Series) -> bool:
    """Returns whether `target` holds class labels: it is categorical, or has few distinct values."""
    return is_category(target) or target.n_unique() <= _MAX_NUMERIC_CLASSES


def is_measured_in_days(column: pl.Series) -> bool:
    """Whether `to_float_array` gives days."""
    return column.dtype in (pl.Date, pl.Datetime, pl.Duration)


def to_float_array(column: pl.Series) -> np.ndarray:
    """Returns `column` as float64, with NaN for nulls. Dates become days since 1970."""
    if column.dtype in (pl.Date, pl.Datetime):
        column = column.dt.epoch("us") / _MICROSECONDS_PER_DAY
    elif column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / _MICROSECONDS_PER_DAY
    return column.cast(pl.Float64).to_numpy()


def find_missing(column: pl.Series) -> np.ndarray:
    """Returns a mask of the cells that are null, NaN or infinite."""
    return column.is_null().to_numpy() if is_category(column) else ~np.isfinite(to_float_array(column))


def flatten_column(column: pl.Series) -> Iterator[pl.Series]:
    """Yields `column`, or one for each array element or struct field. Short lists are padded with null."""
    if column.dtype == pl.Struct:
        for member in column.struct.unnest():
            yield from flatten_column(member.alias(f"{column.name}.{member.name}"))
    elif column.dtype.is_nested():
        lists = column.arr.to_list() if column.dtype == pl.Array else column
        length = int(lists.list.len().fill_null(0).to_numpy().max(initial=0))
        if length > _MAX_ARRAY_LENGTH:
            raise ValueError(
                f"column {column.name!r} has arrays of {length:,} elements, over the limit of "
                f"{_MAX_ARRAY_LENGTH:,}; --ignore it, and end --out in .parquet"
            )
        for index in range(length):
            yield from flatten_column(
                lists.list.get(index, null_on_oob=True).alias(f"{column.name}[{index}]")
            )
    else:
        yield column


def format_cell(value: Any) -> str:
    """Formats a cell for display, without a midnight time of day."""
    return f"{value:.12g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")


def format_number(value: float) -> str:
    """Formats a statistic with three significant digits, or a large one as an integer."""
    return f"{value:,.0f}" if 999 <= abs(value) < 1e15 else f"{value:.3g}"


def encode_features(
    columns: Iterable[pl.Series], row_count: int, times: np.ndarray | None = None
) -> FeatureMatrix:
    """Encodes `columns` as model inputs.

    Numbers keep their units. A null, an infinity or a sentinel such as -9999 is imputed with the column's
    median and sets a missing indicator. Recurring categories are one-hot encoded, so names and free text add
    no feature. With `times`, dates and serial numbers that are correlated with them are excluded.
    """
    parts: list[np.ndarray] = []
    names, sources, compact_indices, codes, time_like_columns = [], [], [], [], []
    for column in columns:
        if times is not None and _is_time_like(column, times):
            time_like_columns.append(column.name)
            continue
        for values, feature_names, feature_codes in _encode_column(column):
            names += feature_names
            codes += feature_codes
            sources += [column.name] * len(feature_names)
            compact_indices += [len(parts)] * len(feature_names)
            parts.append(values)
    # Column-major order lets each part be freed as soon as it is copied, which halves the peak memory.
    compact = np.empty((row_count, len(parts)), order="F")
    while parts:
        values = parts.pop()
        compact[:, len(parts)] = values
    return FeatureMatrix(
        compact, names, sources, np.array(compact_indices, int), np.array(codes, int), time_like_columns
    )


def compute_inlier_range(values: np.ndarray, margin: float) -> tuple[float, float]:
    """Returns the 10% to 90% range of the distinct `values`, extended by `margin` times its length.

    Each value counts once, so neither a frequent sentinel nor a mass of zeros distorts it.
    """
    distinct = np.unique(values[:: 1 + len(values) // _SAMPLE_ROW_COUNT]).astype(float)
    if len(distinct) < 3:
        return -np.inf, np.inf
    trim_count = max(len(distinct) // 10, min(len(distinct) // 3, _MAX_SENTINELS))
    low, high = distinct[trim_count], distinct[-1 - trim_count]
    steps: Floats = np.diff(distinct)
    median_step = float(np.quantile(steps, 0.5, method="lower"))
    length = max(high - low, median_step)
    return low - margin * length, high + margin * length


def _encode_column(column: pl.Series) -> Iterator[tuple[np.ndarray, list[str], list[int]]]:
    """Columns of `FeatureMatrix.compact`, each with the names and codes of its features."""
    if column.dtype in (pl.Object, pl.Binary):
        raise ValueError(f"column {column.name!r} holds {column.dtype}, not numbers, categories or dates")
    if is_category(column):
        text = column.cast(pl.String).alias("value")
        counts = text.drop_nulls().value_counts().sort("count", "value", descending=[True, False])
        min_count = (
            pl.when(pl.int_range(pl.len()) < _TOP_CATEGORY_COUNT).then(2).otherwise(_MIN_TAIL_CATEGORY_ROWS)
        )
        categories = counts.filter(pl.col("count") >= min_count)["value"].head(MAX_CATEGORIES)
        if len(categories):
            codes = text.cast(pl.Enum(categories), strict=False).to_physical().cast(pl.Int16).fill_null(-1)
            yield (
                codes.to_numpy(),
                [f"{column.name}={value}" for value in categories],
                list(range(len(categories))),
            )
        return
    values = to_float_array(column)
    is_missing = ~np.isfinite(values)
    if is_missing.all():
        return
    low, high = compute_inlier_range(values[~is_missing] if is_missing.any() else values, _SENTINEL_MARGIN)
    is_outlier = ~is_missing & ((values < low) | (values > high))
    if is_outlier.any() and len(np.unique(values[is_outlier])) <= _MAX_SENTINELS:
        is_missing |= is_outlier
    if not is_missing.any():
        yield values, [column.name], [-1]
    else:
        median = np.median(values[~is_missing])
        yield np.where(is_missing, median, values), [column.name], [-1]
        yield is_missing, [f"{column.name} is empty"], [-1]


def _is_time_like(column: pl.Series, times: np.ndarray) -> bool:
    """Returns whether `column` equals `times`, or is a date or serial number correlated with them."""
    if is_category(column):
        return False
    values = to_float_array(column)
    has_time = np.isfinite(times)
    if np.array_equal(values[has_time], times[has_time]):
        return True
    if not column.dtype.is_temporal() and (np.nan_to_num(values[:100]) % 1).any():
        return False
    is_finite = np.isfinite(values) & has_time
    values, times = values[is_finite], times[is_finite]
    if len(values) < 2 or not np.ptp(values) or not np.ptp(times):
        return False
    scaled: Floats = values / np.abs(values).max()
    correlation: float = np.corrcoef(scaled, times)[0, 1]
    is_correlated = abs(correlation) > 0.8
    return bool(is_correlated and (column.dtype.is_temporal() or _is_serial(values, times)))


def _is_serial(values: np.ndarray, times: np.ndarray) -> bool:
    """Whether the values are all different, and sorting by them sorts the times."""
    order = values.argsort()
    steps = np.diff(times[order])
    increasing, decreasing = float((steps > 0).mean()), float((steps < 0).mean())
    return bool(np.diff(values[order]).all()) and min(increasing, decreasing) < 0.01
