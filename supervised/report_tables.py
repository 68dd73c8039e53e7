"""A report's section on a table that `weigh` or `changes` wrote."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from omegabuffer.report import charts, weights
from omegabuffer.report.charts import TimeAxis
from omegabuffer.report.page import Panel, Section, format_count
from omegabuffer.supervised.columns import encode_features, to_float_array
from omegabuffer.supervised.columns.outliers import mask_outlier_times
from omegabuffer.supervised.explanation import explain_weights
from omegabuffer.supervised.table_changes import ADDED_COLUMNS, CONFIDENCE, RANK, SIZE, list_changes
from omegabuffer.supervised.tables import Table
from omegabuffer.weights import Floats, effective_rows

_TIME_NAMES = ("time", "date", "datetime", "timestamp", "t", "day", "week", "month", "year")
_P_CHANGE_THRESHOLD = 0.5
_MAX_LISTED_CHANGES = 1000


def table_section(
    path: str | Path,
    *,
    time: str | None = None,
    target: str | None = None,
    with_map: bool = False,
    horizon: Any = None,
    ignore: Iterable[str] = (),
    categorical: Iterable[str] = (),
    decimal: str | None = None,
    dates: str | None = None,
    missing: Iterable[str] | None = None,
) -> Section:
    """Describes a table with `omega`, or with `prediction` and `p_change`, as a source for `write_report`.

    The arguments are the options of `omegabuffer report`; `with_map` is `--map`.
    """
    ignore = list(ignore)
    table = Table(path, decimal=decimal, dates=dates, missing=missing, categorical=categorical)
    has_weights, has_predictions = "omega" in table.names, {"prediction", "p_change"} <= set(table.names)
    if not has_weights and not has_predictions:
        raise ValueError(
            f"{path} has no column omega, nor prediction and p_change; "
            "give a table that weigh or changes wrote, or a run directory"
        )
    column = table.read_times(time) if time else _infer_time_column(table)
    time = None if column is None else column.name
    time_axis, times = TimeAxis("row"), np.arange(1.0, len(table) + 1)
    if column is not None:
        time_axis, times = (
            TimeAxis("time", dates=column.dtype in (pl.Date, pl.Datetime)),
            to_float_array(column),
        )
    times = mask_outlier_times(times)
    axis = f"along column {time!r}" if time else "in the file's order; --time names a column to use instead"
    description = f"{format_count(len(table), 'row')}, drawn {axis}."

    panels = []
    if has_weights:
        omega = table.numbers("omega")
        valid_weights = omega[~np.isnan(omega)]
        lowest, highest = float(valid_weights.min()), float(valid_weights.max())
        if not (lowest >= 0 and 0 < highest < math.inf):
            raise ValueError(
                f"column 'omega' of {path} must hold finite weights, none negative and not all 0"
            )
        positive_weights: Floats = valid_weights[valid_weights > 0]
        effective = effective_rows(np.log(positive_weights))
        description += f" {weights.format_effective_size(effective, effective / len(valid_weights))}"
        panels.append(weights.build_weight_panel(charts.downsample_curve(times, omega), time_axis))
        panels += _build_explanation_panels(table, omega, column, target, ignore)
        if with_map:
            panels.append(_build_map_panel(table, omega, time_axis, time, target, horizon, ignore))
        else:
            description += " --map adds a map of which times resemble which."
    if has_predictions:
        panels += _build_change_panels(table, column, times, time_axis, target)
    return Section(str(path), description, panels)


def _infer_time_column(table: Table) -> pl.Series | None:
    """Returns the column named in `_TIME_NAMES`, or else the first date column named like a date or time."""
    by_lowercase_name = {name.casefold(): name for name in table.names}
    exact_matches = [by_lowercase_name[name] for name in _TIME_NAMES if name in by_lowercase_name]
    partial_matches = [
        original for name, original in by_lowercase_name.items() if "date" in name or "time" in name
    ]
    for name in dict.fromkeys(exact_matches + partial_matches):
        column = table.read_column(name)
        if column.dtype.is_temporal():
            return column
        if name in exact_matches and column.dtype.is_numeric() and column.count():
            return table.read_times(name)
    return None


def _build_explanation_panels(
    table: Table, omega: np.ndarray, time: pl.Series | None, target: str | None, ignore: Iterable[str]
) -> Iterator[Panel]:
    """Recomputes the explanation that `weigh` printed from the table's `omega` column."""
    weighted = ~np.isnan(omega)
    excluded = [name for name in ("omega", *ADDED_COLUMNS) if name in table.names]
    excluded += [*ignore, *filter(None, [target, None if time is None else time.name])]
    outcome = table.read_column(target) if target else None
    if outcome is not None and outcome.dtype.is_nested():
        outcome = None  # As in weigh, only a scalar target is explained.
    if outcome is not None:
        weighted &= outcome.is_not_null().to_numpy()
        outcome = outcome.filter(weighted)
    times = np.arange(1.0, len(table) + 1) if time is None else to_float_array(time)
    try:
        columns = (column.filter(weighted) for column in table.iterate_inputs(excluded))
        inputs = encode_features(columns, int(weighted.sum()), mask_outlier_times(times[weighted]))
        lines = explain_weights(inputs, outcome, omega[weighted])
    except ValueError as error:  # A column that weigh ignored must not fail the whole report.
        lines = [f"The inputs cannot be compared, because of {error}. --ignore leaves a column out."]
    if not target:
        lines.append("--target adds the class shares, and the columns whose effect changed.")
    yield from weights.build_explanation_panels(lines)


