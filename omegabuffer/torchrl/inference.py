"""Infers a `Schema` from key names. No other module interprets the user's names."""

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from tensordict import TensorDictBase

from omegabuffer.torchrl.compat import get_leaves
from omegabuffer.torchrl.schema import (
    EPISODE,
    FALLBACK_GROUP,
    Key,
    Markers,
    Schema,
    Tensors,
    format_keys,
    is_real_scalar,
)

# An episode id of a data set, whose episodes are stored one after the other.
EPISODE_INDEX: Key = ("episode_index",)

_ACTION = re.compile(r"acts?|(.*_)?actions?(_.*)?")
_OBSERVATION = re.compile(r"(.*_)?(obs|observations?|states?|pixels)(_.*)?")
_TARGET = re.compile(r"(.*_)?rewards?|y|targets?|labels?")
_NEXT = re.compile(r"next|next_.*|.*_next")
# Never features.
_METADATA = re.compile(
    r"_.*|collector|infos?|metadata|omegabuffer|dones?|terminated|truncated|terminals?|terminations"
    r"|truncations|timeouts?|is_(init|first|last|terminal)|action_mask|recurrent_state.*|.*_orig"
)
# Features only inside an observation group, such as ("observation", "lives").
_COUNTER = re.compile(
    r"(env|frame|task)_index|traj_(ids?|count)|step_count|timestamp|nonterminal|end-of-life|lives|episode"
    r"|episode_.*|priority_weight|td_error|.*log_prob|(state|action|state_action|chosen_action)_value"
    r"|policy_version|gamma|steps_to_next_obs|original_reward|reward_to_go"
)
# Features inside an observation group, or if they have a next value, which a policy's output lacks.
_POLICY_OUTPUT = re.compile(r"index|mask|.*_mask|logits|loc|scale|param")

_TERMINATED_KEYS = [("next", "terminated"), ("next.terminated",), ("terminated",), ("terminations",)]
_TERMINATED_KEYS += [("terminals",), ("terminal",), ("is_terminal",)]
# Not ("next", "truncated"): TorchRL's trainers set it on every row.
_TIMEOUT_KEYS = [("timeouts",), ("timeout",), ("truncations",), ("truncated",), ("is_last",)]
_ID_KEYS = [("collector", "traj_ids"), ("env_index",), EPISODE_INDEX, ("episode_id",), ("traj_ids",)]


@lru_cache(maxsize=64)
def infer_markers(keys: tuple[Key, ...]) -> Markers:
    """Returns the episode markers among `keys`."""

    def select(*candidates: Key) -> tuple[Key, ...]:
        return tuple(key for key in candidates if key in keys)

    def select_first(*candidates: Key) -> Key | None:
        return next(iter(select(*candidates)), None)

    terminated = select_first(*_TERMINATED_KEYS)
    group_flags = sorted(key for key in keys if key[0] == "next" and key[-1] == "done")
    done = select_first(("next", "done"), *group_flags, ("next.done",), _TERMINATED_KEYS[0])
    root_flags = select(("done",), ("dones",), *_TERMINATED_KEYS, *_TIMEOUT_KEYS)
    return Markers(
        done=(done,) if done else root_flags,
        terminated=terminated if not done or _is_next(terminated or ()) else None,
        ids=select(*_ID_KEYS),
        step=select_first(("step_count",), ("frame_index",)),
        is_init=select_first(("is_init",), ("is_first",)),
        mask=select_first(("collector", "mask")),
    )


def infer_schema(
    rows: TensorDictBase,
    feature_keys: Sequence[Key] | None,
    time_key: Key | None,
    *,
    has_own_ids: bool = False,
) -> Schema:
    """Assigns a role to each key of `rows`.

    Args:
        rows: The first rows of the buffer.
        feature_keys: The user's features, each a tensor or a group, or None to select them by name.
        time_key: The key of the user's timestamps, which is never selected as a feature.
        has_own_ids: Whether the buffer assigned the rows' episode ids, which then are no episode marker.
    """
    tensors = dict(sorted(get_leaves(rows).items()))
    ids = tensors.get((EPISODE,))
    has_ids = ids is not None and is_real_scalar(ids, rows.ndim)
    episode_key = (FALLBACK_GROUP, EPISODE) if EPISODE in rows.keys() and not has_ids else (EPISODE,)  # noqa: SIM118
    shapes = {key: tuple(value.shape[rows.ndim :]) for key, value in tensors.items()}
    markers = infer_markers(tuple(shapes))
    is_delimited = (has_ids and not has_own_ids) or any(key != markers.mask for key in markers.keys)
    if feature_keys is None:
        keys = _select_features(tensors, time_key, is_delimited)
    else:
        keys = _expand_groups(feature_keys, shapes)
    keys = [key for key in keys if math.prod(shapes[key])]

    successors = {key: _find_successor(key, keys) for key in keys if not _is_next(key)}
    pairs = {key: other for key, other in successors.items() if other and shapes[key] == shapes[other]}
    delta_keys = {key: other for key, other in pairs.items() if other == ("next", "delta", *key)}
    next_keys = {key: other for key, other in pairs.items() if key not in delta_keys}
    unpaired = [key for key in keys if key not in (*pairs, *pairs.values())]
    targets = [key for key in unpaired if _is_next(key) or _is_target(key, by_name_only=bool(feature_keys))]
    inputs = [key for key in keys if key not in (*targets, *pairs.values())]
    actions = [key for key in inputs if key not in pairs and _is_action(key)]
    compact_keys = []
    # Transforms that drop next observations keep those of integer keys.
    has_next_state = any(tensors[key].is_floating_point() for key in pairs)
    if feature_keys is None and not has_next_state and (markers.done or (actions and is_delimited)):
        compact_keys = [key for key in inputs if key not in (*actions, *pairs)]
        compact_keys = [key for key in compact_keys if not pairs or tensors[key].is_floating_point()]
    if not (targets or pairs or compact_keys) and (feature_keys or not actions):
        inputs, actions, targets = [], [], keys
    shapes = {
        key: shape for key, shape in shapes.items() if key in keys or key not in (episode_key, ("index",))
    }
    roles = tuple(inputs), tuple(actions), tuple(targets), next_keys, delta_keys, tuple(compact_keys)
    return Schema(*roles, shapes, markers, episode_key, time_key)


