"""ω is known exactly here, so each sampler's frequencies are compared with its own distribution times ω."""

import copy
import pickle

import pytest
import torch
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    ReplayBufferEnsemble,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers import StreamingSliceSampler
from torchrl.data.replay_buffers.scheduler import LinearScheduler

from omegabuffer import TimeWeightedReplayBuffer
from synthetic import RecordingEstimator, make_buffer, make_episode

pytestmark = pytest.mark.filterwarnings("ignore:SliceSampler returned a short", "ignore:Got conflicting")
LENGTHS, WEIGHTS = (40, 20, 60, 20, 30, 200, 25), (1, 1, 3, 0.2, 1, 0.5, 2)


def make_trajectories():
    writes = [make_episode(steps=length, seed=seed) for seed, length in enumerate(LENGTHS)]
    for number, (rows, weight) in enumerate(zip(writes, WEIGHTS, strict=True)):
        rows["next", "reward"].fill_(weight)
        rows["step_count"] = torch.arange(len(rows))
        rows["is_init"] = rows["step_count"][:, None] == 0
        rows["collector", "traj_ids"] = torch.full((len(rows),), number)
    # The last trajectory's weight changes mid-episode.
    writes[5]["next", "reward"][100:] = 2
    return writes


def make_buffer_pair(sampler, size=380, ndim=1):
    """Returns a weighted and a stock buffer with the same rows, which wrap around the storage."""
    weighted = make_buffer(
        storage=LazyTensorStorage(size, ndim=ndim), sampler=sampler, estimator=RecordingEstimator()
    )
    stock = TensorDictReplayBuffer(
        storage=LazyTensorStorage(size, ndim=ndim),
        sampler=sampler,
        generator=torch.Generator().manual_seed(1),
    )
    for rows in make_trajectories():
        for buffer in (weighted, stock):
            buffer.extend(rows.clone() if ndim == 1 else torch.stack([rows, rows]))
    return weighted, stock


def get_slots(batch, ndim=1):
    index = batch["index"].reshape(-1, ndim)
    return index[:, 0] if ndim == 1 else 2 * index[:, 0] + index[:, 1]


