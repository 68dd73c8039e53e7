"""Turns the regimes into a weight for each period, and a cached factor for each row."""

from collections.abc import Callable

import numpy as np

from omegabuffer.core.history import History, Ints
from omegabuffer.estimators.predictive.encoding import Table
from omegabuffer.estimators.predictive.regimes import RegimeMap
from omegabuffer.estimators.predictive.reservoir import Reservoir
from omegabuffer.weights import MIN_WEIGHT, Floats

_PROBE_ROWS = 256
# A regime in which no probed row is worth more than this is weighted as a whole, and its rows are never read.
_NEGLIGIBLE_WEIGHT = 1e-3
_CHUNK_SIZE = 1024


class RegimeWeights:
    """The weights under one version of a `RegimeMap`. A row is evaluated when it is first drawn.

    Attributes:
        means: The mean weight of each regime's rows, estimated on the reservoir.
    """

    def __init__(self, regime_map: RegimeMap, num_envs: int, tolerance: float, means: Floats) -> None:
        self._regime_map, self._tolerance, self.means = regime_map, tolerance, means
        self._current = np.unique(regime_map.find_current_regimes(num_envs)).tolist()
        masks = [point.env_mask for point in regime_map.change_points if point.env_mask is not None]
        # One environment from each group that has shared all its changes.
        self._envs = (
            np.unique(masks, axis=1, return_index=True)[1]
            if len({len(mask) for mask in masks}) == 1
            else np.arange(num_envs if masks else 1)
        )
        self._cache = np.zeros(0, np.float16)

    @classmethod
    def estimate(
        cls, regime_map: RegimeMap, reservoir: Reservoir, num_envs: int, tolerance: float
    ) -> "RegimeWeights":
        weights = cls(regime_map, num_envs, tolerance, np.ones(len(regime_map.regimes)))
        regimes = regime_map.find_regimes(reservoir.periods, reservoir.env_indices)
        for regime in set(np.flatnonzero(np.bincount(regimes)).tolist()) - set(weights._current):
            indices = np.flatnonzero(regimes == regime)
            probes = reservoir.rows[indices[:: -(-len(indices) // _PROBE_ROWS)]]
            values = regime_map.compute_weights(regime, weights._current, probes, tolerance)
            is_negligible = values.max() < _NEGLIGIBLE_WEIGHT
            weights.means[regime] = max(values.mean(), MIN_WEIGHT if is_negligible else _NEGLIGIBLE_WEIGHT)
        return weights

    def compute_period_weights(self, period_count: int) -> tuple[Floats, bool]:
        """Returns the largest regime mean in each period, and whether any row differs from its period."""
        means = self.means[self._regime_map.find_regimes(np.arange(period_count)[:, None], self._envs)]
        largest = means.max(1)
        is_graded = (means >= _NEGLIGIBLE_WEIGHT) & (means < 1)
        return largest, bool(is_graded.any() or (means < largest[:, None]).any())

    def compute_row_weights(
        self, history: History, slots: Ints, periods: Ints, read_rows: Callable[[Ints], Table]
    ) -> Floats:
        envs = history.get_env_indices(slots) if len(self._envs) > 1 else self._envs
        regimes = self._regime_map.find_regimes(periods, envs)
        weights = self.means[regimes]
        is_graded = (weights >= _NEGLIGIBLE_WEIGHT) & (weights < 1)
        if (size := int(slots.max()) + 1) > len(self._cache):
            padding = min(2 * size, history.capacity) - len(self._cache)
            self._cache = np.pad(self._cache, (0, padding), constant_values=np.nan)
        is_unknown = is_graded & np.isnan(self._cache[slots])
        for regime in np.unique(regimes[is_unknown]).tolist():
            unknown = np.unique(slots[is_unknown & (regimes == regime)])
            for chunk in np.split(unknown, range(_CHUNK_SIZE, len(unknown), _CHUNK_SIZE)):
                self._cache[chunk] = self._regime_map.compute_weights(
                    regime, self._current, read_rows(chunk), self._tolerance
                )
        return np.where(is_graded, self._cache[slots], weights)
