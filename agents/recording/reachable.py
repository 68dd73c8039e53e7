"""Lists the Python state that a traced call can have read through closures, globals and attributes."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator, Set, Sized
from functools import partial
from operator import attrgetter
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from omegabuffer.agents.recording.generators import GENERATOR_TYPES

# These bound the cost of a guard when a function can reach a data set or a replay buffer.
_MAX_CONTAINER_SIZE = 1000
_MAX_SLOT_COUNT = 20_000
_CODE_TYPES = (ModuleType, type, FunctionType)
_MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}


class Slot(NamedTuple):
    """A variable, attribute or item: `container[key]` was `value`."""

    name: str
    container: Any
    key: Any
    value: Any


class _Reader:
    """A container whose item for `key` is `read(key)`."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, key: Any) -> Any:
        return self._read(key)


class ReachableState:
    """The result of a breadth-first search from `function`, in a deterministic order.

    Args:
        function: The root of the search.
        executed_code: The code that the call ran. Only the attributes that it names are followed.
        is_unused: Returns True for a module of which only the plain attributes need a guard.
        opaque_types: Types whose contents are to be skipped.

    Attributes:
        slots: The variables, attributes and items that were found.
        containers: The containers whose length can change, with their names.
        tensors: The tensors that were found.
        generators: The random generators that were found.
    """

    def __init__(
        self,
        function: Callable,
        executed_code: Set[CodeType],
        is_unused: Callable[[nn.Module], bool],
        opaque_types: tuple[type, ...],
    ) -> None:
        # This counter increases whenever any module, tensor or optimiser gets a hook.
        self.slots = [Slot("the set of hooks", vars(RemovableHandle), "next_id", RemovableHandle.next_id)]
        self.containers: list[tuple[str, Sized]] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self._executed_code, self._is_unused = executed_code, is_unused
        # String constants cover calls such as `getattr(self, "gamma")`.
        self._attribute_names = {
            name for code in executed_code for name in code.co_names + code.co_consts if isinstance(name, str)
        }
        self._queue: deque[tuple[str, Any]] = deque([("function", function)])
        visited = {}
        while self._queue and len(self.slots) < _MAX_SLOT_COUNT:
            name, value = self._queue.popleft()
            if id(value) not in visited and not isinstance(
                value, (ModuleType, logging.Logger, *opaque_types)
            ):
                visited[id(value)] = value
                self._visit_value(name, value)

    def _visit_value(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, GENERATOR_TYPES):
            self.generators.append(value)
        elif isinstance(value, FunctionType):
            self._visit_function(name, value)
        elif isinstance(value, MethodType):
            self._queue += [("self", value.__self__), (name, value.__func__)]
        elif isinstance(value, partial):
            self._queue += [(name, item) for item in (value.func, value.args, value.keywords)]
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, np.ndarray):
            if value.size <= _MAX_CONTAINER_SIZE:
                self._add_slot(name, _Reader(np.ndarray.tobytes), value)
        elif isinstance(value, tuple):
            self._queue += [(f"{name}[{i}]", item) for i, item in enumerate(value[:_MAX_CONTAINER_SIZE])]
        elif isinstance(value, dict | list | deque | set):
            self._visit_container(name, value)
        else:
            self._visit_object(name, value)

    def _visit_function(self, name: str, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if code not in self._executed_code:
            return
        self._queue += [(name, function.__defaults__), (name, function.__kwdefaults__)]
        is_library = _is_library(namespace.get("__name__", ""))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell == CellType():  # The variable is not yet assigned.
                continue
            if is_library:  # A decorator's closure leads to the decorated function.
                self._queue.append((variable, cell.cell_contents))
            else:
                self._add_slot(variable, _Reader(attrgetter("cell_contents")), cell)
        if is_library:
            return
        for variable in filter(namespace.__contains__, dict.fromkeys(_iterate_names(code))):
            if isinstance(namespace[variable], _CODE_TYPES):
                self._queue.append((variable, namespace[variable]))
            else:
                self._add_slot(variable, namespace, variable)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            for key, value in () if _is_library(base.__module__) else vars(base).items():
                if isinstance(value, FunctionType):
                    self._queue.append((key, value))
                elif (
                    key in self._attribute_names
                    and not key.startswith("__")
                    and not hasattr(value, "__get__")
                ):
                    self._add_slot(f"{base.__name__}.{key}", vars(base), key)

    def _visit_container(self, name: str, container: dict | list | deque | set) -> None:
        self.containers.append((name, container))
        if len(container) <= _MAX_CONTAINER_SIZE and not isinstance(container, set):
            for key in container if isinstance(container, dict) else range(len(container)):
                self._add_slot(f"{name}[{'...' if isinstance(key, Tensor) else repr(key)}]", container, key)

    def _visit_object(self, name: str, value: Any) -> None:
        self._queue.append((name, type(value)))
        if hasattr(type(value), "__slots__"):
            for key in sorted(self._attribute_names.intersection(dir(type(value)))):
                if isinstance(getattr(type(value), key), MemberDescriptorType) and hasattr(value, key):
                    self._add_slot(f"{name}.{key}", _Reader(partial(getattr, value)), key)
        if not hasattr(value, "__dict__"):
            return
        attributes, is_module = vars(value), isinstance(value, nn.Module)
        if not type(value).__module__.startswith("torch."):
            self.containers.append((f"vars({name})", attributes))  # A new attribute can shadow its class's.
        for key in attributes:
            if key in self._attribute_names and not (is_module and key in _MODULE_INTERNALS):
                self._add_slot(f"{name}.{key}", attributes, key)
        if not is_module:
            return
        if self._is_unused(value):
            self._queue += [(f"{name}.{key}", child) for key, child in value.named_children()]
            return
        for members in map(attributes.__getitem__, _MODULE_CONTAINERS):
            for key in members:
                self._add_slot(f"{name}.{key}", members, key)
        if attributes["_modules"]:
            self.containers.append((name, attributes["_modules"]))
        self._queue += [(f"{name}.{key}", attributes[key]) for key in _MODULE_HOOKS if attributes[key]]

    def _add_slot(self, name: str, container: Any, key: Any) -> None:
        self.slots.append(Slot(name, container, key, container[key]))
        self._queue.append((name, container[key]))


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _is_library(module_name: str) -> bool:
    """Returns whether the module is an installed dependency, whose globals are assumed to be constant."""
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return module_name.partition(".")[0] in sys.stdlib_module_names or "-packages" in path
