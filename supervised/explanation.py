"""Describes the effect of sample weights, and finds columns that leak the target."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from omegabuffer.supervised.columns import FeatureMatrix, format_cell, format_number, is_label, to_float_array
from omegabuffer.supervised.columns.encoding import compute_inlier_range
from omegabuffer.weights import Floats, effective_rows

_MAX_ROWS, _MAX_VALUES, _MAX_FEATURES = 2**14, 2**21, 512
_MIN_ROWS = 50
_MAX_CLASSES = 16
_MAX_REPORTED_COLUMNS = 5
# A difference is reported from this many standard errors and this many standard deviations.
_MIN_Z_SCORE, _MIN_EFFECT_SIZE = 5.0, 0.2
# Columns leak the target if they leave less than this fraction of its variance unexplained.
_MAX_LEAK_RESIDUAL = 1e-3


def explain_weights(inputs: FeatureMatrix, target: pl.Series | None, weights: Floats) -> list[str]:
    """Returns sentences that compare the unweighted and weighted rows. Large tables are sampled."""
    size = min(_MAX_ROWS, max(_MAX_VALUES // max(len(inputs.names), 1), _MIN_ROWS), len(weights))
    rng = np.random.default_rng(0)
    unweighted_rows = rng.choice(len(weights), size, replace=False)
    unweighted = inputs[unweighted_rows]
    # Wider inputs are pixels or embeddings, whose single columns mean nothing to a reader.
    reports_columns = 0 < len(inputs.names) <= _MAX_FEATURES and size >= _MIN_ROWS
    y = None if target is None else _encode_target(target)
    leaks = (
        _find_leaks(inputs, unweighted_rows, y[unweighted_rows]) if y is not None and reports_columns else []
    )

    lines: list[str] = []
    if np.ptp(weights):
        if reports_columns:
            totals = weights.cumsum()
            quantiles: Floats = (np.arange(size) + rng.random(size)) / size
            weighted_rows = totals.searchsorted(quantiles * totals[-1])
            weighted = inputs[weighted_rows]
            log_weights: Floats = np.log(weights.clip(min=1e-300))
            rows = min(effective_rows(log_weights), size)
            if target is not None and y is not None and not leaks:
                x, weighted_x = _standardise(unweighted, unweighted), _standardise(weighted, unweighted)
                residuals = y[weighted_rows] - _fit_predict(x, y[unweighted_rows], weighted_x)
                lines += _describe_changed_effects(inputs, target, weighted_x, residuals, rows)
            lines += _describe_shifted_inputs(inputs, unweighted, weighted, rows)
        if target is not None:
            lines.append(_describe_target(target, weights))
    if target is not None and leaks:
        verb = "gives" if len(leaks) == 1 else "together give"
        lines.append(
            f"{' and '.join(map(repr, leaks))} {verb} {target.name!r} away. Leave out what will not be "
            "known when you predict, or it hides the drift that matters."
        )
    return lines


def _encode_target(target: pl.Series) -> np.ndarray:
    """Returns one-hot columns for the most frequent classes, or the numbers with outliers clipped."""
    if is_label(target):
        labels = target.alias("value")
        top_classes = (
            labels.value_counts().sort("count", "value", descending=True)["value"].head(_MAX_CLASSES)
        )
        return np.column_stack([(labels == value).to_numpy() for value in top_classes])
    values = to_float_array(target)
    return values.clip(*compute_inlier_range(values, 10.0))[:, None]


def _standardise(x: np.ndarray, reference: np.ndarray) -> Floats:
    largest = np.abs(reference).max(0) + 1e-300  # Squares of huge values would overflow.
    x, reference = (x / largest).clip(-1e6, 1e6), reference / largest
    return (x - reference.mean(0)) / np.maximum(reference.std(0), 1e-12)


def _fit_coefficients(x: Floats, y: Floats) -> Floats:
    gram: Floats = x.T @ x + 1e-6 * len(x) * np.eye(x.shape[1])
    covariances: Floats = x.T @ (y - y.mean(0))
    return np.linalg.solve(gram, covariances)


def _fit_predict(x: Floats, y: Floats, x_test: Floats) -> Floats:
    return y.mean(0) + x_test @ _fit_coefficients(x, y)


def _describe_changed_effects(
    inputs: FeatureMatrix, target: pl.Series, x: Floats, residuals: Floats, rows: float
) -> Iterator[str]:
    """Reports the features that explain the `residuals` of an unweighted fit, by forward selection."""
    scale = np.abs(residuals).max() or 1.0
    level, residuals = residuals.mean(0), (residuals - residuals.mean(0)) / scale
    x = _standardise(x, x)
    changed: list[str] = []
    for _ in range(_MAX_REPORTED_COLUMNS):
        covariances = x.T @ residuals / len(x)
        explained: Floats = np.square(covariances).sum(1)
        variance = float(residuals.var(0).sum())
        correlations: Floats = np.sqrt(explained / (variance + 1e-12))
        best = correlations.argmax()
        if correlations[best] < max(_MIN_EFFECT_SIZE / 2, _MIN_Z_SCORE / rows**0.5):
            break
        changed.append(inputs.names[best])
        residuals = residuals - np.outer(x[:, best], covariances[best])
    if changed:
        yield f"The effect on {target.name!r} changed for: {', '.join(dict.fromkeys(changed))}."
    if (
        not is_label(target)
        and abs(level[0]) > max(_MIN_EFFECT_SIZE, _MIN_Z_SCORE / rows**0.5) * scale * residuals.std()
    ):
        direction = "higher" if level[0] > 0 else "lower"
        difference = format_number(abs(level[0]))
        yield f"For the same inputs, {target.name!r} is {difference} {direction} than usual."


def _describe_shifted_inputs(
    inputs: FeatureMatrix, unweighted: Floats, weighted: Floats, rows: float
) -> Iterator[str]:
    shifts = np.abs(_standardise(weighted, unweighted).mean(0))
    by_column: dict[str, str] = {}
    for feature in np.argsort(-shifts):
        if (
            shifts[feature] < max(_MIN_EFFECT_SIZE, _MIN_Z_SCORE / rows**0.5)
            or len(by_column) == _MAX_REPORTED_COLUMNS
        ):
            break
        means = (unweighted[:, feature].mean(), weighted[:, feature].mean())
        before, after = (
            f"{mean:.1%}" if inputs.codes[feature] >= 0 else format_number(mean) for mean in means
        )
        by_column.setdefault(inputs.columns[feature], f"{inputs.names[feature]} {before} → {after}")
    if by_column:
        yield f"Inputs that drifted, as means before and after weighting: {', '.join(by_column.values())}."


def _describe_target(target: pl.Series, weights: Floats) -> str:
    if not is_label(target):
        values = to_float_array(target)
        before, after = format_number(values.mean()), format_number(np.average(values, weights=weights))
        return f"The mean of {target.name!r} before and after weighting: {before} → {after}."
    classes = (
        pl.DataFrame({"label": target, "weight": weights})
        .group_by("label")
        .agg(before=pl.len() / len(weights), after=pl.col("weight").sum() / weights.sum())
        .sort("before", "label", descending=[True, False])
    )
    frequencies = [
        f"{format_cell(label)} {before:.1%} → {after:.1%}"
        for label, before, after in classes.head(_MAX_CLASSES).rows()
    ]
    others = f", and {len(classes) - len(frequencies)} more" * (len(classes) > len(frequencies))
    return f"Shares of {target.name!r} before and after weighting: {', '.join(frequencies)}{others}."


def _find_leaks(inputs: FeatureMatrix, rows: np.ndarray, y: np.ndarray) -> list[str]:
    """Returns a column of which `y` is a function, or the columns of which it is a linear combination."""
    y = _standardise(y.astype(float), y.astype(float))
    if not y.any():
        return []
    # Ranks make any monotone function a straight line.
    ranks: Floats = np.unique(y, return_inverse=True)[1].reshape(y.shape) * 1.0
    ranks = _standardise(ranks, ranks)
    for index, column in enumerate(inputs.compact[rows].T):
        steps = np.diff(ranks[column.argsort()], axis=0)
        # Each class needs one step, however well the column separates them.
        squared_steps: Floats = np.square(steps).mean(1)
        squared_steps.sort()
        unexplained = squared_steps[: len(steps) - y.shape[1] + 1].mean() / 2
        if unexplained < _MAX_LEAK_RESIDUAL:
            return [inputs.columns[inputs.compact_indices.tolist().index(index)]]
    x = inputs[rows]
    x = _standardise(x, x)
    coefficients = _fit_coefficients(x, y)
    residuals: Floats = y - x @ coefficients
    if len(x) < 3 * x.shape[1] or np.square(residuals).mean() > _MAX_LEAK_RESIDUAL / 10:
        return []
    magnitudes: Floats = np.abs(coefficients).max(1)
    indices: list[int] = np.flatnonzero(magnitudes > 0.01).tolist()
    return list(dict.fromkeys(inputs.columns[index] for index in indices))
