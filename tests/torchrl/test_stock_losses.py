import copy

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, SamplerWithoutReplacement
from torchrl.modules import MLP, Actor, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.record import CSVLogger
from torchrl.trainers.algorithms.sac import SACTrainer

from omegabuffer import weight_critic_only
from omegabuffer.torchrl import DiagnosticsHook
from synthetic import CountingEnv, make_buffer, make_reversal_episodes

SPEC = Bounded(-1, 1, (2,))


def make_gaussian_actor():
    network = TensorDictModule(
        nn.Sequential(nn.Linear(2, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    return ProbabilisticActor(network, ["loc", "scale"], spec=SPEC, distribution_class=TanhNormal)


def make_critic(*keys):
    return ValueOperator(MLP(2 * len(keys), 1, num_cells=[8]), in_keys=list(keys))


def make_loss(name):
    torch.manual_seed(0)
    q, actor = make_critic("observation", "action"), Actor(nn.Linear(2, 2), spec=SPEC)
    if name == "DQN":
        return objectives.DQNLoss(
            QValueActor(nn.Linear(2, 2), spec=Categorical(2)), action_space="categorical"
        )
    if name == "TD3":
        return objectives.TD3Loss(actor, q, action_spec=SPEC)
    if name == "DDPG":
        return objectives.DDPGLoss(actor, q)
    if name == "IQL":
        return objectives.IQLLoss(make_gaussian_actor(), q, make_critic("observation"))
    return getattr(objectives, f"{name}Loss")(make_gaussian_actor(), q)


def compute_losses(loss, batch):
    torch.manual_seed(0)
    return {key: value.detach() for key, value in loss(batch.clone()).items() if key.startswith("loss")}


@pytest.fixture(scope="module")
def weighted_batch():
    return make_buffer(make_reversal_episodes(), sampler=SamplerWithoutReplacement()).sample()


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "DQN", "CrossQ", "REDQ", "IQL", "CQL"])
def test_stock_losses_apply_the_weights(name, weighted_batch):
    batch, loss = weighted_batch.clone(), make_loss(name)
    batch["priority_weight"] /= 3
    if name == "DQN":
        batch["action"] = (batch["action"][:, 0] > 0).long()
    with_weights, without = (
        compute_losses(loss, batch),
        compute_losses(loss, batch.exclude("priority_weight")),
    )
    assert all(value.isfinite() for value in with_weights.values())
    critic_key = next(key for key in ("loss_qvalue", "loss_value", "loss") if key in without)
    assert with_weights[critic_key] != without[critic_key]
    if name in ("DQN", "REDQ"):
        with pytest.raises(TypeError, match="no separate method"):
            weight_critic_only(loss)
        return
    critic_only = compute_losses(weight_critic_only(loss), batch)
    for key, value in critic_only.items():
        if key in (critic_key, "loss_cql"):
            # Stock losses divide by the sum of the weights, and the paper by the number of rows.
            assert torch.isclose(value, with_weights[key] * batch["priority_weight"].mean(), rtol=1e-4), key
        else:
            assert value == without[key], key


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_critic_only_loss_survives_deepcopy(weighted_batch):
    loss = weight_critic_only(make_loss("DDPG"))
    assert compute_losses(copy.deepcopy(loss), weighted_batch) == compute_losses(loss, weighted_batch)


@pytest.mark.filterwarnings("ignore:SACTrainer is an experimental")
def test_sac_trainer_with_the_diagnostics_hook(tmp_path):
    loss, buffer = make_loss("SAC"), make_buffer()
    before = [parameter.clone() for parameter in loss.parameters()]
    trainer = SACTrainer(
        collector=Collector(CountingEnv(), loss.actor_network, frames_per_batch=32, total_frames=96),
        total_frames=96,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        replay_buffer=buffer,
        target_net_updater=objectives.SoftUpdate(loss, tau=0.1),
        enable_logging=False,
        progress_bar=False,
        logger=CSVLogger("run", log_dir=str(tmp_path)),
        log_interval=1,
    )
    DiagnosticsHook(buffer).register(trainer)
    trainer.train()
    logged = (tmp_path / "run/scalars/omega/effective_rows.csv").read_text().split()
    assert [line.split(",")[0] for line in logged] == ["32", "64", "96"]
    assert float(logged[-1].split(",")[1]) == buffer.diagnostics()["effective_rows"]
    assert buffer[:]["episode"].tolist() == (torch.arange(96) // 10).tolist()
    assert not any(torch.equal(old, new) for old, new in zip(before, loss.parameters(), strict=True))
