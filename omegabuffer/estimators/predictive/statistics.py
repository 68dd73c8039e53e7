"""Two-sample statistics: do new rows contradict reference rows that have the same inputs?"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from omegabuffer.core.history import Flags, Ints
from omegabuffer.estimators.predictive.encoding import MAX_Z_SCORE, Table
from omegabuffer.estimators.predictive.transition_model import TransitionModel, compute_surprise
from omegabuffer.weights import Floats

MIN_SAMPLE_ROWS = 40
_MIN_OVERLAP_ROWS = 10
_RIDGE = 100.0
_OUTLIER_Z_SCORE = 8.0
_MIN_LIMITED_BIAS = 0.85
_MAX_SQUARED_DISTANCE, _MIN_SQUARED_STEP = 1.5, 0.6
# As a fraction of an outcome's standard deviation: residuals far below it do not count as drift.
_DRIFT_RESOLUTION = 0.1
# As fractions of an action's standard deviation: a nearly exact prediction, and the resolution of an offset.
_EXACT_SCALE = 0.03
_ACTION_RESOLUTION = 0.6
# As fractions of an outcome's standard deviation: the noise for which its bias counts.
_MIN_NOISE, _MAX_NOISE = 0.06, 0.6
# Added to each residual variance, in units of the predicted scale, so that exact columns cannot decide alone.
_VARIANCE_FLOOR = 2.0


class Comparison(NamedTuple):
    """One predictor's view of reference rows followed by new rows.

    Attributes:
        features: A constant, the inputs and the last hidden layer, standardized.
        linear_count: The number of columns of `features` before the hidden layer.
        z_scores: The residuals in units of the predicted scales.
        scales: Those scales, in standardized units.
        leverage: [n, 1], the model's variance at each row as a multiple of a reference row's, and at least 1.
        propensity: [n, 1], from -1 where the inputs show a row to be a reference row, to 1 where it is new.
        reference_count: The number of reference rows.
    """

    features: Table
    linear_count: int
    z_scores: Table
    scales: Table
    leverage: Table
    propensity: Table
    reference_count: int

    @property
    def overlap(self) -> Table:
        """1 where a row's inputs are as likely in either sample, and 0 where they occur in only one."""
        return 1 - np.square(self.propensity[:, 0])


def compare_rows(
    model: TransitionModel, name: str, reference: Table, new: Table, *, trims: bool = True
) -> Comparison | None:
    """Runs the predictor `name` on the comparable rows, or returns None if there are too few."""
    predictor, rows = model.predictors[name], np.concatenate([reference, new])
    is_missing = np.isnan(rows[:, np.concatenate([predictor.inputs, predictor.outputs])])
    is_comparable = (is_missing == (is_missing[len(reference) :].mean(0) > 0.5)).all(1)
    if name != "inverse":
        if trims:
            is_comparable &= _is_supported(model, reference, rows)
        is_comparable &= (abs(model.scaler.transform(rows)[:, predictor.inputs]) < MAX_Z_SCORE).all(1)
    count = int(is_comparable[: len(reference)].sum())
    if min(count, int(is_comparable.sum()) - count) < MIN_SAMPLE_ROWS:
        return None

    inputs, hidden, residuals, scales = model.predict(name, rows[is_comparable])
    features = np.concatenate([np.ones((len(inputs), 1), np.float32), inputs, hidden], 1)
    centered = features[:, 1:] - features[:, 1:].mean(0)
    std = np.sqrt(np.einsum("ij,ij->j", centered, centered) / len(centered))
    features[:, 1:] = (centered / np.maximum(std, 0.3)).clip(-4, 4)
    covariance = _solve_ridge(features[:count].T @ features[:count], np.eye(features.shape[1]), 1.0)
    leverage = np.einsum("ij,ij->i", features @ covariance, features)[:, None]
    relative = np.maximum(leverage / np.median(leverage[:count]), 1)
    slopes = _solve_ridge(features.T @ features, features.T @ _get_sides(count, len(features)), 3.0)
    propensity = (features @ slopes).clip(-1, 1)
    return Comparison(features, 1 + inputs.shape[1], residuals / scales, scales, relative, propensity, count)


