"""The origins, test ranges and test weights of forward validation."""

import torch
from torch import Tensor

# The half-life of test weights, in halves. A longer horizon or cycle replaces it.
_MIN_HALF_LIFE = 16
_MAX_ORIGINS, _SPACED_ORIGIN_COUNT, NEWEST_ORIGIN_COUNT = 48, 32, 8
_DECAYS_PER_CYCLE = torch.tensor([0.5, 0.2, 0.02, 0.0], dtype=torch.float64)[:, None]
_SEASON_CONCENTRATION = 3.0


class Schedule:
    """A rolling-origin evaluation over half blocks. An origin is the number of halves known so far.

    Args:
        times: Each half's time, oldest first.
        horizon: How long a model serves. With None, or no more than a block, it is tested on the next half.
        cycle: The period of the slowest cycle in the data, if there is one.

    Attributes:
        horizon: 0 if a model serves for the next half only.
        cycle: 0 if there is none, or if blocks are too long to show it.
        is_cyclic: Whether the data has a cycle, however short.
        horizon_halves: About how many halves a horizon covers.
        origins: In increasing order.
    """

    def __init__(self, times: Tensor, horizon: float | None, cycle: float | None) -> None:
        self._times, self._halves = times, len(times)
        block = float(times[::2].diff().median())
        self.horizon = horizon if horizon and horizon > 1.01 * block > 0 else 0.0
        self.cycle = cycle if cycle and cycle > 4 * block > 0 else 0.0
        self.is_cyclic = cycle is not None
        self.horizon_halves = min(round(2 * self.horizon / block), self._halves) if self.horizon else 1
        self._half_life = max(_MIN_HALF_LIFE, self.horizon_halves, self.cycle and 2 * self.cycle / block)

        half_indices = torch.arange(self._halves)
        self._stops = half_indices + 1
        if self.horizon:
            horizon_ends = torch.searchsorted(
                times, times[(half_indices - 1).clamp(min=0)] + self.horizon, right=True
            )
            self._stops = self._stops.maximum(horizon_ends)
        self.origins = self._choose_origins()
        spacings = torch.tensor([*self.origins, self._halves]).diff().tolist()
        self._origin_weights = dict(zip(self.origins, spacings, strict=True))

    def get_stop(self, origin: int) -> int:
        """Returns the index of the first half beyond the horizon of `origin`."""
        return int(self._stops[origin])

    def compute_importance(self, origin: int) -> Tensor:
        """Returns the test weight of each half from `origin` up to `get_stop(origin)`."""
        age = self._halves - 1 - torch.arange(origin, self.get_stop(origin), dtype=torch.float32)
        importance = self._origin_weights[origin] * 0.5 ** (age / self._half_life)
        # A block's first half represents the next time step, which is what most users predict.
        return importance if self.horizon else importance * 0.5 ** (origin % 2)

    def assign_segments(self, test_halves: Tensor) -> Tensor | None:
        """Groups tested halves into quarters of a horizon, or finer if that makes fewer than eight."""
        if not self.horizon:
            return None
        age = self._halves - 1 - test_halves
        return age // max(min(self.horizon_halves // 4, int(age.max()) // 8), 2)

    def average_over_horizon(self, values: Tensor) -> Tensor:
        """Returns, for each half as an origin, the sum of `values` in its horizon over `horizon_halves`."""
        totals = torch.cat([torch.zeros_like(values[:1]), values.cumsum(0)])
        return (totals[self._stops] - totals[:-1]) / self.horizon_halves

    def compute_present_weights(self, origin: int) -> Tensor:
        """Returns [blocks] weights, summing to 1, whose mixture represents the inputs of the next horizon."""
        age = self._compute_ages(origin)
        weights = torch.zeros(self._halves // 2, dtype=torch.float32)
        weights[len(age) - 1] = 1
        weights[: len(age)][age < self.horizon] = 1
        if self.cycle:  # The coming season, as it was a cycle ago.
            weights[: len(age)][(age < self.cycle) & (age >= self.cycle - self.horizon)] = 1
        return weights / weights.sum()

    def build_seasonal_rules(self, origin: int) -> Tensor:
        """[rules, blocks]: weights that fall by whole cycles and so keep every season, or favour the next."""
        age = self._compute_ages(origin)
        if not self.cycle:
            return torch.zeros(0, len(age), dtype=torch.float32)
        rules = _DECAYS_PER_CYCLE ** (age / self.cycle).floor()
        if self.horizon < self.cycle / 2:
            phase = 2 * torch.pi * (age + self.horizon / 2) / self.cycle
            in_season = (_SEASON_CONCENTRATION * (phase.cos() - 1)).exp()
            rules = torch.cat([rules, in_season[None], in_season * rules[:2]])
        return rules.float()

    def _compute_ages(self, origin: int) -> Tensor:
        return self._times[origin - 1] - self._times[:origin:2]

    def _choose_origins(self) -> list[int]:
        halves = self._halves
        # Models from the first third of the history are too unlike today's to say much.
        first = max(min(halves - _MAX_ORIGINS, max(halves - int(3 * self._half_life), halves // 3)), 2)
        if halves - first <= _MAX_ORIGINS:
            return list(range(first, halves))
        spaced = torch.linspace(first, halves - 1, _SPACED_ORIGIN_COUNT, dtype=torch.float32).round().long()
        return sorted({*spaced.tolist(), *range(halves - NEWEST_ORIGIN_COUNT, halves)})
