"""Rolling-origin backtests of ω with the user's data and model."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from sklearn import clone, config_context, get_config
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from omegabuffer.arrays import TimeWeights, time_weights
from omegabuffer.core.history import Ints
from omegabuffer.supervised.columns import is_measured_in_days, to_float_array
from omegabuffer.supervised.columns.frames import ParsedTimes, read_times
from omegabuffer.supervised.columns.outliers import mask_outlier_times
from omegabuffer.supervised.horizons import format_horizon, parse_horizon
from omegabuffer.weights import Floats

UNWEIGHTED, OMEGA = "no weights", "omega"
_WINDOWS = (1, 3, 12)  # in horizons
# Rows below this fraction of the mean weight are dropped: they cost time and barely affect a fit.
_MIN_RELATIVE_WEIGHT = 1e-4

ErrorFunction = Callable[[np.ndarray, np.ndarray], float]


def backtest(
    model: Any,
    x: Any,
    t: Any,
    y: Any,
    *,
    horizon: Any = None,
    origins: int = 5,
    error: ErrorFunction | None = None,
    seed: int = 0,
) -> pl.DataFrame:
    """Trains clones of a model as of past dates, with ω, without weights and on windows, and tests each.

    Args:
        model: Has `fit(x, y, sample_weight=...)` and `predict(x)`. It is cloned by
            `sklearn.clone`. The weights go to the steps that request them by metadata routing, or else to
            the final estimator inside any pipelines and searches.
        x: The inputs, as for `time_weights`. The model gets its rows in the same kind of container.
        t: Each row's time.
        y: The labels or numeric targets.
        horizon: Each model is tested on this span after its origin. The default is that of `time_weights`.
        origins: How many dates to train at. They lie a horizon apart, or closer to stay in the later half.
        error: Takes the true and the predicted values. By default it is the error rate of a classifier, and
            the root mean squared error of any other model.
        seed: As for `time_weights`.

    Returns:
        A row for each origin: `origin`, the last time trained on, and a column of errors for each method.
    """
    if origins < 1:
        raise ValueError(f"origins must be at least 1, not {origins!r}.")
    timestamps = read_times(t)
    times, dates = mask_outlier_times(to_float_array(timestamps)), is_measured_in_days(timestamps)
    span = (
        TimeWeights(x, ParsedTimes(timestamps), y).horizon
        if horizon is None
        else parse_horizon(horizon, dates=dates)
    )
    if not np.shape(x)[0] == len(y) == len(times):
        raise ValueError("x, t and y must have the same number of rows.")

    inlier_times = times[np.isfinite(times)]  # Outliers are NaN, so they are in no training or test set.
    results = []
    for origin in _select_origins(np.unique(inlier_times), span, origins):
        train, age = np.flatnonzero(times <= origin), origin - times[times <= origin]
        test = np.flatnonzero((times > origin) & (times <= max(origin + span, times[times > origin].min())))
        omega = time_weights(
            _take_rows(x, train),
            ParsedTimes(timestamps[train]),
            _take_rows(y, train),
            horizon=span,
            seed=seed,
        )
        methods = {UNWEIGHTED: np.ones(len(train)), OMEGA: omega}
        for count in _WINDOWS:
            if count * span < np.ptp(inlier_times) or count == 1:
                methods[f"last {format_horizon(count * span, dates=dates)}"] = 1.0 * (age < count * span)
        errors = {
            name: compute_test_error(model, x, y, train, test, weights, error)
            for name, weights in methods.items()
        }
        results.append({"origin": timestamps[int(train[age.argmin()])], **errors})
    return pl.DataFrame(results)


def compute_test_error(
    model: Any, x: Any, y: Any, train: Ints, test: Ints, weights: Floats, error: ErrorFunction | None = None
) -> float:
    """The error on the `test` rows of a clone of `model`, trained on the `train` rows with these weights."""
    is_used = weights > _MIN_RELATIVE_WEIGHT * weights.mean()
    train, weights = train[is_used], weights[is_used] / weights[is_used].mean()
    y_train, y_test = np.asarray(_take_rows(y, train)), np.asarray(_take_rows(y, test))
    if (y_train == y_train[0]).all():  # Most classifiers reject a single class.
        predicted, is_classifier = np.broadcast_to(y_train[0], y_test.shape), _is_classifier(model)
    else:
        fitted = clone(model, safe=False)
        _fit_weighted(fitted, _take_rows(x, train), _take_rows(y, train), weights)
        predicted = np.asarray(fitted.predict(_take_rows(x, test))).reshape(y_test.shape)
        is_classifier = hasattr(fitted, "classes_") or _is_classifier(model)
    if error is not None:
        return float(error(y_test, predicted))
    if is_classifier or y_test.dtype.kind not in "iuf":
        return float(np.mean(predicted != y_test))
    residuals: Floats = predicted.astype(float) - y_test
    return float(np.square(residuals).mean()) ** 0.5


def _fit_weighted(model: Any, x: Any, y: Any, weights: Floats) -> None:
    uses_routing = get_config()["enable_metadata_routing"]
    if uses_routing and get_routing_for_object(model).consumes("fit", ["sample_weight"]):
        model.fit(x, y, sample_weight=weights)
        return
    parameter = _find_weight_parameter(model)
    with config_context(enable_metadata_routing=False):
        model.fit(x, y, **({parameter: weights} if np.ptp(weights) else {}))


def _find_weight_parameter(model: Any) -> str:
    """Returns the parameter of `model.fit` that reaches the final estimator without metadata routing."""
    if hasattr(model, "steps"):
        name, step = model.steps[-1]
        return f"{name}__{_find_weight_parameter(step)}"
    if has_fit_parameter(model, "sample_weight"):
        return "sample_weight"
    if inspect.getfullargspec(inspect.unwrap(model.fit)).varkw is None:
        raise ValueError(f"backtest cannot weight {type(model).__name__}: its fit takes no sample_weight.")
    # Searches and TransformedTargetRegressor forward their fit parameters unchanged.
    inner = getattr(model, "estimator", getattr(model, "regressor", None))
    return _find_weight_parameter(inner) if inner is not None else "sample_weight"


def _is_classifier(model: Any) -> bool:
    return hasattr(model, "predict_proba") or hasattr(model, "decision_function")


def _select_origins(distinct: Floats, span: float, count: int) -> Floats:
    if len(distinct) < 3:
        raise ValueError("A backtest needs at least three different times.")
    spacing = min(span, np.ptp(distinct) / 2 / count)
    target_times = distinct[-1] - spacing * np.arange(1, count + 1)
    indices: Ints = distinct.searchsorted(target_times, side="right") - 1
    return distinct[np.unique(indices.clip(1, len(distinct) - 2))]


def _take_rows(values: Any, rows: Ints) -> Any:
    if hasattr(values, "iloc"):
        return values.iloc[rows]
    return values[rows] if hasattr(values, "shape") else np.asarray(values)[rows]
