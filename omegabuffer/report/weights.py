"""Builds the panels that describe one set of weights, from a live object, a run or a table."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from omegabuffer.report import charts
from omegabuffer.report.charts import TimeAxis
from omegabuffer.report.page import Panel, Section, format_count
from omegabuffer.runs.statistics import Curve

# The (title, y-axis label, caption) of each log column that is plotted.
LOGGED_COLUMNS = {
    "return": ("Learning curve", "return", "Higher is better."),
    "accuracy": ("Accuracy", "accuracy, %", "Each model is tested on the time after its training data."),
    "effective_rows": (
        "Effective sample size",
        "effective rows",
        "How many equally weighted rows the weights are worth. It grows with the buffer while nothing "
        "drifts, and falls when little of the past resembles the present.",
    ),
    "effective_share": (
        "Effective sample size",
        "effective share of the rows, %",
        "How much of the data the weights are worth: 100% when all rows count alike.",
    ),
    "drift_evidence": (
        "Evidence of drift",
        "nats a row",
        "What knowing the time gains on held-out rows. Near 0, the world looks still.",
    ),
}
_MAX_LISTED_CHANGES = 12


@runtime_checkable
class Inspectable(Protocol):
    """A live source, such as a `TimeWeightedReplayBuffer` or a `TimeWeights`."""

    def diagnostics(self) -> dict[str, Any]: ...

    def resemblance(self, size: int = ...) -> tuple[np.ndarray, np.ndarray]: ...


def build_live_section(name: str, source: Inspectable, log: Sequence[Mapping[str, Any]]) -> Section:
    """Returns a section with the current weights of `source` and a chart for each column of `log`."""
    diagnostics = source.diagnostics()
    if not len(diagnostics["times"]):
        raise ValueError(f"{name} contains no rows, so there is nothing to report")
    time_axis = TimeAxis("episode" if getattr(source, "time_key", "") is None else "time")
    panels = build_diagnostic_panels(diagnostics, *source.resemblance(charts.MAP_SIZE), time_axis)
    panels += build_explanation_panels(getattr(source, "explanation", ()))
    for column in ("effective_rows", "drift_evidence", "return"):
        points = [(row.get("step", index), row[column]) for index, row in enumerate(log) if column in row]
        if points:
            title, y_label, caption = LOGGED_COLUMNS[column]
            steps, values = np.array([(float(step), float(value)) for step, value in points]).T
            curve = charts.downsample_curve(steps, values)
            x_axis = TimeAxis("step" if "step" in log[0] else "entry of the log")
            panels.append(Panel(title, caption, charts.plot_lines([(curve, charts.BLUE)], x_axis, y_label)))
    description = format_effective_size(diagnostics["effective_rows"], diagnostics["effective_share"])
    description += f" Evidence of drift: {diagnostics['drift_evidence']:.3g} nats a row."
    return Section(name, description, panels)


def build_diagnostic_panels(
    diagnostics: Mapping[str, Any],
    times: ArrayLike,
    matrix: ArrayLike,
    time_axis: TimeAxis,
    title_suffix: str = "",
) -> list[Panel]:
    """Returns the resemblance and weight panels, from the results of `diagnostics()` and `resemblance()`."""
    weights = charts.downsample_curve(
        np.asarray(diagnostics["times"], float), np.asarray(diagnostics["weight_by_time"], float)
    )
    return [
        build_map_panel(times, matrix, time_axis, title_suffix),
        build_weight_panel(weights, time_axis, title_suffix, diagnostics["changes"]),
    ]


def build_explanation_panels(lines: Sequence[str]) -> list[Panel]:
    return [Panel("What the weights change", "", items=lines)] if lines else []


def build_map_panel(
    times: ArrayLike, matrix: ArrayLike, time_axis: TimeAxis, title_suffix: str = ""
) -> Panel:
    title, times = f"Which {time_axis.name}s resemble which{title_suffix}", np.asarray(times, float)
    if len(np.unique(times)) < 2:
        return Panel(title, f"A map needs at least two complete {time_axis.name}s.")
    caption = (
        "Dark marks two moments that look alike, and the top edge is the present. Stripes or squares "
        "away from the diagonal are regimes that recur. A lone diagonal is drift that never returns, and "
        "an even shade is no drift."
    )
    matrix = np.asarray(matrix, float).reshape(len(times), len(times))
    return Panel(title, caption, charts.plot_heatmap(times, matrix, time_axis))


def build_weight_panel(
    weights: Curve, time_axis: TimeAxis, title_suffix: str = "", changes: Sequence[float] | None = None
) -> Panel:
    """Returns the chart of mean weight by time. `changes` is None if change detection was not run."""
    caption = (
        f"How much the rows of each {time_axis.name} count today, which is the right edge. Earlier peaks are "
        "old rows being reused; a flat line means that all rows count alike."
    )
    change_times = [] if changes is None else list(changes)
    if changes is not None:
        caption += f" {list_changes(change_times, time_axis)}"
    svg = charts.plot_lines(
        [(weights, charts.BLUE)], time_axis, "mean ω", change_times, y_range=(0, None), fill=True
    )
    return Panel(f"Weight by {time_axis.name}{title_suffix}", caption, svg, build_change_legend(change_times))


def build_change_legend(changes: Sequence[float]) -> dict[str, str]:
    return {"abrupt change": charts.RED} if 0 < len(changes) <= charts.MAX_MARKER_COUNT else {}


def list_changes(changes: Sequence[float], time_axis: TimeAxis) -> str:
    if not changes:
        return "No abrupt change was reported."
    separator = f"; the latest {_MAX_LISTED_CHANGES}" if len(changes) > _MAX_LISTED_CHANGES else ","
    times = ", ".join(map(time_axis.format_time, sorted(changes)[-_MAX_LISTED_CHANGES:]))
    unit = "" if time_axis.dates else f"{time_axis.name} "
    return f"{format_count(len(changes), 'abrupt change')}{separator} at {unit}{times}."


def format_effective_size(effective_rows: float, effective_fraction: float) -> str:
    percent = 100 * effective_fraction
    return f"The weights are worth {effective_rows:,.0f} equally weighted rows, {percent:.3g}% of all."
