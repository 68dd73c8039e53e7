"""Assigns each row to a regime, and weights the rows of past regimes for the current ones."""

from dataclasses import dataclass, field, replace

import numpy as np

from omegabuffer.core.history import Flags, Ints, Regrouping
from omegabuffer.estimators.predictive.detector import Detector
from omegabuffer.estimators.predictive.effect import Effect
from omegabuffer.estimators.predictive.encoding import Table
from omegabuffer.estimators.predictive.reservoir import Reservoir
from omegabuffer.estimators.predictive.state import Stateful
from omegabuffer.estimators.predictive.transition_model import TransitionModel
from omegabuffer.weights import Floats

_MAX_MODELS = 8


@dataclass
class Regime(Stateful):
    """One stationary world. Regimes form a tree, whose edges are the changes that first led to them.

    Attributes:
        model: Trained on its rows; None once it is too old to be recognized again.
        detector: Its calibration.
        parent: The index of the regime that preceded it, or -1.
        effect: How it differs from its parent.
        confidence: The confidence that it differs.
        sampled_row_count: The rows sampled while it was the main regime.
        written_row_count: The rows that those were sampled from.
    """

    model: TransitionModel | None
    detector: Detector = field(default_factory=Detector)
    parent: int = -1
    effect: Effect | None = None
    confidence: float = 1.0
    sampled_row_count: int = 0
    written_row_count: int = 0

    def replace_effect(self, effect: Effect) -> None:
        self.effect = effect

    def raise_confidence(self, confidence: float) -> None:
        """It never falls, because a broken robot soon leaves the states in which it can be compared."""
        self.confidence = max(self.confidence, confidence)


@dataclass
class ChangePoint(Stateful):
    """From period `start`, the environments `env_mask` (None for all) are in regime `regime`."""

    start: int
    regime: int
    env_mask: Flags | None = None


@dataclass
class RegimeMap(Stateful):
    """The regimes and the change points, both oldest first. Rows before any change are in regime 0."""

    regimes: list[Regime]
    change_points: list[ChangePoint] = field(default_factory=list)

    def find_regimes(self, periods: Ints, env_indices: Ints) -> Ints:
        """Returns the regime of each row. The arguments are broadcast."""
        regimes = np.zeros(np.broadcast_shapes(periods.shape, env_indices.shape), np.int64)
        for point in self.change_points:
            applies = periods >= point.start
            if point.env_mask is not None:
                applies = applies & point.env_mask[env_indices % len(point.env_mask)]
            np.copyto(regimes, point.regime, where=applies)
        return regimes

    def find_rows(self, reservoir: Reservoir, regime: int) -> Ints:
        """Returns the reservoir's indices of one regime's rows, less any period in which it began."""
        if not self.change_points:
            return np.arange(len(reservoir.rows))
        regimes = self.find_regimes(
            (reservoir.periods - np.arange(2)[:, None]).clip(0), reservoir.env_indices
        )
        return np.flatnonzero((regimes == regime).all(0))

    def find_current_regimes(self, num_envs: int) -> Ints:
        """Returns each environment's present regime."""
        return self.find_regimes(np.array(np.iinfo(np.int64).max), np.arange(num_envs))

    def find_last_start(self, env_index: int) -> int:
        """Returns the first period since this environment last changed."""
        masks = ((point.start, point.env_mask) for point in self.change_points)
        return max((start for start, mask in masks if mask is None or mask[env_index % len(mask)]), default=0)

    def compute_weights(self, regime: int, current: list[int], rows: Table, tolerance: float) -> Floats:
        """Returns the worth of one regime's rows in the current regime that is most like theirs."""
        best = np.zeros(len(rows))
        for target in current:
            weights = np.ones(len(rows))
            for index in sorted(self._find_ancestors(regime) ^ self._find_ancestors(target)):
                if (edge := self.regimes[index]).effect is not None:
                    weights *= 1 - edge.confidence * (1 - edge.effect.compute_weights(rows, tolerance))
            best = np.maximum(best, weights)
        return best

    def add_regime(self, regime: Regime) -> int:
        self.regimes.append(regime)
        return len(self.regimes) - 1

    def merge_into(self, index: int) -> "RegimeMap":
        """Returns a map in which all rows belong to the regime `index`."""
        return RegimeMap([replace(self.regimes[index], parent=-1, effect=None)])

    def add_change(self, point: ChangePoint, num_envs: int) -> None:
        self.change_points.append(point)
        current = self.find_current_regimes(num_envs)
        past = [each for index, each in enumerate(self.regimes) if each.model and index not in current]
        for each in past[: max(len(past) - _MAX_MODELS, 0)]:
            each.model = None

    def regroup(self, regrouping: Regrouping) -> None:
        for point in self.change_points:
            point.start = int(regrouping.kept[: point.start].sum())
        for index in range(len(self.change_points) - 1, 0, -1):
            if not self.change_points[index].start and self.change_points[index].env_mask is None:
                del self.change_points[:index]
                break

    def _find_ancestors(self, index: int) -> set[int]:
        ancestors = set()
        while index >= 0:
            ancestors.add(index)
            index = self.regimes[index].parent
        return ancestors
