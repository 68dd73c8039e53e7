"""Compiles a recorded call to kernels that recompute its result in place.

Every operator can be repeated by calling it and copying its result. The rest of this file only saves time:
NumPy's overhead per call is a third of PyTorch's, and on AMD processors its matrix products are up
to twice as fast. The choice depends on shapes alone, never on timing, so runs repeat exactly.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omegabuffer.agents.recording.tracing import Call, aten, collect_tensors

Kernel = Callable[[], object]

_UFUNCS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logical_and": np.logical_and,
    "lt": np.less,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "sgn": np.sign,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "tanh": np.tanh,
}
# Functions of `torch` that take their operator's arguments and an `out`.
_OUT_OPERATORS = {*_UFUNCS, "addmm", "bmm", "cat", "clamp", "mm", "pow", "sigmoid", "stack", "where"}
_GRAD_INPUT_OPERATORS = {"sigmoid_backward", "softplus_backward", "tanh_backward", "threshold_backward"}
# In-place operators whose functions in `torch` parse tensor lists faster than `torch.ops` does.
_DIRECT_OPERATORS = {"_foreach_lerp_", "_fused_adam_"}
# Above this element count, PyTorch's faster strided and broadcast loops outweigh its overhead.
_MAX_STRIDED_UFUNC_SIZE = 2048


def build_kernels(call: Call) -> list[Kernel]:
    """Returns functions without arguments that, called in order, replay `call`."""
    tensors = call.inputs + call.results
    is_numpy_compatible = all(
        x.is_cpu and x.dtype in (torch.float32, torch.bool) and x.numel() for x in tensors
    )
    if is_numpy_compatible and not call.kwargs and (kernels := _build_numpy_kernels(call)):
        return kernels
    return [_build_torch_kernel(call)]


def _build_torch_kernel(call: Call) -> Kernel:
    name, args, kwargs = call.name, call.args, call.kwargs
    if name in ("relu_", "sigmoid_"):
        return getattr(args[0], name)
    if name == "randn":
        return partial(torch.randn, *args, generator=kwargs.get("generator"), out=call.result)
    if name in _OUT_OPERATORS and not call.mutated_inputs:
        return partial(getattr(torch, name), *args, **kwargs, out=call.result)
    if name in _GRAD_INPUT_OPERATORS and not call.mutated_inputs:
        # `_op` is the C++ function that an operator's Python `__call__` forwards to.
        return partial(getattr(aten, name).grad_input._op, *args, **kwargs, grad_input=call.result)
    if name in _DIRECT_OPERATORS:
        return partial(getattr(torch, name), *args, **kwargs)
    compute = partial(call.operator, *args, **kwargs)
    if all(returned.is_write for returned in call.operator._schema.returns):
        return compute
    if isinstance(call.result, Tensor):
        return lambda: call.result.copy_(compute())
    results = call.results

    def compute_and_copy() -> None:
        for result, value in zip(results, collect_tensors(compute()), strict=True):
            result.copy_(value)

    return compute_and_copy


def _build_numpy_kernels(call: Call) -> list[Kernel] | None:
    """Returns None if `call` has no faster NumPy equivalent."""
    name, args, result = call.name.removesuffix("_"), call.args, call.result
    if call.name == "_foreach_add_" and not isinstance(args[1], list | tuple):  # Counts Adam's steps.
        is_counter = all(x.ndim == 0 for x in args[0]) and not isinstance(args[1], Tensor)
        return [partial(_increment_counters, [x.numpy() for x in args[0]], args[1])] if is_counter else None
    if name == "logical_and" and all(x.dtype == torch.bool for x in call.inputs):
        return [_build_elementwise_kernel(name, args, result)]
    if not isinstance(result, Tensor) or not call.inputs or call.inputs[0].dtype != torch.float32:
        return None
    if name in ("mm", "bmm"):
        return [_build_matmul_kernel(args[0], args[1], result)]
    if call.name == "addmm":
        return [
            _build_matmul_kernel(args[1], args[2], result),
            _build_elementwise_kernel("add", (result, args[0]), result),
        ]
    if name == "sum" and len(args) > 1 and args[0].ndim == 2:
        return _build_sum_kernels(args[0], args[1], result)
    if name == "mean" and len(args) == 1 and args[0].is_contiguous():
        weights = np.full(args[0].numel(), 1 / args[0].numel(), np.float32)
        return [partial(np.matmul, args[0].view(1, -1).numpy(), weights, result.view(1).numpy())]
    if name == "cat" and result.numel() <= _MAX_STRIDED_UFUNC_SIZE:
        axis = args[1] if len(args) > 1 else 0
        return [partial(np.concatenate, [x.numpy() for x in args[0]], axis, result.numpy())]
    if name in ("clone", "copy"):
        return [partial(np.copyto, result.numpy(), call.inputs[-1].numpy(), "unsafe")]
    if call.name == "masked_fill" and result.numel() <= _MAX_STRIDED_UFUNC_SIZE:
        source, mask, value = map(_convert_to_array, args)
        return [
            partial(np.copyto, result.numpy(), source),
            partial(np.copyto, result.numpy(), value, where=mask),
        ]
    if name == "rsub":
        name, args = "sub", args[::-1]
    if name == "pow" and isinstance(args[1], int | float) and args[1] in (1, 2):
        name, args = "mul", (args[0], args[0] if args[1] == 2 else 1)
    if name in _UFUNCS and len(args) == _UFUNCS[name].nin:
        return [_build_elementwise_kernel(name, args, result)]
    return None


def _increment_counters(counters: list[np.ndarray], increment: float) -> None:
    for counter in counters:
        counter.fill(counter.item() + increment)


def _build_elementwise_kernel(name: str, operands: tuple[Any, ...], result: Tensor) -> Kernel:
    tensors = [x for x in (*operands, result) if isinstance(x, Tensor) and x.ndim]
    is_contiguous = all(x.shape == result.shape and x.is_contiguous() for x in tensors)
    if not is_contiguous and result.numel() > _MAX_STRIDED_UFUNC_SIZE:
        return partial(getattr(torch, name), *operands, out=result)
    return partial(_UFUNCS[name], *map(_convert_to_array, operands), out=result.numpy())


def _convert_to_array(operand: Tensor | float) -> np.ndarray:
    return operand.numpy() if isinstance(operand, Tensor) else np.array(operand, np.float32)


def _build_matmul_kernel(left: Tensor, right: Tensor, result: Tensor) -> Kernel:
    if left.shape[-1] == 1:  # BLAS is slow at outer products.
        return _build_elementwise_kernel("mul", (left, right), result)
    return partial(np.matmul, left.numpy(), right.numpy(), result.numpy())


def _build_sum_kernels(matrix: Tensor, dims: list[int] | None, result: Tensor) -> list[Kernel] | None:
    """Sums rows or columns as a product with a vector of ones, which is faster than `np.sum`."""
    if dims is None or len(dims) != 1:
        return None
    rows = matrix if dims[0] % 2 else matrix.T
    ones = np.ones(rows.shape[1], np.float32)
    return [partial(np.matmul, rows.numpy(), ones, result.view(-1).numpy())]
