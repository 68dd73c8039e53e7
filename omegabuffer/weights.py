"""Weight rules: pure functions from log weights to log weights.

An entry may represent several rows of equal weight; `counts` then gives their number.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# No weight falls further than this below the largest, so no batch has all-zero weights in float32.
LOG_RANGE = 30.0
MIN_WEIGHT = float(np.exp(-LOG_RANGE))
_MAX_MAGNITUDE = 1e30


def log_omega(g_today: ArrayLike, g_then: ArrayLike) -> Floats:
    """Returns log ω = g(x, T) - g(x, t)."""
    return _make_finite(g_today) - _make_finite(g_then)


def clip(log_weights: ArrayLike, ceiling: float = 0.0) -> Floats:
    """Caps log weights at `ceiling`, and keeps them within `LOG_RANGE` below it."""
    return np.clip(_make_finite(log_weights), ceiling - LOG_RANGE, ceiling)


def normalise(log_weights: ArrayLike, counts: NDArray[np.number] | None = None) -> Floats:
    """Shifts log weights so that the weights have mean 1 over the rows."""
    relative = np.maximum(_subtract_max(log_weights), -LOG_RANGE)
    weights = np.exp(relative)
    return relative - np.log(weights.mean() if counts is None else weights @ counts / np.sum(counts))


def effective_rows(log_weights: ArrayLike, counts: NDArray[np.number] | None = None) -> float:
    """Returns Kish's effective sample size, (Σw)² / Σw²."""
    return _compute_kish_size(_subtract_max(log_weights), counts)


def keep_effective_rows(
    log_weights: ArrayLike, floor: float, counts: NDArray[np.number] | None = None
) -> Floats:
    """Scales log weights toward uniform just enough that `floor` effective rows remain.

    The largest log weight of the result is 0. A floor above the number of rows gives uniform weights.
    """
    relative = _subtract_max(log_weights)
    if _compute_kish_size(relative, counts) >= floor:
        return relative
    # The size falls as the scale grows, and the right scale can lie at any order of magnitude.
    low, high = -np.log(max(-relative.min(), 1.0)) - 8.0, 0.0
    scale = 0.0
    for _ in range(13):
        middle = (low + high) / 2
        if _compute_kish_size(np.exp(middle) * relative, counts) >= floor:
            low, scale = middle, np.exp(middle)
        else:
            high = middle
    return scale * relative


def _make_finite(values: ArrayLike) -> Floats:
    """Replaces NaN by the neutral log weight 0, and clips infinities."""
    values = np.asarray(values, dtype=np.float64)
    return np.clip(np.where(np.isnan(values), 0.0, values), -_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def _subtract_max(log_weights: ArrayLike) -> Floats:
    values = np.asarray(log_weights, dtype=np.float64)
    if not -_MAX_MAGNITUDE <= values.min() <= values.max() <= _MAX_MAGNITUDE:
        values = _make_finite(values)
    return values - values.max()


def _compute_kish_size(relative: Floats, counts: NDArray[np.number] | None) -> float:
    weights = np.exp(np.maximum(relative, -LOG_RANGE))
    mass = weights if counts is None else weights * counts
    return float(mass.sum() ** 2 / (mass @ weights))
