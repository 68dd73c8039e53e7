"""Estimates where a change applies and how large it is, and from that the weight of each earlier row."""

import copy
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from omegabuffer.core.history import Ints
from omegabuffer.estimators.predictive.encoding import RobustScaler, Table
from omegabuffer.estimators.predictive.network import BATCH_SIZE, Network
from omegabuffer.estimators.predictive.state import Stateful
from omegabuffer.estimators.predictive.transition_model import (
    TransitionModel,
    compute_robust_weights,
    compute_surprise,
)
from omegabuffer.weights import Floats

GATE_JOB_COUNT = 30
_GATE_STEPS_PER_JOB = 10
_EM_ITERATIONS = 4
_MAX_RARE_FRACTION, _MAX_LOCAL_FRACTION = 0.25, 0.75
_GATE_HIDDEN_SIZE = 32
# Multiplies the gate's logits, because a small residual probability on many rows outweighs a few new rows.
_GATE_SHARPNESS = 3.0


@dataclass
class Effect(Stateful):
    """A mixture of two experts for the rows after a change, in terms of the earlier model's residuals.

    With probability gate(x) a row is affected: its residuals have a linear shift and a larger scale.
    Otherwise it follows the earlier model.

    Attributes:
        predictor: The name of the predictor whose outputs changed.
        columns: The indices of those among its outputs.
        scaler: The earlier model's.
        inputs: The predictor's input columns.
        slopes: [1 + inputs, columns], the shift in standardized units.
        scales: The earlier model's typical scale in each column.
        scale_ratios: The affected rows' scale, as a multiple of the earlier model's.
        affected_fraction: The gate's prior.
        min_divergence: The divergence of an affected row at which the shift is 0.
        gate: Adds to the prior's logit, or None before it is trained.
    """

    predictor: str
    columns: Ints
    scaler: RobustScaler
    inputs: Ints
    slopes: Floats
    scales: Floats
    scale_ratios: Floats
    affected_fraction: float = 0.5
    min_divergence: float = 0.0
    gate: Network | None = None

    @property
    def is_local(self) -> bool:
        """A change that affects most new rows is assumed to apply everywhere, in unvisited states too."""
        return self.affected_fraction < _MAX_LOCAL_FRACTION

    @property
    def is_rare(self) -> bool:
        return self.affected_fraction < _MAX_RARE_FRACTION

    @classmethod
    def fit(
        cls,
        model: TransitionModel,
        predictor: str,
        columns: Ints,
        rows: Table,
        earlier: "Effect | None" = None,
    ) -> "Effect":
        """Fits all but the gate to rows from after the change, by expectation maximization.

        The gate starts as a copy of that of `earlier`.
        """
        regressors, residuals, scales = _get_residuals(model, predictor, columns, rows)
        inputs, slopes = model.predictors[predictor].inputs, np.zeros((regressors.shape[1], len(columns)))
        effect = cls(
            predictor, columns, model.scaler, inputs, slopes, np.median(scales, 0), np.ones(len(columns))
        )
        surprise = compute_surprise(residuals / scales).sum(1)
        affected, robust = surprise / (surprise + surprise.mean() + 1e-9), np.ones_like(scales)
        for _ in range(_EM_ITERATIONS):
            weights = affected[:, None] * robust / np.square(scales)
            weighted = regressors.T * (weights / (weights.mean(0) + 1e-30)).T[:, None]
            gram = weighted @ regressors + np.eye(regressors.shape[1])
            effect.slopes = np.linalg.solve(gram, weighted @ residuals.T[..., None])[..., 0].T.copy()
            z_scores = (residuals - regressors @ effect.slopes) / scales
            robust = compute_robust_weights(z_scores / effect.scale_ratios)
            variances = affected @ (robust * np.square(z_scores)) / (affected.sum() + 1e-9)
            effect.scale_ratios = np.sqrt(np.maximum(variances, 1))
            log_ratios = effect._compute_log_ratios(regressors, residuals, scales)
            affected = expit(log_ratios + logit(effect.affected_fraction))
            effect.affected_fraction = float((affected.sum() + 0.5) / (len(rows) + 1))
        # A linear shift errs in proportion to its size, so a large one is not trusted to vanish anywhere.
        lower_quartile = np.quantile(effect._compute_shift_divergences(regressors[:, 1:]), 0.25)
        effect.min_divergence = float(2 * np.log(effect.scale_ratios).sum() + lower_quartile / 10)
        effect.gate = copy.deepcopy(earlier.gate) if earlier else None
        return effect

    def compute_log_ratios(self, model: TransitionModel, rows: Table) -> Floats:
        """Returns each row's log likelihood if affected, less that if not."""
        return self._compute_log_ratios(*_get_residuals(model, self.predictor, self.columns, rows))

    def compute_levels(self, model: TransitionModel, rows: Table) -> tuple[Floats, Floats]:
        """Returns each row's residual times the shift, and the squared shift. Their ratio is its level."""
        regressors, residuals, scales = _get_residuals(model, self.predictor, self.columns, rows)
        shifts, limit = regressors @ self.slopes / scales, 8 * self.scale_ratios
        z_scores = (residuals / scales).clip(-abs(shifts) - limit, abs(shifts) + limit)
        return (z_scores * shifts).sum(1), np.square(shifts).sum(1)

    def compute_gate(self, rows: Table, sharpness: float = 1.0) -> Floats:
        """Returns the probability that each row is affected."""
        logits = self.gate.predict(self.get_inputs(rows))[0][:, 0] if self.gate else np.zeros(len(rows))
        return expit(sharpness * (logits + logit(self.affected_fraction)))

    def get_inputs(self, rows: Table) -> Floats:
        # In float64, so that a row's weight does not depend on which rows are evaluated with it.
        return self.scaler.transform(rows)[:, self.inputs].astype(np.float64)

    def compute_weights(self, rows: Table, tolerance: float) -> Floats:
        """Returns what each row of one side of the change is worth on the other, from 0 to 1.

        An affected row is worth exp(-D), where D is the order-2 Rényi divergence between the two predictions.
        That is the effective sample size that importance sampling would leave of it.
        """
        divergences = self._compute_shift_divergences(self.get_inputs(rows)) + self.min_divergence
        losses = -np.expm1(-np.maximum(divergences - 2 * tolerance, 0))
        return 1 - losses * (self.compute_gate(rows, _GATE_SHARPNESS) if self.is_local else 1)

    def _compute_shift_divergences(self, inputs: np.ndarray) -> Floats:
        shifts = (self.slopes[0] + inputs @ self.slopes[1:]) / self.scales
        return np.square(shifts).sum(1)

    def _compute_log_ratios(self, regressors: Table, residuals: Table, scales: Table) -> Floats:
        shifted = (residuals - regressors @ self.slopes) / (scales * self.scale_ratios)
        gains = compute_surprise(residuals / scales) - compute_surprise(shifted) - np.log(self.scale_ratios)
        return gains.sum(1)


