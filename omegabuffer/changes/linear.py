"""Exact online Bayesian linear regression.

The covariance is stored in square-root form (Potter's update), which rounding cannot make indefinite.
"""

from collections.abc import Sequence
from math import log, sqrt, tau
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import ddot, dgemv, dger, dsyrk, dtrsm
from scipy.linalg.lapack import dpotrf

from omegabuffer.changes.methods import Shift
from omegabuffer.changes.search import Branch, make_named_tuple

# The minimum precision, as a fraction of the prior's. Without this floor, variance inflation would overflow
# in unobserved directions (constant or collinear columns).
_MIN_PRECISION_FRACTION = 1e-5
# The floor costs O(d³), so it is deferred until `Weights.scale` reaches this value.
MAX_DEFERRED_SCALE = 100.0


class Weights(NamedTuple):
    """A Gaussian over the weights of one or more targets that share a covariance.

    Attributes:
        matrix: [S | mean], of shape (input_count, input_count + target_count).
        scale: The covariance is scale · S Sᵀ, so that variance inflation is one division.
    """

    matrix: np.ndarray
    scale: float

    @classmethod
    def make_isotropic(cls, input_count: int, target_count: int, variance: float) -> "Weights":
        """Returns N(0, variance · I)."""
        return cls(sqrt(variance) * np.eye(input_count, input_count + target_count, order="F"), 1.0)

    @property
    def mean(self) -> np.ndarray:
        """The expected weights, of shape (input_count, target_count)."""
        return self.matrix[:, len(self.matrix) :]

    @property
    def covariance(self) -> np.ndarray:
        """The covariance of each target's weights."""
        root = self.matrix[:, : len(self.matrix)]
        return self.scale * root @ root.T


# `Weights.matrix`; f = Sᵀx, zero-padded for the targets; fᵀf; the residual (a float for one target); S f.
Projection = tuple[np.ndarray, np.ndarray, float, Any, np.ndarray]


def project_row(matrix: np.ndarray, x: np.ndarray, y: Any) -> Projection:
    """Computes the terms of the update on (`x`, `y`) that do not depend on `Weights.scale`."""
    direction = x.dot(matrix)
    if type(y) is float:
        residual = y - direction.item(-1)
        direction[-1] = 0.0
    else:
        residual = y - direction[len(x) :]
        direction[len(x) :] = 0.0
    return matrix, direction, ddot(direction, direction), residual, dgemv(1.0, matrix, direction)


def condition_weights(projection: Projection, scale: float, noise_variance: float) -> Weights:
    """Conditions on a row in O(d²), by one rank-one update of both the square root and the mean."""
    matrix, direction, squared_norm, residual, gain = projection
    predictive_variance = scale * squared_norm + noise_variance
    shrinkage = 1 + sqrt(noise_variance / predictive_variance)
    direction[-1 if type(residual) is float else slice(len(matrix), None)] = -shrinkage * residual
    # The positional arguments are two strides and the matrix, which dger copies.
    matrix = dger(-scale / (predictive_variance * shrinkage), gain, direction, 1, 1, matrix)
    return make_named_tuple(Weights, (matrix, scale))


def regularize_weights(weights: Weights, precision: float | np.ndarray) -> Weights:
    """Multiplies `weights` by N(0, 1 / `precision`)^(1 - 1 / scale) and resets its scale to 1, in O(d³)."""
    matrix, scale = weights
    input_count = len(matrix)
    ridge = precision * (1 - 1 / scale)
    # With R = √ridge · S, the new root is S L⁻ᵀ where L Lᵀ = I + Rᵀ R.
    scaled_matrix = (matrix.T * ridge**0.5).T
    gram = dsyrk(scale, scaled_matrix[:, :input_count], 1.0, np.eye(input_count).T, 1, 1, 1)
    cholesky, error_code = dpotrf(gram, lower=1, overwrite_a=1)
    if error_code:
        raise ValueError("the covariance overflowed; the values of x may be too large")
    result = matrix.copy(order="F")
    result[:, :input_count] = root = dtrsm(sqrt(scale), cholesky, matrix[:, :input_count], 1, 1, 1)
    result[:, input_count:] -= root.dot((weights.mean.T * ridge).dot(root).T)
    return Weights(result, 1.0)


class LinearModel:
    """y = Wᵀx + noise, with a known noise variance and the prior N(0, prior_variance · I).

    Its data are pairs (x, y) of a float64 vector and a float, or a vector if there are several targets.
    """

    def __init__(
        self,
        input_count: int,
        target_count: int = 1,
        *,
        noise: float,
        prior_variance: float = 1.0,
        count_twice: bool = False,
    ) -> None:
        self.noise, self.targets, self.count_twice = noise, target_count, count_twice
        self._precision = 1 / prior_variance
        self._prior = Weights.make_isotropic(input_count, target_count, prior_variance)

    def prior(self) -> Weights:
        return self._prior

    def branches(
        self, belief: Weights, data: tuple[np.ndarray, Any], shifts: Sequence[Shift]
    ) -> list[Branch]:
        x, y = data
        noise, target_count = self.noise, self.targets
        branches = []
        projected_matrix = None
        for shift in shifts:
            if shift.to_prior:
                matrix, scale = self._apply_forgetting(belief, shift.beta)
            else:
                matrix, scale = belief.matrix, belief.scale / shift.beta
            if matrix is not projected_matrix:
                projection = project_row(matrix, x, y)
                projected_matrix, _, squared_norm, residual, _ = projection
                squared_error = residual * residual if target_count == 1 else ddot(residual, residual)
            variance = scale * squared_norm + noise
            if self.count_twice:
                residual_fraction = noise / variance
                variance = noise * (2 - residual_fraction)
                squared_distance = squared_error * residual_fraction * residual_fraction / variance
            else:
                squared_distance = squared_error / variance
            log_evidence = -0.5 * (target_count * log(tau * variance) + squared_distance)
            branches.append((log_evidence, shift, (projection, scale)))
        return branches

    def posterior(self, pending_update: tuple[Projection, float]) -> Weights:
        projection, scale = pending_update
        weights = condition_weights(projection, scale, self.noise)
        if scale < MAX_DEFERRED_SCALE:
            return weights
        return regularize_weights(weights, _MIN_PRECISION_FRACTION * self._precision)

    def _apply_forgetting(self, belief: Weights, beta: float) -> Weights:
        if not beta:
            return self._prior
        return regularize_weights(Weights(belief.matrix, belief.scale / beta), self._precision)
