"""The default for supervised data: held-out rows decide whether labels, inputs or their relation drift."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from omegabuffer.core.estimator import PicklesAsState
from omegabuffer.core.history import History, Regrouping
from omegabuffer.core.transitions import Rows
from omegabuffer.estimators.networks import Standardiser
from omegabuffer.estimators.supervised.blocks import (
    MAX_BLOCKS,
    Blocks,
    Embeddings,
    extract_inputs,
    sample_blocks,
    sum_by_group,
)
from omegabuffer.estimators.supervised.forward import compute_label_factors
from omegabuffer.estimators.supervised.input_ratio import (
    InputRatio,
    build_input_ratio,
    fit_input_ratio,
)
from omegabuffer.estimators.supervised.label_shift import (
    MAX_ONE_HOT_CLASSES,
    assign_classes,
    find_classes,
    forecast_class_priors,
)
from omegabuffer.estimators.supervised.schedule import Schedule
from omegabuffer.estimators.supervised.validation import Weighting, select_weighting
from omegabuffer.weights import Floats, keep_effective_rows

_STANDARDISER_ROW_COUNT = 4096
_LABEL_VARIANCE = 2.15  # which leaves an effective 32% of the rows
_MIN_LABEL_STRENGTH = 0.85
# The minimum ratio of a class's weighted to unweighted frequency, and the block weight that sustains it.
_MIN_CLASS_FRACTION, _MIN_BLOCK_WEIGHT = 0.1, 1e-3


@dataclass
class _DriftState:
    """The fitted weights. The field names are keys of the saved state. Undetected drift has empty tensors.

    Attributes:
        ends: Each block's latest tick.
        mass: Each block's rows times its weight.
        distances: [blocks, blocks] for each kind of drift.
        edges, log_factors: The classes, and their weights.
        present: Mixture weights of the blocks in the target input distribution; if empty, the newest block.
        ceiling: The maximum log density ratio of a row's inputs.
    """

    ends: Tensor = field(default_factory=lambda: torch.zeros(0))
    mass: Tensor = field(default_factory=lambda: torch.zeros(0))
    distances: dict[str, Tensor] = field(default_factory=dict)
    edges: Tensor = field(default_factory=lambda: torch.zeros(0))
    log_factors: Tensor = field(default_factory=lambda: torch.zeros(0))
    present: Tensor = field(default_factory=lambda: torch.zeros(0))
    ceiling: float = 0.0


class SupervisedEstimator(PicklesAsState):
    """Weights rows for a model that predicts `rows.outcome` from `rows.given`.

    ω is a weight for the row's block of time, times p_T / p̄ of the row's label or of its inputs, where p̄
    mixes the weighted blocks. Each part is used only if it lowers the held-out loss. Rows without a target
    are weighted by their inputs. The estimator runs on the CPU, on a bounded sample of the rows.

    Args:
        least_rows: The approximate minimum effective sample size of each factor, up to a fifth of the rows.
        horizon: How long the model will serve, in units of the rows' time. Without it, the weights are for
            the next time step; `time_weights` supplies a default.
        cycle: The period of the slowest cycle in the data, such as a year. `time_weights` finds it.

    Example:
        >>> SupervisedEstimator().drift
        []
    """

    def __init__(
        self, *, least_rows: int = 50, horizon: float | None = None, cycle: float | None = None
    ) -> None:
        if least_rows < 1:
            raise ValueError(f"least_rows must be at least 1, not {least_rows!r}.")
        for name, span in (("horizon", horizon), ("cycle", cycle)):
            if span is not None and not 0 < span < np.inf:
                raise ValueError(f"{name} must be a positive number, not {span!r}.")
        self.least_rows, self.horizon, self.cycle = least_rows, horizon, cycle
        self._drift_state = _DriftState()
        self._standardise = Standardiser(0)
        self._input_ratio: InputRatio | None = None
        self._rows_at_fit = 0
        self._log_weights: Floats = np.zeros(0)

    @property
    def drift(self) -> list[str]:
        """The kinds of drift that the weights correct, among "labels", "inputs" and "relation"."""
        return sorted(self._drift_state.distances)

    def update(self, history: History, rng: np.random.Generator) -> Floats:
        # Refit only after at least one block of new rows.
        if len(self._log_weights) and history.rows_seen - self._rows_at_fit < len(history) // MAX_BLOCKS:
            new_period_count = history.closed - len(self._log_weights)
            return np.pad(self._log_weights, (0, new_period_count), mode="maximum")
        self._rows_at_fit = history.rows_seen
        blocks = sample_blocks(history, rng)
        self._drift_state = _DriftState(blocks.ends, blocks.row_counts)
        self._input_ratio, self.evidence = None, 0.0
        log_weights = self._fit(blocks, rng) if len(blocks) > 1 else np.zeros(len(history.times))
        self.weighs_rows = self._input_ratio is not None or bool(len(self._drift_state.log_factors))
        self._log_weights = log_weights[: history.closed]
        return self._log_weights

    def regroup(self, regrouping: Regrouping) -> None:
        self._log_weights = regrouping.apply(self._log_weights)

    def row_log_weights(self, rows: Rows) -> Floats:
        drift_state = self._drift_state
        log_weights = torch.zeros(len(rows.outcome), dtype=torch.float32)
        if self._input_ratio is not None:
            present = (
                drift_state.present
                if len(drift_state.present)
                else torch.eye(len(drift_state.mass))[-1].float()
            )
            ratios = self._input_ratio.compute_ratios(
                self._standardise_inputs(rows), present[None], drift_state.mass[None]
            )
            log_weights += ratios[:, 0].log().clamp(max=drift_state.ceiling)
        if len(drift_state.log_factors):
            log_weights += drift_state.log_factors[assign_classes(rows.outcome.cpu(), drift_state.edges)]
        return log_weights.double().numpy()

    def resemblance(self, history: History, periods: np.ndarray) -> Floats:
        if not self.drift:
            return np.ones((len(periods), len(periods)))
        blocks = self._find_blocks(torch.from_numpy(history.ticks[periods]))
        distances = torch.stack(list(self._drift_state.distances.values())).mean(0)
        return (-distances[blocks][:, blocks]).exp().double().numpy()

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(
            {
                "verdict": vars(self._drift_state),
                "standardise": self._standardise.state_dict(),
                "g": self._input_ratio and [self._input_ratio.shape, self._input_ratio.state_dict()],
                "log_weights": torch.from_numpy(self._log_weights),
                "numbers": [self.evidence, self.weighs_rows, self._rows_at_fit],
            }
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drift_state = _DriftState(**copy.deepcopy(state["verdict"]))
        self.evidence, self.weighs_rows, self._rows_at_fit = state["numbers"]
        self._log_weights = state.get("log_weights", torch.zeros(0)).numpy(force=True).copy()
        self._standardise = Standardiser(len(state["standardise"]["centre"]))
        self._standardise.load_state_dict(state["standardise"])
        self._input_ratio = None
        if state["g"]:
            self._input_ratio = build_input_ratio(
                state["g"][0], np.random.default_rng(0)
            ).network.requires_grad_(False)
            self._input_ratio.load_state_dict(state["g"][1])

    def _fit(self, blocks: Blocks, rng: np.random.Generator) -> Floats:
        """Updates `_drift_state`, and returns the periods' log weights."""
        half, has_inputs = blocks.half, bool(blocks.given.shape[1])
        schedule = Schedule(blocks.times, self.horizon, self.cycle)
        self._drift_state.present = schedule.compute_present_weights(len(blocks.times))
        edges, discrete = find_classes(blocks.outcome)
        inputs = blocks.given if has_inputs else blocks.outcome
        self._standardise = _fit_standardiser(inputs)
        x = torch.empty(inputs.shape, dtype=torch.float32)
        for part, out in zip(
            inputs.split(_STANDARDISER_ROW_COUNT), x.split(_STANDARDISER_ROW_COUNT), strict=True
        ):
            out.copy_(self._standardise(part))  # In chunks, because it works in float64.
        if not has_inputs and not discrete:
            if fitted := fit_input_ratio(x, half, rng):
                self.evidence = fitted[1]
                self._set_input_ratio(fitted[0], x, blocks)
            return np.zeros(len(blocks.block_by_period))

        labels, classes = assign_classes(blocks.outcome, edges), len(edges) + 1
        counts = (
            (half * classes + labels).bincount(minlength=2 * len(blocks) * classes).view(-1, classes).float()
        )
        # A horizon of a whole cycle contains every phase, so the current class priors are irrelevant.
        horizon_covers_cycle = schedule.horizon >= schedule.cycle > 0
        priors = None if horizon_covers_cycle and has_inputs else forecast_class_priors(counts, schedule)
        log_weights = np.zeros(len(blocks))
        is_one_hot = discrete and classes <= MAX_ONE_HOT_CLASSES
        if has_inputs:
            targets = (
                one_hot(labels).bool() if is_one_hot else _fit_standardiser(blocks.outcome)(blocks.outcome)
            )
            min_rows = self._get_min_effective_rows(blocks)
            weighting = select_weighting(x, targets, labels, priors, blocks, schedule, min_rows, rng)
            blocks, priors = weighting.blocks, weighting.priors
            log_weights = self._set_weighting(weighting, x)
        if priors is not None:
            self._set_label_weights(edges, priors, counts)
        # Many distinct integers in one column are counts, not classes, and get no class floor.
        if has_inputs and (is_one_hot or (discrete and blocks.outcome.shape[1] > 1)):
            log_weights = self._enforce_class_floor(
                log_weights, edges, counts[::2] + counts[1::2], blocks.row_counts
            )
        return log_weights[blocks.block_by_period]

    def _set_weighting(self, weighting: Weighting, x: Tensor) -> Floats:
        """Stores `weighting`, except for its priors, and returns the blocks' log weights."""
        blocks, weights, drift_state = weighting.blocks, weighting.block_weights, self._drift_state
        log_weights = keep_effective_rows(
            weights.log().numpy(), self._get_min_effective_rows(blocks), blocks.row_counts.numpy()
        )
        self.evidence, drift_state.ends = weighting.evidence, blocks.ends
        drift_state.mass = blocks.row_counts * torch.from_numpy(log_weights).exp().float()
        if weighting.distances is not None:
            # One block's embedding is noisy, so the blocks that get the most weight get distance 0.
            favoured = weights >= (weights.min() + weights.max()) / 2
            drift_state.distances["relation"] = weighting.distances.masked_fill(
                favoured[:, None] & favoured, 0
            )
        if weighting.input_ratio:
            self._set_input_ratio(weighting.input_ratio, x, blocks)
        return log_weights

    def _set_label_weights(self, edges: Tensor, priors: Tensor, counts: Tensor) -> None:
        drift_state, sizes = self._drift_state, counts.sum(1)
        by_block = counts[::2] + counts[1::2]
        drift_state.edges = edges
        factors = compute_label_factors(priors[-1], drift_state.mass / by_block.sum(1), by_block)
        # Removing a large shift completely costs too many effective rows, so the factors are shrunk.
        variance = (priors[-1] @ factors - 1).clamp(min=_LABEL_VARIANCE)
        strength = (_LABEL_VARIANCE / variance).sqrt().clamp(min=_MIN_LABEL_STRENGTH)
        drift_state.log_factors = (1 - strength + strength * factors).log()
        drift_state.distances["labels"] = Embeddings(counts / sizes[:, None], sizes).compute_distances(
            len(counts)
        )
        gains = counts * (priors[:-1] * counts.sum() / (counts.sum(0) + 0.5)).log()
        self.evidence = max(self.evidence, float(gains[1::2].sum() / sizes[1::2].sum()))

    def _enforce_class_floor(
        self, log_weights: Floats, edges: Tensor, counts: Tensor, row_counts: Tensor
    ) -> Floats:
        """Upweights each class that falls below `_MIN_CLASS_FRACTION`. `counts` is [blocks, classes]."""
        drift_state = self._drift_state
        log_factors = (
            drift_state.log_factors if len(drift_state.log_factors) else counts.new_zeros(counts.shape[1])
        )

        def compute_shortfalls(weights: Tensor) -> Tensor:
            unweighted_counts = row_counts / counts.sum(1) @ counts
            weighted_counts = weights * row_counts / counts.sum(1) @ counts * log_factors.exp()
            return (
                _MIN_CLASS_FRACTION
                * (unweighted_counts / unweighted_counts.sum())
                / (weighted_counts / weighted_counts.sum())
            ).nan_to_num(0.0)

        weights = torch.from_numpy(log_weights).exp().float()
        if compute_shortfalls(weights).max() <= 1:
            return log_weights
        weights = weights.clamp(min=_MIN_BLOCK_WEIGHT * weights @ row_counts / row_counts.sum())
        drift_state.edges, drift_state.log_factors = (
            edges,
            log_factors + compute_shortfalls(weights).clamp(min=1).log(),
        )
        return weights.log().double().numpy()

    def _set_input_ratio(self, input_ratio: InputRatio, x: Tensor, blocks: Blocks) -> None:
        self._input_ratio, sizes = input_ratio, blocks.half.bincount()
        means = sum_by_group(blocks.half, input_ratio.compute_features(x)) / sizes[:, None]
        self._drift_state.distances["inputs"] = Embeddings(means, sizes).compute_distances(len(sizes))
        # Ratios have mean 1, so under this ceiling the effective rows cannot fall far below the floor.
        rows = self._drift_state.mass.sum() / (self._drift_state.mass / blocks.row_counts).max()
        self._drift_state.ceiling = float((rows / self._get_min_effective_rows(blocks)).clamp(min=2).log())

    def _get_min_effective_rows(self, blocks: Blocks) -> float:
        return min(self.least_rows, float(blocks.row_counts.sum()) / 5)

    def _standardise_inputs(self, rows: Rows) -> Tensor:
        given = extract_inputs(rows)
        return self._standardise(given if given.shape[1] else rows.outcome)

    def _find_blocks(self, times: Tensor) -> Tensor:
        return torch.bucketize(times.cpu().double().contiguous(), self._drift_state.ends[:-1])


def _fit_standardiser(values: Tensor) -> Standardiser:
    standardiser = Standardiser(values.shape[1])
    standardiser.fit(values[:: 1 + len(values) // _STANDARDISER_ROW_COUNT])
    return standardiser
