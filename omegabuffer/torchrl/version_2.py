"""Format version 2 saved no schema. Its estimator is valid only if the inferred features are unchanged."""

import math
import re
from collections.abc import Sequence

from omegabuffer.torchrl.schema import Key, Schema

# Version 2's inference rules, which must not change.
_BOOKKEEPING = re.compile(
    r"_.*|collector|info|infos|metadata|index|env_index|traj_(ids|count)|step_count|is_init|mask|.*_mask"
    r"|dones?|terminated|truncated|nonterminal|end-of-life|lives|episode|episode_.*|omegabuffer|priority_weight"
    r"|td_error|.*log_prob|.*_value|logits|loc|scale|param|recurrent_state.*|policy_version"
    r"|gamma|steps_to_next_obs|original_reward|reward_to_go|.*_orig"
)
_ACTION = re.compile(r"acts?|(.*_)?actions?(_.*)?")
_OBSERVATION = re.compile(r"(.*_)?(obs|observations?|states?|pixels)(_.*)?")
_TARGET = re.compile(r"(.*_)?rewards?|y|targets?|labels?")
_DONE, _TERMINATED = ("next", "done"), ("next", "terminated")


def has_version_2_features(schema: Schema, feature_keys: Sequence[Key] | None) -> bool:
    """Returns whether version 2 gave the estimator the same columns as `schema` does."""
    shapes = schema.shapes
    keys = _select_features(schema) if feature_keys is None else list(schema.feature_keys)
    keys = [key for key in keys if math.prod(shapes[key])]
    pairs = {key: _find_next_key(key, keys) for key in keys if not _is_next(key)}
    pairs = {key: other for key, other in pairs.items() if other and shapes[key] == shapes[other]}
    inputs = [key for key in keys if key in pairs or not (_is_next(key) or _TARGET.fullmatch(key[-1]))]
    is_compact = feature_keys is None and not pairs and _DONE in shapes
    compact_keys = [key for key in inputs if is_compact and not _matches(_ACTION, key)]
    inputs = inputs if compact_keys or len(inputs) < len(keys) else []
    terminated = _TERMINATED if _TERMINATED in shapes else None
    return (set(keys), inputs, pairs) == (
        set(schema.feature_keys),
        list(schema.inputs),
        schema.next_keys,
    ) and (compact_keys, terminated) == (list(schema.compact_keys), schema.markers.terminated)


def _select_features(schema: Schema) -> list[Key]:
    time_key = schema.time_key
    time_keys = () if time_key is None else (time_key, ("next", *time_key), time_key[1:])
    keys = [key for key in schema.shapes if key not in time_keys and not _matches(_BOOKKEEPING, key)]
    features: list[Key] = []
    for key in keys:
        next_key, is_action = _find_next_key(key, keys), _matches(_ACTION, key)
        if _TARGET.fullmatch(key[-1]) and (not next_key or "reward" in key[-1]):
            features += [] if next_key else [key]
        elif not _is_next(key) and (next_key or is_action or _matches(_OBSERVATION, key)):
            features += [key, next_key] if next_key and not is_action else [key]
    inputs = [key for key in features if not _is_next(key) and not _TARGET.fullmatch(key[-1])]
    if _DONE in schema.shapes and inputs and all(_matches(_ACTION, key) for key in inputs):
        features += [key for key in keys if not _is_next(key) and "reward" not in key[-1]]
    return list(dict.fromkeys(features)) if inputs else keys


def _find_next_key(key: Key, keys: list[Key]) -> Key | None:
    return next((other for other in (("next", *key), (*key[:-1], f"next_{key[-1]}")) if other in keys), None)


def _is_next(key: Key) -> bool:
    return key[0] == "next" or key[-1].startswith("next_")


def _matches(pattern: re.Pattern[str], key: Key) -> bool:
    return any(map(pattern.fullmatch, key))
