"""A linear model that infers the noise variance and the size and rate of changes."""

from collections.abc import Sequence
from dataclasses import replace
from math import lgamma, log, pi
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from omegabuffer.changes.frame import INTERCEPT_RANGE, Observation
from omegabuffer.changes.linear import (
    MAX_DEFERRED_SCALE,
    Projection,
    Weights,
    condition_weights,
    project_row,
    regularize_weights,
)
from omegabuffer.changes.methods import Method, Shift
from omegabuffer.changes.search import Branch

# Prior variances of an input's effect over its range, in units of the noise variance. Static weights get a
# flat prior. Drifting weights are fitted to few rows, and are regularised more the slower they drift.
_STATIC_PRIOR_VARIANCE, _DRIFTING_PRIOR_VARIANCE = 1e8, 1e5
# A row whose leverage is far above this is dominated by the prior, and is downweighted in the noise estimate.
_LEVERAGE_SCALE = 100.0
# The maximum degrees of freedom of the residuals. Discrete targets have heavy tails.
_MAX_DOF, _DISCRETE_DOF = 30.0, 4.0
# The residual of an anomaly (a change or an outlier) is Cauchy. Its squared scale is this multiple of the
# predictive variance.
_ANOMALY_VARIANCE_RATIO = 9.0
# The prior expects one anomaly in this many rows, and four changes per outlier.
_PRIOR_ROWS_PER_ANOMALY = 300.0
_OUTLIER_ODDS = 0.25
_DISCRETE_CHANGE_PRIOR, _SMALL_CHANGE_PRIOR = 2e-5, 1e-3
_MAX_SCALE = 1e12
# The step size of the noise estimate at an exact repeat, as in a run of zeros. With the normal step size the
# estimate would decay to 0 in each run, and the next event would be classified as a change.
_REPEAT_STEP_SIZE = 0.002
# No single row of a discrete target is anomalous, so a rate change is proposed at every row above this
# squared Mahalanobis distance, with this variance in units of the noise variance.
_SMALL_CHANGE_MIN_DISTANCE, _SMALL_CHANGE_VARIANCE = 0.25, 2.0

_NO_CHANGE, _CHANGE = Shift(), Shift(change=True)
# A variance inflation that is part of the previous change. It must compare unequal to `_NO_CHANGE`, so that
# the search does not merge the two.
_CONTINUED_CHANGE = Shift(beta=0.5)
CONTINUOUS_METHOD = Method((_NO_CHANGE, _CHANGE), width=4, exact=True, margin=12.0)
# Each rare event creates two near-duplicate hypotheses, which would evict proposed changes unless merged.
DISCRETE_METHOD = replace(CONTINUOUS_METHOD, width=6, merge=True)


class Belief(NamedTuple):
    """The state of one hypothesis. State dicts store the fields by position.

    Attributes:
        weights: The posterior over the weights, with its covariance in units of `noise`.
        noise: The noise variance, or the noise covariance for several targets.
        noise_sample_size: The effective sample size of `noise`.
        segment_length: The number of rows since the last variance inflation.
        row_count: The total number of rows.
        anomaly_count: The total number of changes and outliers.
        last_outlier: The squared residual of the latest outlier in discrete targets.
    """

    weights: Weights
    noise: Any
    noise_sample_size: float
    segment_length: int
    row_count: int
    anomaly_count: int
    last_outlier: Any


