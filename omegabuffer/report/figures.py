"""Standalone Matplotlib figures: learning curves, and the change points of a table."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from omegabuffer.files import open_atomic
from omegabuffer.runs.statistics import Curve, compute_band


def save_figure(figure: Figure, path: Path, dpi: int | None = None) -> None:
    """Writes `figure` atomically, in the format given by the suffix of `path`."""
    with open_atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=dpi)


def draw_band(axes: Axes, curves: Sequence[Curve], color: Any, linestyle: str = "-") -> Line2D:
    """Draws the mean of `curves` with its 95% confidence band, and returns the mean line."""
    steps, mean, half_width = compute_band(curves)
    if len(curves) > 1:
        axes.fill_between(steps, mean - half_width, mean + half_width, color=color, alpha=0.15, linewidth=0)
    marker = "o" if len(steps) < 10 else ""
    return axes.plot(steps, mean, color=color, linestyle=linestyle, marker=marker, markersize=4)[0]


def draw_curves(
    panels: Mapping[str, Mapping[str, Sequence[Curve]]], *, x_label: str = "step", y_label: str = "return"
) -> Figure:
    """Draws a panel for each title, with each method's mean over its runs and the 95% interval.

    Args:
        panels: Title → method → one curve for each seed. A method keeps its colour across panels.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
    """
    column_count = min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(5.5 * column_count, 4 * row_count), dpi=110, layout="constrained")
    names = list(dict.fromkeys(name for methods in panels.values() for name in methods))
    for subplot_index, (title, methods) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, subplot_index, xlabel=x_label, ylabel=y_label)
        lines = []
        for name, curves in methods.items():
            style_index, color_index = divmod(names.index(name), 10)
            lines.append(
                draw_band(axes, curves, colormaps["tab10"](color_index), ("-", "--", ":")[style_index % 3])
            )
        axes.set_title(title, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        legend_options: dict[str, Any] = {
            "loc": "upper center",
            "bbox_to_anchor": (0.5, -0.2),
            "frameon": False,
        }
        legend_column_count = max(60 // (max(map(len, methods)) + 2), 1)
        legend = axes.legend(
            lines, list(methods), fontsize="small", ncols=min(legend_column_count, 4), **legend_options
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def draw_changes(
    times: np.ndarray,
    y: np.ndarray,
    prediction: np.ndarray,
    p_change: np.ndarray,
    *,
    changes: np.ndarray,
    target: str,
) -> Figure:
    """Plots `y`, `prediction`, the error and `p_change` against `times`, with a line at each change."""
    order = times.argsort(kind="stable")
    times, y, prediction, p_change = times[order], y[order], prediction[order], p_change[order]
    figure = Figure(figsize=(10, 6.5), dpi=150, layout="constrained")
    value_axes, error_axes, probability_axes = figure.subplots(3, sharex=True, height_ratios=(2, 1, 1))
    value_axes.plot(times, y, ".", color="0.6", markersize=3, label="target", rasterized=True)
    value_axes.plot(times, prediction, linewidth=0.7, label="prediction")
    error_axes.plot(times, y - prediction, ".", markersize=3, rasterized=True)
    probability_axes.plot(times, p_change, linewidth=0.9)
    for axes in (value_axes, error_axes):
        transform = axes.get_xaxis_transform()
        axes.vlines(changes, 0, 1, "C3", "dashed", label="change", transform=transform, linewidth=0.9)
    value_axes.set_ylabel(target, parse_math=False)
    error_axes.set_ylabel("error")
    probability_axes.set(ylabel="p_change", ylim=(-0.05, 1.05))
    figure.legend(*value_axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure
