"""Compiles a trace to a list of kernels, and runs them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omegabuffer.agents.recording.kernels import Kernel, build_kernels
from omegabuffer.agents.recording.passes import optimise_calls
from omegabuffer.agents.recording.tracing import Trace


class Program:
    """Repeats the calls of `recorded` in the same memory. `inputs` are the tensors that it was traced on."""

    def __init__(self, recorded: Trace, inputs: list[Tensor | None]) -> None:
        self._inputs = [(index, x) for index, x in enumerate(inputs) if x is not None]
        self._result = recorded.result
        calls = optimise_calls(recorded.calls, recorded.find_temporaries())
        self._kernels = [kernel for call in calls for kernel in build_kernels(call)]
        self._generators, self._runs_on_cuda = recorded.get_used_generators(), recorded.runs_on_cuda()

    def run(self, arguments: Sequence[Any]) -> Any:
        """Returns a copy of the result for `arguments`."""
        self._run_kernels(arguments)
        if isinstance(self._result, Tensor):
            return self._result.clone()
        return tree_map_only(Tensor, Tensor.clone, self._result)

    @np.errstate(all="ignore")
    def _run_kernels(self, arguments: Sequence[Any]) -> None:
        # The public `torch.inference_mode` wraps this class, and costs several microseconds more.
        with torch._C._InferenceMode(True):
            for index, recorded_input in self._inputs:
                recorded_input.copy_(arguments[index])
            for kernel in self._kernels:
                kernel()

    def capture_cuda_graph(self) -> None:
        """Replaces the kernels with one CUDA graph, if they all run on one GPU."""
        if not self._runs_on_cuda:
            return
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            if generator.device.type == "cuda":
                graph.register_generator_state(generator)
        with torch.no_grad(), torch.cuda.graph(graph):
            for kernel in self._kernels:
                kernel()

        # The graph holds addresses only, so the kernels must keep their tensors alive.
        def replay_graph(keep_alive: list[Kernel] = self._kernels) -> None:
            graph.replay()

        self._kernels = [replay_graph]
