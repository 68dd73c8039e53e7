"""The common interface of ω and the baselines: write rows, iterate over batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data.replay_buffers import TensorDictReplayBuffer

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.agents.agent import Batch
from omegabuffer.torchrl.compat import get_saved_columns


class Replay:
    """Supplies batches from a buffer whose sampling weights change only when rows are written.

    Args:
        buffer: Any TorchRL buffer.
        batch_size: Rows in a batch.
        history_steps: The number of previous steps to gather for each row.
    """

    def __init__(self, buffer: TensorDictReplayBuffer, batch_size: int, history_steps: int = 0) -> None:
        self.buffer, self.batch_size, self.history_steps = buffer, batch_size, history_steps

    def begin_episode(self, task: np.ndarray | None) -> None:
        """Receives the episode's hidden `task`. Only the oracle uses it."""

    def write(self, rows: TensorDictBase) -> None:
        self.buffer.extend(rows)

    def write_source_rows(self, rows: TensorDictBase) -> None:
        """Writes rows from the run named by `Settings.init`, whose environment may differ."""
        self.write(rows)

    def iterate_batches(self, batch_count: int, step: int) -> Iterator[Batch]:
        """Yields batches indefinitely. Samples `batch_count` batches per call, to amortise its overhead."""
        while True:
            yield from self._split_batches(self._sample_rows(batch_count))

    def update_priorities(self, td_error: Tensor) -> None:
        """Receives the TD errors of the last batch. Only prioritized replay uses them."""

    def get_diagnostics(self) -> dict[str, float]:
        """Returns the columns that a time-weighted buffer adds to `episodes.csv`."""
        if not isinstance(self.buffer, TimeWeightedReplayBuffer):
            return {}
        diagnostics = self.buffer.diagnostics()
        return {name: diagnostics[name] for name in ("effective_rows", "drift_evidence")}

    def _sample_rows(self, batch_count: int) -> TensorDictBase:
        return self.buffer.sample(batch_count * self.batch_size)

    def _split_batches(self, rows: TensorDictBase) -> Iterable[Batch]:
        batches = Batch.from_tensordict(rows).split(self.batch_size)
        if not self.history_steps:
            return batches
        indices = rows["index"].view(-1, self.batch_size)
        histories = gather_histories(self.buffer.storage[:], indices, self.history_steps)
        return (batch._replace(history=history) for batch, history in zip(batches, histories, strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Returns the buffer's state, without the unused rows of its storage."""
        state = self.buffer.state_dict()
        _resize_columns(get_saved_columns(state), len(self.buffer))
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _resize_columns(get_saved_columns(state), self.buffer.storage.max_size)
        self.buffer.load_state_dict(state)


def get_saved_rows(state: dict[str, Any]) -> TensorDict:
    """Returns the transitions in a replay's `state_dict()`, oldest first, without replay-specific keys."""
    columns: Any = get_saved_columns(state.get("buffer", state))
    rows = {name: columns[name] for name in ("observation", "action", "step_count", "run_step")}
    rows["next"] = {name: columns[f"next.{name}"] for name in ("observation", "reward", "terminated", "done")}
    return TensorDict(rows, [len(rows["run_step"])])[rows["run_step"].argsort()]


def _resize_columns(columns: dict[str, Any], row_count: int) -> None:
    for name, column in columns.items():
        if isinstance(column, dict):
            _resize_columns(column, row_count)
        elif isinstance(column, Tensor):
            columns[name] = column.new_zeros(row_count, *column.shape[1:])
            columns[name][: len(column)] = column[:row_count]


def gather_histories(stored: TensorDictBase, batch_indices: Tensor, steps: int) -> Iterator[Tensor]:
    """Yields, for each batch, the (action, reward, observation) of each row and of the `steps` before it.

    Each is `[batch, steps + 1, features]`, with zeros for steps before the episode's start or overwritten.
    """
    lags = torch.arange(steps, -1, -1)
    index = (batch_indices[..., None] - lags) % len(stored)
    run_step, step_count = stored["run_step"], stored["step_count"]
    in_episode = lags <= step_count[batch_indices][..., None]
    is_stored = run_step[index] == run_step[batch_indices][..., None] - lags
    valid_mask = (in_episode & is_stored).float()[..., None]
    columns = [stored[key] for key in ("action", ("next", "reward"), "observation")]
    for rows, mask in zip(index.flatten(1), valid_mask, strict=True):
        history = torch.cat([column.index_select(0, rows) for column in columns], 1)
        yield history.view(*mask.shape[:2], -1).mul_(mask)
