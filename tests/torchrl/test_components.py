import math

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.envs import MultiStepTransform, RenameTransform

from omegabuffer import TimeWeightedReplayBuffer
from synthetic import get_weight_fraction, make_buffer, make_episode, make_episodes, make_reversal_episodes


def sample_recent_fraction(buffer, first_episode=12):
    batch = buffer.sample()
    weight = batch.get("priority_weight", torch.ones(batch.shape)).flatten()
    return float(weight[batch["episode"].flatten() >= first_episode].sum() / weight.sum())


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, ListStorage, LazyStackStorage])
def test_storages_wrap_around(storage):
    buffer = make_buffer(make_reversal_episodes(), storage=storage(510))
    assert sample_recent_fraction(buffer) > 0.9
    assert "omega" not in buffer.storage.get(int(buffer.sample()["index"][0]))


def test_compressed_storage():
    buffer = make_buffer(torch.cat(make_reversal_episodes(8)).split(200), storage=CompressedListStorage(400))
    assert sample_recent_fraction(buffer, 8) > 0.9


def test_default_storage_and_unbounded_list():
    for options in ({}, {"storage": ListStorage()}):
        buffer = TimeWeightedReplayBuffer(**options)
        buffer.extend(make_episode())
        assert buffer.sample(5)["omega"].tolist() == [1] * 5


@pytest.mark.parametrize(
    "sampler", [None, RandomSampler, lambda: SliceSampler(slice_len=4, traj_key="episode")]
)
def test_two_dimensional_storage(sampler):
    rows = make_episodes([0.0] * 24 + [math.pi] * 24)
    writes = [torch.stack(rows[i : i + 2]) for i in range(0, 48, 2)]
    buffer = make_buffer(writes, storage=LazyTensorStorage(1001, ndim=2), sampler=sampler)
    assert sample_recent_fraction(buffer, 24) > 0.9
    batch = buffer.sample()
    assert batch["index"].shape == (64, 2)
    assert torch.equal(batch["omega"], buffer.omega(batch["index"]))


def test_trajectories_as_slots():
    rows = make_episodes([0.0] * 300 + [math.pi] * 300, steps=4)
    buffer = make_buffer([torch.stack(rows[i : i + 10]) for i in range(0, 600, 10)])
    assert buffer.sample()["omega"].shape == (64, 4)
    assert sample_recent_fraction(buffer, 300) > 0.9


