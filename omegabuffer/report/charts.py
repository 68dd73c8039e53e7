"""Renders a report's charts as SVG. Titles and legends are HTML, so user text never reaches Matplotlib."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.dates import num2date
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from omegabuffer.report.figures import draw_band
from omegabuffer.runs.statistics import Curve

BLUE, ORANGE, GREEN, RED, GREY = "#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#8c959f"
MAX_POINT_COUNT = 400
MAP_SIZE = 200
MAX_MARKER_COUNT = 50
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "omegabuffer",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-4, 6),
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff2",
    "xtick.bottom": False,
    "ytick.left": False,
    "date.converter": "concise",
    "image.origin": "lower",
}


class TimeAxis(NamedTuple):
    """The label of a time axis. If `dates` is true, its values are days since 1970-01-01."""

    name: str
    dates: bool = False

    def format_time(self, time: float) -> str:
        if self.dates:
            return f"{num2date(time + 0.5 / 86_400):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")
        return f"{time:.12g}"


def plot_bands(
    methods: Sequence[tuple[Sequence[Curve], str]], x_label: str, y_label: str, *, from_zero: bool
) -> bytes:
    """Plots the mean and confidence band of each (curves, colour) in `methods`, with the first on top."""
    with _create_axes(TimeAxis(x_label), y_label) as axes:
        for curves, color in reversed(methods):
            draw_band(axes, curves, color)
        # Limits the y range, because the interval of two seeds can be wide enough to flatten the means.
        means = np.concatenate([line.get_ydata() for line in axes.lines])
        means = means[np.isfinite(means)]
        if len(means) and (margin := np.ptp(means) / 2):
            low, high = axes.get_ylim()
            axes.set_ylim(max(low, means.min() - margin), min(high, means.max() + margin))
        if from_zero and len(means):
            axes.set_ylim(0, max(axes.get_ylim()[1], 1.05 * means.max()))
        return _render_svg(axes)


def plot_lines(
    curves: Iterable[tuple[Curve, str]],
    time_axis: TimeAxis,
    y_label: str,
    changes: ArrayLike = (),
    *,
    y_range: tuple[float | None, float | None] = (None, None),
    fill: bool = False,
) -> bytes:
    """Plots each (curve, colour) in `curves`, with a dashed vertical line at each time in `changes`."""
    with _create_axes(time_axis, y_label) as axes:
        for curve, color in curves:
            axes.plot(
                curve.steps,
                curve.values,
                color=color,
                linewidth=1.1,
                marker="." if len(curve.steps) < 30 else "",
            )
            if fill:
                axes.fill_between(curve.steps, curve.values, color=color, alpha=0.2, linewidth=0)
        axes.set_ylim(*y_range)
        change_times = np.asarray(changes, float)
        if 0 < len(change_times) <= MAX_MARKER_COUNT:
            axes.vlines(change_times, 0, 1, RED, "--", linewidth=0.8, transform=axes.get_xaxis_transform())
        return _render_svg(axes)


def plot_heatmap(times: np.ndarray, matrix: np.ndarray, time_axis: TimeAxis) -> bytes:
    """Plots `matrix` over two or more sorted `times`, which need not be evenly spaced."""
    first_time, last_time = float(times[0]), float(times[-1])
    grid = np.linspace(first_time, last_time, len(times))
    margin = (grid[1] - grid[0]) / 2
    start, end = first_time - margin, last_time + margin
    pixel_fractions = (np.arange(MAP_SIZE) + 0.5) / MAP_SIZE
    pixel_times = start + pixel_fractions * (end - start)
    earlier_times, later_times = times[:-1], times[1:]
    midpoints = (later_times + earlier_times) / 2
    nearest_indices = midpoints.searchsorted(pixel_times)
    with _create_axes(time_axis, f"seen from this {time_axis.name}", height=3.6) as axes:
        # A 16-level colormap keeps the embedded PNG small.
        colormap = colormaps["Blues"].resampled(16)
        resampled = matrix[np.ix_(nearest_indices, nearest_indices)]
        extent = (start, end, start, end)
        image = axes.imshow(resampled, colormap, vmin=0, vmax=1, interpolation="none", extent=extent)
        axes.grid(False)
        axes.spines[:].set_visible(True)
        _set_time_ticks(axes.yaxis, time_axis)
        colorbar = axes.figure.colorbar(image, axes.inset_axes((1.04, 0, 0.04, 1)), ticks=[0, 1])
        colorbar.set_ticklabels(["unlike", "alike"])
        axes.set_anchor("W")
        return _render_svg(axes)


def downsample_curve(times: np.ndarray, values: np.ndarray, *, peaks: bool = False) -> Curve:
    """Aggregates the finite `values` in at most `MAX_POINT_COUNT` time bins: by mean, or maximum if `peaks`.

    Example:
        >>> downsample_curve(np.array([2.0, 1.0, 2.0]), np.array([1.0, 5.0, 3.0]))
        Curve(steps=array([1., 2.]), values=array([5., 2.]))
    """
    is_finite = np.isfinite(times) & np.isfinite(values)
    times, values = times[is_finite], values[is_finite]
    bin_starts = np.unique(times)
    if len(bin_starts) > MAX_POINT_COUNT:
        first_time, last_time = bin_starts[0], bin_starts[-1]
        bin_starts = np.linspace(first_time, last_time, MAX_POINT_COUNT, endpoint=False)
    bin_indices = bin_starts.searchsorted(times, side="right") - 1
    counts = np.bincount(bin_indices)
    is_nonempty = counts > 0
    if peaks:
        aggregates = np.full(len(counts), -np.inf)
        np.maximum.at(aggregates, bin_indices, values)
    else:
        aggregates = np.bincount(bin_indices, values) / np.maximum(counts, 1)
    time_sums = np.bincount(bin_indices, times)
    return Curve(time_sums[is_nonempty] / counts[is_nonempty], aggregates[is_nonempty])


@contextmanager
def _create_axes(time_axis: TimeAxis, y_label: str, height: float = 2.9) -> Iterator[Axes]:
    """Yields styled axes. Fixed margins render three times as fast as automatic layout, and align charts."""
    with matplotlib.style.context(["default", _STYLE]):
        bottom, top = 0.46 / height, 0.18 / height
        axes = Figure(figsize=(4.8, height)).add_axes((0.15, bottom, 0.81, 1 - bottom - top))
        axes.set(xlabel=time_axis.name, ylabel=y_label)
        axes.locator_params(axis="y", nbins=5)
        _set_time_ticks(axes.xaxis, time_axis)
        yield axes


def _set_time_ticks(axis: Any, time_axis: TimeAxis) -> None:
    if time_axis.dates:
        axis.axis_date()
        axis.get_major_locator().minticks = 3
        axis.get_major_locator().maxticks = dict.fromkeys(range(8), 7)
    else:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))


def _render_svg(axes: Axes) -> bytes:
    file = io.BytesIO()
    figure: Any = axes.figure
    figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return file.getvalue()
