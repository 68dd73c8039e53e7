"""Predicts the location and scale of each outcome, and of each action, under a Student t distribution."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from omegabuffer.core.history import Ints
from omegabuffer.estimators.predictive.encoding import MAX_Z_SCORE, Layout, RobustScaler, Table
from omegabuffer.estimators.predictive.network import Network
from omegabuffer.estimators.predictive.state import Stateful

_HIDDEN_SIZE = 64
_DEGREES_OF_FREEDOM = 4
# In standard deviations of a column: the largest output, the smallest scale, and the ridge in whitening.
_MAX_OUTPUT = 100.0
_MIN_SCALE = 0.02
_WHITENING_RIDGE = 0.3


class Prediction(NamedTuple):
    """A predictor's result for n rows, in standardized units."""

    inputs: Table
    hidden: Table
    residuals: Table
    scales: Table


def compute_surprise(z_scores: Table) -> Table:
    """Returns the Student t negative log density, less its value at 0."""
    return (_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(z_scores * z_scores / _DEGREES_OF_FREEDOM)


def compute_robust_weights(z_scores: Table) -> Table:
    """Returns the weights under which least squares follows the Student t likelihood's gradient."""
    return (_DEGREES_OF_FREEDOM + 1) / (_DEGREES_OF_FREEDOM + z_scores * z_scores)


@dataclass
class Predictor(Stateful):
    """Predicts the columns `outputs` of standardized rows from the columns `inputs`.

    With `has_rare_values`, rows are weighted by their scales (β-NLL). The likelihood alone would explain a
    sparse reward by a large scale, and never fit its mean.
    """

    inputs: Ints
    outputs: Ints
    whitening: Table
    network: Network
    has_rare_values: bool = False

    def fit_whitening(self, scaled: Table) -> None:
        """Decorrelates the inputs, because a small difference between two of them often sets the outcome."""
        inputs = scaled[:, self.inputs].astype(np.float64)
        variances, axes = np.linalg.eigh(inputs.T @ inputs / len(inputs))
        self.whitening = ((axes / np.sqrt(variances + _WHITENING_RIDGE**2)) @ axes.T).astype(np.float32)

    def predict(self, scaled: Table) -> Prediction:
        inputs = scaled[:, self.inputs].clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        outputs, hidden = self.network.predict(inputs @ self.whitening)
        means, scales, _ = self._split_outputs(outputs)
        return Prediction(inputs, hidden, scaled[:, self.outputs] - means, scales)

    def train_step(self, scaled: Table, is_present: np.ndarray, step_size: float) -> None:
        def compute_gradient(outputs: Table) -> Table:
            means, scales, scale_slopes = self._split_outputs(outputs)
            z_scores = (scaled[:, self.outputs] - means) / scales
            scores, factors = (
                z_scores * compute_robust_weights(z_scores),
                is_present[:, self.outputs] / scales,
            )
            factors *= scales if self.has_rare_values else 1
            return np.concatenate([-scores * factors, (1 - scores * z_scores) * scale_slopes * factors], 1)

        inputs = scaled[:, self.inputs].clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        self.network.train_step(inputs @ self.whitening, compute_gradient, step_size)

    def _split_outputs(self, outputs: Table) -> tuple[Table, Table, Table]:
        """Returns the means, the softplus scales, and the scales' slopes."""
        exponentials = np.exp(outputs[:, len(self.outputs) :].clip(-20, 60))
        scales = np.log1p(exponentials) + _MIN_SCALE
        return outputs[:, : len(self.outputs)], scales, exponentials / (1 + exponentials)


@dataclass
class TransitionModel(Stateful):
    """Up to three predictors.

    "forward" predicts s' - s from (s, a). "result" predicts the reward and the termination, and also sees s',
    because errors in s' would hide their changes. "inverse" predicts a from (s, s' - s).
    """

    scaler: RobustScaler
    predictors: dict[str, Predictor]

    @classmethod
    def create(cls, layout: Layout, rows: Table, rng: np.random.Generator) -> "TransitionModel":
        sizes = [layout.actions, layout.states, layout.changes]
        actions, states, changes, results = np.split(np.arange(rows.shape[1]), np.cumsum(sizes))
        columns = {
            "forward": ([actions, states], changes),
            "result": ([actions, states, changes], results),
            "inverse": ([states, changes], actions if layout.changes else changes),
        }
        predictors = {}
        for name, (parts, outputs) in columns.items():
            if len(outputs):
                inputs = np.concatenate(parts)
                network = Network.create(len(inputs), _HIDDEN_SIZE, 2 * len(outputs), rng)
                predictors[name] = Predictor(
                    inputs, outputs, np.eye(len(inputs), dtype=np.float32), network, name == "result"
                )
        return cls(RobustScaler.fit(rows), predictors)

    def fit_scales(self, rows: Table) -> None:
        self.scaler = RobustScaler.fit(rows)
        scaled = self.scaler.transform(rows)
        for predictor in self.predictors.values():
            predictor.fit_whitening(scaled)

    def train_step(self, rows: Table, step_size: float) -> None:
        scaled, is_present = self.scaler.transform(rows, _MAX_OUTPUT), ~np.isnan(rows)
        for predictor in self.predictors.values():
            predictor.train_step(scaled, is_present, step_size)

    def predict(self, name: str, rows: Table) -> Prediction:
        """Runs the predictor `name`. An output that is missing, or constant so far, has no residual."""
        predictor = self.predictors[name]
        prediction = predictor.predict(self.scaler.transform(rows, _MAX_OUTPUT))
        outputs, scaler = rows[:, predictor.outputs], self.scaler
        is_constant = (scaler.std[predictor.outputs] == 0) & (outputs == scaler.mean[predictor.outputs])
        prediction.residuals[np.isnan(outputs) | is_constant] = 0
        return prediction

    def compute_log_scale(self, rows: Table) -> float:
        """Returns the mean log of the predicted scales in the user's units, for the first predictor."""
        name, predictor = next(iter(self.predictors.items()))
        scales = self.predict(name, rows).scales * self.scaler.std[predictor.outputs]
        return float(np.log(scales + 1e-30).mean())

    def compute_row_losses(self, rows: Table) -> Table:
        """Returns each row's negative log likelihood of its outcomes, up to a constant."""
        losses = np.zeros(len(rows), np.float32)
        for name in (name for name in self.predictors if name != "inverse"):
            _, _, residuals, scales = self.predict(name, rows)
            losses += compute_surprise(residuals / scales).sum(1)
        return losses
