"""Forward validation: evaluates weighting rules by a proxy model's loss on the horizon after each origin.

The main proxy is a ridge regression on the inputs and random features of them. It is refitted in closed form
for every rule and every origin of the schedule, from the rows before that origin only. A forest then checks
the selected weights on behalf of flexible models.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from omegabuffer.estimators.supervised.blocks import Embeddings, find_predictive_directions, sum_by_group
from omegabuffer.estimators.supervised.forest import Forest
from omegabuffer.estimators.supervised.schedule import NEWEST_ORIGIN_COUNT, Schedule
from omegabuffer.estimators.supervised.selection import ValidationResult

_RANDOM_FEATURES = 32
_PENALTY = 5.0
# Candidate penalties on the random features. The largest makes the proxy linear.
_NONLINEAR_PENALTIES = (_PENALTY, 300.0, 1e6)
_PENALTY_SEARCH_RULES = [0, 3, 6, 9]  # Uniform, and three half-lives.
# On cyclic data, a softmax turns the regression on one-hot targets into probabilities. Otherwise the loss
# would reward a closer fit to the current classes, which changes no prediction.
_INVERSE_TEMPERATURE = 6.0
_ROW_CHUNK_SIZE = 2048
_TEST_ROWS_PER_ORIGIN = 2048
_MAX_EXTRA_PARAMETERS = 64
_LOCAL_PRIOR_ROWS = 64.0

_HALF_LIVES = torch.tensor([0.25, 0.5, 1, 2, 4, 8, 16, 32, 64], dtype=torch.float32)[:, None]
_WINDOWS = torch.tensor([1, 2, 4, 8, 16, 32])[:, None]
_POWERS = torch.tensor([0.5, 1, 1.5, 2, 3], dtype=torch.float32)[:, None]
_BANDWIDTHS = torch.tensor([2, 0.5, 0.1, 0.02, 0.004], dtype=torch.float32)[:, None]
_RADII = (0, 2)
_CHANGE_POINT_COUNT = 3

# Takes an origin, and returns each weighting's second moments and the sum of its squared weights.
_MomentFunction = Callable[[int], tuple[Tensor, Tensor]]
# Takes an origin, and returns [weightings, rows] weights for the rows before it.
RowWeightFunction = Callable[[int], Tensor]


class LabelShift(NamedTuple):
    """What is needed to reweight the classes to their forecast priors at each origin.

    Attributes:
        labels: Each row's class.
        priors: [halves + 1, classes], as forecast before each half.
        counts: [halves, classes].
        moments: The flattened second moments of each half's rows of each class.
    """

    labels: Tensor
    priors: Tensor
    counts: Tensor
    moments: Tensor


class ForwardValidation:
    """Evaluates block weighting rules, alone and with a factor for each row.

    Args:
        x: Standardised inputs, oldest first.
        targets: What to predict from them: standardised numbers, or booleans that indicate each class.
        half: Each row's half.
        schedule: The origins and their test ranges.
        rng: Draws the random features and the tested rows.
    """

    def __init__(
        self, x: Tensor, targets: Tensor, half: Tensor, schedule: Schedule, rng: np.random.Generator
    ) -> None:
        self._is_classification, targets = targets.dtype == torch.bool, targets.float()
        basis = _build_basis(x @ find_predictive_directions(x, half, targets), rng)
        self._width = basis.shape[1]
        self._extra_parameters = min(x.shape[1], _MAX_EXTRA_PARAMETERS)
        self._rows = torch.cat([basis, targets], 1)
        self._range = targets.aminmax(dim=0)
        self._half, self._sizes = half, half.bincount()
        self._starts = [0, *self._sizes.cumsum(0).tolist()]
        self.halves = len(self._sizes)
        self._schedule = schedule
        # A separate stream, so that the forest does not change the samples of the other steps.
        self._forest_rng = rng.spawn(1)[0]
        self._test_indices = self._sample_test_indices(rng)
        self._moments = _compute_moments(self._rows, self._sizes)
        self.embeddings = Embeddings(self._compute_local_fits(), self._sizes)
        self._rules = {
            half_count: self._make_rules(half_count) for half_count in [*schedule.origins, self.halves]
        }
        self.one_hot_mixtures = torch.eye(len(self._rules[self.halves]), dtype=torch.float32)
        self._set_penalty(min(_NONLINEAR_PENALTIES, key=self._compute_min_loss))

    def compute_block_weights(self, mixture: Tensor, half_count: int) -> Tensor:
        """Returns the weights that `mixture` gives the blocks of the first `half_count` halves."""
        return mixture @ self._rules[half_count]

    def build_label_shift(self, labels: Tensor, priors: Tensor) -> LabelShift:
        classes = priors.shape[1]
        cell = self._half * classes + labels
        sizes = cell.bincount(minlength=self.halves * classes)
        moments = _compute_moments(self._rows[cell.argsort()], sizes).flatten(1)
        return LabelShift(labels, priors, sizes.view(self.halves, classes).float(), moments)

    def evaluate_mixtures(self, mixtures: Tensor, label_shift: LabelShift | None = None) -> ValidationResult:
        """Evaluates [n, rules] mixtures of the block weighting rules by the ridge's squared error."""
        compute_moments = partial(self._compute_mixture_moments, mixtures, label_shift=label_shift)
        return self._evaluate(compute_moments, self._schedule.origins)

    def evaluate_harm(
        self, mixtures: Tensor, label_shift: LabelShift | None = None
    ) -> list[ValidationResult]:
        """Evaluates `mixtures` by the models and losses that did not select them. The first is uniform."""

        def compute_row_weights(origin: int) -> Tensor:
            weights, end = self._compute_half_weights(mixtures, origin), self._starts[origin]
            if label_shift is None:
                return weights[:, self._half[:end]]
            factors = compute_label_factors(label_shift.priors[origin], weights, label_shift.counts[:origin])
            return weights[:, self._half[:end]] * factors[:, label_shift.labels[:end]]

        def compute_error_rates(origin: int, indices: Tensor) -> Tensor:
            moments = self._scale_moments(*self._compute_mixture_moments(mixtures, origin, label_shift))
            return self._find_misclassified(self._predict(moments, self._rows[indices]), indices)

        origins = self._schedule.origins
        results = self.evaluate_forest(compute_row_weights, origins, compute_row_weights(self.halves)[1])
        return results + ([self._aggregate(compute_error_rates, origins)] if self._is_classification else [])

    def evaluate_forest(
        self, compute_row_weights: RowWeightFunction, origins: list[int], weights: Tensor
    ) -> list[ValidationResult]:
        """Returns the squared errors and, for classes, the error rates of a forest grown for `weights`."""
        inputs, targets = self._rows[:, 1 : self._width - _RANDOM_FEATURES], self._rows[:, self._width :]
        forest = Forest(inputs, targets, weights, self._test_indices.sort().values, self._forest_rng)

        @cache
        def predict(origin: int) -> Tensor:
            return forest.predict(compute_row_weights(origin), self._get_test_indices(origin))

        metrics = [lambda origin, indices: (predict(origin) - targets[indices].T).square().sum(1)]
        if self._is_classification:
            metrics.append(lambda origin, indices: self._find_misclassified(predict(origin), indices))
        return [self._aggregate(metric, origins) for metric in metrics]

    def compute_row_gains(self, mixture: Tensor) -> Tensor:
        """Returns how much lower each row's squared error is under `mixture` than under uniform weights."""
        moments = self._compute_mixture_moments(torch.stack([self.one_hot_mixtures[0], mixture]), self.halves)
        uniform_errors, errors = self._compute_errors(*moments, self._rows)
        return uniform_errors - errors

    def evaluate_flattened(
        self, mixture: Tensor, first_block: int, label_shift: LabelShift | None
    ) -> ValidationResult | None:
        """Evaluates `mixture` before and after `flatten_weights`, on the origins at which they can differ."""

        def compute_moments(origin: int) -> tuple[Tensor, Tensor]:
            weights = self.compute_block_weights(mixture, origin)
            both = torch.stack([weights, flatten_weights(weights, first_block)])
            return self._sum_moments(both.repeat_interleave(2, 1)[:, :origin], label_shift)

        origins = [origin for origin in self._schedule.origins if origin > 2 * first_block + 2]
        return self._evaluate(compute_moments, origins) if origins else None

    def evaluate_with_input_ratio(
        self, mixtures: Tensor, compute_ratios: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[ValidationResult, Callable[[int], list[ValidationResult]]]:
        """Evaluates `mixtures` times `compute_ratios(presents, masses)`, on the newest origins only.

        Also returns a function that evaluates uniform weights and the mixture at an index on the forest.
        """
        origins = self._schedule.origins[-NEWEST_ORIGIN_COUNT:]
        block = self._half // 2
        masses = torch.zeros(len(origins), len(mixtures), self.halves // 2, dtype=torch.float32)
        for mass, half_count in zip(masses, origins, strict=True):
            mass.index_add_(
                1,
                torch.arange(half_count) // 2,
                self._compute_half_weights(mixtures, half_count) * self._sizes[:half_count],
            )
        presents = torch.stack([self._schedule.compute_present_weights(half_count) for half_count in origins])
        factors = compute_ratios(presents.repeat_interleave(len(mixtures), 0), masses.flatten(0, 1)).T.split(
            len(mixtures)
        )

        def compute_row_weights(origin: int) -> Tensor:
            end = self._starts[origin]
            block_weights = self.compute_block_weights(mixtures, origin)
            return block_weights[:, block[:end]] * factors[origin - origins[0]][:, :end]

        def compute_moments(origin: int) -> tuple[Tensor, Tensor]:
            weights, rows = compute_row_weights(origin), self._rows[: self._starts[origin]]
            chunks = zip(rows.split(_ROW_CHUNK_SIZE), weights.split(_ROW_CHUNK_SIZE, 1), strict=True)
            moments = torch.stack([chunk.T @ (chunk * part[:, :, None]) for chunk, part in chunks]).sum(0)
            return moments, weights.square().sum(1)

        def evaluate_harm(index: int) -> list[ValidationResult]:
            def compute_pair(origin: int) -> Tensor:
                return pad(compute_row_weights(origin)[index, None], (0, 0, 1, 0), value=1.0)

            weights = pad(compute_row_weights(origins[-1])[index], (0, int(self._sizes[-1])), value=1.0)
            return self.evaluate_forest(compute_pair, origins, weights)

        return self._evaluate(compute_moments, origins), evaluate_harm

    def evaluate_newest_origins(self, mixture: Tensor) -> ValidationResult:
        """Evaluates `mixture` on the origins that `evaluate_with_input_ratio` uses."""
        return self._evaluate(
            partial(self._compute_mixture_moments, mixture[None]),
            self._schedule.origins[-NEWEST_ORIGIN_COUNT:],
        )

    def _sample_test_indices(self, rng: np.random.Generator) -> Tensor:
        """Returns test rows from each half after the first origin, a bounded number per origin."""
        max_rows = max(_TEST_ROWS_PER_ORIGIN // self._schedule.horizon_halves, 16)
        halves = range(self._schedule.origins[0], self.halves)
        rows = [self._starts[half] + rng.permutation(int(self._sizes[half]))[:max_rows] for half in halves]
        return torch.from_numpy(np.concatenate(rows))

    def _set_penalty(self, nonlinear_penalty: float) -> None:
        penalties = (
            [1e-3]
            + [_PENALTY] * (self._width - 1 - _RANDOM_FEATURES)
            + [nonlinear_penalty] * _RANDOM_FEATURES
        )
        self._ridge = torch.tensor(penalties, dtype=torch.float64).diag()

    def _compute_min_loss(self, penalty: float) -> float:
        self._set_penalty(penalty)
        return float(self.evaluate_mixtures(self.one_hot_mixtures[_PENALTY_SEARCH_RULES]).means.min())

    def _evaluate(self, compute_moments: _MomentFunction, origins: list[int]) -> ValidationResult:
        """Evaluates the ridge regressions that `compute_moments` defines at each of `origins`."""
        return self._aggregate(
            lambda origin, indices: self._compute_errors(*compute_moments(origin), self._rows[indices]),
            origins,
        )

    def _get_test_indices(self, origin: int) -> Tensor:
        start, end = self._starts[origin], self._starts[self._schedule.get_stop(origin)]
        return self._test_indices[(self._test_indices >= start) & (self._test_indices < end)]

    def _aggregate(
        self, compute_errors: Callable[[int, Tensor], Tensor], origins: list[int]
    ) -> ValidationResult:
        """A row's loss is its mean of `compute_errors(origin, indices)` over the origins that test on it."""
        schedule = self._schedule
        test_indices = self._test_indices[self._test_indices >= self._starts[origins[0]]]
        half = self._half[test_indices]
        counts = half.bincount()
        edges = [0, *counts.cumsum(0).tolist()]
        row_weights = (self._sizes.float().sqrt() / counts)[half]
        totals, importance = row_weights.new_zeros(0), torch.zeros_like(row_weights)
        for origin in origins:
            span = slice(edges[origin], edges[schedule.get_stop(origin)])
            errors = compute_errors(origin, test_indices[span])
            if not len(totals):
                totals = errors.new_zeros(len(errors), len(half))
            weights = schedule.compute_importance(origin)[half[span] - origin] * row_weights[span]
            totals[:, span] += errors * weights
            importance[span] += weights
        losses = totals / importance.clamp(min=1e-30)
        segment = schedule.assign_segments(half)
        return ValidationResult(losses, importance / importance.sum(), errors.mean(1), segment)

    def _scale_moments(self, moments: Tensor, squared_weight_sums: Tensor) -> Tensor:
        """Scales each weighting's moments to its effective sample size, which sets the shrinkage."""
        size = self._rows.shape[1]
        moments = moments.view(-1, size, size).double()
        return moments * (moments[:, 0, 0] / squared_weight_sums)[:, None, None]

    def _predict(self, moments: Tensor, rows: Tensor) -> Tensor:
        """Returns [weightings, outputs, rows] predictions of the ridge regressions."""
        width = self._width
        coefficients = torch.linalg.solve(
            moments[:, :width, :width] + self._ridge, moments[:, :width, width:]
        )
        return coefficients.float().mT @ rows[:, :width].T

    def _find_misclassified(self, predicted: Tensor, indices: Tensor) -> Tensor:
        return (predicted.max(1).indices != self._rows[indices, self._width :].argmax(1)).float()

    def _compute_errors(self, moments: Tensor, squared_weight_sums: Tensor, rows: Tensor) -> Tensor:
        """Returns [weightings, rows] squared errors of the ridge regression that each weighting trains."""
        moments = self._scale_moments(moments, squared_weight_sums)
        predicted = self._predict(moments, rows)
        if self._is_classification and self._schedule.is_cyclic:
            predicted = (_INVERSE_TEMPERATURE * predicted).softmax(1)
        else:
            predicted = predicted.clamp(self._range.min[:, None], self._range.max[:, None])
        errors = (predicted - rows[:, self._width :].T).square().sum(1)
        # Penalise a small effective sample size, which costs a model with more parameters more.
        return errors * (1 + self._extra_parameters / moments[:, 0, :1].float())

    def _compute_mixture_moments(
        self, mixtures: Tensor, origin: int, label_shift: LabelShift | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._sum_moments(self._compute_half_weights(mixtures, origin), label_shift)

    def _sum_moments(self, weights: Tensor, label_shift: LabelShift | None) -> tuple[Tensor, Tensor]:
        """Returns the second moments and the sums of squared weights under [n, halves] `weights`."""
        origin = weights.shape[1]
        if label_shift is None:
            return weights @ self._moments[:origin].flatten(1), weights.square() @ self._sizes[
                :origin
            ].float()
        counts = label_shift.counts[:origin]
        factors = compute_label_factors(label_shift.priors[origin], weights, counts)
        cells = (weights[:, :, None] * factors[:, None]).flatten(1)
        return cells @ label_shift.moments[: counts.numel()], cells.square() @ counts.flatten()

    def _compute_half_weights(self, mixtures: Tensor, half_count: int) -> Tensor:
        return self.compute_block_weights(mixtures, half_count).repeat_interleave(2, 1)[:, :half_count]

    def _make_rules(self, half_count: int) -> Tensor:
        """Returns [rules, blocks] weights with mean 1 over the rows. Rule 0 is uniform."""
        rows = sum_by_group(torch.arange(half_count) // 2, self._sizes[:half_count].float())
        age = torch.arange(len(rows)).flip(0)
        similarity = torch.cat(
            [
                (-self.embeddings.compute_distances(half_count, radius)[-1] / _BANDWIDTHS).exp()
                for radius in _RADII
            ]
        )
        rules = [
            rows.new_ones(1, len(rows)),
            0.5 ** (age / _HALF_LIVES),
            (1 + age) ** -_POWERS,
            similarity,
            similarity / (1 + age),
            self.embeddings.build_post_change_masks(half_count, _CHANGE_POINT_COUNT).float(),
            (age < _WINDOWS).float(),
            self._schedule.build_seasonal_rules(half_count),
        ]
        # The floor keeps arithmetic clear of denormal numbers, which are slow.
        weights = torch.cat(rules).clamp(min=1e-8)
        return weights * rows.sum() / (weights @ rows)[:, None]

    def _compute_local_fits(self) -> Tensor:
        """Returns each half's regression minus the pooled regression, in units of the predictions."""
        moments, width = self._moments.double(), self._width
        gram, cross = moments[:, :width, :width], moments[:, :width, width:]
        overall = gram.sum(0) + _PENALTY * torch.eye(width, dtype=torch.float64)
        residuals = cross - gram @ torch.linalg.solve(overall, cross.sum(0))
        overall = overall / len(self._rows) + 1e-3 * torch.eye(width, dtype=torch.float64)
        deviations = torch.linalg.solve(gram + _LOCAL_PRIOR_ROWS * overall, residuals)
        return (torch.linalg.cholesky(overall).T @ deviations).flatten(1).float()


def flatten_weights(weights: Tensor, first_block: int) -> Tensor:
    """Returns block `weights` in which those from `first_block` on all equal their maximum."""
    return torch.cat([weights[:first_block], weights[first_block:].max().expand(len(weights) - first_block)])


def compute_label_factors(priors: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """p_T(y) / p̄(y), where p̄ mixes the [parts, classes] `counts` by the parts' `weights`."""
    # Additive smoothing bounds the factor of a class with almost no weighted rows.
    mixed = weights @ counts + weights.amax(-1, keepdim=True)
    return priors * mixed.sum(-1, keepdim=True) / mixed


def _compute_moments(rows: Tensor, sizes: Tensor) -> Tensor:
    return torch.stack([part.T @ part for part in rows.split(sizes.tolist())])


def _build_basis(x: Tensor, rng: np.random.Generator) -> Tensor:
    """Returns an intercept, the columns of `x`, and random hinge features of them."""
    directions = torch.from_numpy(rng.standard_normal((x.shape[1], _RANDOM_FEATURES))).float()
    mixed = x @ directions
    offsets = torch.from_numpy(rng.uniform(-1.5, 1.5, _RANDOM_FEATURES)).float()
    hinges = (mixed / mixed.std(0).clamp(min=1e-6) + offsets).abs()
    return torch.cat([x.new_ones(len(x), 1), x, (hinges - hinges.mean(0)) / 2], 1)
