"""SAC against TorchRL's `SACLoss`, and its recorded update against ordinary PyTorch."""

import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss

from omegabuffer.agents.agent import Batch
from omegabuffer.agents.context import PaperContextSAC, PredictiveContextSAC
from omegabuffer.agents.networks import HISTORY_STEPS, LOG_STD_RANGE, GRUEncoder, TransitionEncoder
from omegabuffer.agents.recording import disable_recording
from omegabuffer.agents.sac import SAC

OBSERVATION_SIZE, ACTION_SIZE, BATCH_SIZE = 5, 3, 32
FEATURE_COUNT = ACTION_SIZE + 1 + OBSERVATION_SIZE
AGENTS = [SAC, PredictiveContextSAC, PaperContextSAC]


def make_agent(agent_class=SAC, **options):
    return agent_class(OBSERVATION_SIZE, ACTION_SIZE, hidden=16, temperature=0.3, **options)


def make_rows():
    outcome = {
        "observation": torch.randn(BATCH_SIZE, OBSERVATION_SIZE),
        "reward": torch.randn(BATCH_SIZE, 1),
        "terminated": torch.rand(BATCH_SIZE, 1) < 0.2,
    }
    outcome["done"] = outcome["terminated"] | (torch.rand(BATCH_SIZE, 1) < 0.2)
    columns = {
        "observation": torch.randn(BATCH_SIZE, OBSERVATION_SIZE),
        "action": torch.rand(BATCH_SIZE, ACTION_SIZE) * 2 - 1,
        "history": torch.randn(BATCH_SIZE, HISTORY_STEPS + 1, FEATURE_COUNT),
    }
    return TensorDict(columns | {"next": outcome}, [BATCH_SIZE])


def make_batch():
    return Batch.from_tensordict(make_rows())


def get_gradients(module):
    return [parameter.grad for parameter in module.parameters()]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


