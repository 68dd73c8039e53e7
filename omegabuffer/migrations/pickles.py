"""Migrates version 1 pickles. Their private classes are unpickled as placeholders, and then converted."""

import inspect
import io
import os
import pickle
import pickletools
from pathlib import Path
from typing import Any, BinaryIO

from torch import nn

import omegabuffer
from omegabuffer import estimators
from omegabuffer.torchrl.version_1 import REFITTED, restore_version_1

_VERSION_1_BUFFER_MODULE = "omegabuffer.buffer"
_NETWORK_CLASS_NAMES = ("_Classifier", "Standardiser")
_ESTIMATOR_CLASS_NAMES = ("PaperEstimator", "PredictiveEstimator", "SupervisedEstimator")
# A pickle may hold these beside a buffer, and they load as they are.
_UNCHANGED_MODULES = ("omegabuffer.supervised.", "omegabuffer.agents.")


def load_pickle(file: str | os.PathLike | BinaryIO) -> Any:
    """Loads a pickle that holds buffers of any release. Like any unpickling, it can run code.

    Args:
        file: A path, or a file opened for binary reading.

    Returns:
        What was pickled: a buffer, or any object that holds buffers.
    """
    data = Path(file).read_bytes() if isinstance(file, str | os.PathLike) else file.read()
    if not _contains_version_1_buffer(data):
        return pickle.loads(data)
    unpickler = _Version1Unpickler(io.BytesIO(data))
    loaded = unpickler.load()
    states_by_id = {
        id(estimator): _convert_estimator(estimator, legacy) for estimator, legacy in unpickler.estimators
    }
    for buffer, legacy in unpickler.buffers:
        _convert_buffer(buffer, legacy, states_by_id.get(id(legacy["estimator"])))
    return loaded


def _contains_version_1_buffer(data: bytes) -> bool:
    """Searches only the string opcodes, because tensor bytes may contain any substring."""
    names = (argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str))
    return any(name.partition(" ")[0] == _VERSION_1_BUFFER_MODULE for name in names)


class _Placeholder:
    """Holds the arguments and attributes of an object whose class no longer exists."""

    arguments: tuple[Any, ...]
    read = None  # Version 1 pickled this bound method.

    def __new__(cls, *arguments: Any) -> "_Placeholder":
        placeholder = super().__new__(cls)
        placeholder.arguments = arguments
        return placeholder

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Version1Unpickler(pickle.Unpickler):
    """Leaves buffers and estimators uninitialized, and collects them with their pickled attributes."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.buffers: list[tuple[Any, dict[str, Any]]] = []
        self.estimators: list[tuple[Any, dict[str, Any]]] = []

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("omegabuffer."):
            return super().find_class(module, name)
        if module == _VERSION_1_BUFFER_MODULE:
            return _make_deferred_class(omegabuffer.TimeWeightedReplayBuffer, self.buffers)
        if name in _ESTIMATOR_CLASS_NAMES:
            return _make_deferred_class(getattr(estimators, name), self.estimators)
        if name in _NETWORK_CLASS_NAMES:
            return nn.Module
        if module.startswith(_UNCHANGED_MODULES):
            return super().find_class(module, name)
        return _Placeholder


def _make_deferred_class(base_class: type, deferred: list[tuple[Any, dict[str, Any]]]) -> type:
    def defer_state(instance: Any, attributes: dict[str, Any]) -> None:
        instance.__class__ = base_class
        deferred.append((instance, attributes))

    return type(base_class.__name__, (base_class,), {"__setstate__": defer_state})


def _convert_estimator(estimator: Any, legacy: dict[str, Any]) -> dict[str, Any] | None:
    """Initializes `estimator` from `legacy`. Returns its saved state, or None if it must be refitted."""
    arguments = inspect.signature(type(estimator)).parameters.keys() & legacy.keys()
    estimator.__init__(**{name: legacy[name] for name in arguments})
    if isinstance(estimator, REFITTED):
        return None
    classifier = legacy["_g"]
    return {
        "shape": legacy["_shape"],
        "g": classifier
        and {"network": classifier.network.state_dict(), "optimiser": classifier.optimiser.state_dict()},
        "today": legacy["_today"],
        "rows_at_rescale": legacy["_rows_at_rescale"],
    }


def _convert_buffer(buffer: Any, attributes: dict[str, Any], estimator_state: dict[str, Any] | None) -> None:
    from torchrl.data.replay_buffers import RandomSampler

    from omegabuffer.torchrl.compat import SAMPLER_ATTRIBUTE

    legacy = attributes.pop("_tracker")
    if isinstance(attributes[SAMPLER_ATTRIBUTE], _Placeholder):
        attributes[SAMPLER_ATTRIBUTE] = RandomSampler()
    # Version 1 replaced this method of the user's sampler.
    vars(attributes[SAMPLER_ATTRIBUTE]).pop("sample", None)
    estimator = attributes["estimator"]
    estimator_state = estimator_state or estimator.state_dict()
    if not isinstance(estimator, REFITTED):
        estimator.load_state_dict(legacy._untrained)

    sync = buffer._restore_attributes(attributes)
    history, counter = legacy.weighting.history, legacy.tagger.clock
    index = {"edges": history.edges, "ring": history._ring, "capacity": history.capacity}
    state = {
        "empty": not len(buffer.storage),
        "weighting": {"estimator": estimator_state, "history": index},
        "waiting": legacy._written,
        "clock": {
            "counters": counter.counters.tolist(),
            "unfinished": [[*key, *episode.arguments] for key, episode in counter._unfinished.items()],
            "chained": counter._chained,
            "serial": counter._serial,
        },
    }
    restore_version_1(sync, state)
