"""The buffer inside TorchRL's ensembles, hindsight replay, trainers and configurations."""

import pickle
import re
from pathlib import Path

import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBufferEnsemble, SliceSampler, TensorDictReplayBuffer
from torchrl.data.replay_buffers import HERReplayBuffer
from torchrl.data.replay_buffers.offline_to_online import OfflineToOnlineReplayBuffer

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.torchrl import TimeWeightedHERReplayBuffer
from synthetic import RecordingEstimator, make_buffer, make_episodes, make_reversal_episodes

pytestmark = pytest.mark.filterwarnings("ignore:Got conflicting batch_sizes")
EPISODES = make_episodes([0] * 5)


def make_member(writes=(), **options):
    return make_buffer(writes, storage=LazyTensorStorage(110), estimator=RecordingEstimator(), **options)


@pytest.mark.parametrize("method", ["dumps", "state_dict"])
@pytest.mark.parametrize("is_prefilled", [False, True])
@pytest.mark.parametrize("is_stock", [False, True])
def test_ensemble_checkpoint_restores_its_members(method, is_prefilled, is_stock, tmp_path):
    rows, reference = torch.cat(EPISODES), make_member(torch.cat(EPISODES)[:115].split(25))
    source = TensorDictReplayBuffer(storage=LazyTensorStorage(110)) if is_stock else make_member()
    for part in rows[:115].split(25):
        source.extend(part.clone())
    member = make_member(EPISODES[:2] if is_prefilled else ())
    if method == "dumps":
        ReplayBufferEnsemble(source).dumps(tmp_path)
        ReplayBufferEnsemble(member).loads(tmp_path)
    else:
        ReplayBufferEnsemble(member).load_state_dict(ReplayBufferEnsemble(source).state_dict())
    for buffer in (member, reference):
        buffer.extend(rows[115:])
    assert torch.equal(member[:]["episode"], reference[:]["episode"])
    assert is_stock or torch.equal(member.omega(), reference.omega())
    assert member.omega().min() > 0.1


def test_offline_to_online_buffer_samples_its_offline_part_by_omega():
    offline = make_member(EPISODES[:4])
    buffer = OfflineToOnlineReplayBuffer(offline, online_capacity=100, batch_size=40_000)
    buffer.extend(EPISODES[4])
    actions = buffer.sample()["action"][:20_000]
    fraction = torch.isin(actions[:, 0], EPISODES[0]["action"][:, 0]).float().mean()
    assert fraction == pytest.approx(offline.omega()[:25].sum().item() / 100, abs=0.01)


@pytest.mark.parametrize("lengths", [(25, 25, 25), (25, 25, 3)])
@pytest.mark.parametrize("options", [{"pad_output": True}, {"output_layout": "batch_time"}])
@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
def test_padded_slices_have_the_stock_keys(lengths, options):
    def make_sampler():
        return SliceSampler(slice_len=5, strict_length=False, end_key=("next", "done"), **options)

    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(110), sampler=make_sampler)
    buffer = make_member(sampler=make_sampler)
    for rows, length in zip(EPISODES, lengths, strict=False):
        for target in (stock, buffer):
            target.extend(rows[-length:].clone())
    expected = {*stock.sample(10).keys(True, True), "episode", "omega", "priority_weight"}
    assert buffer.omega().std() > 0
    assert all(set(buffer.sample(10).keys(True, True)) == expected for _ in range(5))


def compute_reward(rows):
    return -(rows["achieved_goal"] - rows["desired_goal"]).norm(dim=-1, keepdim=True)


def make_goal_episodes():
    episodes = make_reversal_episodes()
    for rows in episodes:
        rows["achieved_goal"], rows["desired_goal"] = rows["observation"], torch.zeros(25, 2)
    return episodes


def test_hindsight_buffer_samples_by_omega_and_leaves_the_stored_rows_unchanged():
    torch.manual_seed(0)
    buffer = TimeWeightedHERReplayBuffer(compute_reward, storage=LazyTensorStorage(600), strategy="final")
    for rows in (episodes := make_goal_episodes()):
        buffer.extend(rows)
    for target in (buffer, pickle.loads(pickle.dumps(buffer))):
        batch = target.sample(100)
        assert (batch["episode"] >= 12).float().mean() > 0.85
        final_positions = torch.cat(episodes)["achieved_goal"][25 * batch["episode"] + 24]
        assert torch.equal(batch["desired_goal"][:80], final_positions[:80])
        assert torch.equal(batch["next", "reward"][:80], compute_reward(batch[:80]))
        assert (target[:].exclude("episode", "index") == torch.cat(episodes)).all()


def test_hindsight_buffer_with_uniform_weights_reproduces_stock_batches():
    batches = []
    for buffer_class in (HERReplayBuffer, TimeWeightedHERReplayBuffer):
        buffer = buffer_class(compute_reward, storage=LazyTensorStorage(600))
        buffer.extend(make_goal_episodes()[0])
        buffer.load_state_dict(buffer.state_dict())
        torch.manual_seed(0)
        batches.append(buffer.sample(32).exclude("episode", "omega", "priority_weight"))
    assert (batches[0] == batches[1]).all()


def test_documented_hydra_override_builds_the_buffer(tmp_path):
    import hydra
    import torchrl.trainers.algorithms.configs  # noqa: F401  Registers the configuration groups.

    page = (Path(__file__).parents[2] / "docs" / "buffer.md").read_text(encoding="utf-8")
    overrides = re.search(r"^python train\.py (.*)", page, re.MULTILINE)[1].split()
    (tmp_path / "config.yaml").write_text(
        "defaults: [{replay_buffer: base}, {storage@replay_buffer.storage: lazy_tensor}, _self_]\n"
        "replay_buffer: {batch_size: 8, storage: {max_size: 100}}\n"
    )
    with hydra.initialize_config_dir(config_dir=str(tmp_path), version_base=None):
        buffer = hydra.utils.instantiate(hydra.compose("config", overrides).replay_buffer)
    assert type(buffer) is TimeWeightedReplayBuffer
    buffer.extend(EPISODES[0])
    assert buffer.sample()["omega"].shape == (8,)