class Q(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = copy.deepcopy(mlp)

    def forward(self, observation, action):
        return self.mlp(torch.cat([observation, action], -1))


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_losses_and_gradients_match_torchrl(monkeypatch):
    agent = make_agent(gamma=0.9, tau=0.1, learning_rate=1e-2)
    for _ in range(5):  # Makes the target differ from the critic.
        agent.update(make_batch())
    agent.actor.mlp[-1].bias.data[-1] = LOG_STD_RANGE[1]  # Half of one action's log σ is clipped.
    mlp = copy.deepcopy(agent.actor.mlp)
    mlp.zero_grad()

    def compute_normal_parameters(observation):
        mean, log_std = mlp(observation).chunk(2, -1)
        return mean, log_std.clamp(*LOG_STD_RANGE).exp()

    network = TensorDictModule(compute_normal_parameters, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(network, in_keys=["loc", "scale"], distribution_class=TanhNormal)
    heads = [
        ValueOperator(Q(q), in_keys=["observation", "action"]) for q in (agent.critic.q1, agent.critic.q2)
    ]
    alpha = agent.log_alpha.exp().item()
    loss = SACLoss(actor, heads, loss_function="l2", alpha_init=alpha, target_entropy=-ACTION_SIZE)
    loss.make_value_estimator(gamma=0.9)
    keys = {name: ("module", "mlp", *name.split(".")) for name in agent.critic.q1.state_dict()}

    def get_twin_parameters(critic, name):
        return [q.get_parameter(name) for q in (critic.q1, critic.q2)]

    for name, key in keys.items():
        loss.target_qvalue_network_params[key].data.copy_(
            torch.stack(get_twin_parameters(agent.target_critic, name))
        )

    rows, generator = make_rows(), agent.generator.clone_state()
    noises = [torch.randn(BATCH_SIZE, ACTION_SIZE, generator=generator) for _ in range(2)]
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noises.pop(0))
    expected = loss(rows.clone())
    actual, _ = copy.deepcopy(agent).losses(Batch.from_tensordict(rows))
    for name, value in actual.items():
        torch.testing.assert_close(value, expected[name], atol=1e-4, rtol=1e-4)

    sum(expected[name] for name in actual).backward()
    agent.update(Batch.from_tensordict(rows))
    tolerances = {"atol": 2e-5, "rtol": 1e-3}
    torch.testing.assert_close(get_gradients(agent.actor), get_gradients(mlp), **tolerances)
    torch.testing.assert_close(agent.log_alpha.grad, loss.log_alpha.grad, **tolerances)
    for name, key in keys.items():
        stacked = torch.stack([parameter.grad for parameter in get_twin_parameters(agent.critic, name)])
        torch.testing.assert_close(stacked, loss.qvalue_network_params[key].grad, **tolerances)


@pytest.mark.parametrize("agent_class", AGENTS)
def test_recorded_updates_match_eager_pytorch(agent_class):
    agent = make_agent(agent_class, learning_rate=1e-3, tau=0.1)
    reference = copy.deepcopy(agent)
    adam = torch.optim.Adam([value for value in reference.parameters() if value.requires_grad], 1e-3)
    for _ in range(4):
        rows = make_rows()
        losses, td_error = reference.losses(Batch.from_tensordict(rows))
        adam.zero_grad()
        sum(losses.values()).backward()
        adam.step()
        for target, value in zip(
            reference.target_critic.parameters(), reference.critic.parameters(), strict=True
        ):
            target.data = 0.9 * target.data + 0.1 * value.data
        torch.testing.assert_close(agent.update(Batch.from_tensordict(rows)), td_error, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        dict(agent.named_parameters()), dict(reference.named_parameters()), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("agent_class", AGENTS)
def test_update_is_replayed_without_running_python(agent_class, monkeypatch):
    agent = make_agent(agent_class)
    for _ in range(3):
        agent.update(make_batch())
    monkeypatch.setattr(agent_class, "losses", None)
    assert agent.update(make_batch()).isfinite().all()


MODIFICATIONS = {
    "share_memory": SAC.share_memory,
    "to": lambda agent: agent.to(torch.float64).to(torch.float32),
    "assign": lambda agent: agent.target_critic.load_state_dict(
        make_agent(seed=1).critic.state_dict(), assign=True
    ),
    "gamma": lambda agent: setattr(agent, "gamma", 0.1),
    "learning rate": lambda agent: agent.optimiser.param_groups[0].update(lr=0.05),
    "freeze": lambda agent: agent.actor.mlp[0].requires_grad_(False),
}


@pytest.mark.parametrize("name", MODIFICATIONS)
def test_training_matches_eager_after_agent_is_modified(name, caplog):
    batches = [make_batch() for _ in range(8)]

    def train_agent():
        agent, actions = make_agent(learning_rate=1e-2), []
        for index, batch in enumerate(batches):
            if index == 4:
                MODIFICATIONS[name](agent)
            agent.update(batch)
            actions.append(agent.act(np.ones(OBSERVATION_SIZE)))
        return actions, dict(agent.named_parameters())

    with disable_recording():
        expected = train_agent()
    torch.testing.assert_close(train_agent(), expected, atol=1e-4, rtol=0)
    assert not caplog.records


def test_weights_apply_only_to_critic_and_are_not_normalised():
    rows, weight = make_rows(), torch.rand(BATCH_SIZE)
    plain, weighted, halved = make_agent(), make_agent(), make_agent()
    plain.update(Batch.from_tensordict(rows))
    weighted.update(Batch.from_tensordict(rows.set("priority_weight", weight)))
    halved.update(Batch.from_tensordict(rows.set("priority_weight", weight / 2)))
    torch.testing.assert_close(get_gradients(weighted.actor), get_gradients(plain.actor))
    torch.testing.assert_close(weighted.log_alpha.grad, plain.log_alpha.grad)
    torch.testing.assert_close([2 * g for g in get_gradients(halved.critic)], get_gradients(weighted.critic))


def test_zero_weight_row_does_not_affect_critic_gradients():
    rows, first, second = (
        make_rows().set("priority_weight", torch.arange(BATCH_SIZE) / BATCH_SIZE),
        make_agent(),
        make_agent(),
    )
    first.update(Batch.from_tensordict(rows))
    rows["next", "reward"][0] += 100
    second.update(Batch.from_tensordict(rows))
    torch.testing.assert_close(get_gradients(first.critic), get_gradients(second.critic))


def test_actions_follow_updated_policy():
    agent, observation = make_agent(learning_rate=1e-2), torch.randn(OBSERVATION_SIZE)
    agent.act(observation.numpy(), explore=False)
    agent.update(make_batch())
    with torch.no_grad():
        mean, log_std = agent.actor(observation)
    np.testing.assert_allclose(agent.act(observation.numpy(), explore=False), mean.tanh(), atol=1e-6)
    samples = np.arctanh([agent.act(observation.numpy()) for _ in range(2000)])
    np.testing.assert_allclose(samples.mean(0), mean, atol=0.1)
    np.testing.assert_allclose(samples.std(0), log_std.exp(), rtol=0.1)


def test_agent_does_not_consume_global_rng():
    rows, before = make_rows(), torch.get_rng_state()
    make_agent(PredictiveContextSAC).update(Batch.from_tensordict(rows))
    assert torch.equal(torch.get_rng_state(), before)


def test_gru_encoder_matches_gru_cell():
    encoder, history = GRUEncoder(OBSERVATION_SIZE, ACTION_SIZE), torch.randn(4, HISTORY_STEPS, FEATURE_COUNT)
    state = None
    for step in history.unbind(1):
        state = encoder.cell(step, state)
    torch.testing.assert_close(encoder(history, None), state)


def test_windowed_contexts_match_single_step_contexts():
    encoder, rows = TransitionEncoder(OBSERVATION_SIZE, ACTION_SIZE), make_rows()
    history, next_observation = rows["history"], rows["next", "observation"]
    history[:10, :7] = history[10:12, :-1] = 0
    now, after = encoder.encode_windows(history, next_observation, window_count=2).unbind(1)
    torch.testing.assert_close(now, encoder(history[:, :-1], history[:, -1, -OBSERVATION_SIZE:]))
    torch.testing.assert_close(after, encoder(history[:, 1:], next_observation))


def test_only_context_loss_trains_predictive_encoder():
    agent = make_agent(PredictiveContextSAC)
    losses, _ = agent.losses(make_batch())
    context_loss = losses.pop("loss_context")
    sum(losses.values()).backward()
    assert get_gradients(agent.actor.encoder) == [None] * 6
    context_loss.backward()
    assert all(gradient.any() for gradient in get_gradients(agent.actor.encoder))


@pytest.mark.parametrize("agent_class", AGENTS[1:])
def test_context_agent_requires_history(agent_class):
    with pytest.raises(ValueError, match="history"):
        make_agent(agent_class).update(make_batch()._replace(history=None))
    with pytest.raises(ValueError, match="history"):
        make_agent(agent_class).act(np.zeros(OBSERVATION_SIZE))
