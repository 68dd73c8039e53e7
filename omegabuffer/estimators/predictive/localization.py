"""Finds when a change began, whether it was abrupt, which environments it affects, and where it led."""

import numpy as np
from scipy.special import expit

from omegabuffer.core.history import Flags, Ints
from omegabuffer.estimators.predictive.detector import Alarm, compute_statistics
from omegabuffer.estimators.predictive.encoding import Table
from omegabuffer.estimators.predictive.regimes import RegimeMap
from omegabuffer.estimators.predictive.windows import Context, select_reference
from omegabuffer.weights import Floats

RETURN_ROWS = 100
_BLOCK_COUNT = 12


def find_change_row(log_ratios: np.ndarray, affected_fraction: float, periods: Ints) -> int:
    """Returns the maximum-likelihood first row of the change, among the first rows of periods, or 0."""
    evidence = np.logaddexp(np.log1p(-affected_fraction), np.log(affected_fraction) + log_ratios)
    # One outlier before the change must not pull it earlier.
    totals = np.minimum(evidence, 5)[::-1].cumsum()[::-1]
    candidates = np.flatnonzero(np.diff(periods) > 0) + 1
    return int(candidates[totals[candidates].argmax()]) if len(candidates) else 0


def find_return_row(log_ratios: Floats, periods: Ints) -> int:
    """Returns the row from which a change no longer applies, or 0 unless the last `RETURN_ROWS` show that."""
    if np.quantile(log_ratios[-RETURN_ROWS:], 0.95) > -1:
        return 0
    return find_change_row(-log_ratios, 0.99, periods)


def is_gradual(agreements: Floats, strengths: Floats, change_row: int) -> bool:
    """Returns whether a ramp fits the shift's level over time with under half the error of a step."""
    starts = np.linspace(0, len(strengths), _BLOCK_COUNT, endpoint=False).astype(np.int64)
    weights = np.add.reduceat(strengths, starts) + 1e-9
    levels = np.add.reduceat(agreements, starts) / weights

    def compute_error(profile: Floats) -> float:
        regressor = np.add.reduceat(profile * strengths, starts) / weights
        design = np.column_stack([np.ones(_BLOCK_COUNT), regressor])
        fitted = design @ np.linalg.lstsq(design, levels)[0]
        return float(np.square(levels - fitted).sum())

    rows = np.arange(len(strengths), dtype=np.float64)
    ramps = (np.maximum(rows - start, 0) for start in starts[: 2 * _BLOCK_COUNT // 3 + 1])
    return min(map(compute_error, ramps)) < compute_error(1.0 * (rows >= change_row)) / 2


def find_affected_envs(log_ratios: Floats, tested_env: int | None) -> Flags:
    """Returns which environments a change affects.

    Args:
        log_ratios: [steps, environments], each row's log likelihood ratio for the change.
        tested_env: The environment that raised the alarm, or None if the pooled rows did.
    """
    scores = expit(log_ratios).mean(0)
    is_high = scores > (scores.max() + scores.min()) / 2
    if is_high.any() and scores[is_high].mean() - scores[~is_high].mean() > 0.5:
        return is_high
    if tested_env is not None and np.delete(scores, tested_env).mean() < scores[tested_env] / 2:
        return np.arange(len(scores)) == tested_env
    return np.ones(len(scores), bool)


def find_matching_regime(
    context: Context, regime_map: RegimeMap, alarm: Alarm, parent: int, rows: Table
) -> int | None:
    """Returns the regime that predicts `rows` best, unless it is `parent` or the test finds a difference."""
    models = {index: regime.model for index, regime in enumerate(regime_map.regimes) if regime.model}
    if len(models) < 2:
        return None
    losses = {index: float(model.compute_row_losses(rows[-128:]).mean()) for index, model in models.items()}
    best = min(losses, key=lambda index: (losses[index], index != parent))
    indices = select_reference(
        regime_map.find_rows(context.reservoir, best), len(alarm.reference), context.rng
    )
    if best == parent or not len(indices):
        return None
    reference, new = context.reservoir.rows[indices], rows[-alarm.size :]
    values = compute_statistics(models[best], alarm.predictor, reference, new, [alarm.statistic])
    return best if values and values[alarm.statistic].sum() < alarm.threshold / 2 else None


def find_recurrence(regime_map: RegimeMap, main: int, rows: Table, periods: Ints) -> tuple[int, int] | None:
    """Returns an earlier regime and the period from which it applies, if only its model fits the last rows.

    Both hypotheses are known, so this needs no overlap, which a policy that has adapted does not leave.
    """
    model, count = regime_map.regimes[main].model, RETURN_ROWS // 2
    if model is None or len(rows) <= count:
        return None
    # A calibrated model loses under one nat for each output.
    output_count = sum(len(each.outputs) for name, each in model.predictors.items() if name != "inverse")
    losses = model.compute_row_losses(rows)
    if np.median(losses[-count:]) < 2 * output_count:
        return None
    for index, regime in enumerate(regime_map.regimes):
        if regime.model is None or index == main:
            continue
        # A model with wide scales has small losses everywhere.
        if regime.model.compute_log_scale(rows[-count:]) < model.compute_log_scale(rows[-count:]) + 1:
            earlier = regime.model.compute_row_losses(rows)
            if np.median(earlier[-count:]) < output_count / 2 and (
                row := find_change_row(losses - earlier, 0.99, periods)
            ):
                return index, int(periods[row])
    return None
