"""TorchRL samplers for the replay baselines."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchrl.data.replay_buffers import PrioritizedSampler, Storage

from omegabuffer.torchrl import compat


class _AgeSampler(compat.StatelessHookSampler):
    """Samples rows by age. Its only state is the storage index of the newest row."""

    def __init__(self) -> None:
        self._newest_index = 0

    @abstractmethod
    def _compute_ages(self, storage: Any, uniforms: Tensor) -> Tensor:
        """Maps `uniforms` in [0, 1) to ages in rows. The newest row has age 0."""

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict]:
        uniforms = torch.rand(batch_size, dtype=torch.float64, generator=compat.get_generator(self))
        return self._get_indices(self._compute_ages(storage, uniforms).long(), len(storage)), {}

    def _get_indices(self, ages: Tensor, row_count: int) -> Tensor:
        return (self._newest_index - ages.clamp(0, row_count - 1)) % row_count

    def add(self, index: int) -> None:
        self._newest_index = int(index)

    def extend(self, index: Tensor) -> None:
        self._newest_index = int(index[-1])

    def state_dict(self) -> dict[str, Any]:
        return {"newest": self._newest_index}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._newest_index = state_dict["newest"]

    def dumps(self, path: Path) -> None:
        Path(path).mkdir(exist_ok=True)
        torch.save(self.state_dict(), Path(path, "sampler.pt"))

    def loads(self, path: Path) -> None:
        self.load_state_dict(torch.load(Path(path, "sampler.pt"), weights_only=True))

    def clear(self) -> None:
        self._newest_index = 0


class WindowSampler(_AgeSampler):
    """Samples uniformly from the newest `window_size` rows."""

    def __init__(self, window_size: int) -> None:
        super().__init__()
        self.window_size = window_size

    def _compute_ages(self, storage: Any, uniforms: Tensor) -> Tensor:
        return uniforms * min(self.window_size, len(storage))


class GeometricSampler(_AgeSampler):
    """Samples row i of N, counted from the oldest, in proportion to 2^(10·i/N)."""

    def _compute_ages(self, storage: Any, uniforms: Tensor) -> Tensor:
        return torch.log2(1 - uniforms * (1 - 2**-10)) * (-len(storage) / 10)


class RecencySampler(_AgeSampler):
    """The default buffer's recency factor with no estimator: half uniform, and half decaying with age.

    The weight is 1/2 + 1/2 · 2^(-h·age) / mean(2^(-h·age)), with h = 40 · min(N / 15,000, 1)² for N rows.
    Age runs from 0 for the newest row to 1 for the oldest.
    """

    def _compute_ages(self, storage: Any, uniforms: Tensor) -> Tensor:
        rate = math.log(2) * 40 * min(len(storage) / 15_000, 1) ** 2
        # The upper half of [0, 1) goes through the inverse CDF of the truncated exponential distribution.
        decaying_ages = torch.log1p((2 * uniforms - 1) * math.expm1(-rate)) / -rate
        return torch.where(uniforms < 0.5, 2 * uniforms, decaying_ages) * len(storage)


class RecentEmphasisSampler(_AgeSampler):
    """Emphasising recent experience (ERE; Wang and Ross 2019).

    One sample is K batches of `batch_size`; batch k comes from the newest max(N·0.996^(1000k/K), 5000) rows.
    """

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size

    def _compute_ages(self, storage: Any, uniforms: Tensor) -> Tensor:
        update_index = torch.arange(len(uniforms)) // self.batch_size + 1
        window_size = len(storage) * 0.996 ** (1000 * update_index / update_index[-1])
        return uniforms * window_size.clamp(min=min(5000, len(storage)))


class OracleSampler(_AgeSampler):
    """Samples in proportion to exp(-d²/(2·width²)), where d is the distance of a row's "task" from `task`."""

    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width
        self.task = torch.zeros(1)

    def _compute_ages(self, storage: Any, uniforms: Tensor) -> Tensor:
        row_count = len(storage)
        squared_distance = (storage[:]["task"] - self.task).square().sum(-1)
        cdf = (squared_distance.double() / (-2 * self.width**2)).softmax(0).cumsum(0)
        return (
            self._newest_index - torch.searchsorted(cdf, uniforms, right=True).clamp(max=row_count - 1)
        ) % row_count


class PlainPrioritizedSampler(PrioritizedSampler):
    """TorchRL's prioritized sampler, with a state that loads without pickle."""

    def state_dict(self) -> dict[str, Any]:
        return compat.get_prioritized_state(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        compat.load_prioritized_state(self, state_dict, super().load_state_dict)