class AdaptiveModel:
    """A linear model with change points and outliers, whose precision is multiplied by `decay` per row.

    The noise variance is inferred, so residuals follow a Student t. β has a heavy-tailed prior, and is fitted
    to the row at which the change is proposed. p is the hypothesis' empirical frequency of anomalies.
    """

    def __init__(self, input_count: int, target_count: int, decay: float) -> None:
        self.inputs, self.targets, self.decay = input_count, target_count, decay
        # The refractory period, in rows. Until the weights are determined again, a second variance inflation
        # is part of the same change.
        self.settling = 2 * input_count + 1
        self._prior_variance = (
            _STATIC_PRIOR_VARIANCE if decay == 1 else max(_DRIFTING_PRIOR_VARIANCE * (1 - decay) ** 2, 10.0)
        )
        self._noise_decay = 1 - max((1 - decay) / 10, 0.01)
        self._cauchy = self._compute_log_normalizer(1.0) - target_count / 2 * log(_ANOMALY_VARIANCE_RATIO)

    def prior(self) -> Belief:
        noise = 0.0 if self.targets == 1 else np.zeros((self.targets, self.targets))
        weights = Weights.make_isotropic(self.inputs, self.targets, self._prior_variance)
        weights.matrix[-1] /= INTERCEPT_RANGE
        return Belief(weights, noise, 0.0, 0, 0, 0, 0.0 if self.targets == 1 else np.zeros(self.targets))

    def branches(self, belief: Belief, observation: Observation, shifts: Sequence[Shift]) -> list[Branch]:
        for column in observation.expanded_columns:
            belief = belief._replace(weights=self._reapply_prior(belief.weights, column, observation))
        projection, scale, variance_ratio, distance, log_volume = self._evaluate_row(belief, observation)
        inlier_evidence = self._compute_student_log_density(belief, observation, distance) - log_volume
        p_anomaly = (belief.anomaly_count + 1) / (belief.row_count + _PRIOR_ROWS_PER_ANOMALY)
        common = belief, observation, projection, variance_ratio
        branches: list[Branch] = [(inlier_evidence + log(1 - p_anomaly), _NO_CHANGE, (*common, scale, None))]
        if belief.noise_sample_size < 2:
            return branches

        is_refractory = belief.segment_length < self.settling
        allows_rare_events = observation.is_discrete and not is_refractory
        cauchy_energy = (1 + self.targets) / 2 * log(1 + distance / _ANOMALY_VARIANCE_RATIO)
        anomaly_evidence = self._cauchy - cauchy_energy - log_volume
        if anomaly_evidence > inlier_evidence:
            if allows_rare_events:
                # Most anomalies of a discrete target are rare events, so p_anomaly is not a change rate.
                p_change, p_outlier = _DISCRETE_CHANGE_PRIOR, p_anomaly
            else:
                p_change, p_outlier = p_anomaly, _OUTLIER_ODDS * p_anomaly
            new_scale = min(variance_ratio * (_ANOMALY_VARIANCE_RATIO + distance) / projection[2], _MAX_SCALE)
            shift = _CONTINUED_CHANGE if is_refractory else _CHANGE
            branches.append((anomaly_evidence + log(p_change), shift, (*common, new_scale, "change")))
            branches.append((anomaly_evidence + log(p_outlier), _NO_CHANGE, (*common, scale, "outlier")))
        elif allows_rare_events and distance > _SMALL_CHANGE_MIN_DISTANCE:
            new_ratio = variance_ratio + _SMALL_CHANGE_VARIANCE
            new_distance = distance * variance_ratio / new_ratio
            score = self._compute_student_log_density(belief, observation, new_distance) - log_volume
            score += log(_SMALL_CHANGE_PRIOR) - self.targets / 2 * log(new_ratio / variance_ratio)
            new_scale = min((new_ratio - 1) / projection[2], _MAX_SCALE)
            branches.append((score, _CHANGE, (*common, new_scale, "small change")))
        return branches

    def posterior(
        self, pending_update: tuple[Belief, Observation, Projection, float, float, str | None]
    ) -> Belief:
        belief, observation, projection, variance_ratio, scale, anomaly_kind = pending_update
        _, noise, noise_sample_size, segment_length, row_count, anomaly_count, last_outlier = belief
        if anomaly_kind == "outlier":
            weights = Weights(projection[0], scale)
        else:
            weights = condition_weights(projection, scale, 1.0)
        if scale >= MAX_DEFERRED_SCALE:
            weights = regularize_weights(weights, observation.input_ranges**2 / self._prior_variance)
        residual = projection[3]
        if anomaly_kind == "small change":
            return Belief(
                weights, noise, noise_sample_size, 1, row_count + 1, anomaly_count + 1, last_outlier
            )
        if anomaly_kind:
            # Each anomaly reduces the sample size, so that consecutive anomalies reset the noise estimate.
            noise_sample_size = max(noise_sample_size / 3, 2.0)
            if anomaly_kind == "outlier" and observation.is_discrete:
                # Rare events are the noise of a discrete target. Taking the minimum over two outliers keeps a
                # single gross error out of the estimate.
                squared_residual = residual * residual
                min_variance = np.minimum(squared_residual, last_outlier) / 4
                noise, last_outlier = self._clip_noise(noise, min_variance), squared_residual
            segment_length = 0 if anomaly_kind == "change" else segment_length
            return Belief(
                weights,
                noise,
                noise_sample_size,
                segment_length + 1,
                row_count + 1,
                anomaly_count + 1,
                last_outlier,
            )
        row_weight = 1 / (1 + (variance_ratio - 1) / _LEVERAGE_SCALE)
        noise_sample_size = self._noise_decay * noise_sample_size + row_weight
        step_size = row_weight / noise_sample_size
        if self.targets == 1:
            step_size = _REPEAT_STEP_SIZE if observation.repeated else step_size
            noise += step_size * (residual * residual / variance_ratio - noise)
        else:
            previous_variances = noise.diagonal()
            noise = blas.dger(step_size / variance_ratio, residual, residual, 1, 1, (1 - step_size) * noise)
            if observation.repeated is not False:
                noise = self._clip_noise(
                    noise, observation.repeated * (1 - _REPEAT_STEP_SIZE) * previous_variances
                )
        return Belief(
            weights, noise, noise_sample_size, segment_length + 1, row_count + 1, anomaly_count, last_outlier
        )

    def log_density(self, belief: Belief, observation: Observation) -> float:
        """Returns the log predictive density of `observation`, given no change."""
        *_, distance, log_volume = self._evaluate_row(belief, observation)
        return self._compute_student_log_density(belief, observation, distance) - log_volume

    def _clip_noise(self, noise: Any, min_variance: Any) -> Any:
        """Returns `noise` with each target's variance raised to at least `min_variance`."""
        if self.targets == 1:
            return max(noise, float(min_variance))
        deficit = np.maximum(min_variance - noise.diagonal(), 0.0)
        return noise + np.diag(deficit)

    def _reapply_prior(self, weights: Weights, column: int, observation: Observation) -> Weights:
        """Applies the prior to the weight of `column` again, after that input's range has increased."""
        x = np.zeros(self.inputs)
        x[column] = observation.input_ranges[column]
        projection = project_row(weights.matrix, x, 0 * observation.y)
        return condition_weights(projection, weights.scale, self._prior_variance)

    def _evaluate_row(
        self, belief: Belief, observation: Observation
    ) -> tuple[Projection, float, float, float, float]:
        """Returns the terms of the predictive density of `observation`.

        They are the projection, the decayed `Weights.scale`, the ratio of predictive to noise variance, the
        squared Mahalanobis distance, and half the log determinant of the predictive covariance.
        """
        projection = project_row(belief.weights.matrix, observation.x, observation.y)
        scale = belief.weights.scale / self.decay
        variance_ratio, residual = 1 + scale * projection[2], projection[3]
        if self.targets == 1:
            variance = (belief.noise + observation.noise_floor) * variance_ratio
            return projection, scale, variance_ratio, residual * residual / variance, 0.5 * log(variance)
        # Shrinks the correlations while `noise_sample_size` is small.
        noise = belief.noise.copy()
        diagonal = noise.reshape(-1)[:: self.targets + 1]
        diagonal *= 1 + self.targets / (belief.noise_sample_size + 1)
        diagonal += observation.noise_floor
        cholesky, solution, _ = lapack.dposv(noise, residual)
        log_volume = sum(map(log, cholesky.diagonal().tolist())) + self.targets / 2 * log(variance_ratio)
        return projection, scale, variance_ratio, blas.ddot(residual, solution) / variance_ratio, log_volume

    def _compute_student_log_density(
        self, belief: Belief, observation: Observation, distance: float
    ) -> float:
        max_dof = _DISCRETE_DOF if observation.is_discrete else _MAX_DOF
        dof = min(max(belief.noise_sample_size - 1, 1.0), max_dof)
        return self._compute_log_normalizer(dof) - (dof + self.targets) / 2 * log(1 + distance / dof)

    def _compute_log_normalizer(self, dof: float) -> float:
        return lgamma((dof + self.targets) / 2) - lgamma(dof / 2) - self.targets / 2 * log(dof * pi)
