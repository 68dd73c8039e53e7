"""A trained policy that takes and returns values in the environment's original units."""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from omegabuffer.agents.envs.spaces import clip_action, flatten_observation, get_midpoint_and_half_range
from omegabuffer.agents.networks import (
    HISTORY_STEPS,
    Actor,
    GRUEncoder,
    TransitionEncoder,
    seed_initialization,
)
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.units import Units
from omegabuffer.files import open_atomic
from omegabuffer.runs.directory import CHECKPOINT_FILE, POLICY_FILE, read_tensors

_ENCODERS = {"predictive": TransitionEncoder, "paper": GRUEncoder}


class PolicyNetwork(nn.Module):
    """The actor, with the scaling of its observations and actions, as a function of tensors alone.

    Without context it maps a flat observation to an action. With context it maps (observation, reward,
    history) to (action, history), where the history is zeros at the start of an episode.
    """

    observation_scale: Tensor
    action_middle: Tensor
    action_half_range: Tensor

    def __init__(self, actor: Actor, units: Units) -> None:
        super().__init__()
        self.actor, self.reward_scale = actor, units.reward_scale
        midpoint, half_range = get_midpoint_and_half_range(units.action_space)
        self.register_buffer("observation_scale", torch.tensor(units.observation_scale))
        self.register_buffer("action_middle", torch.tensor(midpoint, dtype=torch.float32))
        self.register_buffer("action_half_range", torch.tensor(half_range, dtype=torch.float32))

    def forward(
        self, observation: Tensor, reward: Tensor | None = None, history: Tensor | None = None
    ) -> Any:
        observation = observation * self.observation_scale
        if reward is None or history is None:
            return self._rescale_action(self.actor.mode(self.actor.encode_state(observation, None)))

        # `reward` belongs to the last step. On an episode's first call that step is all zeros.
        last_step, reward_index = history[-1], len(self.action_middle)
        reward = reward.reshape(1) * self.reward_scale * last_step.abs().sum().sign()
        history = torch.cat(
            [history[:-1], torch.cat([last_step[:reward_index], reward, last_step[reward_index + 1 :]])[None]]
        )
        action = self.actor.mode(self.actor.encode_state(observation[None], history[None]))[0]
        step = torch.cat([action, torch.zeros_like(reward), observation])
        return self._rescale_action(action), torch.cat([history[1:], step[None]])

    def _rescale_action(self, action: Tensor) -> Tensor:
        return self.action_middle + self.action_half_range * action


class Policy:
    """A deterministic policy in the environment's original units.

    Attributes:
        network: The same policy as a PyTorch module, whose `state_dict()` names every weight.
        units: The environment's spaces, and the scales that training used.
        history_steps: The number of previous steps that it reads; 0 without context.
    """

    def __init__(self, actor: Actor, units: Units) -> None:
        self.network = PolicyNetwork(copy.deepcopy(actor).cpu(), units).requires_grad_(False)
        self.units = units
        self.history_steps = 0 if actor.encoder is None else HISTORY_STEPS
        self.reset()

    def reset(self) -> None:
        """Clears the history. Call it whenever the environment is reset."""
        feature_count = self.units.action_size + 1 + self.units.observation_size
        self._history = torch.zeros(self.history_steps, feature_count)

    def __call__(self, observation: Any, reward: float = 0.0) -> np.ndarray:
        """Returns the next action. `reward` was returned with `observation`; only a context uses it."""
        features = flatten_observation(self.units.observation_space, observation)
        if len(features) != self.units.observation_size:
            raise ValueError(
                f"observation must have {self.units.observation_size} elements, got {len(features)}"
            )
        if not (np.isfinite(features).all() and np.isfinite(reward)):
            raise ValueError("observation or reward is NaN or infinite")
        if self.history_steps:
            inputs = (
                torch.from_numpy(features),
                torch.tensor(float(reward), dtype=torch.float32),
                self._history,
            )
            action, self._history = self.network(*inputs)
        else:
            action = self.network(torch.from_numpy(features))
        return clip_action(self.units.action_space, action.numpy())

    def state_dict(self) -> dict[str, Tensor]:
        """Returns every weight and scale, by name."""
        return self.network.state_dict()

    def export(self, path: str | os.PathLike) -> None:
        """Saves `network` as a `.pt2` file, which `torch.export.load` opens without this package."""
        inputs = [torch.zeros(self.units.observation_size)]
        if self.history_steps:
            inputs += [torch.zeros(()), torch.zeros_like(self._history)]
        program = torch.export.export(self.network, tuple(inputs))
        with open_atomic(path) as file:
            torch.export.save(program, file)


def load_policy(folder: str | os.PathLike, *, env: Any = None) -> Policy:
    """Loads the last policy that a training run saved, without executing code from its files.

    Args:
        folder: The run directory.
        env: The environment id. Required only for a release 0.1 run on an id such as "module:Task-v0".
    """
    path = Path(folder, POLICY_FILE)
    saved = (
        read_tensors(path) if path.exists() else _read_policy_from_checkpoint(Settings.from_run(folder, env))
    )
    try:
        units = Units.from_dict(saved["units"])
        sizes = units.observation_size, units.action_size
        with seed_initialization(0):
            encoder = _ENCODERS[saved["context"]](*sizes) if saved["context"] else None
            actor = Actor(*sizes, len(saved["actor"]["mlp.0.bias"]), encoder)
        actor.load_state_dict(saved["actor"])
    except (RuntimeError, LookupError, TypeError) as error:
        raise ValueError(f"{folder} contains no policy with the architecture of a built-in agent") from error
    return Policy(actor, units)


def build_policy_state(agent_state: Any, units: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Returns the contents of `policy.pt`, given an agent's `state_dict()` and `Units.to_dict()`."""
    prefix = "actor."
    actor = {
        name.removeprefix(prefix): value for name, value in agent_state.items() if name.startswith(prefix)
    }
    return {"actor": actor, "units": units, "context": settings.context}


def _read_policy_from_checkpoint(settings: Settings) -> dict[str, Any]:
    """Builds the policy state for a release 0.1 run, which has no `policy.pt`."""
    if not (settings.out / CHECKPOINT_FILE).exists():
        raise ValueError(f"{settings.out} contains neither {POLICY_FILE} nor {CHECKPOINT_FILE}")
    from omegabuffer.agents.checkpoints import read_checkpoint  # A lazy import: it loads TorchRL.

    state = read_checkpoint(settings)
    return build_policy_state(state["agent"], state["units"], settings)
