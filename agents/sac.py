"""Soft actor-critic (Haarnoja et al. 2018), as ordinary PyTorch."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from omegabuffer.agents.agent import Batch
from omegabuffer.agents.networks import (
    Actor,
    Critic,
    freeze_parameters,
    get_optimiser_state,
    load_optimiser_state,
    seed_initialization,
)
from omegabuffer.agents.recording import Recording


class States(NamedTuple):
    """Each network's inputs for s and s'. Without context these are the observations."""

    actor: Tensor
    next_actor: Tensor
    critic: Tensor
    next_critic: Tensor


class SAC(nn.Module):
    """Twin Q networks and a learned temperature, for actions in [-1, 1].

    Its losses are those of TorchRL's `SACLoss` with a squared error, except that a batch's `weight`
    applies to the critic alone, as mean(w·error²). To change the agent, override `losses` or
    `build_networks`. Actions and updates are replayed by a `Recording`.

    Args:
        observation_size: The length of an observation.
        action_size: The length of an action.
        hidden: Units in each of the two hidden layers.
        learning_rate: Adam's, for every network and the temperature.
        gamma: The discount.
        tau: The Polyak averaging coefficient of the target critic.
        temperature: The entropy bonus's initial coefficient, α.
        seed: Seeds the initial parameters and the policy's noise.
        device: The device of the networks.

    Example:
        >>> agent = SAC(observation_size=3, action_size=2, hidden=8)
        >>> agent.act(np.zeros(3)).shape
        (2,)
    """

    history_steps = 0

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        *,
        hidden: int = 256,
        learning_rate: float = 3e-4,
        gamma: float = 0.99,
        tau: float = 0.005,
        temperature: float = 1.0,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self.observation_size, self.action_size, self.hidden = observation_size, action_size, hidden
        self.gamma, self.tau = gamma, tau
        self.target_entropy = -action_size
        try:
            self.generator = torch.Generator(device).manual_seed(seed)
        except RuntimeError as error:
            raise ValueError(f"device {device!r} is not available to PyTorch; use 'cpu'") from error

        with seed_initialization(seed):
            self.build_networks()
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(temperature)))
        self.to(device)
        trainable = [(name, value) for name, value in self.named_parameters() if value.requires_grad]
        # Only fused Adam never reads its step count into Python, which `Recording` requires.
        self.optimiser = torch.optim.Adam(trainable, learning_rate, fused=True)
        self.record_again()

    def build_networks(self) -> None:
        """Creates `actor`, `critic` and any other module that is to be trained."""
        self.actor = Actor(self.observation_size, self.action_size, self.hidden)
        self.critic = Critic(self.observation_size, self.action_size, self.hidden)

    def record_again(self) -> None:
        """Discards the recordings, so that the next `act` and `update` run their Python code again."""
        device = self.log_alpha.device
        self._recorded_action = Recording(self._action, device)
        self._recorded_mode = Recording(self._mode, device)
        self._recorded_update = Recording(self._update, device)

    def act(
        self, observation: np.ndarray, history: np.ndarray | None = None, *, explore: bool = True
    ) -> np.ndarray:
        """Samples an action, or returns the policy's mode if `explore` is False."""
        inputs = _convert_to_batch(observation), None if history is None else _convert_to_batch(history)
        action = self._recorded_action(*inputs) if explore else self._recorded_mode(*inputs)
        return action.cpu().numpy()[0]

    def update(self, batch: Batch) -> Tensor:
        """Takes one gradient step. Returns each row's absolute TD error."""
        return self._recorded_update(*batch)

    def losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Returns the named losses whose sum an update minimises, and each row's absolute TD error."""
        state, next_state = batch.observation, batch.next_observation
        return self.compute_sac_losses(batch, States(state, next_state, state, next_state))

    def compute_sac_losses(self, batch: Batch, states: States) -> tuple[dict[str, Tensor], Tensor]:
        """Returns the critic, actor and temperature losses, named as in `SACLoss`, and the TD errors."""
        alpha = self.log_alpha.detach().exp()

        # The critic regresses on y = r + γ·(min Q̄(s', a') - α·log π(a' | s')), with a' ~ π(s').
        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(states.next_actor, self.generator)
            next_q = torch.minimum(*self.target_critic(states.next_critic, next_action))
            target = batch.reward + self.gamma * (1 - batch.terminated) * (next_q - alpha * next_log_prob)
        q1, q2 = self.critic(states.critic, batch.action)
        error1, error2 = q1 - target, q2 - target
        squared_error = error1.square() + error2.square()
        critic_loss = (squared_error if batch.weight is None else batch.weight * squared_error).mean()

        # The actor minimises α·log π(a | s) - min Q(s, a), with a ~ π(s).
        action, log_prob = self.actor.sample(states.actor, self.generator)
        with freeze_parameters(self.critic):
            q = torch.minimum(*self.critic(states.critic.detach(), action))
        actor_loss = (alpha * log_prob - q).mean()

        # The temperature rises while the policy's entropy is below its target.
        alpha_loss = -self.log_alpha * (log_prob.detach() + self.target_entropy).mean()

        losses = {"loss_qvalue": critic_loss, "loss_actor": actor_loss, "loss_alpha": alpha_loss}
        return losses, (error1.abs() + error2.abs()).detach().flatten() / 2

    def _update(self, *columns: Any) -> Tensor:
        losses, td_error = self.losses(Batch(*columns))
        self.optimiser.zero_grad()
        torch.autograd.backward(list(losses.values()))
        self.optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_([*self.target_critic.parameters()], [*self.critic.parameters()], self.tau)
        return td_error

    @torch.no_grad()
    def _action(self, observation: Tensor, history: Tensor | None) -> Tensor:
        return self.actor.sample(self.actor.encode_state(observation, history), self.generator)[0]

    @torch.no_grad()
    def _mode(self, observation: Tensor, history: Tensor | None) -> Tensor:
        return self.actor.mode(self.actor.encode_state(observation, history))

    def _apply(self, fn: Any, recurse: bool = True) -> "SAC":
        """Makes `to` and `cuda` also move the optimiser's state and the generator."""
        previous_device = self.log_alpha.device
        super()._apply(fn, recurse)
        if self.log_alpha.device != previous_device and hasattr(self, "optimiser"):
            state = self.get_extra_state()
            self.generator = torch.Generator(self.log_alpha.device).manual_seed(self.generator.initial_seed())
            self.set_extra_state(state)
        return self

    def get_extra_state(self) -> dict[str, Any]:
        """Adds the optimiser and the noise's generator to `state_dict()`."""
        return {"optimiser": get_optimiser_state(self.optimiser), "generator": self.generator.get_state()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        load_optimiser_state(self.optimiser, state["optimiser"])
        # The generator's state format depends on the device type.
        if state["generator"].shape == self.generator.get_state().shape:
            self.generator.set_state(state["generator"])
        self.record_again()  # Loading replaced the optimiser's state tensors.


def _convert_to_batch(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32)[None])
