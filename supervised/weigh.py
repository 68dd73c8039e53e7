"""Computes sample weights for a table, and a text summary of the drift."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from omegabuffer.arrays import TimeWeights
from omegabuffer.core.history import MAX_PERIOD_COUNT
from omegabuffer.estimators import SupervisedEstimator
from omegabuffer.supervised.columns import format_cell, is_measured_in_days, to_float_array
from omegabuffer.supervised.columns.frames import ParsedTimes
from omegabuffer.supervised.columns.outliers import mask_outlier_times
from omegabuffer.supervised.horizons import format_horizon
from omegabuffer.supervised.tables import Table
from omegabuffer.supervised.tables.examples import read_examples

OMEGA = "omega"
_MIN_RESEMBLANCE = 0.7
_MAX_PRINTED_SPANS = 5
_SMALL_TABLE_ROWS = 200
_DRIFT_DESCRIPTIONS = {
    "inputs": "the inputs",
    "labels": "how often each value of {target} occurs",
    "relation": "how {target} follows from the other columns",
}


@dataclass(frozen=True)
class Weighed:
    """The result of `weigh`.

    Attributes:
        omega: A weight for each row of the table; NaN where its time or target is empty.
        fit: The other rows' weights, with `diagnostics()` and `resemblance()`.
        summary: A description of the horizon, the drift and the weights.
    """

    omega: np.ndarray
    fit: TimeWeights
    summary: str


def weigh(
    table: Table | str | Path,
    time: str,
    target: str | None = None,
    *,
    horizon: Any = None,
    ignore: Iterable[str] = (),
    seed: int = 0,
) -> Weighed:
    """`time_weights` for a table. Every column is an input but the time, the target and those to ignore."""
    table = table if isinstance(table, Table) else Table(table)
    valid_mask, inputs, timestamps, outcome = read_examples(table, time, target, ignore)
    estimator = SupervisedEstimator()
    fit = TimeWeights(
        inputs, ParsedTimes(timestamps), outcome, horizon=horizon, estimator=estimator, seed=seed
    )
    omega = np.full(len(table), np.nan)
    omega[valid_mask] = fit.weights

    lines = [
        _describe_horizon(fit, timestamps, is_default=horizon is None),
        *_describe_drift(fit, estimator.drift, timestamps, None if outcome is None else outcome.name),
        *fit.explanation,
    ]
    if inputs.time_like_columns:
        lines.append(
            f"Left out, because they only count time: {', '.join(map(repr, inputs.time_like_columns))}."
        )
    if not valid_mask.all():
        lines.append(f"Rows with an empty time or target have no {OMEGA}: {(~valid_mask).sum():,}.")
    return Weighed(omega, fit, "\n".join(lines))


def _describe_horizon(fit: TimeWeights, timestamps: pl.Series, *, is_default: bool) -> str:
    span = format_horizon(fit.horizon, dates=is_measured_in_days(timestamps))
    line = f"Weighted for a model that serves for {span}"
    if not is_default:
        return f"{line}."
    reason = ", the longest cycle in the data" if fit.horizon == fit.cycle else ""
    return f"{line}{reason}; --horizon sets this."


def _describe_drift(
    fit: TimeWeights, drift: list[str], timestamps: pl.Series, target: str | None
) -> Iterator[str]:
    row_count = len(fit.weights)
    if not drift:
        caveat = f" {row_count} rows can show very little." if row_count < _SMALL_TABLE_ROWS else ""
        yield f"No drift found that weights would correct, so every {OMEGA} is 1.{caveat}"
        return
    kinds = [_DRIFT_DESCRIPTIONS[kind if target else "inputs"].format(target=repr(target)) for kind in drift]
    yield f"Found drift in {', and in '.join(kinds)}."
    yield f"Periods that resemble the present: {_describe_similar_spans(fit, timestamps)}."
    effective_row_count = fit.diagnostics()["effective_rows"]
    fraction = effective_row_count / row_count
    yield f"The weights keep an effective {effective_row_count:,.0f} of {row_count:,} rows ({fraction:.0%})."


def _describe_similar_spans(fit: TimeWeights, timestamps: pl.Series) -> str:
    """Formats the latest span of periods that resemble the present, and the longest earlier ones."""
    times, resemblance = fit.resemblance(MAX_PERIOD_COUNT)
    is_similar = np.concatenate([[False], resemblance[-1] >= _MIN_RESEMBLANCE, [False]])
    is_edge = np.diff(is_similar)
    *earlier, latest = np.flatnonzero(is_edge).reshape(-1, 2).tolist()
    printed_spans = [
        *sorted(sorted(earlier, key=lambda span: span[0] - span[1])[: _MAX_PRINTED_SPANS - 1]),
        latest,
    ]

    inlier_times = mask_outlier_times(to_float_array(timestamps))
    distinct = timestamps.filter(np.isfinite(inlier_times)).unique().sort()
    numbers = to_float_array(distinct)
    # A period's time is its mean, so its rows reach about half way to its neighbours.
    boundaries = np.concatenate([[0], numbers.searchsorted((times[1:] + times[:-1]) / 2), [len(numbers)]])

    def format_time(index: int) -> str:
        return format_cell(distinct[int(index)])

    spans = [
        dict.fromkeys(
            [format_time(boundaries[first]), format_time(max(boundaries[end] - 1, boundaries[first]))]
        )
        for first, end in printed_spans
    ]
    others = len(earlier) + 1 - len(printed_spans)
    return ", ".join(" to ".join(span) for span in spans) + (f", and {others} more" if others else "")
