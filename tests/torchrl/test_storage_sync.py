"""The core indexes exactly the stored slots, in write order, whatever interrupts or bypasses a write."""

import copy
import pickle
import signal

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.overrides import TorchFunctionMode
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBufferEnsemble,
    TensorDictReplayBuffer,
)

from omegabuffer.torchrl.episode_boundaries import select_checksum_columns
from synthetic import (
    FailingEstimator,
    RecordingEstimator,
    count_calls_until_signal,
    make_buffer,
    make_episodes,
    make_wind_rows,
)

EPISODES = make_episodes([0] * 6)


def get_indexed_slots(buffer):
    buffer.omega()
    history = buffer._sync.reweighter.history
    return history.slots_at(np.arange(*history.edges[[0, -1]])).tolist()


@pytest.mark.parametrize(
    ("storage", "number"), [(LazyTensorStorage, signal.SIGINT), (ListStorage, signal.SIGTERM)]
)
def test_signal_during_extend_leaves_the_write_complete_or_absent(storage, number):
    original = make_buffer(EPISODES[:2], storage=storage(60), estimator=FailingEstimator())

    def extend(buffer):
        buffer.extend(EPISODES[2])

    call_count, write_counts = count_calls_until_signal(extend, copy.deepcopy(original), 0), set()
    for call_index in [1, 10, *range(20, call_count, call_count // 12), call_count - 10]:
        count_calls_until_signal(extend, buffer := copy.deepcopy(original), call_index, number)
        write_counts.add(count := buffer.write_count)
        slots = np.arange(count)[-60:] % 60
        assert get_indexed_slots(buffer) == slots.tolist()
        assert torch.equal(buffer[slots]["action"], torch.cat(EPISODES)[:count][-60:]["action"])
    assert write_counts == {50, 75}


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_index_is_rebuilt_after_an_exception_in_the_estimator(error):
    buffer = make_buffer(EPISODES[:2], storage=LazyTensorStorage(60), estimator=FailingEstimator())
    buffer.estimator.error = error()
    with pytest.raises(error):
        buffer.extend(EPISODES[2])
    for target in (pickle.loads(pickle.dumps(buffer)), buffer):
        assert get_indexed_slots(target) == (np.arange(15, 75) % 60).tolist()
        assert target[0]["episode"] == 2


def test_write_that_the_storage_rejects_is_absent():
    buffer = make_buffer(EPISODES[:2], storage=LazyMemmapStorage(100), estimator=FailingEstimator())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(buffer.storage, "_bump_mutation_revision", lambda: 1 / 0)
        buffer.extend(EPISODES[2])
    assert len(buffer) == 50
    buffer.extend(EPISODES[3])
    assert get_indexed_slots(buffer) == list(range(75))


@pytest.mark.parametrize("shared", [False, True])
def test_consumed_slots_are_indexed_in_write_order(shared):
    buffer = make_buffer(EPISODES[:4], consume_after_n_samples=1, shared=shared, estimator=FailingEstimator())
    buffer.sample()
    slots = buffer.extend(EPISODES[4]).tolist()
    assert get_indexed_slots(buffer) == [slot for slot in range(100) if slot not in slots] + slots


@pytest.mark.parametrize("method", ["setitem", "key", "set_", "storage"])
def test_estimator_reads_rewritten_values(method):
    buffer = make_buffer(EPISODES[:2], storage=LazyTensorStorage(100), estimator=RecordingEstimator())
    rewards = torch.full((50, 1), 7.0)
    if method == "setitem":
        buffer[:50] = buffer[:50].clone().set(("next", "reward"), rewards)
    elif method == "key":
        buffer[:50]["next", "reward"][:] = rewards
    elif method == "set_":
        buffer.set_(("next", "reward"), rewards)
    else:
        buffer.storage[:50] = TensorDict(next={"reward": rewards}, batch_size=50)
    buffer.extend(EPISODES[2])
    assert (buffer.estimator.rows.outcome[:50, 0] == 7).all()


def test_extend_with_a_view_of_the_storage_wraps_around_correctly():
    buffer = make_buffer(
        [torch.cat(EPISODES)[:85]], storage=LazyTensorStorage(100), estimator=FailingEstimator()
    )
    slots = buffer.extend(buffer[10:40].exclude("episode"))
    assert torch.equal(buffer[slots]["action"], torch.cat(EPISODES)["action"][10:40])


def test_member_follows_an_ensemble_that_is_emptied():
    member = make_buffer(EPISODES[:2], estimator=FailingEstimator())
    ReplayBufferEnsemble(member).empty()
    member.extend(EPISODES[2][:10])
    assert get_indexed_slots(member) == list(range(10))


def test_replaced_storage_no_longer_reports_to_the_buffer():
    buffer = make_buffer(EPISODES[:2], estimator=FailingEstimator())
    previous = buffer.set_storage(LazyTensorStorage(100))
    buffer.extend(EPISODES[2])
    TensorDictReplayBuffer(storage=previous).extend(torch.cat(EPISODES))
    assert get_indexed_slots(buffer) == list(range(25))


@pytest.mark.parametrize("is_permuted", [False, True])
def test_checksum_reads_at_most_64_columns_of_an_image(is_permuted):
    pixels = torch.randn(5, 3, 20, 30)
    pixels = pixels.permute(0, 2, 3, 1) if is_permuted else pixels
    assert torch.equal(select_checksum_columns(pixels, 1), pixels.reshape(5, -1)[:, ::29])


class ReadCounter(TorchFunctionMode):
    """Counts the reads of floating-point or boolean tensors, which would synchronize an accelerator."""

    READS = frozenset(["numpy", "item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__"])
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.READS and args[0].dtype in (torch.float32, torch.bool):
            self.count += 1
        return function(*args, **kwargs or {})


@pytest.fixture
def simulated_accelerator(monkeypatch):
    for module in ("storage_sync", "writes"):
        monkeypatch.setattr(f"omegabuffer.torchrl.{module}.is_accelerator", lambda device: True)


def make_parallel_writes():
    rows = make_wind_rows([1] * 400, 8, length=30, stagger=7)
    return [part.reshape(-1) for part in rows.split(2, 1)]


def test_deferred_writes_match_immediate_ones_and_rarely_read_the_device(request):
    writes = make_parallel_writes()
    expected = make_buffer(writes, storage=LazyTensorStorage(3000), estimator=RecordingEstimator())
    request.getfixturevalue("simulated_accelerator")
    buffer = make_buffer(writes[:170], storage=LazyTensorStorage(3000), estimator=RecordingEstimator())
    read_counts = []
    for rows in writes[170:]:
        with ReadCounter() as counter:
            buffer.extend(rows)
            batch = buffer.sample()
        read_counts.append(counter.count)
        assert torch.equal(batch["episode"], buffer.storage[:]["episode"][batch["index"]])
        assert not np.isin(batch["index"], [write.slots for write in buffer._sync._pending]).any()
    assert np.count_nonzero(read_counts) == 5
    assert (buffer[:] == expected[:]).all()
    assert get_indexed_slots(buffer) == get_indexed_slots(expected)


def test_deferred_validation_names_the_key_and_keeps_the_other_rows(simulated_accelerator):
    writes = make_parallel_writes()
    buffer = make_buffer(writes[:100], estimator=FailingEstimator())
    buffer.omega()
    writes[100]["action"][3] = torch.nan
    buffer.extend(writes[100])
    with pytest.raises(ValueError, match=r"'action' holds NaN.*index 1603"):
        buffer.omega()
    assert sorted(get_indexed_slots(buffer)) == [slot for slot in range(1616) if slot != 1603]
