"""Optimisation passes over recorded calls: constant folding, dead code elimination and memory reuse."""

from collections import defaultdict

import torch
from torch import Tensor, UntypedStorage

from omegabuffer.agents.recording.tracing import Call, get_storage_id

# These take only a shape and a dtype from their tensor.
_SHAPE_ONLY_OPERATORS = {
    "ones_like",
    "zeros_like",
    "full_like",
    "empty_like",
    "new_ones",
    "new_zeros",
    "new_full",
}


def optimise_calls(calls: list[Call], temporaries: set[int]) -> list[Call]:
    """Returns calls with the same effect on every storage that is not among the `temporaries`."""
    return _reuse_memory(_eliminate_dead_calls(_fold_constants(calls, temporaries), temporaries), temporaries)


def _fold_constants(calls: list[Call], temporaries: set[int]) -> list[Call]:
    """Drops the calls whose results can never change, such as the 1 that starts a backward pass."""
    mutated = {get_storage_id(x) for call in calls for x in call.mutated_inputs}
    constants: set[int] = set()
    kept = []
    for call in calls:
        results = {get_storage_id(x) for x in call.results}
        reads_constants = call.name in _SHAPE_ONLY_OPERATORS or all(
            get_storage_id(x) in constants for x in call.inputs
        )
        # The caller may modify a result that is not a temporary, such as a gradient, between calls.
        if reads_constants and results <= temporaries - mutated and not call.has_side_effects:
            constants |= results
        else:
            kept.append(call)
    return kept


def _eliminate_dead_calls(calls: list[Call], temporaries: set[int]) -> list[Call]:
    """Drops the calls whose results are never read, such as a loss of which only the gradient is used."""
    live_storages: set[int] = set()
    kept = []
    for call in reversed(calls):
        results = {get_storage_id(x) for x in call.results}
        if call.has_side_effects or results & live_storages or results - temporaries:
            live_storages |= {get_storage_id(x) for x in call.inputs}
            kept.append(call)
    return kept[::-1]


def _reuse_memory(calls: list[Call], temporaries: set[int]) -> list[Call]:
    """Assigns each temporary result the storage of a dead one, so that the working set fits the CPU cache."""
    last_use = {
        get_storage_id(x): index for index, call in enumerate(calls) for x in call.inputs + call.results
    }
    assigned_storages: dict[int, UntypedStorage] = {}
    free_storages: dict[tuple[torch.device, int], list[UntypedStorage]] = defaultdict(list)

    def relocate_tensor(tensor: Tensor) -> Tensor:
        if get_storage_id(tensor) not in assigned_storages:
            return tensor
        storage = assigned_storages[get_storage_id(tensor)]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    relocated_calls = []
    for index, call in enumerate(calls):
        inputs = {get_storage_id(x) for x in call.inputs}
        for result in call.results:
            key, own_storage = get_storage_id(result), result.untyped_storage()
            if (
                key in temporaries
                and key not in inputs
                and key not in assigned_storages
                and not result.is_complex()
            ):
                candidates = free_storages[own_storage.device, own_storage.nbytes()]
                assigned_storages[key] = candidates.pop() if candidates else own_storage
        relocated_calls.append(call.map_tensors(relocate_tensor))
        for key in dict.fromkeys(map(get_storage_id, call.inputs + call.results)):
            if key in assigned_storages and last_use[key] == index:
                free_storages[assigned_storages[key].device, assigned_storages[key].nbytes()].append(
                    assigned_storages[key]
                )
    return relocated_calls
