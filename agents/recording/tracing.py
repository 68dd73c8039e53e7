"""Records the ATen operators that a function dispatches, including those of its backward passes."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from omegabuffer.agents.recording.generators import GeneratorTracker, get_generator_id

aten = torch.ops.aten

SCALAR_TYPES = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device)
_GENERATOR_REASON = "it sets the state of a random generator, or uses one from outside PyTorch"

# These read tensor values into Python without passing through the dispatcher.
_VALUE_READ_FUNCTIONS = {
    "tolist",
    "numpy",
    "__array__",
    "item",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)
# This one, which is nn.LSTM on a CPU, returns what its backward pass needs only while autograd is on.
_AUTOGRAD_ONLY_OPERATORS = {"mkldnn_rnn_layer"}


@dataclass
class Call:
    """One call of an ATen operator, and the tensors that it read and wrote."""

    operator: Any
    args: tuple
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__

    @property
    def inputs(self) -> list[Tensor]:
        return collect_tensors((self.args, self.kwargs))

    @property
    def results(self) -> list[Tensor]:
        return collect_tensors(self.result)

    @property
    def mutated_inputs(self) -> list[Tensor]:
        """The arguments that the operator changes in place."""
        parameters = self.operator._schema.arguments
        values = {parameter.name: value for parameter, value in zip(parameters, self.args, strict=False)}
        values |= self.kwargs
        # Batch normalisation updates its running statistics without declaring it.
        mutated_names = [p.name for p in parameters if p.is_write or p.name.startswith("running_")]
        return collect_tensors([values.get(name) for name in mutated_names])

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def has_side_effects(self) -> bool:
        return self.is_random or bool(self.mutated_inputs)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Call":
        return Call(self.operator, *tree_map_only(Tensor, function, (self.args, self.kwargs, self.result)))


@dataclass
class Trace:
    """The calls that must be repeated, in order, to compute `result` again in the same memory.

    Attributes:
        created_storages: The storages of the inputs, and those that the calls allocated.
        external_tensors: For each storage that existed before the call, the first tensor seen with it.
        literals: The values of the tensors made from Python data, by storage.
        overwritten: Each tensor that a call modified in place, with a copy of its previous values.
        executed_code: The Python code that ran.
        fallback_reason: Why the calls cannot be replayed; None if they can.
    """

    generators: GeneratorTracker
    inputs: list[Tensor]
    created_storages: set[int]
    calls: list[Call] = field(default_factory=list)
    external_tensors: dict[int, Tensor] = field(default_factory=dict)
    literals: dict[int, str] = field(default_factory=dict)
    overwritten: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    executed_code: set[CodeType] = field(default_factory=set)
    result: Any = None
    fallback_reason: str | None = None

    def reject(self, reason: str) -> None:
        """Marks the trace as not replayable. The first `reason` is kept."""
        self.fallback_reason = self.fallback_reason or reason

    def roll_back(self) -> None:
        """Undoes the calls' changes to tensors and random generators."""
        with torch.inference_mode():
            for tensor, original in reversed(self.overwritten):
                if tensor.shape == original.shape:  # An empty `out` argument is resized.
                    tensor.copy_(original)
        self.overwritten.clear()
        self.generators.roll_back()

    def get_used_generators(self) -> list[torch.Generator]:
        return list(self.generators.used.values())

    def compute_fingerprint(self) -> list[Any]:
        """Returns a value that is equal for two traces if they apply the same calls to the same state."""
        labels: dict[int, int] = {}

        def describe_value(value: Any) -> Any:
            if isinstance(value, torch.Generator):
                return get_generator_id(value)
            if not isinstance(value, Tensor):
                return repr(value)
            key = get_storage_id(value)
            layout = value.shape, value.stride(), value.dtype
            if key in self.external_tensors:
                return value.data_ptr(), layout
            return labels.setdefault(key, len(labels)), self.literals.get(key), value.storage_offset(), layout

        calls = [(call.operator, call.args, call.kwargs, call.result) for call in self.calls]
        leaves, structure = tree_flatten((self.inputs, calls, self.result))
        return [structure, *map(describe_value, leaves)]

    def find_persistent_results(self) -> list[Tensor]:
        """Returns an alias of each storage that the calls allocated and that outlives them."""
        persistent = self.created_storages - self.find_temporaries()
        aliases = {get_storage_id(x): x for call in self.calls for x in call.results}
        return [x for key, x in aliases.items() if key in persistent]

    def find_temporaries(self) -> set[int]:
        """Returns the storages that only `calls` reference: not a result, a gradient or persistent state."""
        aliases = {id(x): x for call in self.calls for x in call.inputs + call.results}
        reference_counts = Counter(map(get_storage_id, aliases.values()))
        # One more reference comes from the storage's Python object.
        return {
            key for key, count in reference_counts.items() if torch._C._storage_Use_Count(key) == count + 1
        }

    def writes_to(self, tensor: Tensor) -> bool:
        return any(get_storage_id(x) == get_storage_id(tensor) for x, _ in self.overwritten)

    def runs_on_cuda(self) -> bool:
        """Whether one GPU does all the work."""
        devices = {x.device for call in self.calls for x in call.results + call.mutated_inputs}
        reads_cpu = any(x.is_cpu for call in self.calls for x in call.inputs)
        return len(devices) == 1 and devices.pop().type == "cuda" and not reads_cpu


