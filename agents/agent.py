"""The protocols that the training loop requires of an agent, and its batch type."""

from collections.abc import Mapping
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    from tensordict import TensorDictBase


class Batch(NamedTuple):
    """A batch of transitions, as float32 tensors.

    Attributes:
        observation: `[rows, observation_size]`, as is `next_observation`.
        action: `[rows, action_size]`.
        reward: `[rows, 1]`, as are `terminated` (0 or 1) and `weight`.
        weight: Each row's weight in the critic's loss, or None for uniform weights.
        history: `[rows, history_steps + 1, features]`: the steps before each row, followed by the row
            itself. None if the agent's `history_steps` is 0.
    """

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    terminated: Tensor
    weight: Tensor | None = None
    history: Tensor | None = None

    @classmethod
    def from_tensordict(cls, rows: "TensorDictBase") -> "Batch":
        """Converts a sample from a TorchRL buffer. `rows` must have TorchRL's standard keys."""
        weight = rows.get("priority_weight", None)
        return cls(
            observation=rows["observation"].float(),
            action=rows["action"].float(),
            reward=rows["next", "reward"].reshape(-1, 1).float(),
            next_observation=rows["next", "observation"].float(),
            terminated=rows["next", "terminated"].reshape(-1, 1).float(),
            weight=None if weight is None else weight.reshape(-1, 1).float(),
            history=rows.get("history", None),
        )

    def split(self, batch_size: int) -> list["Batch"]:
        """Returns consecutive batches of `batch_size` rows."""
        parts = [repeat(None) if column is None else column.split(batch_size) for column in self]
        return list(map(Batch._make, zip(*parts, strict=False)))


class SupportsAct(Protocol):
    """A policy that maps flat float32 observations to actions in [-1, 1].

    Attributes:
        history_steps: The number of previous steps that the agent reads, or 0. Each is a row of
            (action, reward, observation), and rows from before the episode's start are zero.
    """

    history_steps: int

    def act(
        self, observation: np.ndarray, history: np.ndarray | None = None, *, explore: bool = True
    ) -> np.ndarray:
        """Returns an action. `history` is `[history_steps, features]`, oldest first."""


class Agent(SupportsAct, Protocol):
    """An off-policy learner."""

    def update(self, batch: Batch) -> Tensor:
        """Trains on `batch`, and returns each row's absolute TD error for prioritized replay."""

    def state_dict(self) -> Mapping[str, Any]:
        """Returns the state needed to resume, as tensors and plain Python values."""

    def load_state_dict(self, state_dict: Mapping[str, Any], /) -> object:
        """Restores what `state_dict` returned."""
