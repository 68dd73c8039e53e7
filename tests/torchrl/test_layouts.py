"""Row layouts, storages and key names that the buffer accepts."""

import copy
from functools import partial

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.utils.data import DataLoader
from torchrl.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    RandomSampler,
    ReplayBufferEnsemble,
    TensorDictReplayBuffer,
    TensorStorage,
)
from torchrl.data.replay_buffers import tensordict_collate

from synthetic import (
    RecordingEstimator,
    make_buffer,
    make_episode,
    make_episodes,
    make_wind_rows,
    sample_new_wind_fraction,
)

pytestmark = pytest.mark.filterwarnings("ignore:Got conflicting batch_sizes", "ignore:Using `add")
ROWS = make_wind_rows([1] * 600 + [-1] * 600, length=25)[0].exclude("collector")


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, ListStorage])
@pytest.mark.parametrize("write_size", [1, 48])
def test_one_episode_per_slot(storage, write_size):
    buffer = make_buffer(ROWS.reshape(48, 25).split(write_size), storage=storage(48))
    assert sample_new_wind_fraction(buffer, 300) > 0.9
    assert buffer.omega().mean() == pytest.approx(1, abs=0.02)
    assert torch.equal(buffer[:]["episode"], torch.arange(48)[:, None].expand(48, 25))


def test_variable_length_episodes_in_a_list_storage():
    buffer = make_buffer(storage=LazyStackStorage(48))
    for index, rows in enumerate(ROWS.split(25)):
        buffer.add(rows[index % 7 :])
    assert buffer.omega()[24:].sum() > 0.9 * 48


@pytest.mark.parametrize("layout", ["flat", "step by step", "ndim=2", "slots", "list"])
@pytest.mark.parametrize("encoding", ["compact", "NaN"])
def test_estimator_reads_only_valid_transitions_without_next_observations(layout, encoding):
    complete = make_wind_rows([1] * 60, 3, length=13, stagger=4)
    rows = complete.exclude(("next", "observation")) if encoding == "compact" else complete.clone()
    if encoding == "NaN":
        rows["next", "observation"][rows["next", "done"][..., 0]] = torch.nan
    storage = ListStorage(180) if layout == "list" else LazyTensorStorage(180, ndim=1 + (layout == "ndim=2"))
    buffer = make_buffer(storage=storage, estimator=RecordingEstimator())
    for part in rows.split(20, 1):
        part = part.transpose(0, 1) if layout == "step by step" else part
        buffer.extend(part if layout in ("slots", "ndim=2") else part.reshape(-1))

    flat, read_rows = complete.reshape(-1), buffer.estimator.rows
    change = flat["next", "observation"] - flat["observation"]
    expected = torch.cat([flat["action"], flat["observation"], flat["next", "reward"], change], 1)
    matches = torch.cdist(torch.cat([read_rows.given, read_rows.outcome], 1), expected, p=1) < 1e-5
    # An episode's first row has no previous step to substitute, if it is also the last of a write.
    assert matches.any(1).sum() >= len(matches) - 2 > 160
    assert matches.any(0).sum() >= 150


@pytest.mark.parametrize("name", ["observation", "position"])
def test_change_is_found_in_compact_rows(name):
    rows = ROWS.select("action", ("next", "reward"), ("next", "done")).set(name, ROWS["observation"])
    assert make_buffer(rows.split(50)).omega()[600:].sum() > 0.9 * 1200


def test_nan_next_observation_is_rejected_within_an_episode():
    rows = make_episode()
    rows["next", "observation"][3] = torch.nan
    with pytest.raises(ValueError, match=r"observation.*NaN"):
        make_buffer([rows])


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, ListStorage])
@pytest.mark.parametrize("both_write", [False, True])
def test_storage_written_by_a_stock_buffer(storage, both_write):
    storage = storage(1000)
    stock = TensorDictReplayBuffer(storage=storage)
    buffer = make_buffer(storage=storage, writer=stock.writer)
    for index, rows in enumerate(ROWS.split(50)):
        (buffer if both_write and index % 3 == 1 else stock).extend(rows.clone())
        if index % 2:
            buffer.sample()
    assert sample_new_wind_fraction(buffer) > 0.9
    assert torch.equal(buffer[:]["episode"], buffer[:]["info", "counter"])


@pytest.mark.parametrize(
    "make_other", [TensorDictReplayBuffer, partial(make_buffer, estimator=RecordingEstimator())]
)
def test_idle_buffer_tracks_writes_of_another_buffer(make_other):
    other = make_other(storage=LazyTensorStorage(1200))
    buffer = make_buffer(storage=other.storage, writer=other.writer, estimator=RecordingEstimator())
    for _ in range(15):
        other.extend(ROWS.clone())
    assert buffer.estimator.counts.sum() == 1200
    assert len(buffer[:]["episode"].unique()) == 48


def test_two_weighted_buffers_share_one_storage():
    storage = LazyTensorStorage(1200)
    reader = make_buffer(storage=storage)
    writer = make_buffer(ROWS.split(50), storage=storage)
    assert sample_new_wind_fraction(reader) > 0.9
    assert torch.equal(reader[:]["episode"], ROWS["info", "counter"])
    writer.empty()
    writer.extend(ROWS[:30])
    assert reader.sample()["index"].max() < 30


