"""The explicit layout of a buffer's rows, and the validation of later rows against it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, unravel_key
from torch import Tensor

Key = tuple[str, ...]
Tensors = Mapping[Key, Tensor]

EPISODE = "episode"
OMEGA = "omega"
PRIORITY_WEIGHT = "priority_weight"
# The group that holds `EPISODE` or `OMEGA` if the user's rows have a key of that name.
FALLBACK_GROUP = "omegabuffer"


class Markers(NamedTuple):
    """The keys that delimit episodes.

    Attributes:
        done: Flags of an episode's last row. Any of them ends it.
        terminated: The flag of a terminal state, which a timeout does not set.
        ids: Trajectory or environment ids.
        step: The step within the episode.
        is_init: The flag of an episode's first row.
        mask: False in padding.
    """

    done: tuple[Key, ...]
    terminated: Key | None
    ids: tuple[Key, ...]
    step: Key | None
    is_init: Key | None
    mask: Key | None

    @property
    def keys(self) -> list[Key]:
        return [key for key in (*self.done, *self.ids, self.step, self.is_init, self.mask) if key]


class Schema(NamedTuple):
    """The role of each key. `inference.infer_schema` builds it.

    Attributes:
        inputs: Observations and actions, in the order of the estimator's columns.
        actions: The inputs that are actions.
        targets: Rewards and labels.
        next_keys: Maps an input to the key of its next value.
        delta_keys: Maps an input to the key of its difference to the next value.
        compact_keys: The inputs whose next value is only in the following row.
        shapes: The shape of each tensor in one row, without `episode_key` and "index".
        markers: The keys that delimit episodes.
        episode_key: The key of the episode id.
        time_key: The key of the user's timestamps, or None.
    """

    inputs: tuple[Key, ...]
    actions: tuple[Key, ...]
    targets: tuple[Key, ...]
    next_keys: dict[Key, Key]
    delta_keys: dict[Key, Key]
    compact_keys: tuple[Key, ...]
    shapes: dict[Key, tuple[int, ...]]
    markers: Markers
    episode_key: Key
    time_key: Key | None

    @property
    def successor_keys(self) -> tuple[Key, ...]:
        return (*self.next_keys.values(), *self.delta_keys.values())

    @property
    def feature_keys(self) -> tuple[Key, ...]:
        return self.inputs + self.targets + self.successor_keys

    @property
    def chain_keys(self) -> tuple[Key, ...]:
        """The observation with the minimum ndim and its next key, or () if there is none."""
        return min(self.next_keys.items(), key=lambda pair: len(self.shapes[pair[0]]), default=())

    def describe_keys(self) -> dict[str, Any]:
        """Implements `TimeWeightedReplayBuffer.get_feature_keys`."""
        markers = list(dict.fromkeys(filter(None, (*self.markers.keys, self.markers.terminated))))
        used_keys = {*self.feature_keys, *markers, self.time_key}
        groups = {
            "inputs": self.inputs,
            "actions": self.actions,
            "outcomes": self.targets + self.successor_keys,
            "next_from_following_row": self.compact_keys,
            "episode_markers": markers,
            "ignored": [key for key in self.shapes if key not in used_keys],
        }
        return {name: [to_nested_key(key) for key in keys] for name, keys in groups.items()}

    def validate_shapes(self, tensors: Tensors, batch_dims: int, *, all_keys: bool) -> None:
        """Raises if a feature is missing, or if a feature (any key, with `all_keys`) changed its shape."""
        feature_keys = self.feature_keys
        if missing := [key for key in feature_keys if key not in tensors]:
            raise KeyError(
                f"The rows lack {format_keys(*missing)}, which earlier rows had. Write it with every row, "
                "or leave it out of feature_keys. Nothing was written."
            )
        for key in self.shapes if all_keys else feature_keys:
            if key in tensors and (shape := tensors[key].shape[batch_dims:]) != self.shapes[key]:
                raise ValueError(
                    f"{format_keys(key)} has shape {list(shape)} in each row, but earlier rows had "
                    f"{list(self.shapes[key])}. Keep the shape, or use a new buffer. Nothing was written."
                )
        if self.time_key is not None:
            validate_timestamps(self.time_key, tensors, batch_dims)

    def find_invalid_rows(self, tensors: Tensors, shape: Sequence[int]) -> dict[Key, Tensor]:
        """Returns a mask of the rows with NaN or infinity, for each feature or timestamp that has any."""
        invalid = {}
        for key in (*self.feature_keys, self.time_key or ()):
            if key not in tensors or is_finite(tensors[key]):
                continue
            mask = ~tensors[key].reshape(*shape, -1).isfinite().all(-1)
            # Padding may hold anything, and with auto_reset an episode has no last next observation.
            if key != self.time_key and self.markers.mask and self.markers.mask in tensors:
                mask &= tensors[self.markers.mask].reshape(*shape, -1).all(-1)
            for done in self.markers.done if key in self.successor_keys else ():
                mask &= ~tensors[done].reshape(*shape, -1).bool().any(-1) if done in tensors else True
            if mask.any():
                invalid[key] = mask
        return invalid


def to_key(key: NestedKey) -> Key:
    flat = unravel_key(key)
    return (flat,) if isinstance(flat, str) else flat


def to_nested_key(key: Key) -> NestedKey:
    return key[0] if len(key) == 1 else key


def format_keys(*keys: Key) -> str:
    return ", ".join(repr(to_nested_key(key)) for key in keys)


def is_finite(value: Tensor) -> bool:
    # A finite sum decides nearly every case in one pass.
    return not value.is_floating_point() or math.isfinite(value.sum()) or bool(value.isfinite().all())


def is_real_scalar(value: Tensor, batch_dims: int) -> bool:
    return value.shape[batch_dims:].numel() == 1 and value.dtype != torch.bool and not value.is_complex()


def validate_timestamps(key: Key, tensors: Tensors, batch_dims: int) -> None:
    """Raises unless `key` holds one real number for each row."""
    if key not in tensors:
        raise KeyError(
            f"time_key is {format_keys(key)}, but the rows have no tensor of that name. Write it with every "
            "row as a number, or leave time_key out to count episodes. Nothing was written."
        )
    if not is_real_scalar(value := tensors[key], batch_dims):
        raise ValueError(
            f"{format_keys(key)} has shape {list(value.shape[batch_dims:])} and type {value.dtype} in each "
            "row. It must be one finite, real number. Nothing was written."
        )