def _build_map_panel(
    table: Table,
    omega: np.ndarray,
    time_axis: TimeAxis,
    time: str | None,
    target: str | None,
    horizon: Any,
    ignore: Iterable[str],
) -> Panel:
    if not time:
        raise ValueError("--map needs --time, as weigh did")
    from omegabuffer.supervised.weigh import weigh

    refitted = weigh(table, time, target, horizon=horizon, ignore=["omega", *ignore])
    # Another fit's map would not explain the table's weights.
    differences: Floats = np.abs(refitted.omega - omega)
    if not np.nanmean(differences) < 0.02:
        raise ValueError(
            "weighing the table again gives other weights; give --map the options that weigh had, such as "
            "--time, --target, --horizon and --ignore"
        )
    return weights.build_map_panel(*refitted.fit.resemblance(charts.MAP_SIZE), time_axis)


def _build_change_panels(
    table: Table, time: pl.Series | None, times: np.ndarray, time_axis: TimeAxis, target: str | None
) -> Iterator[Panel]:
    prediction, p_change = table.numbers("prediction"), table.numbers("p_change")
    is_ranked = {RANK, SIZE, CONFIDENCE} <= set(table.names)
    if is_ranked:
        rank, size, confidence = (
            to_float_array(table.read_column(name)) for name in (RANK, SIZE, CONFIDENCE)
        )
        listing = list_changes(rank, size, confidence, time)
        caption = (
            f"{format_count(len(listing) - 1, 'abrupt change')}, largest first. The size is how far each "
            "moved the predictions, and the confidence is the probability of a jump against noise or a trend."
        )
        if len(listing) > 1 + _MAX_LISTED_CHANGES:
            caption += f" The largest {_MAX_LISTED_CHANGES:,} are listed."
        yield Panel("Changes", caption, rows=listing[: 1 + _MAX_LISTED_CHANGES] if len(listing) > 1 else ())
        marked = (rank > 0) & (rank <= charts.MAX_MARKER_COUNT)
    else:  # The first release wrote p_change alone.
        marked = p_change > _P_CHANGE_THRESHOLD
    marked_times: Floats = times[marked & np.isfinite(times)]
    changes = np.unique(marked_times).tolist()
    curves = [(charts.downsample_curve(times, prediction), charts.BLUE)]
    legend = {"prediction": charts.BLUE}
    caption = "Each row was predicted before it was learned. With many rows, a point is their mean."
    if target:
        actual = table.numbers(target)
        curves.insert(0, (charts.downsample_curve(times, actual), charts.GREY))
        legend[f"target, {table.resolve_name(target)}"] = charts.GREY
    else:
        caption += " --target adds the true values and the error."
    marks = weights.build_change_legend(changes)
    yield Panel(
        "Predictions", caption, charts.plot_lines(curves, time_axis, "value", changes), legend | marks
    )

    caption = "The peak probability of a new change, as it looked at the time. An outlier raises it too."
    if not is_ranked:
        caption += f" Above {_P_CHANGE_THRESHOLD}: {weights.list_changes(changes, time_axis)}"
    peaks = [(charts.downsample_curve(times, p_change, peaks=True), charts.RED)]
    yield Panel(
        "Probability of a change", caption, charts.plot_lines(peaks, time_axis, "p_change", y_range=(0, 1.05))
    )

    if target:
        absolute_errors: Floats = np.abs(prediction - actual)
        errors = [(charts.downsample_curve(times, absolute_errors), charts.BLUE)]
        caption = "The error should leap at a change, and fall back as the model adapts."
        svg = charts.plot_lines(errors, time_axis, "mean absolute error", changes, y_range=(0, None))
        yield Panel("Prediction error", caption, svg, marks)
