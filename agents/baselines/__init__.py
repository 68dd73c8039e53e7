"""Replay baselines for comparison with ω."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data.replay_buffers import LazyTensorStorage, RandomSampler, Sampler, TensorDictReplayBuffer

from omegabuffer.agents.agent import Batch
from omegabuffer.agents.baselines.samplers import (
    GeometricSampler,
    OracleSampler,
    PlainPrioritizedSampler,
    RecencySampler,
    RecentEmphasisSampler,
    WindowSampler,
)
from omegabuffer.agents.baselines.two_sample import TwoSampleReplay, TwoSampleWeights
from omegabuffer.agents.replay import Replay
from omegabuffer.agents.settings import Settings

# The task value of rows from an `init` run. It is far from every real task vector.
_SOURCE_RUN_TASK = 1e3


def make_baseline(settings: Settings, *, feature_count: int, history_steps: int, seed: int) -> Replay:
    """Builds the baseline `settings.replay`. `feature_count` is the observation size plus the action size."""
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(settings.capacity),
        sampler=_make_sampler(settings),
        generator=torch.Generator().manual_seed(seed),
    )
    common_arguments = (buffer, settings.batch_size, history_steps)
    match settings.replay:
        case "prioritized":
            return PrioritizedReplay(*common_arguments, steps=settings.steps)
        case "two-sample":
            weights = TwoSampleWeights(feature_count, settings.hidden, settings.learning_rate, seed)
            return TwoSampleReplay(*common_arguments, weights=weights)
        case "oracle":
            return OracleReplay(*common_arguments)
    return Replay(*common_arguments)


def _make_sampler(settings: Settings) -> Sampler:
    match settings.replay:
        case "window":
            return WindowSampler(settings.window)
        case "two-sample":
            return WindowSampler(settings.capacity)
        case "geometric":
            return GeometricSampler()
        case "recency":
            return RecencySampler()
        case "ere":
            return RecentEmphasisSampler(settings.batch_size)
        case "prioritized":
            return PlainPrioritizedSampler(settings.capacity, alpha=0.6, beta=0.4)
        case "oracle":
            return OracleSampler(settings.oracle_width)
    return RandomSampler()


class OracleReplay(Replay):
    """Stores each row's hidden task, and samples by its distance from the current task."""

    def begin_episode(self, task: np.ndarray | None) -> None:
        if task is None:
            raise ValueError(
                "replay='oracle' requires a drifting environment, whose reset returns a numeric info['task']"
            )
        self.buffer.sampler.task = torch.as_tensor(task)

    def write(self, rows: TensorDictBase) -> None:
        super().write(rows.set("task", self.buffer.sampler.task.expand(len(rows), -1)))

    def write_source_rows(self, rows: TensorDictBase) -> None:
        task = torch.full((len(rows), len(self.buffer.sampler.task)), _SOURCE_RUN_TASK)
        super().write(rows.set("task", task))


class PrioritizedReplay(Replay):
    """Samples by TD error (Schaul et al. 2016). The exponent β is annealed from 0.4 to 1 over `steps`."""

    def __init__(self, *arguments: Any, steps: int) -> None:
        super().__init__(*arguments)
        self._total_steps = steps

    def iterate_batches(self, batch_count: int, step: int) -> Iterator[Batch]:
        """Samples one batch at a time, since each update changes the priorities."""
        self.buffer.sampler.beta = 0.4 + 0.6 * min(step / self._total_steps, 1)
        return super().iterate_batches(1, step)

    def update_priorities(self, td_error: Tensor) -> None:
        self.buffer.update_priority(self._sampled_indices, td_error.detach().cpu())

    def _sample_rows(self, batch_count: int) -> TensorDictBase:
        rows = super()._sample_rows(batch_count)
        self._sampled_indices = rows["index"]
        return rows
