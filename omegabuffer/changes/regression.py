"""Online linear regression that adapts to abrupt changes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import exp, inf
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg.blas import dasum, ddot

from omegabuffer.changes.adaptive import CONTINUOUS_METHOD, DISCRETE_METHOD, AdaptiveModel
from omegabuffer.changes.frame import MAX_MAGNITUDE, Frame
from omegabuffer.changes.linear import LinearModel
from omegabuffer.changes.methods import Method, Shift
from omegabuffer.changes.search import Search, Segment
from omegabuffer.changes.serialization import (
    FORMAT_VERSION,
    deserialize_value,
    serialize_value,
    validate_state_header,
)

# A search this many nats below the best adopts the best search's history, with half this gap as a penalty.
_MAX_SCORE_GAP = 20.0
# The searches' predictions are averaged, each weighted by its recent geometric mean error to the power -5.
_ERROR_DECAY, _ERROR_POWER = 0.95, 5.0
# For this many rows after the weights are determined, the noise estimate is too uncertain to detect outliers.
_NOISE_WARM_UP_ROWS = 8
# A warm-up value is an outlier if it is more than this many interdecile ranges from its column's median.
_OUTLIER_THRESHOLD = 4.0


class _Regression(ABC):
    """Validates the public methods' arguments. `y` is a float for one target, and otherwise a vector."""

    search: Search

    def __init__(self, inputs: int, targets: int) -> None:
        if inputs < 0 or targets < 1:
            raise ValueError(f"inputs ({inputs}) must be at least 0, and targets ({targets}) at least 1")
        self.inputs, self.targets = inputs, targets

    def predict(self, x: ArrayLike) -> Any:
        """Returns the predictive mean of the target for the row `x`."""
        return self._predict_row(_validate_array("x", x, (self.inputs,)))

    def update(self, x: ArrayLike, y: ArrayLike) -> float:
        """Updates on the row (`x`, `y`) and returns the probability of a change."""
        return self._update_row(_validate_array("x", x, (self.inputs,)), self._validate_target(y))

    def log_density(self, x: ArrayLike, y: ArrayLike) -> float:
        """Returns the best hypothesis' log predictive density of a row, given no change."""
        return self._compute_log_density(_validate_array("x", x, (self.inputs,)), self._validate_target(y))

    def run(self, x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Calls `predict`, then `update`, on each row. Returns the predictions and change probabilities."""
        batch_shape = np.shape(x)[:1]
        x = _validate_array("x", x, (*batch_shape, self.inputs))
        y = _validate_array("y", y, batch_shape if self.targets == 1 else (*batch_shape, self.targets))
        predictions, p_change = [], []
        predict, update = self._predict_row, self._update_row
        for row, target in zip(x, y.tolist() if self.targets == 1 else y, strict=True):
            predictions.append(predict(row))
            p_change.append(update(row, target))
        return np.reshape(predictions, y.shape), np.array(p_change)

    @property
    def changes(self) -> list[int]:
        """The zero-based row indices of the best hypothesis' change points. Updates may revise them."""
        return self.search.changes

    def _validate_target(self, y: ArrayLike) -> Any:
        if self.targets > 1:
            return _validate_array("y", y, (self.targets,))
        if isinstance(y, float) and -MAX_MAGNITUDE < y < MAX_MAGNITUDE:
            return float(y)
        return _validate_array("y", y, (1,) if np.ndim(y) else ()).item()

    @abstractmethod
    def _predict_row(self, x: np.ndarray) -> Any: ...

    @abstractmethod
    def _update_row(self, x: np.ndarray, y: Any) -> float: ...

    @abstractmethod
    def _compute_log_density(self, x: np.ndarray, y: Any) -> float: ...


class BayesianRegression(_Regression):
    """Linear regression as published: the method and the noise are given, and no intercept is added.

    Args:
        inputs: The length of x.
        targets: The length of y.
        method: Beam search or one of the baselines.
        noise: The variance σ² of the noise.
        prior_variance: The weights start as N(0, prior_variance · I).
        count_twice: Score each branch by the row's posterior predictive density, as the authors' runs on
            Elec2 and Malware do. This is not the evidence, and it reports more changes.
        hindsight: The maximum number of closed segments whose final posterior is stored.

    Example:
        >>> model = BayesianRegression(1, method=Method.beam_search(beta=0.01, p=0.01), noise=0.01)
        >>> _ = model.run([[1.0]] * 40, [0.0] * 20 + [1.0] * 20)
        >>> model.changes
        [20]
    """

    def __init__(
        self,
        inputs: int,
        targets: int = 1,
        *,
        method: Method,
        noise: float,
        prior_variance: float = 1.0,
        count_twice: bool = False,
        hindsight: int = 10,
    ) -> None:
        super().__init__(inputs, targets)
        if not (inputs and 0 < noise < inf and 0 < prior_variance < inf):
            raise ValueError(
                f"inputs ({inputs}), noise ({noise}) and prior_variance ({prior_variance}) "
                "must be positive and finite"
            )
        self._model = LinearModel(inputs, targets, noise=noise, prior_variance=prior_variance)
        double_counting_model = LinearModel(
            inputs, targets, noise=noise, prior_variance=prior_variance, count_twice=True
        )
        self.search = Search(
            double_counting_model if count_twice else self._model, method, hindsight=hindsight
        )

    def segments(self) -> list[Segment]:
        """Returns the latest segments, each with a posterior that has a `mean` and a `covariance`."""
        return self.search.segments()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as built-in values and tensors."""
        return self.search.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the `state_dict` of a model with the same settings."""
        self.search.load_state_dict(state)

    def _predict_row(self, x: np.ndarray) -> Any:
        belief = self.search.beam[0].belief
        return ddot(x, belief.matrix[:, -1]) if self.targets == 1 else x.dot(belief.mean)

    def _update_row(self, x: np.ndarray, y: Any) -> float:
        return self.search.update((x, y))

    def _compute_log_density(self, x: np.ndarray, y: Any) -> float:
        return self._model.branches(self.search.beam[0].belief, (x, y), [Shift()])[0][0]


class AdaptiveRegression(_Regression):
    """Scale-invariant linear regression with an intercept and no hyperparameters to tune.

    One search runs per decay rate, and their evidence selects among them, so gradual drift is tracked and
    only jumps are reported. `update` returns the probability of a change that has not yet been reported: a
    change that needs several rows of evidence is reported once it has them.

    Args:
        inputs: The length of x. With 0, the model tracks the mean of y.
        targets: The length of y.
        paces: The candidate decay rates: fractions of the precision retained per row without a change.
        memory: The maximum number of change points stored. The oldest are discarded.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(200, 1))
        >>> y = np.repeat([3.0, -3.0], 100) + 2 * x[:, 0] + rng.normal(0, 0.1, 200)
        >>> model = AdaptiveRegression(1)
        >>> predictions, p_change = model.run(x, y)
        >>> model.changes
        [100]
    """

    _log_errors: np.ndarray

    def __init__(
        self,
        inputs: int,
        targets: int = 1,
        *,
        paces: Sequence[float] = (1.0, 0.98, 0.9, 0.7),
        memory: int = 1000,
    ) -> None:
        super().__init__(inputs, targets)
        if not paces or not all(0 < pace <= 1 for pace in paces):
            raise ValueError(f"paces must be above 0 and at most 1, not {paces!r}")
        self._models = [AdaptiveModel(inputs + 1, targets, pace) for pace in paces]
        self._memory = memory
        self._warm_up = 2 * (self._models[0].settling + _NOISE_WARM_UP_ROWS)
        self._first_rows: list[list[float]] = []
        self._reported = -inf
        self._reset_searches()

    @property
    def pace(self) -> float:
        """The element of `paces` with the highest score: 1 if the weights are constant between changes."""
        return self._best_model.decay

    def segments(self) -> list[Segment]:
        """Returns the latest segments, each with its final (coefficients, intercepts) in the data's units."""
        return [
            segment._replace(posterior=self._frame.denormalize_weights(segment.posterior.weights.mean))
            for segment in self.search.segments()
        ]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as built-in values and tensors."""
        return {
            "format": FORMAT_VERSION,
            "kind": self._get_kind(),
            "frame": {name: serialize_value(value) for name, value in vars(self._frame).items()},
            "searches": [search.state_dict() for search in self._searches],
            "reported": self._reported,
            "first_rows": [*self._first_rows],
            "log_errors": serialize_value(self._log_errors),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the `state_dict` of a model with the same settings."""
        validate_state_header(state, self._get_kind())
        for name, template in vars(Frame(self.inputs, self.targets)).items():
            value = deserialize_value(state["frame"][name], template) if name in state["frame"] else template
            setattr(self._frame, name, value)
        for search, saved in zip(self._searches, state["searches"], strict=True):
            search.load_state_dict(saved)
        self.search = max(self._searches, key=_get_best_score)
        self._reported = state["reported"]
        self._first_rows = [*state.get("first_rows", [])]
        self._log_errors = deserialize_value(state["log_errors"], self._log_errors)

    @property
    def _best_model(self) -> AdaptiveModel:
        return self._models[self._searches.index(self.search)]

    def _reset_searches(self) -> None:
        self._searches = [Search(model, CONTINUOUS_METHOD, memory=self._memory) for model in self._models]
        self.search = self._searches[0]
        self._frame = Frame(self.inputs, self.targets)
        self._log_errors = np.zeros((len(self._models), self.targets))

    def _get_kind(self) -> str:
        paces = [model.decay for model in self._models]
        return f"regression of {self.targets} targets on {self.inputs} inputs at paces {paces}"

    def _predict_row(self, x: np.ndarray) -> Any:
        weights = np.exp(_ERROR_POWER * (self._log_errors.min(0) - self._log_errors))
        predictions = self._predict_per_search(self._frame.normalize_inputs(x))
        mean = self._frame.y_origin + (weights * predictions).sum(0) / weights.sum(0)
        return mean.item() if self.targets == 1 else mean

    def _predict_per_search(self, x: np.ndarray) -> np.ndarray:
        products = [x.dot(search.beam[0].belief.weights.matrix) for search in self._searches]
        return np.array(products)[:, len(x) :]

    def _update_log_errors(self, errors: np.ndarray) -> None:
        # Adding the minimum error limits the effect of one near-zero error on the geometric mean.
        offset = errors.min(0) + 1 / MAX_MAGNITUDE
        self._log_errors += (1 - _ERROR_DECAY) * (np.log(errors + offset) - self._log_errors)

    def _update_row(self, x: np.ndarray, y: Any) -> float:
        if self.search.steps == len(self._first_rows):
            self._first_rows.append(np.append(x, y).tolist())
            if len(self._first_rows) > self._warm_up:
                self._refit_without_outliers(np.array(self._first_rows[:-1]))
                self._first_rows = []
        self._update_searches(x, y)
        return self._report_new_change()

    def _refit_without_outliers(self, rows: np.ndarray) -> None:
        """Refits the warm-up `rows` without outliers, which inflate the noise estimate and mask changes."""
        low, median, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
        distances = np.abs(rows - median)
        # A mostly constant column, such as an indicator, is scaled by its second largest deviation.
        scales = np.where(high > low, high - low, np.sort(distances, axis=0)[-2])
        scales[self.inputs :] = np.maximum(scales[self.inputs :], 1 / MAX_MAGNITUDE)
        is_outlier = ((distances > _OUTLIER_THRESHOLD * scales) & (scales > 0)).any(1)
        is_outlier[len(rows) // 2 :] = False
        if not is_outlier.any():
            return
        self._reset_searches()
        for row, is_skipped in zip(rows, is_outlier, strict=True):
            if is_skipped:
                for search in self._searches:
                    search.steps += 1
            else:
                self._update_searches(
                    row[: self.inputs], row[-1].item() if self.targets == 1 else row[self.inputs :]
                )

    def _update_searches(self, x: np.ndarray, y: Any) -> None:
        observation = self._frame.observe_row(x, y)
        self._update_log_errors(np.abs(self._predict_per_search(observation.x) - observation.y))
        for search in self._searches:
            search.method = DISCRETE_METHOD if observation.is_discrete else CONTINUOUS_METHOD
            search.update(observation)
        self.search = best_search = max(self._searches, key=_get_best_score)
        for search in self._searches:
            if _get_best_score(search) < _get_best_score(best_search) - _MAX_SCORE_GAP:
                search.adopt_history(best_search, _MAX_SCORE_GAP / 2)

    def _report_new_change(self) -> float:
        """Returns the probability of an unreported change, and marks it as reported if that exceeds 0.5."""
        first_unreported_step = self._reported + self._models[0].settling
        best_score, total_mass, new_change_mass = _get_best_score(self.search), 0.0, 0.0
        for search in self._searches:
            for score, _, changes, _ in search.beam:
                mass = exp(score - best_score)
                total_mass += mass
                if changes and changes[-1] >= first_unreported_step:
                    new_change_mass += mass
        if new_change_mass > total_mass / 2:
            self._reported = self.search.steps - 1
        return new_change_mass / total_mass

    def _compute_log_density(self, x: np.ndarray, y: Any) -> float:
        observation = self._frame.normalize_row(x, y, [])
        return self._best_model.log_density(self.search.beam[0].belief, observation)


def _get_best_score(search: Search) -> float:
    return search.beam[0].score


def _validate_array(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Returns `values` as a float64 array, or raises ValueError for a wrong shape or a non-finite value."""
    array = np.asarray(values, dtype=np.float64, order="C")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    if array.size and not dasum(array.ravel()) < MAX_MAGNITUDE:
        index = [int(i) for i in np.unravel_index(np.abs(array).argmax(), shape)]
        raise ValueError(
            f"{name}{index or ''} is {array[tuple(index)]}; it must be finite and below {MAX_MAGNITUDE}"
        )
    return array
