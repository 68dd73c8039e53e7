"""Parses and formats horizons, and derives the default horizon from the cycles in the data."""

import datetime
import math
import re
from typing import Any

import numpy as np

from omegabuffer.weights import Floats

_YEAR = 365.25
_DAYS_PER_UNIT = {
    **{"second": 1 / 86_400, "minute": 1 / 1440, "hour": 1 / 24, "day": 1.0, "week": 7.0},
    **{"month": _YEAR / 12, "quarter": _YEAR / 4, "year": _YEAR},
}
_CALENDAR_CYCLES = (_YEAR, 7.0, 1.0)
_DEFAULT_SPAN_FRACTION = 1 / 32
_MAX_BINS = 2**14
# A cycle's power must be this many times the median at nearby frequencies. One that the calendar does not
# suggest could lie at any frequency, so it needs more, and must have recurred.
_CALENDAR_PEAK, _OTHER_PEAK, _MIN_REPEATS = 20.0, 40.0, 4
_MIN_NEIGHBOURS = 16


def parse_horizon(horizon: Any, *, dates: bool) -> float:
    """Returns `horizon` in the units of the times, which are days if `dates` is true.

    Example:
        >>> parse_horizon("2 weeks", dates=True), parse_horizon("12h", dates=True)
        (14.0, 0.5)
    """
    if isinstance(horizon, np.timedelta64):
        length, unit = float(horizon.astype("timedelta64[us]") / np.timedelta64(1, "D")), "day"
    elif isinstance(horizon, datetime.timedelta):
        length, unit = horizon / datetime.timedelta(days=1), "day"
    elif parts := re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d+)?)?\s*([a-z]*)", str(horizon).strip().lower()):
        length, unit = float(parts[1] or bool(parts[2])), parts[2]
    else:
        length, unit = math.nan, ""
    units = [days for name, days in _DAYS_PER_UNIT.items() if f"{name}s".startswith(unit)] if unit else [1.0]
    if len(units) != 1 or not 0 < length < math.inf:
        raise ValueError(
            f"horizon must be a positive number, or a span such as '12h' or '3 months', not {horizon!r}"
        )
    if unit and not dates:
        raise ValueError(
            f"the times are plain numbers, so give the horizon in their units, not as {horizon!r}"
        )
    return length * units[0]


def format_horizon(horizon: float, *, dates: bool) -> str:
    """Returns `horizon` as text, such as "3 months"."""
    if not dates:
        return f"{horizon:.4g} {'unit' if horizon == 1 else 'units'} of time"
    units = [name for name, days in _DAYS_PER_UNIT.items() if days <= horizon and name != "quarter"] or [
        "second"
    ]
    count = f"{horizon / _DAYS_PER_UNIT[units[-1]]:.2g}"
    return f"{count} {units[-1]}{'s' * (count != '1')}"


def compute_default_horizon(times: Floats, cycle: float | None) -> float:
    """Returns `cycle` or, if longer, a fixed fraction of the span of sorted `times` in whole time steps."""
    step = _compute_time_step(times)
    return max(
        cycle or 0.0, step * max(math.floor(_DEFAULT_SPAN_FRACTION * (times[-1] - times[0]) / step), 1)
    )


def find_longest_cycle(times: Floats, values: Floats, *, dates: bool) -> float | None:
    """The period of the slowest cycle in any column of `values`, found as a peak in its periodogram.

    Args:
        times: Sorted times.
        values: [rows, columns].
        dates: Whether the times are days, so that a day, a week and a year are likely periods.
    """
    span = times[-1] - times[0]
    if not span:
        return None
    # Ranks have no units and no outliers.
    ranks = np.column_stack([_compute_ranks(column) for column in values.T])
    step = max(_compute_time_step(times), span / _MAX_BINS)
    bins = np.rint((times - times[0]) / step).astype(np.int64)
    trend = (bins - bins.mean()) / np.linalg.norm(bins - bins.mean())
    detrended = ranks - np.outer(trend, trend @ ranks)
    starts = np.flatnonzero(np.diff(bins, prepend=-1))
    series = np.zeros((bins[-1] + 1, values.shape[1]))
    series[bins[starts]] = np.add.reduceat(detrended, starts)
    length = len(series) * step
    # Entry k is for k repeats. The floor keeps rounding errors in a noiseless column from being peaks.
    power = np.abs(np.fft.rfft(series, axis=0)) ** 2 + 1e-3 * len(times)

    def compute_power(repeats: Floats) -> Floats:
        angles = 2 * np.pi * np.outer(repeats, np.arange(len(series))) / len(series)
        return (np.cos(angles) @ series) ** 2 + (np.sin(angles) @ series) ** 2

    def compute_background_power(repeats: int) -> Floats:
        neighbours = power[repeats : repeats + max(repeats, _MIN_NEIGHBOURS)]
        return np.median(neighbours, axis=0) if len(neighbours) >= 4 else np.median(power, axis=0)

    periods = [
        period
        for period in _CALENDAR_CYCLES
        if dates and 3 * step <= period <= length
        if (
            compute_power(np.array([length / period]))
            > _CALENDAR_PEAK * compute_background_power(int(length / period) + 2)
        ).any()
    ]
    low = _MIN_REPEATS
    while low < len(power) and len(power) > _MIN_NEIGHBOURS:
        high = math.ceil(1.4 * low)
        # A random walk has more power at lower frequencies, so those count as background too.
        background = np.maximum(np.median(power[low // 2 : low], axis=0), compute_background_power(high))
        peaks = power[low:high] / background
        if peaks.max() > _OTHER_PEAK:
            nearest, column = np.unravel_index(peaks.argmax(), peaks.shape)
            repeats = low + nearest + np.linspace(-0.5, 0.5, 21)
            period = length / repeats[compute_power(repeats)[:, column].argmax()]
            periods += [float(period)] if period > 1.1 * max(periods, default=0) else []
            break
        low = high
    return max(periods, default=None)


def _compute_ranks(values: Floats) -> Floats:
    """Returns standardised ranks. Ties get their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[inverse]
    return (ranks - ranks.mean()) / (ranks.std() or 1.0)


def _compute_time_step(times: Floats) -> float:
    steps = np.diff(times)
    return float(np.median(steps[steps > 0]))
