"""Forecasts the embedding of a coming period, with its error."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from omegabuffer.weights import Floats

_WINDOW = 256
_MIN_PERIODS = 8
# Nats that forecasts along a direction must gain in all before it counts.
_MIN_TOTAL_GAIN = 4.0
# How fast each of three running sums of the embedding's latest steps forgets, and those sums as matrices.
_DECAY_RATES = np.array([0.0, 0.5, 0.8])
_AGES = np.subtract.outer(np.arange(_WINDOW), np.arange(_WINDOW))
_RUNNING_SUMS = np.tril(_DECAY_RATES[:, None, None] ** np.abs(_AGES))


class Forecast(NamedTuple):
    """The expected embedding of a coming period.

    Attributes:
        embedding: [k].
        axes: [k, m]. The m directions in which it is known better than from the average embedding, scaled
            so that one unit is the forecast's error.
    """

    embedding: Floats
    axes: Floats

    def compute_log_weights(self, embeddings: Floats) -> Floats:
        return -0.5 * np.square((embeddings - self.embedding) @ self.axes).sum(1)


def compute_forecast(
    embeddings: Floats, metric: Floats, tolerance: float, lead: int = 1, steady: int = 0
) -> Forecast:
    """Forecasts the embedding `lead` periods after the last.

    Differences between periods that could not be predicted give no axes: the coming period may then be like
    any of them, and uniform weights are right.

    Args:
        embeddings: [periods, k], oldest first.
        metric: [k, k]. Embeddings that differ by δ predict outcomes δᵀ·metric·δ / 2 nats a row apart.
        tolerance: Differences of about this many nats a row are not worth giving up any rows for.
        lead: From 0 to 3. The axes always come from forecasts of the very next period.
        steady: If the world has been stationary for this many periods, it is expected to stay as it is.
    """
    count, size = embeddings.shape
    if count < _MIN_PERIODS:
        return Forecast(np.zeros(size), np.zeros((size, 0)))
    average = embeddings.mean(0)
    centred = embeddings - average
    # The principal axes of the embeddings, scaled to nats. Drift that has left the window still separates old
    # rows from new, so this variances covers all periods.
    metric = metric + 1e-5 * (np.trace(metric) + 1e-9) * np.eye(size)
    variances, from_nats = eigh(metric @ (centred.T @ centred) @ metric / count, metric, check_finite=False)
    to_nats = metric @ from_nats
    path, slack = centred @ to_nats, 2 * tolerance + 1e-9 * (1 + variances.max())

    if is_stationary(embeddings, metric, steady):
        expected = path[-steady:].mean(0)
        # So few periods understate their variances, so a little of the whole variances is added.
        error_covariance = np.cov(path[-steady:].T) + np.diag(slack + variances / 50)
        axes = np.linalg.cholesky(np.linalg.inv(error_covariance))
    else:
        expected, errors = _extrapolate(path[-_WINDOW:], slack, lead)
        error_covariance = errors.T @ errors / len(errors) + slack * np.eye(size)
        ratios, axes = eigh(np.diag(variances + slack), error_covariance, check_finite=False)
        is_predictable = ratios > np.exp(2 * _MIN_TOTAL_GAIN / max(len(errors) - size, 1))
        axes = axes[:, is_predictable] * np.sqrt(1 - 1 / ratios[is_predictable])
    return Forecast(average + from_nats @ expected, to_nats @ axes)


def is_stationary(embeddings: Floats, metric: Floats, periods: int) -> bool:
    """Whether this many of the newest periods are far more alike than neighbours used to be."""
    if not 2 < periods < len(embeddings) / 2:
        return False
    steps = np.diff(embeddings, axis=0)
    mean_squares = steps.T @ steps / len(steps)
    # Directions count by how much the past moved along them, so that noise along the others is left out.
    emphasis = metric @ mean_squares @ metric
    # Shuffled periods have half the mean squared step as their variance. A few may fall short by chance.
    limit = (mean_squares * emphasis).sum() / 2 * np.exp(-2.5 / np.sqrt(periods - 1))
    return bool((np.cov(embeddings[-periods:].T) * emphasis).sum() < limit)


def _extrapolate(path: Floats, slack: float, lead: int) -> tuple[Floats, Floats]:
    """Regresses each column's coming move on its value and its latest steps, with a prior that it stays put.

    Returns:
        The embedding `lead` periods after the last, and the errors of past forecasts one period ahead.
    """
    count = len(path)
    steps = np.diff(path, axis=0, prepend=path[:1])
    if not lead:
        return path[-1], steps[1:]
    features = np.concatenate([path[None], _RUNNING_SUMS[:, :count, :count] @ steps]).T
    ridge = (5 * slack + steps.var(0) / 2)[:, None, None] * np.eye(features.shape[2])
    moves = {}
    for ahead in {1, lead}:
        past, moved = features[:, :-ahead], path[ahead:] - path[:-ahead]
        slopes = np.linalg.solve(past.mT @ past + ridge, past.mT @ moved.T[..., None])
        moves[ahead] = (features @ slopes)[..., 0].T
    return path[-1] + moves[lead][-1], steps[1:] - moves[1][:-1]
