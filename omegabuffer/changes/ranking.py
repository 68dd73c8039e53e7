"""Ranks the change points of a complete series by size, with a retrospective confidence for each."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from tqdm import tqdm

from omegabuffer.changes.regression import AdaptiveRegression

# A change is evaluated on this many rows on each side, plus ten per input.
_WINDOW_ROWS = 200
_PRIOR_ODDS = 1 / 300
# Caps the evidence, so that a jump of any size needs several rows to be distinguished from outliers.
_MAX_NATS_PER_ROW = 1.5
# Ridge penalties on the change in the coefficients: nearly fixed, or nearly unconstrained.
_PENALTIES = (1e6, 1e-2)


class Change(NamedTuple):
    """An abrupt change.

    Attributes:
        row: The zero-based index of the first row after the change.
        size: The root mean square shift of the predictions for the surrounding rows, in the target's units.
            It is negative if the mean shift is negative.
        confidence: The probability of a jump, against noise or a linear trend.
    """

    row: int
    size: float
    confidence: float


class FoundChanges(NamedTuple):
    """Each row's online `prediction` and `p_change`, and the `changes`, largest first."""

    prediction: np.ndarray
    p_change: np.ndarray
    changes: list[Change]


def find_changes(x: ArrayLike, y: ArrayLike, *, sensitivity: float = 0.5) -> FoundChanges:
    """Runs `AdaptiveRegression` over rows in time order, then measures and ranks the changes it finds.

    Args:
        x: The inputs, of shape (rows, inputs). With no inputs, the mean of y is tracked.
        y: The target. A row whose target is NaN is predicted but not fitted.
        sensitivity: From 0 to 1. A change is listed if its confidence is at least 1 - sensitivity.

    Example:
        >>> y = np.repeat([0.0, 5.0, -5.0], 100) + np.random.default_rng(0).normal(0, 0.1, 300)
        >>> [(row, round(size)) for row, size, _ in find_changes(np.empty((300, 0)), y).changes]
        [(200, -10), (100, 5)]
    """
    if not 0 <= sensitivity <= 1:
        raise ValueError(f"sensitivity must be from 0 to 1, not {sensitivity}")
    x, y = np.asarray(x, float), np.asarray(y, float)
    if x.ndim != 2 or y.shape != x.shape[:1]:
        raise ValueError(f"x must have shape (rows, inputs) and y (rows,), not {x.shape} and {y.shape}")
    model = AdaptiveRegression(x.shape[1], memory=max(len(y), 1))
    prediction, p_change = np.full((2, len(y)), np.nan)
    has_target = ~np.isnan(y)
    for row in tqdm(range(len(y)), unit=" rows", delay=2, leave=False, disable=None):
        if model.search.steps:
            prediction[row] = model.predict(x[row])
        if has_target[row]:
            p_change[row] = model.update(x[row], y[row])

    fitted_rows, window = np.flatnonzero(has_target), _WINDOW_ROWS + 10 * x.shape[1]
    boundaries = [0, *model.changes, len(fitted_rows)]
    changes = []
    for previous_step, step, next_step in zip(boundaries, boundaries[1:], boundaries[2:], strict=False):
        start = max(previous_step, step - window)
        rows = fitted_rows[start : min(next_step, step + window)]
        changes.append(Change(int(fitted_rows[step]), *_evaluate_change(x[rows], y[rows], step - start)))
    confident_changes = [change for change in changes if change.confidence >= 1 - sensitivity]
    return FoundChanges(prediction, p_change, sorted(confident_changes, key=lambda change: -abs(change.size)))


def _evaluate_change(x: np.ndarray, y: np.ndarray, split_index: int) -> tuple[float, float]:
    """Returns the size of a jump at `split_index`, and its probability against a linear trend."""
    x_parts, y_parts = (
        [_clip_outliers(values[:split_index]), _clip_outliers(values[split_index:])] for values in (x, y)
    )
    x, y = np.concatenate(x_parts), np.concatenate(y_parts)
    row_count = len(y)
    is_varying = np.ptp(x, axis=0) > 0
    x = x[:, is_varying]
    standardized_x = (x - x.mean(0)) / x.std(0)
    intercept = np.ones(row_count)
    inputs = np.column_stack([intercept, standardized_x])
    y = y - y.mean()
    jump_schedule, trend_schedule = np.arange(row_count) >= split_index, np.linspace(0, 1, row_count)
    errors, shift = _fit_varying_coefficients(inputs, y, jump_schedule)
    trend_errors, _ = _fit_varying_coefficients(inputs, y, trend_schedule)

    epsilon = 1e-12 * (y @ y) + 1e-300
    jump_loss, trend_loss = errors @ errors + epsilon, trend_errors @ trend_errors + epsilon
    # Autocorrelated errors reduce the effective sample size.
    earlier_errors, later_errors = errors[:-1], errors[1:]
    autocovariance = later_errors @ earlier_errors
    autocorrelation = np.clip(autocovariance / jump_loss, 0, 0.99)
    effective_row_count = row_count * (1 - autocorrelation) / (1 + autocorrelation)
    log_loss_ratio = np.log(trend_loss / jump_loss)
    max_evidence = _MAX_NATS_PER_ROW * min(split_index, row_count - split_index)
    evidence = min(effective_row_count / 2 * log_loss_ratio, max_evidence)
    mean_square = np.mean(shift**2)
    size = math.copysign(math.sqrt(mean_square), shift.mean())
    return size, float(expit(evidence + np.log(_PRIOR_ODDS)))


def _clip_outliers(values: np.ndarray) -> np.ndarray:
    """Clips each column of `values` to three times its trimmed range."""
    trim_count = min(1 + len(values) // 50, (len(values) - 1) // 2)
    low, high = np.sort(values, axis=0)[[trim_count, -1 - trim_count]]
    return values.clip(2 * low - high, 2 * high - low)


def _fit_varying_coefficients(
    inputs: np.ndarray, y: np.ndarray, schedule: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fits `y` with coefficients that are linear in `schedule` (0 to 1), using the best of `_PENALTIES`.

    Returns:
        The leave-one-out errors, and the shift in each row's prediction between `schedule` 0 and 1.
    """
    input_count = inputs.shape[1]
    centered_schedule = schedule - schedule.mean()
    interactions = inputs * centered_schedule.reshape(-1, 1)
    design = np.hstack([inputs, interactions])
    gram = design.T @ design
    fits = []
    for penalty in _PENALTIES:
        ridge = np.repeat([1e-6, penalty], [input_count + 1, input_count - 1])
        regularized_gram = gram + np.diag(ridge)
        pseudoinverse = np.linalg.solve(regularized_gram, design.T)
        coefficients, leverage = pseudoinverse @ y, (design * pseudoinverse.T).sum(1)
        errors = (y - design @ coefficients) / np.maximum(1 - leverage, 0.05)
        fits.append((errors, inputs @ coefficients[input_count:]))
    return min(fits, key=lambda fit: fit[0] @ fit[0])