def validate_outcomes(schema: Schema) -> None:
    """Raises if the rows have actions but no outcome, so that no change could ever be detected."""
    if schema.actions and not (schema.targets or schema.successor_keys or schema.compact_keys):
        raise ValueError(
            f"The rows have actions ({format_keys(*schema.actions)}), but no outcome was found among their "
            f"keys: {format_keys(*schema.shapes)}. Add ('next', KEY) for each observation, a reward, or an "
            "episode marker such as ('next', 'done'), or pass feature_keys. Nothing was written."
        )


def _select_features(tensors: Tensors, time_key: Key | None, is_delimited: bool) -> list[Key]:
    """Returns the observations, actions and targets, or all but bookkeeping if there is no input."""
    time_keys = () if time_key is None else (time_key, ("next", *time_key), time_key[1:])
    keys = [key for key in tensors if key not in time_keys and not _is_bookkeeping(key, tensors)]
    features: list[Key] = []
    for key in keys:
        successor = _find_successor(key, keys)
        if _is_target(key) and (not successor or "reward" in key[-1]):
            # A reward that also has a next value is the previous step's.
            features += [] if successor else [key]
        elif _is_next(key):
            continue
        elif successor and _split_key(key)[-1] not in ("action", "actions"):
            features += [key, successor]
        elif _matches(_ACTION, _split_key(key)) or _matches(_OBSERVATION, _split_key(key)):
            features.append(key)
    features = list(dict.fromkeys(features))
    inputs = [key for key in features if not _is_next(key) and not _is_target(key)]
    has_state = any(not _is_action(key) or _find_successor(key, keys) for key in inputs)
    if is_delimited and inputs and not has_state:
        # Without next values, an observation with a custom name can only be found by exclusion.
        features += [key for key in keys if key not in features and not _is_next(key) and not _is_target(key)]
    return features if inputs else keys


def _expand_groups(feature_keys: Sequence[Key], keys: Collection[Key]) -> list[Key]:
    """Replaces each group in `feature_keys` by its tensors."""
    expanded: list[Key] = []
    for prefix in feature_keys:
        if not (matches := [key for key in keys if key[: len(prefix)] == prefix]):
            raise KeyError(
                f"feature_keys names {format_keys(prefix)}, which the rows lack. "
                f"Choose among {format_keys(*keys)}."
            )
        expanded += matches
    return list(dict.fromkeys(expanded))


def _find_successor(key: Key, keys: Collection[Key]) -> Key | None:
    """Returns the key of the next value of `key`, or of its difference to that value."""
    candidates = [("next", *key), (f"next.{key[0]}", *key[1:])]
    for depth, name in enumerate(key):
        candidates += [(*key[:depth], other, *key[depth + 1 :]) for other in (f"next_{name}", f"{name}_next")]
    return next((other for other in (*candidates, ("next", "delta", *key)) if other in keys), None)


def _split_key(key: Key) -> list[str]:
    """Also splits flattened keys, such as LeRobot's "observation.state" and D4RL's "infos/qpos"."""
    return [name for part in key for name in re.split(r"[./]", part)]


def _matches(pattern: re.Pattern[str], names: Sequence[str]) -> bool:
    return any(map(pattern.fullmatch, names))


def _is_in_observation(key: Key) -> bool:
    return _matches(_OBSERVATION, _split_key(key)[:-1])


def _is_next(key: Key) -> bool:
    return _matches(_NEXT, _split_key(key))


def _is_action(key: Key) -> bool:
    return _matches(_ACTION, _split_key(key)) and not _is_in_observation(key)


def _is_target(key: Key, *, by_name_only: bool = False) -> bool:
    name = _split_key(key)[-1]
    return bool(_TARGET.fullmatch(name)) and (by_name_only or "reward" in name or not _is_in_observation(key))


def _is_bookkeeping(key: Key, keys: Collection[Key]) -> bool:
    names = _split_key(key)
    if _matches(_METADATA, names) or _is_in_observation(key):
        return _matches(_METADATA, names)
    is_paired = _is_next(key) or _find_successor(key, keys)
    return _matches(_COUNTER, names) or (_matches(_POLICY_OUTPUT, names) and not is_paired)