def test_transform_that_drops_the_episode_key():
    buffer = make_buffer()
    buffer.append_transform(lambda rows: rows.select("observation", "action", "next", "wind"), invert=True)
    for rows in ROWS.split(50):
        buffer.extend(rows)
    assert sample_new_wind_fraction(buffer) > 0.9
    assert torch.equal(buffer[:]["episode"], ROWS["info", "counter"])


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("index", [30, slice(26, 29), [3, 40]])
def test_replaced_row_keeps_its_episode_id(storage, index):
    buffer = make_buffer(make_episodes([0, 0]), storage=storage(100))
    buffer[index] = torch.cat(make_episodes([1, 1]))[index]
    assert buffer[:]["episode"].tolist() == [0] * 25 + [1] * 25


def test_ragged_observation_is_ignored_after_deepcopy():
    rows = [row.set("tokens", torch.zeros(1 + i % 3)) for i, row in enumerate(ROWS[:100].unbind(0))]
    rows = [row.set(("next", "tokens"), row["tokens"]) for row in rows]
    buffer = copy.deepcopy(
        make_buffer([lazy_stack(rows[:50])], storage=LazyStackStorage(100), estimator=RecordingEstimator())
    )
    buffer.extend(lazy_stack(rows[50:]))
    assert buffer.estimator.rows.given.shape == (100, 4)


def test_ragged_and_string_keys_are_ignored():
    rows = [
        row.set("tokens", torch.zeros(1 + i % 3)).set("note", "text") for i, row in enumerate(ROWS.unbind(0))
    ]
    buffer = make_buffer(
        [lazy_stack(rows[i : i + 50]) for i in range(0, 1200, 50)], storage=LazyStackStorage(1200)
    )
    assert sample_new_wind_fraction(buffer, 200) > 0.9


@pytest.mark.parametrize(
    "columns", [{"done": torch.zeros(90, dtype=torch.bool)}, {"info": {"a": torch.ones(90)}}]
)
def test_rows_without_features_are_sampled_uniformly(columns):
    buffer = make_buffer(TensorDict(columns, [90]).split(30))
    assert (buffer.sample()["omega"] == 1).all()
    assert buffer.diagnostics()["effective_rows"] == 90
    assert (buffer.resemblance()[1] == 1).all()


@pytest.mark.parametrize("key", ["omega", "priority_weight", ("episode", "length")])
@pytest.mark.parametrize("sampler", [None, RandomSampler])
def test_user_keys_are_never_overwritten(key, sampler):
    buffer = make_buffer(ROWS.copy().set(key, torch.full((1200,), 7.5)).split(50), sampler=sampler)
    batch = buffer.sample()
    assert (batch[key] == 7.5).all()
    assert (batch["wind"] < 0).float().mean() > 0.9
    if key == "omega":
        assert torch.allclose(batch["omegabuffer", "omega"], buffer.omega(batch["index"]))
    elif key != "priority_weight":
        assert torch.equal(batch["omegabuffer", "episode"], batch["info", "counter"])


def test_late_conflicting_episode_key_is_rejected():
    buffer = make_buffer([make_episode()])
    with pytest.raises(ValueError, match="'episode' is not an episode id"):
        buffer.extend(make_episode().set(("episode", "length"), torch.ones(25)))
    assert len(buffer) == 25


def test_written_back_batch_stores_no_weights():
    buffer = make_buffer(make_episodes([0, 0]))
    batch = buffer.sample()
    buffer[batch["index"]] = batch
    other = make_buffer([batch])
    assert not {"omega", "priority_weight"} & {*buffer[:].keys(), *other[:].keys()}


def test_ensemble_samples_the_weighted_member_by_omega():
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(1200))
    stock.extend(ROWS.clone())
    batch = ReplayBufferEnsemble(
        stock, make_buffer(ROWS.split(50)), sample_from_all=True, batch_size=800
    ).sample()
    assert (batch["wind"] < 0).float().mean(1).tolist() == pytest.approx([0.5, 1], abs=0.1)


def test_persistent_loader_workers_sample_new_rows():
    buffer = make_buffer(ROWS[:600].split(50), batch_size=200)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(
        buffer.as_dataset(num_batches=2), batch_size=None, collate_fn=tensordict_collate, **options
    )
    assert all((batch["wind"] > 0).all() for batch in loader)
    for rows in ROWS[600:].split(50):
        buffer.extend(rows)
    assert all((batch["wind"] < 0).float().mean() > 0.85 for batch in loader)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_rows_in_a_storage_that_reports_the_cpu():
    batch = make_buffer(storage=TensorStorage(ROWS.apply(lambda column: column.cuda()))).sample()
    assert batch["omega"].is_cuda


def test_indices_use_the_device_of_the_rows():
    from omegabuffer.torchrl.storage_view import StorageView

    storage = TensorStorage(ROWS.apply(lambda column: column.to("meta")))
    assert storage.device.type == "cpu"
    assert StorageView(storage).to_index(torch.arange(3).numpy()).is_meta