def trace_function(function: Callable[..., Any], inputs: Sequence[Any], generators: Iterable[Any]) -> Trace:
    """Calls `function(*inputs)` once. `generators` are those that it may use, besides the global ones."""
    tensors = collect_tensors(inputs)
    recorded = Trace(GeneratorTracker(generators), tensors, set(map(get_storage_id, tensors)))

    def record_frame(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            executed_code[id(frame.f_code)] = frame.f_code  # Hashing a code object is slow.

    executed_code: dict[int, CodeType] = {}
    previous_profiler = sys.getprofile()
    with _ValueReadDetector(recorded), _Tracer(recorded):
        sys.setprofile(record_frame)
        try:
            recorded.result = function(*inputs)
        finally:
            sys.setprofile(previous_profiler)
    recorded.executed_code = set(executed_code.values())
    if not recorded.generators.has_expected_states():
        recorded.reject(_GENERATOR_REASON)
    for value in tree_leaves(recorded.result):
        if not isinstance(value, (Tensor, *SCALAR_TYPES)):
            recorded.reject(f"it returns a {type(value).__name__}")
        elif isinstance(value, Tensor) and value.requires_grad:
            recorded.reject("its result requires a gradient")
    return recorded


def collect_tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def get_storage_id(tensor: Tensor) -> int:
    """Identifies the storage, which all views of a tensor share."""
    return tensor.untyped_storage()._cdata


class _ValueReadDetector(TorchFunctionMode):
    def __init__(self, recorded: Trace) -> None:
        super().__init__()
        self._trace = recorded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _VALUE_READ_FUNCTIONS:
            self._trace.reject(f"it reads tensor values into Python with {func.__name__}")
        is_constructor = func in _CONSTRUCTORS and args and not isinstance(args[0], Tensor)
        if is_constructor and any(isinstance(x, Tensor | np.ndarray) for x in tree_leaves(args[0])):
            self._trace.reject(f"it copies tensors or arrays with torch.{func.__name__}")
        return func(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    def __init__(self, recorded: Trace) -> None:
        super().__init__()
        self._trace = recorded

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorded, kwargs = self._trace, kwargs or {}
        tensors = collect_tensors((args, kwargs))
        if any(x.layout != torch.strided for x in tensors):
            recorded.reject("it uses a sparse tensor")
            return func(*args, **kwargs)
        # The storage of `torch.from_numpy` is not resizable, and must remain an alias of its array.
        if func is aten.lift_fresh.default and args[0].untyped_storage().resizable():
            func = aten.clone.default  # A literal tensor, which later calls may change in place.
            recorded.literals[get_storage_id(args[0])] = repr(args[0].tolist())
            recorded.created_storages.add(get_storage_id(args[0]))
        for tensor in tensors:
            if get_storage_id(tensor) not in recorded.created_storages:
                recorded.external_tensors.setdefault(get_storage_id(tensor), tensor)
        if torch.Tag.inplace_view in func.tags:
            if any(args[0] is x for x in (*recorded.external_tensors.values(), *recorded.inputs)):
                recorded.reject(f"it changes the shape or storage of an existing tensor with {func}")
            return func(*args, **kwargs)
        return self._record_call(func, args, kwargs)

    def _record_call(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        recorded = self._trace
        # Aliases keep the current shapes, even if `squeeze_` or similar later changes the originals.
        call = Call(func, args, kwargs, None).map_tensors(Tensor.detach)
        recorded.overwritten += [(x, x.clone()) for x in call.mutated_inputs]
        generator = _get_generator(call) if call.is_random else None
        if generator is not None and not recorded.generators.register_use(generator):
            recorded.reject(_GENERATOR_REASON)
        result = func(*args, **kwargs)
        if generator is not None:
            recorded.generators.accept_state(generator)
        call.result = tree_map_only(Tensor, Tensor.detach, result)
        if _depends_on_values(call):
            recorded.reject(f"the output of {func} has a data-dependent shape or is read into Python")
        elif call.name in _AUTOGRAD_ONLY_OPERATORS:
            recorded.reject(f"{func} cannot run without autograd")
        elif call.mutated_inputs or not _returns_views(call):
            recorded.calls.append(call)
            recorded.created_storages |= (
                set(map(get_storage_id, call.results)) - recorded.external_tensors.keys()
            )
        return result


def _get_generator(call: Call) -> torch.Generator:
    for argument in (*call.args, *call.kwargs.values()):
        if isinstance(argument, torch.Generator):
            return argument
    device = call.inputs[0].device if call.inputs else torch.device(call.kwargs.get("device") or "cpu")
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[
        torch.cuda.current_device() if device.index is None else device.index
    ]


def _depends_on_values(call: Call) -> bool:
    """Whether other values could give other shapes, or send the Python code down another branch."""
    if any(x.layout != torch.strided for x in call.results):
        return True
    if call.operator is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in collect_tensors(call.args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(call.operator.tags))


def _returns_views(call: Call) -> bool:
    """Returns whether every result of `call` aliases an input. Views need no replay."""
    inputs = {get_storage_id(x) for x in call.inputs}
    return all(get_storage_id(x) in inputs for x in call.results)
