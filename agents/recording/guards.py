"""Checks that the state which a trace depends on is unchanged."""

from collections import deque
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from omegabuffer.agents.recording.reachable import ReachableState
from omegabuffer.agents.recording.tracing import SCALAR_TYPES, Trace, get_storage_id

_get_grad, _get_requires_grad = attrgetter("grad"), attrgetter("requires_grad")


class Guard:
    """A snapshot, taken after a traced call, of the state that `function` can reach.

    Args:
        function: The traced function.
        recorded: Its trace.
        opaque_types: Types whose attributes are not guarded.

    Attributes:
        generators: The random generators that the function used or can reach.
    """

    def __init__(self, function: Callable, recorded: Trace, opaque_types: tuple[type, ...]) -> None:
        self._fingerprint = recorded.compute_fingerprint()
        self._created_storages = recorded.created_storages
        self._used_storages = recorded.created_storages | recorded.external_tensors.keys()

        def is_unused(module: nn.Module) -> bool:
            tensors = list(chain(module.parameters(), module.buffers()))
            is_root = module is function or module is getattr(function, "__self__", None)
            return bool(tensors and recorded.calls) and not is_root and not any(map(self._is_used, tensors))

        state = ReachableState(function, recorded.executed_code, is_unused, opaque_types)
        self.generators = state.generators + recorded.get_used_generators()

        # Parallel lists let `find_change` run each check as one loop in C.
        self._slot_names = [slot.name for slot in state.slots]
        self._slot_containers = [slot.container for slot in state.slots]
        self._slot_keys = [slot.key for slot in state.slots]
        self._slot_values = [slot.value for slot in state.slots]
        self._slot_storages = list(map(_find_storage_id, self._slot_values))
        self._container_names = [name for name, _ in state.containers]
        self._containers = [container for _, container in state.containers]
        self._lengths = list(map(len, self._containers))

        # Moving a storage to shared memory changes the address of all its aliases. Assigning `.data`, as
        # `Module.to` does, changes only the address of that tensor object.
        used = [x for x in chain(recorded.external_tensors.values(), state.tensors) if self._is_used(x)]
        used = list({id(x): x for x in used}.values())
        self._tensors = used + recorded.find_persistent_results()
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._resizable = [x for x in used if x.ndim]
        self._sizes = list(map(Tensor.numel, self._resizable))
        leaves = [x for x in used + state.tensors if isinstance(x, nn.Parameter) or x.requires_grad]
        self._leaves = list({id(x): x for x in leaves if x.is_leaf}.values())
        self._requires_grad = list(map(_get_requires_grad, self._leaves))
        self._gradients = list(map(_get_grad, self._leaves))
        self._writes_gradient = list(map(self._is_created, self._gradients))
        self._uses_gradient = list(map(self._is_used, self._gradients))
        self._rebinds_gradients = False

    def find_change(self) -> str | None:
        """Returns a description of a change since the snapshot, or None."""
        lengths = list(map(len, self._containers))
        if lengths != self._lengths:
            return self._describe_length_change(lengths)
        try:
            if not all(map(is_, map(getitem, self._slot_containers, self._slot_keys), self._slot_values)):
                values = map(getitem, self._slot_containers, self._slot_keys)
                for name, old, new in zip(self._slot_names, self._slot_values, values, strict=True):
                    if not _is_same_value(old, new):
                        return f"{name} changed"
        except (LookupError, ValueError, AttributeError):
            return "a variable was deleted"
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return "a tensor moved to other memory"
        if list(map(Tensor.numel, self._resizable)) != self._sizes:
            return "a tensor was resized"
        if list(map(_get_requires_grad, self._leaves)) != self._requires_grad:
            return "requires_grad changed"
        if all(map(is_, map(_get_grad, self._leaves), self._gradients)):
            return None
        return self._reconcile_gradients()

    def find_difference(self, previous: "Guard") -> str | None:
        """Returns why a replay cannot reproduce the call that followed `previous`'s snapshot, or None."""
        if self._fingerprint != previous._fingerprint:
            return "its operations, constants or state tensors differ between calls"
        if self._lengths != previous._lengths:
            return previous._describe_length_change(self._lengths)
        if self._slot_names != previous._slot_names:
            return "it changes the structure of its state"
        if [x is None for x in self._gradients] != [x is None for x in previous._gradients]:
            return "it creates or deletes a gradient"
        for index, name in enumerate(self._slot_names):
            old, new = previous._slot_values[index], self._slot_values[index]
            if (storage := self._slot_storages[index]) is not None and isinstance(old, Tensor):
                # A replay rewrites a tensor that the call created, which has the effect of rebinding it.
                is_reproduced = storage == previous._slot_storages[index] or storage in self._created_storages
            else:
                is_rebuilt = type(old) is type(new) and isinstance(new, dict | list | deque)
                is_reproduced = is_rebuilt or _is_same_value(old, new)
            if not is_reproduced:
                return f"it assigns {name}"
        return None

    def enable_gradient_rebinding(self) -> None:
        """Makes `find_change` restore each `.grad` that a replay writes, if another function replaced it."""
        self._rebinds_gradients = True

    def _reconcile_gradients(self) -> str | None:
        for index, (leaf, expected) in enumerate(zip(self._leaves, self._gradients, strict=True)):
            if leaf.grad is expected:
                continue
            is_written = self._writes_gradient[index]
            if expected is None or leaf.grad is None or (self._uses_gradient[index] and not is_written):
                return "a gradient was created, deleted or replaced between calls"
            if not is_written:
                self._gradients[index] = leaf.grad
            elif self._rebinds_gradients:
                leaf.grad = expected
        return None

    def _describe_length_change(self, lengths: list[int]) -> str:
        entries = zip(self._container_names, self._lengths, lengths, strict=False)
        return (
            f"the length of {next((name for name, old, new in entries if old != new), 'its state')} changed"
        )

    def _is_used(self, value: Any) -> bool:
        return _find_storage_id(value) in self._used_storages

    def _is_created(self, value: Any) -> bool:
        return _find_storage_id(value) in self._created_storages


def _find_storage_id(value: Any) -> int | None:
    is_dense = isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.layout == torch.strided
    return get_storage_id(value) if is_dense else None


def _is_same_value(old: Any, new: Any) -> bool:
    is_scalar = type(old) is type(new) and isinstance(old, (*SCALAR_TYPES, np.generic))
    return old is new or (is_scalar and old == new)
