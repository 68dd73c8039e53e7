"""Reads the columns that delimit episodes from the rows of one write."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omegabuffer.core.history import Flags, Ints
from omegabuffer.torchrl.inference import EPISODE_INDEX
from omegabuffer.torchrl.schema import Key, Markers, Tensors
from omegabuffer.torchrl.storage_view import to_matrix
from omegabuffer.weights import Floats

_MAX_CHECKSUM_COLUMNS = 64


class Boundaries(NamedTuple):
    """The episode markers of a write's rows, ordered environment by environment.

    Attributes:
        num_envs: The number of environments in the write's shape.
        ids: The trajectory or environment id of each row, or None.
        done: Whether each row is marked as an episode's last.
        is_first: Whether each row is marked as an episode's first.
        valid_mask: False in padding.
        checksum: A checksum of each row's observation; NaN if there is none.
        next_checksum: The same for its next observation.
    """

    num_envs: int
    ids: Ints | None
    done: Flags
    is_first: Flags
    valid_mask: Flags
    checksum: Floats
    next_checksum: Floats


def select_checksum_columns(observations: Tensor, batch_dims: int) -> Tensor:
    """Returns at most 64 evenly spaced columns of each row, without copying the other columns."""
    row_shape = observations.shape[batch_dims:]
    stride = row_shape.numel() // _MAX_CHECKSUM_COLUMNS + 1
    if stride == 1:
        return observations
    if len(row_shape) == 1 or observations.is_contiguous():
        return observations.flatten(batch_dims)[..., ::stride]
    columns = torch.arange(0, row_shape.numel(), stride, device=observations.device)
    index: Any = (..., *torch.unravel_index(columns, row_shape))
    return observations[index]


def read_boundaries(
    tensors: Tensors, chain: list[Tensor], markers: Markers, shape: torch.Size, time_dim: int
) -> Boundaries:
    """Copies the episode markers to NumPy.

    Args:
        tensors: Holds the keys in `markers`.
        chain: `select_checksum_columns` of the observation and of the next observation, or empty.
        markers: The keys to read.
        shape: The leading dimensions of the tensors.
        time_dim: The dimension that counts steps, or `len(shape)` if all rows are one step.
    """
    row_count = shape.numel()

    def read_matrix(value: Tensor) -> np.ndarray:
        is_reordered = time_dim < len(shape) - 1
        return to_matrix(value.movedim(time_dim, len(shape) - 1) if is_reordered else value, row_count)

    def read_flags(key: Key) -> Flags:
        values = read_matrix(tensors[key])
        return values[:, 0].astype(bool) if values.shape[1] == 1 else np.asarray(values.all(1))

    done, is_first = np.zeros((2, row_count), bool)
    for key in markers.done:
        done |= read_flags(key)
    if markers.step:
        is_first = read_matrix(tensors[markers.step])[:, 0] == 0
    elif markers.is_init:
        is_first = read_flags(markers.is_init)
    ids, valid_mask = None, read_flags(markers.mask) if markers.mask else np.ones(row_count, bool)
    if markers.ids:
        ids = read_matrix(tensors[markers.ids[0]])[:, 0].astype(np.int64)
        valid_mask &= ids >= 0
        if markers.ids[0] == EPISODE_INDEX and len(shape) == 1:
            done[:-1] |= ids[1:] != ids[:-1]
    checksums = [np.einsum("ij->i", read_matrix(value).astype(np.float64, order="C")) for value in chain]
    num_envs = row_count // shape[time_dim] if time_dim < len(shape) else row_count
    return Boundaries(
        num_envs, ids, done, is_first, valid_mask, *checksums or [np.full(row_count, np.nan)] * 2
    )
