"""Learning curves, and intervals over seeds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


class Curve(NamedTuple):
    """One run's values, at increasing steps."""

    steps: np.ndarray
    values: np.ndarray

    def compute_second_half_mean(self) -> float:
        """Returns the mean of the values at steps above half of the last step."""
        return float(self.values[self.steps > self.steps[-1] / 2].mean())


class Band(NamedTuple):
    """The mean of several curves, and half the width of its 95% interval (NaN for one curve)."""

    steps: np.ndarray
    mean: np.ndarray
    half_width: np.ndarray


def compute_score(curve: Curve, fault_step: int | None) -> float:
    """Returns the mean return after `fault_step`, weighted by episode length, or else of the second half."""
    lengths = np.diff(curve.steps, prepend=0)
    if fault_step is None or not (is_after_fault := curve.steps - lengths >= fault_step).any():
        return curve.compute_second_half_mean()
    return float(np.average(curve.values[is_after_fault], weights=lengths[is_after_fault]))


def get_return_curve(episodes: Sequence[Mapping[str, Any]]) -> Curve:
    """Returns the learning curve in the rows of an `episodes.csv`."""
    return Curve(*(np.array([float(row[name]) for row in episodes]) for name in ("step", "return")))


def compute_confidence_interval(samples: ArrayLike) -> tuple[Any, Any]:
    """Returns the mean over axis 0, and the half-width of its 95% t interval (NaN for one sample).

    Example:
        >>> np.round(compute_confidence_interval([1.0, 2.0, 3.0]), 3)
        array([2.   , 2.484])
    """
    values = np.asarray(samples, float)
    mean, sample_count = values.mean(0), len(values)
    if sample_count < 2:
        return mean, mean * np.nan
    return mean, stdtrit(sample_count - 1, 0.975) * values.std(0, ddof=1) / math.sqrt(sample_count)


def compute_band(curves: Sequence[Curve], max_points: int = 60) -> Band:
    """Averages each curve in up to `max_points` bins of the common step range, then across `curves`."""
    end = min(curve.steps[-1] for curve in curves)
    longest = max(curves, key=lambda curve: np.sum(curve.steps <= end))
    common_steps = longest.steps[longest.steps <= end]
    bins = np.array_split(common_steps, min(max_points, len(common_steps)))
    steps = np.array([bin_steps.mean() for bin_steps in bins])
    bin_ends = [bin_steps[-1] for bin_steps in bins]
    smoothed = []
    for curve in curves:
        bin_indices = np.searchsorted(bin_ends, curve.steps)
        counts, totals = (
            np.bincount(bin_indices, w, len(bin_ends))[: len(bin_ends)] for w in (None, curve.values)
        )
        is_nonempty = counts > 0
        knots = (
            (steps[is_nonempty], totals[is_nonempty] / counts[is_nonempty]) if is_nonempty.any() else curve
        )
        smoothed.append(np.interp(steps, *knots))
    return Band(steps, *compute_confidence_interval(smoothed))


def compute_paired_differences(scores: Mapping[Any, Any], baseline: Mapping[Any, Any]) -> np.ndarray:
    """Returns `scores[seed] - baseline[seed]` for each seed in both mappings."""
    return np.array([score - baseline[seed] for seed, score in scores.items() if seed in baseline], float)


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. Cells are padded, so that the table also reads well in a terminal."""
    header, *body = rows
    lines = [header, ["---"] * len(header), *body]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
