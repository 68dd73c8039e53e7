"""Upgrades the checkpoints of training runs.

Format 1 kept an agent's parameters, and each of Adam's moments, as one flat vector: the critic's, then the
actor's, then log α. Format 2 names each parameter.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

NamedTensors = dict[str, Tensor]
_GRU_UNITS = 30


def upgrade_checkpoint(
    state: dict[str, Any], *, observation_size: int, action_size: int, hidden: int, has_context: bool
) -> dict[str, Any]:
    """Converts the agent, and any two-sample classifier, in `state` from format 1 to format 2."""
    state_size = observation_size + _GRU_UNITS * has_context
    step_size = action_size + 1 + observation_size

    def read_critic(vector: _VectorReader, name: str = "critic") -> NamedTensors:
        parameters = vector.read_mlps(
            [f"{name}.q1", f"{name}.q2"], state_size + action_size, hidden, hidden, 1
        )
        return parameters | (vector.read_gru(f"{name}.encoder.cell", step_size) if has_context else {})

    def read_agent(vector: _VectorReader) -> NamedTensors:
        parameters = read_critic(vector) | vector.read_mlps(
            ["actor.mlp"], state_size, hidden, hidden, 2 * action_size
        )
        parameters |= vector.read_gru("actor.encoder.cell", step_size) if has_context else {}
        return parameters | {"log_alpha": vector.read_tensor()}

    def read_classifier(vector: _VectorReader) -> NamedTensors:
        return vector.read_mlps([""], observation_size + action_size, hidden, hidden, 1)

    agent, replay = state["agent"], state["replay"]
    weights, optimiser = _unflatten_parameters(agent["parameters"], read_agent)
    weights |= read_critic(_VectorReader(agent["target"]), "target_critic")
    extra_state = {"optimiser": optimiser, "generator": agent["generator"]}
    if "classifier" in replay:
        classifier, classifier_optimiser = _unflatten_parameters(replay["classifier"], read_classifier)
        replay = replay | {"classifier": {"weights": classifier, "optimiser": classifier_optimiser}}
    return state | {"version": 2, "agent": weights | {"_extra_state": extra_state}, "replay": replay}


class _VectorReader:
    """Reads parameters from a flat vector, in order."""

    def __init__(self, flat: Tensor, *, is_moment: bool = False) -> None:
        self._remaining, self._is_moment = flat, is_moment

    def read_tensor(self, *shape: int) -> Tensor:
        size = torch.Size(shape).numel()
        values, self._remaining = self._remaining[:size], self._remaining[size:]
        return values.reshape(shape).clone()

    def read_mlps(self, names: list[str], *widths: int) -> NamedTensors:
        """Networks of one shape were stacked, layer by layer."""
        parameters: NamedTensors = {}
        for layer, (inputs, outputs) in enumerate(pairwise(widths)):
            for parameter_name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
                parameters |= {
                    f"{name}.{2 * layer}.{parameter_name}".lstrip("."): self.read_tensor(*shape)
                    for name in names
                }
        return parameters

    def read_gru(self, name: str, inputs: int) -> NamedTensors:
        """A GRU was three matrices, each with a column of biases."""
        hidden_size = _GRU_UNITS
        gate_input, gate_bias, gate_state = self.read_tensor(2 * hidden_size, inputs + 1 + hidden_size).split(
            [inputs, 1, hidden_size], 1
        )
        candidate_input, input_bias = self.read_tensor(hidden_size, inputs + 1).split([inputs, 1], 1)
        state_bias, candidate_state = self.read_tensor(hidden_size, 1 + hidden_size).split(
            [1, hidden_size], 1
        )
        # PyTorch's gates add a second bias. It starts at 0, and has the same gradients as the first.
        second_gate_bias = gate_bias if self._is_moment else torch.zeros_like(gate_bias)
        return {
            f"{name}.weight_ih": torch.cat([gate_input, candidate_input]),
            f"{name}.weight_hh": torch.cat([gate_state, candidate_state]),
            f"{name}.bias_ih": torch.cat([gate_bias, input_bias]).flatten(),
            f"{name}.bias_hh": torch.cat([second_gate_bias, state_bias]).flatten(),
        }


def _unflatten_parameters(
    saved: NamedTensors, read: Callable[[_VectorReader], NamedTensors]
) -> tuple[NamedTensors, dict[str, NamedTensors]]:
    """Returns the parameters and Adam's state, keyed by parameter name."""
    means, squares = (read(_VectorReader(saved[moment], is_moment=True)) for moment in ("mean", "square"))
    optimiser = {
        name: {"step": saved["steps"].clone(), "exp_avg": means[name], "exp_avg_sq": squares[name]}
        for name in means
    }
    return read(_VectorReader(saved["values"])), optimiser