def compute_chow_gains(comparison: Comparison) -> Floats:
    """Returns what each output's held-out fit gains from knowing which sample a row is in, in nats a row.

    This is a Chow test on the residuals. Both fits control for the inputs, the hidden layer, and the
    propensity (the probability that a row is new, given its inputs). The model's own errors are a function
    of the inputs, so new states alone gain little. Rows count by their overlap weights. The smaller gain of
    the two folds is returned, so that one odd episode does not decide.
    """
    features, linear_count, z_scores, _, leverage, propensity, count = comparison
    targets, row_count = _compress(z_scores / np.sqrt(leverage)), len(features)
    sides = _get_sides(count, row_count)
    linear = features[:, :linear_count]
    regressors = np.concatenate([features, 3 * propensity * linear, sides * linear], 1)
    # Adjacent rows are correlated, so the two folds alternate in quarters of each sample.
    quarters = np.concatenate([np.arange(size) * 4 // size for size in (count, row_count - count)])
    arrays = regressors, targets, comparison.overlap
    folds = [[array[quarters % 2 == fold] for array in arrays] for fold in (0, 1)]
    gains = []
    for (fitted, fitted_targets, _), (tested, tested_targets, overlap) in (folds, folds[::-1]):
        gram, moments = fitted.T @ fitted, fitted.T @ fitted_targets
        sizes = len(gram) - linear_count, len(gram)
        fits = [tested[:, :size] @ _solve_ridge(gram[:size, :size], moments[:size], _RIDGE) for size in sizes]
        squares = (np.square(tested_targets - fit) for fit in (0, *fits))
        null, pooled, separate = (overlap @ each / (overlap.sum() + _MIN_OVERLAP_ROWS) for each in squares)
        gains.append(np.log((np.minimum(null, pooled) + _VARIANCE_FLOOR) / (separate + _VARIANCE_FLOOR)))
    # Where healthy residuals are autocorrelated, as at a high control rate, a window holds less evidence.
    recent = targets[count // 2 : count]
    autocorrelation = (recent[1:] * recent[:-1]).mean(0) / (np.square(recent).mean(0) + 0.25)
    evidence = comparison.overlap.mean() * (1 - autocorrelation.clip(0))
    return np.maximum(np.minimum(*gains), 0, dtype=np.float64) * evidence


def compute_neighbour_conflicts(comparison: Comparison) -> Floats:
    """Returns how far the reference rows differ from all their nearest new rows, per output in nats a row.

    It finds large changes in small regions, which a linear shift cannot fit. Each reference row has one
    neighbour in each third of the new rows. It counts only if they are within
    about one standard deviation, which rules out most rows in many dimensions.
    """
    features, linear_count, z_scores, _, leverage, _, count = comparison
    points, indices = features[:, 1:linear_count], np.arange(count, len(features))
    z_scores = z_scores / np.sqrt(leverage)
    is_outlier = abs(z_scores) > _OUTLIER_Z_SCORE
    # Outliers that the reference has too are noise, and agree by chance.
    is_excess = is_outlier[count:].mean(0) > 2 * is_outlier[:count].mean(0)
    if not is_excess.any():
        return np.zeros(z_scores.shape[1])
    neighbours, is_near = [], np.ones(count, bool)
    for third in np.array_split(indices, 3):
        distances = _compute_distances(points[:count], points[third])
        is_near &= distances.min(1) <= _MAX_SQUARED_DISTANCE
        neighbours.append(z_scores[third[distances.argmin(1)]])
    smallest = np.maximum(np.min(neighbours, 0), -np.max(neighbours, 0))
    is_contradicted = (
        is_near[:, None] & (smallest > _OUTLIER_Z_SCORE) & (abs(z_scores[:count]) < _OUTLIER_Z_SCORE / 3)
    )
    conflicts = compute_surprise(smallest).sum(0, np.float64, where=is_contradicted) / count
    return 3 * conflicts * is_excess * float(is_near.mean() * comparison.overlap.mean())


def compute_outcome_biases(model: TransitionModel, name: str, reference: Table, new: Table) -> Floats:
    """Returns the residual that the newest rows share in each output, as a divergence in nats a row.

    A constant force can move a robot out of the reference's states, which leaves little overlap. The
    model's own error would grow with the distance from those states, so the smallest residuals decide. Far
    from them nothing counts, and neither does a slow trajectory, whose rows are nearly one sample.
    """
    newest = new[len(new) // 2 :]
    _, _, residuals, scales = model.predict(name, newest)
    low, high = np.sort(residuals / scales, 0)[[len(newest) // 20, -1 - len(newest) // 20]]
    # The scale must be that of real noise: neither the model's floor, nor all of the column's variance.
    noise = np.diff(residuals, axis=0).std(0) / 2**0.5
    is_noisy = (noise > np.median(scales, 0) / 2) & (noise > _MIN_NOISE) & (noise < _MAX_NOISE)
    biases = np.maximum(low, -high).clip(0) / 2 * is_noisy
    is_candidate = biases.max() > 1 and _is_supported(model, reference, newest).mean() > 0.05
    comparison = compare_rows(model, name, reference, newest, trims=False) if is_candidate else None
    if comparison is None:
        return np.zeros(len(biases))
    features, _, z_scores, _, leverage, _, count = comparison
    shared = np.median(z_scores[_find_nearest_reference(comparison)], 0)
    biases = np.maximum(biases - abs(shared) / 2, 0)
    given_count = len(model.predictors.get("forward", model.predictors[name]).inputs)
    steps = np.diff(features[count:, 1 : 1 + given_count], axis=0)
    steps = steps[:, steps.any(0)]
    limit = _OUTLIER_Z_SCORE / np.sqrt(np.median(leverage[count:]))
    is_mixing = not steps.size or np.square(steps).mean() > _MIN_SQUARED_STEP
    # The limit decides whether the rows are near enough to count. It must not cap the confidence too.
    limited = convert_bias(np.minimum(biases, limit))
    return (convert_bias(biases) if limited.sum() > _MIN_LIMITED_BIAS else limited) * is_mixing


def compute_action_biases(comparison: Comparison, excess_loss: float) -> Floats:
    """Returns the new rows' mean residual in each action, as a divergence in nats a row.

    A feedback controller hides a fault from the forward model: the same motion takes another command.
    An offset counts if it is large beside the action's own spread. A small one counts if the motion
    determines the action almost exactly and `excess_loss`, the forward model's on the new rows, confirms it.
    """
    _, _, z_scores, scales, leverage, _, count = comparison
    exactness = np.minimum(_EXACT_SCALE / scales[:count].mean(0), 1) ** 4
    large, small = _compress(z_scores * scales / np.hypot(scales, _ACTION_RESOLUTION)), _compress(z_scores)
    nearest = _find_nearest_reference(comparison)
    weights = np.maximum(leverage[count:, 0] / 4, 1) ** -0.5 / len(nearest)

    def compute_bias(residuals: Table) -> Floats:
        bias, shared = weights @ residuals[count:], weights @ residuals[nearest]
        return convert_bias(np.minimum(abs(bias), abs(bias - shared)))

    return np.maximum(compute_bias(large), np.minimum(compute_bias(small * exactness), excess_loss / 4))


def convert_bias(bias: np.ndarray | float) -> Floats:
    """Returns the divergence, in nats a row, of the part of a bias that exceeds one standard deviation."""
    excess = np.abs(bias) - 1.0
    return np.asarray(excess.clip(0) ** 2 / 2, np.float64)


def compute_serial_gain(model: TransitionModel, pairs: Table, distant: Table, is_distant: Flags) -> float:
    """Returns how well one period's residuals predict the next period's, in nats a row in the best output.

    The model's own errors would do so too, but they recur wherever the inputs do. So each row's residual is
    taken relative to its nearest row from a distant time, and counts only if that row is nearer than any row
    of the preceding period.

    Args:
        model: Trained on these rows.
        pairs: [pairs, 2, rows, columns], samples of adjacent periods.
        distant: A sample of all rows.
        is_distant: [pairs, distant rows], whether the two are far apart in time.
    """
    gains = [0.0]
    for name in (name for name in model.predictors if name != "inverse"):
        inputs, _, residuals, _ = model.predict(name, pairs.reshape(-1, pairs.shape[-1]))
        inputs, residuals = (part.reshape(*pairs.shape[:3], -1) for part in (inputs, residuals.clip(-2, 2)))
        distant_inputs, _, distant_residuals, _ = model.predict(name, distant)
        distances = _compute_distances(inputs[:, 1], distant_inputs)
        distances += np.where(is_distant, 0, np.inf).astype(np.float32)[:, None]
        is_matched = distances.min(2) <= _compute_distances(inputs[:, 1], inputs[:, 0]).min(2)
        excess = (residuals[:, 1] - distant_residuals[distances.argmin(2)].clip(-2, 2)) * is_matched[
            ..., None
        ]

        # Kernel ridge regression, with a constant and a linear kernel.
        kernels = inputs @ inputs[:, :1].mT / max(inputs.shape[-1], 1) + 1
        predicted = kernels[:, 1] @ np.linalg.solve(kernels[:, 0] + np.eye(pairs.shape[2]), residuals[:, 0])
        covariances = (predicted * excess).mean(1)
        # The winsorized mean, so that one odd pair does not decide.
        covariance = np.minimum(covariances, np.sort(covariances, 0)[-3]).mean(0).clip(0)
        explained = np.square(covariance) / (np.square(predicted).mean((0, 1)) + 1e-12)
        variances = np.square(residuals).mean((0, 1, 2)) + _DRIFT_RESOLUTION**2
        gains.append(float(np.log1p((explained / variances).max())) / 2)
    return max(gains)


def _find_nearest_reference(comparison: Comparison) -> Ints:
    """Returns each new row's nearest reference row. A residual that it shows too is the model's own error."""
    points, count = comparison.features[:, 1 : comparison.linear_count], comparison.reference_count
    return _compute_distances(points[count:], points[:count]).argmin(1)


def _is_supported(model: TransitionModel, reference: Table, rows: Table) -> Flags:
    """Returns whether each row's state and action lie within the reference's range."""
    columns = next(iter(model.predictors.values())).inputs
    known, given = reference[:, columns], rows[:, columns]
    is_outside = (given < np.fmin.reduce(known)) | (given > np.fmax.reduce(known))
    return ~is_outside.any(1)


def _get_sides(reference_count: int, row_count: int) -> Table:
    return np.where(np.arange(row_count)[:, None] < reference_count, -1, 1).astype(np.float32)


def _compress(z_scores: Table) -> Table:
    """Bounds outliers, so that no single row decides."""
    return (3 * np.arcsinh(z_scores / 3)).clip(-8, 8)


def _solve_ridge(gram: Table, moments: np.ndarray, ridge: float) -> Table:
    factor = cho_factor(gram + ridge * np.eye(len(gram)), check_finite=False)
    return cho_solve(factor, moments, check_finite=False).astype(np.float32)


def _compute_distances(queries: Table, points: Table) -> Table:
    """Returns the squared distances, [..., queries, points]."""
    distances = queries @ (-2 * points.mT)
    distances += np.square(points).sum(-1)[..., None, :]
    distances += np.square(queries).sum(-1)[..., None]
    return distances
