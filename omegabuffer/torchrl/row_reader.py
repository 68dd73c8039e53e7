"""Converts stored rows to the core's inputs: transitions and timestamps."""

import numpy as np
import torch
from torch import Tensor

from omegabuffer.core.history import MIN_PERIOD_ROWS, Flags, Ints
from omegabuffer.core.transitions import Rows, encode
from omegabuffer.torchrl.episode_ids import PADDING
from omegabuffer.torchrl.schema import Schema, is_finite
from omegabuffer.torchrl.storage_view import StorageView, to_matrix
from omegabuffer.weights import Floats

# A timestamp is an outlier if its distance from the others is this many times their range.
_OUTLIER_DISTANCE = 100


def read_transitions(view: StorageView, schema: Schema, rows: Ints, num_envs: int) -> Rows:
    """Reads the estimator's features of `rows`, as they are stored now.

    A row whose next observation is unknown is replaced by the previous step, unless it is terminal, where
    the reward and the termination are the outcome.
    """
    if not schema.feature_keys:
        return Rows(torch.zeros(len(rows), 0, device="cpu"), torch.zeros(len(rows), 0, device="cpu"))
    get, terminated = view.make_getter(rows), schema.markers.terminated
    successors = {key: get(key) for key in schema.successor_keys}
    next_values = {}
    if schema.compact_keys or not all(map(is_finite, successors.values())):
        stride = _find_episode_stride(view, schema, rows, num_envs, 1 if schema.compact_keys else -1)
        is_known = np.ones(len(rows), bool)
        for value in successors.values():
            is_known &= value.reshape(len(rows), -1).isfinite().all(1).numpy(force=True)
        if schema.compact_keys:
            is_known &= _is_same_episode(view, schema, rows, stride)
            get_next = view.make_getter(rows, stride * is_known)
            next_values = {key: get_next(key) for key in schema.compact_keys}
        is_replaced = ~is_known & _is_same_episode(view, schema, rows, -stride)
        if terminated:
            is_replaced &= _to_vector(get(terminated)) == 0
        get = view.make_getter(rows, -stride * is_replaced)
        successors = {key: get(key) for key in successors}
    inputs = {key: get(key) for key in schema.inputs}
    next_values |= {key: successors[next_key] for key, next_key in schema.next_keys.items()}
    next_values |= {key: inputs[key] + successors[delta_key] for key, delta_key in schema.delta_keys.items()}
    return encode(
        given={".".join(key): value for key, value in inputs.items()},
        results={".".join(key): get(key) for key in schema.targets},
        next_values={".".join(key): value for key, value in next_values.items()},
        terminated=get(terminated) if terminated else None,
        actions=[".".join(key) for key in schema.actions],
    )


def read_times(view: StorageView, schema: Schema, rows: Ints, *, has_user_ids: bool) -> tuple[Floats, Flags]:
    """Returns each row's timestamp or else its episode id, and a mask that is False in padding."""
    get, markers = view.make_getter(rows), schema.markers
    episodes = _to_vector(get(schema.episode_key))
    times = episodes if schema.time_key is None else _to_vector(get(schema.time_key))
    valid_mask = np.isfinite(times)
    if not has_user_ids:
        return times, valid_mask & (episodes != PADDING)
    if markers.mask:
        valid_mask &= _to_vector(get(markers.mask)) != 0
    if markers.ids:
        valid_mask &= _to_vector(get(markers.ids[0])) != PADDING
    return times, valid_mask


def sort_by_timestamp(times: Floats, *, is_one_write: bool) -> tuple[Ints, Floats]:
    """Returns the order of the rows by `times`, and the sorted times.

    Args:
        times: The timestamps, in write order.
        is_one_write: If False, write order overrides timestamps that rose steadily and then restarted.
    """
    decrease_count = np.count_nonzero(times[1:] < times[:-1])
    if not decrease_count:
        return np.arange(len(times)), times
    times = _replace_outlier_timestamps(times)
    has_restarted = decrease_count * MIN_PERIOD_ROWS < len(times) and times[-1] < times.max()
    order = np.arange(len(times)) if has_restarted and not is_one_write else times.argsort(kind="stable")
    return order, times[order]


def _replace_outlier_timestamps(times: Floats) -> Floats:
    """Gives each outlier the timestamp of the previous row."""
    low, high = np.quantile(times, [0.05, 0.95], method="nearest")
    margin = _OUTLIER_DISTANCE * (high - low)
    is_inlier = (low - margin <= times) & (times <= high + margin)
    if not margin or is_inlier.all():
        return times
    return times[np.maximum.accumulate(np.where(is_inlier, np.arange(len(times)), is_inlier.argmax()))]


def _find_episode_stride(view: StorageView, schema: Schema, rows: Ints, num_envs: int, direction: int) -> int:
    """Returns the distance between an episode's rows: 1, unless environments are interleaved."""
    strides = [view.envs_shape.numel()] if view.storage.ndim > 1 or num_envs == 1 else [1, num_envs]
    if len(strides) == 1:
        return strides[0]
    return max(
        strides, key=lambda stride: int(_is_same_episode(view, schema, rows, direction * stride).sum())
    )


def _is_same_episode(view: StorageView, schema: Schema, rows: Ints, shift: int) -> Flags:
    get, get_shifted = view.make_getter(rows), view.make_getter(rows, shift)
    is_same = (rows + shift >= 0) & (rows + shift < len(view.storage) * view.steps_per_slot)
    for key in (schema.episode_key, *schema.markers.ids):
        is_same &= _to_vector(get(key)) == _to_vector(get_shifted(key))
    return is_same


def _to_vector(values: Tensor) -> Floats:
    return to_matrix(values, len(values))[:, 0].astype(np.float64)
