"""Makes a small PyTorch function fast by recording its tensor operations and replaying them.

At the sizes that SAC uses, PyTorch spends longer in Python, in autograd and in allocating memory than in
arithmetic. A recording pays those costs once, and needs no compiler.

A traced call runs the function's Python code exactly once. Later calls skip that code only after two
consecutive traces were identical (`tracing`), and only while the state that it can read is unchanged
(`guards`).
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from omegabuffer.agents.recording.guards import Guard
from omegabuffer.agents.recording.program import Program
from omegabuffer.agents.recording.tracing import trace_function

__all__ = ["Recording", "disable_recording"]

# Tracing is far slower than eager execution, so it is rate-limited by a token bucket.
_MAX_TRACE_TOKENS = 8
_REPLAYS_PER_TOKEN = 50

_logger = logging.getLogger(__name__)
_is_disabled = ContextVar("is_recording_disabled", default=False)


@contextmanager
def disable_recording() -> Iterator[None]:
    """In the context, every `Recording` calls its function eagerly."""
    token = _is_disabled.set(True)
    try:
        yield
    finally:
        _is_disabled.reset(token)


@dataclass
class _CacheEntry:
    """The recording for one signature of arguments.

    Attributes:
        guard: The state after the last traced call.
        program: Set once the last two traces were identical.
    """

    guard: Guard | None = None
    program: Program | None = None
    is_eager: bool = False
    trace_tokens: float = _MAX_TRACE_TOKENS


class Recording[Result]:
    """Wraps a function of tensors, and replays its operations once they repeat from call to call.

    The function may call modules, `backward` and an optimiser's `step`, and sample random tensors. On a GPU
    the replay is one CUDA graph. Results equal eager PyTorch's, up to rounding.

    The function is recorded again when an argument's shape changes, when a tensor that it uses is moved or
    replaced, or when a value that it can reach changes, such as a learning rate. It runs eagerly, and a
    warning is logged with the reason, if it reads tensor values into Python (`x.item()`, `if x > 0`), has
    data-dependent shapes (`x[x > 0]`), sets a generator's state, or changes Python state on every call.

    A replay does not repeat I/O, such as `print`, and overwrites the tensors that the function stores, such
    as gradients. It does not detect changes to attributes of Python modules, to the internal state of C
    objects, or to the items of a container with more than 1,000.

    Args:
        function: Takes tensors, or None in place of one.
        device: The device to which arguments are moved; by default they are not moved.

    Example:
        >>> total = Recording(lambda x: (1 - x).sum())
        >>> [total(torch.full([3], value)).item() for value in (0.0, 1.0, 2.0)]
        [3.0, 0.0, -3.0]
    """

    def __init__(self, function: Callable[..., Result], device: torch.device | None = None) -> None:
        self.function, self.device = function, device
        self._entries: dict[tuple, _CacheEntry] = {}
        self._logged_reasons: set[str] = set()

    def __call__(self, *arguments: Tensor | None) -> Result:
        signature = (
            torch.is_grad_enabled(),
            torch._C._is_any_autocast_enabled(),
            *[None if x is None else (x.shape, x.dtype, x.device, x.requires_grad) for x in arguments],
        )
        entry = self._entries.get(signature) or self._entries.setdefault(signature, _CacheEntry())
        if entry.is_eager or _is_disabled.get():
            return self._call_eagerly(arguments)
        change = entry.guard.find_change() if entry.guard else "it has not been traced"
        if entry.program and not change:
            entry.trace_tokens += 1 / _REPLAYS_PER_TOKEN
            return entry.program.run(arguments)
        if reason := _find_unsupported_call(arguments):
            self._log_fallback(reason)
            return self._call_eagerly(arguments)
        return self._trace_call(entry, arguments, change)

    def _trace_call(
        self, entry: _CacheEntry, arguments: tuple[Tensor | None, ...], change: str | None
    ) -> Result:
        """Traces one call. `change` describes how the state differs from that after the last traced call."""
        previous, entry.guard, entry.program = entry.guard, None, None
        inputs = [None if x is None else x.to(self.device, copy=True).contiguous() for x in arguments]
        recorded = trace_function(self.function, inputs, previous.generators if previous else [])
        for argument, recorded_input in zip(arguments, inputs, strict=True):
            if argument is not None and recorded_input is not None and recorded.writes_to(recorded_input):
                argument.copy_(recorded_input)
                recorded.reject("it modifies an argument in place")
        if recorded.fallback_reason:
            entry.is_eager = True
            self._log_fallback(recorded.fallback_reason)
            return recorded.result

        guard = Guard(self.function, recorded, opaque_types=(Recording,))
        if previous and not change:
            change = guard.find_difference(previous)
        # This call uses the kernels too, so that rounding does not depend on which calls were traced.
        recorded.roll_back()
        program = Program(recorded, inputs)
        result = program.run(arguments)
        entry.trace_tokens = min(entry.trace_tokens, _MAX_TRACE_TOKENS) - 1
        if not change:
            guard.enable_gradient_rebinding()
            program.capture_cuda_graph()
            entry.guard, entry.program = guard, program
        elif entry.trace_tokens > 0:
            entry.guard = guard
        else:
            entry.is_eager = True
            self._log_fallback(f"it had to be recorded too often, most recently because {change}")
        return result

    def _call_eagerly(self, arguments: tuple[Tensor | None, ...]) -> Result:
        return self.function(*(None if x is None else x.to(self.device) for x in arguments))

    def _log_fallback(self, reason: str) -> None:
        if reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            name = getattr(self.function, "__qualname__", type(self.function).__name__)
            _logger.warning("Recording runs %s as eager PyTorch, which is slower: %s.", name, reason)

    def __reduce__(self) -> tuple:
        """A copy records for itself, since a replay is bound to the memory of the original's tensors."""
        return Recording, (self.function, self.device)


def _find_unsupported_call(arguments: tuple[Tensor | None, ...]) -> str | None:
    """Returns the reason why a call cannot be traced on copies of `arguments`, or None."""
    tensors = [x for x in arguments if x is not None]
    if any(x.requires_grad or x.layout != torch.strided for x in tensors):
        return "an argument requires a gradient or is sparse"
    addresses = [x.data_ptr() for x in tensors if x.numel()]
    if len(set(addresses)) < len(addresses):
        return "two arguments share memory"
    if torch._C._is_any_autocast_enabled():
        return "it is called under autocast, which caches weights between calls"
    return None
