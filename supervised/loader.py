"""Feeds (x, y, t) into a `TimeWeightedReplayBuffer`, and gives its batches to an ordinary PyTorch loop."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage

from omegabuffer.estimators import Estimator, PaperEstimator, SupervisedEstimator
from omegabuffer.torchrl.buffer import TimeWeightedReplayBuffer

PAPER_UPDATES = 200  # Table 3


class StreamLoader:
    """A growing `DataLoader`: iterating yields an epoch of `(x, y, weight)` weighted for the present.

    Multiply each row's loss by `weight`. By default rows are drawn in proportion to ω and `weight` is 1; with
    the paper's preset or a `sampler` it carries ω.

    Args:
        capacity: The maximum row count. Beyond it, the oldest rows are evicted.
        batch_size: Rows in a batch.
        preset: "default", or "paper" for the method as published.
        horizon: How long the model will serve, in units of `t`. By default, until the next time step.
        estimator: An estimator with other settings than the preset's.
        **kwargs: Other arguments of `TimeWeightedReplayBuffer`.

    Attributes:
        buffer: The buffer, with its diagnostics and checkpoints. Its keys are "x", "y" and "time".

    Example:
        >>> loader = StreamLoader(1000, batch_size=32)
        >>> loader.add(torch.randn(100, 3), torch.randint(2, (100,)), t=0)
        >>> [tuple(part.shape) for part in next(iter(loader))]
        [(32, 3), (32,), (32,)]
    """

    def __init__(
        self,
        capacity: int,
        *,
        batch_size: int = 128,
        preset: Literal["default", "paper"] = "default",
        horizon: float | None = None,
        estimator: Estimator | None = None,
        **kwargs: Any,
    ) -> None:
        if capacity < 1 or batch_size < 1:
            raise ValueError(f"capacity and batch_size must be at least 1, not {capacity} and {batch_size}.")
        if horizon is not None and (estimator is not None or preset == "paper"):
            raise ValueError(
                "horizon is a setting of the default estimator, SupervisedEstimator(horizon=...)."
            )
        if estimator is None:
            paper = preset == "paper"
            estimator = (
                PaperEstimator(updates=PAPER_UPDATES, sees_outcome=True)
                if paper
                else SupervisedEstimator(horizon=horizon)
            )
        self.batch_size = batch_size
        self.buffer = TimeWeightedReplayBuffer(
            storage=LazyTensorStorage(capacity),
            batch_size=batch_size,
            feature_keys=["x", "y"],
            time_key="time",
            preset=preset,
            estimator=estimator,
            **kwargs,
        )

    def add(self, x: Any, y: Any, t: Any) -> None:
        """Stores examples and updates ω. `t` is one number for all of them, or one for each."""
        x, y, time = torch.as_tensor(x), torch.as_tensor(y), torch.as_tensor(t, dtype=torch.float64)
        if not x.ndim or y.shape[:1] != x.shape[:1] or time.shape not in ((), x.shape[:1]):
            raise ValueError(
                "x and y need one row for each example, and t one number for all or for each, but their "
                f"shapes are {list(x.shape)}, {list(y.shape)} and {list(time.shape)}."
            )
        self.buffer.extend(TensorDict(x=x, y=y, time=time.expand(len(x)), batch_size=len(x)))

    def __len__(self) -> int:
        return math.ceil(len(self.buffer) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for _ in range(len(self)):
            batch = self.buffer.sample()
            yield batch["x"], batch["y"], batch["priority_weight"]