@dataclass
class GateTraining(Stateful):
    """Trains the gate of `effect` to maximize the mixture's likelihood of `rows`."""

    effect: Effect
    rows: Table
    inputs: Table
    log_ratios: Table

    @classmethod
    def create(cls, effect: Effect, model: TransitionModel, rows: Table) -> "GateTraining":
        log_ratios = effect.compute_log_ratios(model, rows)[:, None]
        return cls(effect, rows, effect.get_inputs(rows).astype(np.float32), log_ratios.astype(np.float32))

    def train_steps(self, step_size: float, rng: np.random.Generator) -> None:
        gate = self.effect.gate = self.effect.gate or Network.create(
            self.inputs.shape[1], _GATE_HIDDEN_SIZE, 1, rng
        )
        prior = float(logit(self.effect.affected_fraction))

        def compute_gradient(logits: Table) -> Table:
            return expit(logits + prior) - expit(logits + prior + self.log_ratios[batch])

        for _ in range(_GATE_STEPS_PER_JOB):
            batch = rng.integers(len(self.rows), size=BATCH_SIZE)
            gate.train_step(self.inputs[batch], compute_gradient, step_size)


def _get_residuals(
    model: TransitionModel, predictor: str, columns: Ints, rows: Table
) -> tuple[Table, Table, Table]:
    """Returns a constant and the inputs, then the residuals and the scales in `columns`."""
    inputs, _, residuals, scales = model.predict(predictor, rows)
    return np.insert(inputs, 0, 1, axis=1), residuals[:, columns], scales[:, columns]