def compute_histogram(slots, weights=None, width=20):
    counts = (slots // width).bincount(weights, minlength=19).float()
    return counts / counts.sum()


PRIORITIES = 1 + 3.0 * (torch.arange(380) // 20 % 2)
SAMPLERS = {
    "random": RandomSampler,
    "prioritized": lambda: PrioritizedSampler(380, 1.0, 0.5),
    "slices": lambda: SliceSampler(slice_len=10),
    "by done": lambda: SliceSampler(slice_len=10, end_key=("next", "done"), cache_values=True),
    "strict": lambda: SliceSampler(slice_len=25),
    "short": lambda: SliceSampler(slice_len=25, strict_length=False),
    "span": lambda: SliceSampler(slice_len=10, span=True),
    "span of 3": lambda: SliceSampler(slice_len=10, span=3),
    "batch and time": lambda: SliceSampler(slice_len=10, output_layout="batch_time"),
    "fragmented": lambda: SliceSampler(slice_len=10, fragmented=True),
    "streaming": lambda: StreamingSliceSampler(slice_len=10),
    "prioritized slices": lambda: PrioritizedSliceSampler(380, 1.0, 0.5, slice_len=10),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_follow_the_sampler_distribution_times_omega(name):
    weighted, stock = make_buffer_pair(SAMPLERS[name])
    if "prioritized" in name:
        for buffer in (weighted, stock):
            buffer.update_priority(torch.arange(380), PRIORITIES)
    sampled, reference = weighted.sample(100_000), stock.sample(200_000)
    expected = compute_histogram(get_slots(reference), weighted.omega()[get_slots(reference)])
    assert (compute_histogram(get_slots(sampled)) - expected).abs().max() < 0.012
    assert (compute_histogram(get_slots(reference)) - expected).abs().max() > 0.025
    assert torch.allclose(sampled["omega"].flatten(), weighted.omega()[get_slots(sampled)])
    assert set(sampled.keys(True, True)) == {
        *reference.keys(True, True),
        "episode",
        "omega",
        "priority_weight",
    }
    # ω has been applied, so the loss gets only the sampler's own correction.
    expected_weights = set(
        reference.get("priority_weight", torch.ones(1)).round(decimals=3).unique().tolist()
    )
    assert set(sampled["priority_weight"].round(decimals=3).unique().tolist()) == expected_weights


def test_slices_of_parallel_environments():
    weighted, stock = make_buffer_pair(
        lambda: SliceSampler(slice_len=10, end_key=("next", "done")), 760, ndim=2
    )
    sampled, reference = get_slots(weighted.sample(100_000), 2), get_slots(stock.sample(200_000), 2)
    expected = compute_histogram(reference, weighted.omega()[reference], width=40)
    assert (compute_histogram(sampled, width=40) - expected).abs().max() < 0.012
    assert (sampled.view(-1, 10).diff() % 760 == 2).all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_output": True, "strict_length": False},
        {"output_layout": "batch_time", "strict_length": False},
    ],
)
def test_slices_are_consecutive_steps_with_end_flags(options):
    batch = make_buffer_pair(lambda: SliceSampler(num_slices=40, **options))[0].sample(1000).reshape(40, 25)
    valid_mask = batch.get(("collector", "mask"), torch.ones(40, 25, dtype=torch.bool))
    assert valid_mask.all() == (not options)
    assert torch.equal(batch["step_count"].diff(), valid_mask[:, 1:].long())
    assert (batch["episode"].diff() == 0).all()
    ends = batch["collector", "slice_end"] if "output_layout" in options else batch["next", "truncated"]
    assert torch.equal(ends[..., 0].long().argmax(1), valid_mask.sum(1) - 1)
    assert batch["is_init"][:, 0].all()


def test_row_with_high_priority_and_low_omega_has_the_expected_frequency():
    buffer = make_buffer_pair(SAMPLERS["prioritized"])[0]
    priorities, omega = torch.ones(380), buffer.omega()
    priorities[125] = 1000
    buffer.update_priority(torch.arange(380), priorities)
    sampled = torch.cat([buffer.sample(32)["index"] for _ in range(300)])
    assert (sampled == 125).float().mean() == pytest.approx(
        float(1000 * omega[125] / (priorities @ omega)), abs=0.03
    )


def test_custom_sampler_is_unchanged_and_omega_is_a_loss_weight():
    class FirstRows(RandomSampler):
        def sample(self, storage, batch_size):
            return torch.arange(batch_size), {"priority_weight": torch.full((batch_size,), 0.5)}

    buffer = make_buffer_pair(FirstRows)[0]
    batch = buffer.sample(300)
    assert batch["index"].tolist() == list(range(300))
    assert torch.allclose(batch["priority_weight"], 0.5 * buffer.omega()[:300])


def test_user_sampler_is_not_modified():
    sampler = PrioritizedSampler(380, 1.0, 0.5)
    before = set(vars(sampler))
    buffer = make_buffer(
        make_trajectories(), storage=LazyTensorStorage(380), sampler=sampler, estimator=RecordingEstimator()
    )
    LinearScheduler(buffer, "beta", 1.0, 1).step()
    assert buffer.sampler is sampler
    assert sampler.beta == 1
    assert set(vars(sampler)) - before <= {"_rng"}
    assert "omega" not in sampler.sample(buffer.storage, 4)[1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda ensemble: pickle.loads(pickle.dumps(ensemble))])
def test_copied_ensemble_samples_by_omega(clone):
    members = [make_buffer_pair(RandomSampler)[0] for _ in range(2)]
    batch = clone(ReplayBufferEnsemble(*members, sample_from_all=True, batch_size=40_000)).sample()
    expected = compute_histogram(torch.arange(380), members[0].omega())
    assert (compute_histogram(batch["index", "index"][0]) - expected).abs().max() < 0.012


def test_uniform_weights_reproduce_stock_batches():
    weighted, stock = (
        buffer_class(storage=LazyTensorStorage(100), generator=torch.Generator().manual_seed(3))
        for buffer_class in (TimeWeightedReplayBuffer, TensorDictReplayBuffer)
    )
    for seed in range(3):
        for buffer in (weighted, stock):
            buffer.extend(make_episode(steps=40, seed=seed))
        batch = weighted.sample(64)
        assert torch.equal(batch["index"], stock.sample(64)["index"])
        assert (batch["omega"] == 1).all()
