"""Finds times that lie far from all others, such as the database sentinel 9999-12-31 or a mistyped year."""

import numpy as np
from numpy.typing import NDArray

from omegabuffer.core.history import MIN_PERIOD_ROWS
from omegabuffer.weights import Floats

_MAX_SENTINELS = 4
_SENTINEL_GAP_RATIO = 10.0
_MIN_SPAN_STEPS = 10


def mask_outlier_times(times: Floats) -> Floats:
    """Returns `times` with NaN for those beyond a gap that is longer than the span of the others.

    They must be fewer than one period's rows. Beyond a gap of `_SENTINEL_GAP_RATIO` spans, they may also be
    any number of rows at a few distinct times, or up to 1% of the rows. Otherwise they are real data.
    """
    distinct, counts = np.unique(times[np.isfinite(times)], return_counts=True)
    if len(distinct) < 3:
        return times
    first, last = -_find_last_inlier(-distinct[::-1], counts[::-1]), _find_last_inlier(distinct, counts)
    if first == distinct[0] and last == distinct[-1]:
        return times
    return np.where((times < first) | (times > last), np.nan, times)


def _find_last_inlier(distinct: Floats, counts: NDArray[np.intp]) -> float:
    gaps: Floats = np.diff(distinct)
    step = float(np.quantile(gaps, 0.5, method="lower"))
    # The span starts inside the data, so that outliers at the other end do not inflate it.
    trim_count = max(len(distinct) // 10, min(len(distinct) // 3, _MAX_SENTINELS))
    spans: Floats = np.maximum(distinct[:-1] - distinct[trim_count], _MIN_SPAN_STEPS * step)
    row_count = int(counts.sum())
    later_rows = row_count - counts.cumsum()[:-1]
    later_times = np.arange(len(gaps), 0, -1)
    is_sparse = (gaps > spans) & (later_rows < min(MIN_PERIOD_ROWS, row_count / 10))
    is_sentinel = (later_times <= _MAX_SENTINELS) | (later_rows <= row_count / 100)
    is_boundary = is_sparse | (is_sentinel & (gaps > _SENTINEL_GAP_RATIO * spans))
    is_boundary &= 2 * later_times < len(distinct)
    return float(distinct[is_boundary.argmax() if is_boundary.any() else -1])