@pytest.mark.parametrize("storage_type", ["tensor", "lazy", "memmap", "list"])
def test_prefilled_storage(storage_type):
    rows = torch.cat(make_reversal_episodes())
    if storage_type == "tensor":
        storage = TensorStorage(rows)
    else:
        storage = {"lazy": LazyTensorStorage, "memmap": LazyMemmapStorage, "list": ListStorage}[storage_type](
            600
        )
        TensorDictReplayBuffer(storage=storage).extend(rows.clone())
    buffer = make_buffer(storage=storage)
    assert "episode" not in rows
    assert buffer[:]["episode"].tolist() == (torch.arange(600) // 25).tolist()
    assert sample_recent_fraction(buffer) > 0.9
    buffer.extend(make_episode(math.pi, seed=99))
    assert buffer[0]["episode"] == 24


def test_prioritized_sampler_keeps_its_importance_weights_and_updates():
    sampler = PrioritizedSampler(600, alpha=1.0, beta=1.0)
    buffer = make_buffer(
        make_reversal_episodes(), storage=LazyTensorStorage(600), sampler=sampler, batch_size=3000
    )
    assert buffer.sampler is sampler
    rows = buffer[:].clone()
    buffer.update_tensordict_priority(rows.set("td_error", 1 + 3.0 * (torch.arange(600) % 2)))
    batch = buffer.sample()
    odd = batch["index"] % 2 == 1
    assert odd.float().mean() == pytest.approx(0.8, abs=0.03)
    assert torch.allclose(batch["priority_weight"], torch.where(odd, 0.25, 1.0))
    buffer.update_tensordict_priority(batch.set("td_error", torch.ones(3000)))
    assert get_weight_fraction(buffer, lambda t: t >= 12) > 0.9


@pytest.mark.parametrize("prefetch", [None, 2])
def test_iteration_without_replacement(prefetch):
    buffer = make_buffer(
        make_reversal_episodes(), sampler=SamplerWithoutReplacement(), batch_size=100, prefetch=prefetch
    )
    rows = torch.cat(list(buffer))
    assert sorted(rows["index"].tolist()) == list(range(600))
    assert rows["priority_weight"].mean() == pytest.approx(1)


@pytest.mark.parametrize("keys", [{"traj_key": "episode"}, {"end_key": ("next", "done")}])
def test_slices_stay_within_one_episode(keys):
    buffer = make_buffer(make_reversal_episodes(), sampler=SliceSampler(slice_len=4, **keys))
    episode_ids = buffer.sample()["episode"].view(-1, 4)
    assert (episode_ids == episode_ids[:, :1]).all()
    assert sample_recent_fraction(buffer) > 0.9


def test_prefetch_and_next():
    buffer = make_buffer(make_reversal_episodes(), prefetch=2)
    assert all(sample_recent_fraction(buffer) > 0.9 for _ in range(4))
    assert "omega" in buffer.next()


def test_consumed_rows_are_not_sampled_again():
    buffer = make_buffer(make_episodes([0, 0]), consume_after_n_samples=1, batch_size=25)
    assert len(torch.cat([buffer.sample(), buffer.sample()])["index"].unique()) == 50


def test_max_value_writer():
    torch.manual_seed(0)
    writes = [rows.set("rank", torch.rand(25)) for rows in make_reversal_episodes(14)]
    buffer = make_buffer(
        writes, storage=LazyTensorStorage(500), writer=TensorDictMaxValueWriter(rank_key="rank")
    )
    assert sample_recent_fraction(buffer, 14) > 0.9


def test_transforms():
    renaming = RenameTransform(["observation"], ["state"])
    assert "state" in make_buffer(make_reversal_episodes(2), transform=renaming).sample()
    assert (
        sample_recent_fraction(
            make_buffer(make_reversal_episodes(60), transform=MultiStepTransform(n_steps=2, gamma=0.9)), 60
        )
        > 0.9
    )


def test_delayed_initialization():
    buffer = make_buffer(storage=lambda: LazyTensorStorage(100), delayed_init=True)
    assert not buffer.initialized
    buffer.extend(make_episode())
    assert "omega" in buffer.sample()


def test_set_sampler_and_set_storage():
    buffer = make_buffer(make_reversal_episodes())
    previous_sampler = buffer.set_sampler(SamplerWithoutReplacement())
    assert buffer.sample()["priority_weight"].std() > 0.5
    buffer.set_sampler(previous_sampler)
    buffer.set_storage(TensorStorage(torch.cat(make_reversal_episodes(10))))
    assert sample_recent_fraction(buffer, 10) > 0.9


def test_empty_resets_the_estimator():
    buffer = make_buffer(make_reversal_episodes())
    buffer.empty()
    with pytest.raises(RuntimeError, match="empty"):
        buffer.sample()
    for rows in make_reversal_episodes(10):
        buffer.extend(rows)
    assert torch.equal(buffer.omega(), make_buffer(make_reversal_episodes(10)).omega())


@pytest.mark.parametrize("sampler", [None, RandomSampler])
def test_ensembles(sampler):
    members = [make_buffer(make_reversal_episodes(), sampler=sampler) for _ in range(2)]
    ensemble = ReplayBufferEnsemble(*members, sample_from_all=True, batch_size=128)
    assert sample_recent_fraction(ensemble) > 0.9


def test_batch_equals_the_stored_rows():
    rows = make_episode().set("agents", TensorDict(size=torch.rand(25, 3), batch_size=[25, 3]))
    rows["note"] = NonTensorStack(*(f"row {i}" for i in range(25)))
    buffer = make_buffer([rows], storage=LazyTensorStorage(25))
    batch = buffer.sample()
    expected = buffer.storage[batch["index"]]
    assert batch["note"] == expected["note"]
    assert batch["agents"].shape == (64, 3)
    assert (batch.exclude("omega", "priority_weight", "note") == expected.exclude("note")).all()


def test_calls_from_compiled_code():
    buffer = make_buffer(storage=LazyTensorStorage(100, compilable=True), compilable=True, generator=None)

    @torch.compile(backend="eager")
    def extend_and_sample(rows):
        buffer.extend(rows)
        return buffer.sample()

    assert (extend_and_sample(make_episode())["omega"] == 1).all()
