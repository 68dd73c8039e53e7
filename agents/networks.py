"""The agents' networks."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

LOG_STD_RANGE = (-10.0, 2.0)
HISTORY_STEPS = 15


@contextmanager
def seed_initialization(seed: int) -> Iterator[None]:
    """Seeds the initial weights of modules built in the context, and restores the global RNG on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def build_mlp(*widths: int, layer_norm: bool = False) -> nn.Sequential:
    """Returns linear layers of the given `widths`, with ReLUs between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


class ContextEncoder(nn.Module):
    """Encodes `[batch, steps, features]` histories, and the observations that follow them, as contexts.

    Attributes:
        size: The length of a context.
    """

    size: int


class TransitionEncoder(ContextEncoder):
    """Embeds each transition of the history independently, and applies an MLP to the mean embedding."""

    size = 8
    embedding_size = 32

    def __init__(self, observation_size: int, action_size: int) -> None:
        super().__init__()
        self.observation_size = observation_size
        self.embed = nn.Linear(action_size + 1 + 2 * observation_size, self.embedding_size)
        self.summarise = build_mlp(self.embedding_size, self.embedding_size, self.size)

    def forward(self, history: Tensor, observation: Tensor) -> Tensor:
        return self.encode_windows(history, observation, window_count=1)[:, 0]

    def encode_windows(self, history: Tensor, observation: Tensor, window_count: int) -> Tensor:
        """Returns the contexts of the last `window_count` 15-step windows, as `[batch, windows, size]`."""
        observations = history[..., -self.observation_size :]
        next_observations = torch.cat([observations[:, 1:], observation[:, None]], 1)
        transitions = torch.cat([history, next_observations - observations], -1)
        embeddings = self.embed(transitions).relu()

        valid_mask = history.abs().sum(-1).sign()  # Rows from before the episode's start are zero.
        window_mask = history.new_ones(window_count, history.shape[1]).triu().tril(HISTORY_STEPS - 1)
        weights = valid_mask[:, None] * window_mask
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1)
        return self.summarise(weights @ embeddings).tanh()


class GRUEncoder(ContextEncoder):
    """The final hidden state of a GRU over the history."""

    size = 30

    def __init__(self, observation_size: int, action_size: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(action_size + 1 + observation_size, self.size)

    def forward(self, history: Tensor, observation: Tensor) -> Tensor:
        # These are `nn.GRUCell`'s equations with the batch as the last dimension. That keeps each gate
        # contiguous in memory, which is faster on a CPU.
        cell, gates = self.cell, [2 * self.size, self.size]
        state = history.new_zeros(self.size, len(history))
        for step in history.permute(1, 2, 0):
            input_gates, input_candidate = torch.addmm(cell.bias_ih[:, None], cell.weight_ih, step).split(
                gates
            )
            state_gates, state_candidate = torch.addmm(cell.bias_hh[:, None], cell.weight_hh, state).split(
                gates
            )
            reset, update = (input_gates + state_gates).sigmoid().chunk(2)
            candidate = (input_candidate + reset * state_candidate).tanh()
            state = candidate + update * (state - candidate)
        # The round trip through a flat view makes the incoming gradient contiguous too.
        return state.flatten().view_as(state).T


class _StateNetwork(nn.Module):
    """A network whose input, the state, is an observation followed by its encoder's context, if any."""

    def __init__(self, observation_size: int, encoder: ContextEncoder | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.state_size = observation_size + (encoder.size if encoder else 0)

    def encode_state(self, observation: Tensor, history: Tensor | None) -> Tensor:
        if self.encoder is None:
            return observation
        if history is None:
            raise ValueError("history is None, but an agent with context requires it")
        return torch.cat([observation, self.encoder(history, observation)], -1)


class Actor(_StateNetwork):
    """A Gaussian policy whose samples are squashed into [-1, 1] by tanh."""

    def __init__(
        self, observation_size: int, action_size: int, hidden: int, encoder: ContextEncoder | None = None
    ) -> None:
        super().__init__(observation_size, encoder)
        self.mlp = build_mlp(self.state_size, hidden, hidden, 2 * action_size)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the Gaussian's mean and log standard deviation."""
        mean, log_std = self.mlp(state).chunk(2, -1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def mode(self, state: Tensor) -> Tensor:
        """Returns the deterministic action."""
        return self(state)[0].tanh()

    def sample(self, state: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Returns a reparameterised action, and its log probability with shape `[rows, 1]`."""
        mean, log_std = self(state)
        noise = torch.randn(mean.shape, generator=generator, device=mean.device)
        unsquashed = mean + log_std.exp() * noise
        action = unsquashed.tanh()
        gaussian_log_prob = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        # This form of log(1 - tanh² u) stays finite where tanh saturates.
        log_jacobian = 2 * (action.abs().log1p() - unsquashed.abs())
        return action, (gaussian_log_prob - log_jacobian).sum(-1, keepdim=True)


class Critic(_StateNetwork):
    """Two Q networks."""

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        hidden: int,
        encoder: ContextEncoder | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(observation_size, encoder)
        self.q1 = build_mlp(self.state_size + action_size, hidden, hidden, 1, layer_norm=layer_norm)
        self.q2 = build_mlp(self.state_size + action_size, hidden, hidden, 1, layer_norm=layer_norm)

    def forward(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state, action], -1)
        return self.q1(inputs), self.q2(inputs)


@contextmanager
def freeze_parameters(module: nn.Module) -> Iterator[None]:
    """In the context, gradients propagate through `module` without accumulating in its parameters."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def get_optimiser_state(optimiser: torch.optim.Optimizer) -> dict[str, dict[str, Tensor]]:
    """Returns the state of an optimiser of named parameters, keyed by parameter name."""
    (group,) = optimiser.param_groups
    named_parameters = zip(group["param_names"], group["params"], strict=True)
    return {
        name: optimiser.state[parameter]
        for name, parameter in named_parameters
        if parameter in optimiser.state
    }


def load_optimiser_state(optimiser: torch.optim.Optimizer, state: dict[str, dict[str, Tensor]]) -> None:
    """Loads a copy of a `get_optimiser_state` result. The optimiser's learning rate is unchanged."""
    groups = optimiser.state_dict()["param_groups"]
    by_index = {index: state[name] for index, name in enumerate(groups[0]["param_names"]) if name in state}
    optimiser.load_state_dict({"state": copy.deepcopy(by_index), "param_groups": groups})
