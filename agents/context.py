"""SAC + context: agents that infer the hidden task from the last 15 steps."""

from typing import cast

import torch
from torch import Tensor

from omegabuffer.agents.agent import Batch
from omegabuffer.agents.networks import HISTORY_STEPS, Actor, Critic, GRUEncoder, TransitionEncoder, build_mlp
from omegabuffer.agents.sac import SAC, States


class PredictiveContextSAC(SAC):
    """SAC with a context that is trained only to predict step outcomes, and is detached for SAC's losses.

    A context trained by the critic's loss appears to let the critic overfit the few rewarded rows. This one
    passes through a noisy bottleneck, so it encodes little besides what predicts the reward and the
    observation delta. Context dropout keeps SAC from depending on it where it is uninformative.

    Attributes:
        context_noise: The standard deviation of the noise added to the predictor's context input.
        context_cost: The coefficient of the context's squared L2 norm in the loss.
        context_dropout: The fraction of a batch's rows whose context is zeroed for SAC.
    """

    history_steps = HISTORY_STEPS
    context_noise = 0.1
    context_cost = 0.01
    context_dropout = 0.5

    def build_networks(self) -> None:
        observation_size, action_size = self.observation_size, self.action_size
        encoder = TransitionEncoder(observation_size, action_size)
        self.actor = Actor(observation_size, action_size, self.hidden, encoder)
        state_size = self.actor.state_size
        self.critic = Critic(state_size, action_size, self.hidden, layer_norm=True)
        self.predictor = build_mlp(state_size + action_size, self.hidden, self.hidden, 1 + observation_size)

    def losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        encoder = cast(TransitionEncoder, self.actor.encoder)
        contexts = encoder.encode_windows(_get_history(batch), batch.next_observation, window_count=2)
        context, next_context = contexts.unbind(1)
        uniforms = torch.rand(len(context), 1, generator=self.generator, device=context.device)
        keep_mask = uniforms >= self.context_dropout
        state = torch.cat([batch.observation, context.detach() * keep_mask], -1)
        next_state = torch.cat([batch.next_observation, next_context.detach() * keep_mask], -1)
        losses, td_error = self.compute_sac_losses(batch, States(state, next_state, state, next_state))
        return losses | {"loss_context": self.compute_context_loss(batch, context)}, td_error

    def compute_context_loss(self, batch: Batch, context: Tensor) -> Tensor:
        """Returns the standardised squared error in predicting (r, s' - s), plus the L2 penalty."""
        outcome = torch.cat([batch.reward, batch.next_observation - batch.observation], -1)
        outcome_std = outcome.std(0, correction=0) + 1e-3
        noise = torch.randn(context.shape, generator=self.generator, device=context.device)
        inputs = torch.cat([batch.observation, context + self.context_noise * noise, batch.action], -1)
        squared_error = ((self.predictor(inputs) - outcome) / outcome_std).square()
        # The reward has the same weight as all observation columns together.
        prediction_loss = squared_error[:, 0].mean() + squared_error[:, 1:].mean()
        return prediction_loss + self.context_cost * context.square().sum(-1).mean()


class PaperContextSAC(SAC):
    """The published agent (Fakoor et al. 2020): actor and critic each train a GRU by their own loss."""

    history_steps = HISTORY_STEPS

    def build_networks(self) -> None:
        observation_size, action_size = self.observation_size, self.action_size
        self.actor = Actor(
            observation_size, action_size, self.hidden, GRUEncoder(observation_size, action_size)
        )
        self.critic = Critic(
            observation_size, action_size, self.hidden, GRUEncoder(observation_size, action_size)
        )

    def losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        history, next_history = _get_history(batch)[:, :-1], _get_history(batch)[:, 1:]
        with torch.no_grad():
            next_actor = self.actor.encode_state(batch.next_observation, next_history)
            next_critic = self.target_critic.encode_state(batch.next_observation, next_history)
        actor, critic = (
            network.encode_state(batch.observation, history) for network in (self.actor, self.critic)
        )
        return self.compute_sac_losses(batch, States(actor, next_actor, critic, next_critic))


CONTEXT_AGENTS: dict[str, type[SAC]] = {"predictive": PredictiveContextSAC, "paper": PaperContextSAC}


def _get_history(batch: Batch) -> Tensor:
    if batch.history is None:
        raise ValueError("batch.history is None, but an agent with context requires it")
    return batch.history
