"""Encodes a store's arrays as an estimator's input."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, one_hot

_IMAGE_SIDE = 32
_IMAGE_CHANGE_SIDE = 4
_CATEGORY_COUNT = 16
_MAX_CATEGORICAL_COLUMNS = 8


class Rows(NamedTuple):
    """An estimator's input for n rows, in the user's units. All of it is finite.

    Attributes:
        given: [n, c], what the outcome may depend on: (s, a), or a learner's inputs. c may be 0.
        outcome: [n, d]: (r, s' - s), or a learner's targets.
        time: [n], the tick of each row's period. `History.read` fills it in.
        image: [n, channels, height, width] that is also given, or None.
        rewards: How many of the outcome's first columns may depend on its others, as r does on s'.
        terminated: [n] booleans, whether the row ended its episode by the task's own rule; None if unknown.
        actions: Where the action's columns begin and end in `given`.
        is_missing: [n, c + d] booleans, the entries of `given` and `outcome` that were not finite and now
            hold 0; None if there are none.
    """

    given: Tensor
    outcome: Tensor
    time: Tensor = torch.zeros(0)
    image: Tensor | None = None
    rewards: int = 0
    terminated: Tensor | None = None
    actions: tuple[int, int] = (0, 0)
    is_missing: Tensor | None = None


class Transitions(NamedTuple):
    """n transitions, as NumPy arrays or tensors with n rows each.

    An observation may be a vector, an integer, an image, or a dict of those. Integers are seen both as
    numbers and as categories. NaN is a missing value.

    Attributes:
        observation: s.
        action: a, or None.
        reward: r, or None.
        next_observation: s', laid out like s, or None.
        terminated: Whether the task ended there, which a time limit does not count as; or None.
    """

    observation: Any
    action: Any = None
    reward: Any = None
    next_observation: Any = None
    terminated: Any = None

    def encode(self) -> Rows:
        observations, actions = (
            _flatten_named_tensors("observation", self.observation),
            _flatten_named_tensors("action", self.action),
        )
        return encode(
            given=actions | observations,
            results=_flatten_named_tensors("reward", self.reward),
            next_values=_flatten_named_tensors("observation", self.next_observation),
            terminated=None if self.terminated is None else _as_tensor(self.terminated),
            actions=actions,
        )


def encode(
    given: Mapping[str, Tensor],
    results: Mapping[str, Tensor],
    next_values: Mapping[str, Tensor],
    terminated: Tensor | None = None,
    actions: Collection[str] = (),
) -> Rows:
    """Builds `Rows` from named tensors with n rows each.

    Args:
        given: Observations and actions, or a learner's inputs.
        results: Rewards or targets.
        next_values: The next values of some of `given`, under the same names. Their changes are outcomes too.
        terminated: Whether each row ended its episode.
        actions: Which of `given` are actions.
    """
    _validate_shapes(given, results, next_values)
    inputs = {name: _convert_to_floats(name, value) for name, value in given.items()}
    rewards = [_flatten_outcome(_convert_to_floats(name, value)) for name, value in results.items()]
    changes = [
        _flatten_outcome(_convert_to_floats(name, value) - inputs[name])
        for name, value in next_values.items()
    ]
    vectors = [value for value in inputs.values() if value.ndim == 2]
    images = [value for value in inputs.values() if value.ndim > 2]
    no_columns = next(iter((*inputs.values(), *rewards))).flatten(1)[:, :0]
    given_columns, outcome = (torch.cat(parts or [no_columns], 1) for parts in (vectors, rewards + changes))
    is_missing = None
    if not (given_columns.sum() + outcome.sum()).isfinite():
        is_missing = ~torch.cat([given_columns, outcome], 1).isfinite()
        given_columns, outcome = (part.nan_to_num_(0.0, 0.0, 0.0) for part in (given_columns, outcome))
    return Rows(
        given=given_columns,
        outcome=outcome,
        image=torch.cat(images, 1).nan_to_num_(0.0, 0.0, 0.0) if images else None,
        is_missing=is_missing,
        rewards=sum(part.shape[1] for part in rewards) if changes else 0,
        terminated=None if terminated is None else terminated.reshape(len(no_columns), -1).bool().all(1),
        actions=_find_column_range(actions, inputs),
    )


def compute_dct_coefficients(images: Tensor, side: int) -> Tensor:
    """Returns the first `side` × `side` cosine coefficients of each channel of square images, as columns.

    Unlike the means of patches, they change smoothly as a small object moves.
    """
    size = images.shape[-1]
    angles = np.outer(np.arange(side), np.arange(size) + 0.5) * np.pi / size
    cosines = torch.from_numpy(np.cos(angles) / size).to(images)
    return (cosines @ (images @ cosines.T)).flatten(1)


def _find_column_range(names: Collection[str], inputs: Mapping[str, Tensor]) -> tuple[int, int]:
    """Returns the column range of the first consecutive `names` among `inputs`."""
    first = end = 0
    for name, value in inputs.items():
        width = value.shape[1] if value.ndim == 2 else 0
        if name in names:
            end += width
        elif end > first:
            break
        else:
            first = end = end + width
    return first, end


def _validate_shapes(
    given: Mapping[str, Tensor], results: Mapping[str, Tensor], next_values: Mapping[str, Tensor]
) -> None:
    lengths = {name: len(value) for name, value in (*given.items(), *results.items())}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"Every array needs one row for each slot, but their lengths are {lengths}.")
    for name, value in next_values.items():
        if name not in given or value.shape != given[name].shape:
            before = f"has shape {list(given[name].shape)}" if name in given else "is missing"
            raise ValueError(f"The next {name} has shape {list(value.shape)}, but the {name} {before}.")


def _flatten_named_tensors(name: str, values: Any) -> dict[str, Tensor]:
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        return {name: _as_tensor(values)}
    parts = (_flatten_named_tensors(f"{name}.{key}", value) for key, value in values.items())
    return {name: value for part in parts for name, value in part.items()}


def _as_tensor(values: Any) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))


def _is_image(name: str, shape: Sequence[int]) -> bool:
    if len(shape) < 2:
        return False
    return "pixels" in name or "image" in name or (len(shape) > 2 and sorted(shape)[-2] >= 16)


def _convert_to_floats(name: str, value: Tensor) -> Tensor:
    """Returns floats: [n, columns], or [n, channels, height, width] for an image."""
    shape = value.shape[1:]
    if _is_image(name, shape):
        channels_last = len(shape) > 2 and shape[-1] < shape[-3] and shape[-1] < shape[-2]
        if channels_last:
            value = value.movedim(-1, -3)
        planes = value.reshape(len(value), -1, *value.shape[-2:])
        # Skipping pixels first is far cheaper than averaging them all.
        row_stride, column_stride = (max(side // _IMAGE_SIDE, 1) for side in planes.shape[-2:])
        return adaptive_avg_pool2d(planes[..., ::row_stride, ::column_stride].float(), _IMAGE_SIDE).clamp_(
            -1e12, 1e12
        )
    value = value.reshape(len(value), -1)
    if value.is_floating_point():
        return value if value.dtype.itemsize >= 4 else value.float()
    if value.dtype == torch.bool or value.shape[1] > _MAX_CATEGORICAL_COLUMNS:
        return value.float()
    # An integer may be a quantity or the name of a category, so it is encoded as both.
    return torch.cat([value.double(), one_hot(value.long() % _CATEGORY_COUNT, _CATEGORY_COUNT).flatten(1)], 1)


def _flatten_outcome(outcome: Tensor) -> Tensor:
    """Reduces an image outcome to its lowest DCT coefficients."""
    return outcome if outcome.ndim == 2 else compute_dct_coefficients(outcome, _IMAGE_CHANGE_SIDE)
