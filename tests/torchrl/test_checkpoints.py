import copy
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tensordict import NonTensorData, TensorDict
from torchrl.data import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)

import omegabuffer.estimators
from omegabuffer.estimators import SupervisedEstimator
from synthetic import get_weight_fraction, make_buffer, make_episodes, make_reversal_episodes

ROWS = torch.cat(make_reversal_episodes(8))


def round_trip(method, buffer, destination, directory):
    if method == "pickle":
        return pickle.loads(pickle.dumps(buffer))
    if method == "deepcopy":
        return copy.deepcopy(buffer)
    if method == "dumps":
        buffer.dumps(directory)
        destination.loads(directory)
    else:
        torch.save(buffer.state_dict(), file := io.BytesIO())
        destination.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return destination


@pytest.mark.parametrize("method", ["dumps", "state_dict", "pickle", "deepcopy"])
@pytest.mark.parametrize(("row_count", "preset"), [(0, "default"), (260, "default"), (260, "paper")])
def test_restored_buffer_continues_identically(method, row_count, preset, tmp_path):
    def build_buffer(writes=()):
        return make_buffer(writes, storage=LazyTensorStorage(350), preset=preset)

    buffer = build_buffer(ROWS[:row_count].split(10) if row_count else ())
    restored = round_trip(method, buffer, build_buffer(), tmp_path)
    for target in (buffer, restored):
        for rows in ROWS[row_count:].split(10):
            target.extend(rows)
    assert (buffer[:] == restored[:]).all()
    assert buffer[:]["episode"].max() == 15
    assert torch.equal(buffer.omega(), restored.omega())
    assert (buffer.sample() == restored.sample()).all()


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("dumps", lambda: {"storage": LazyMemmapStorage(400)}),
        ("dumps", lambda: {"storage": LazyTensorStorage(400), "prefetch": 2}),
        ("deepcopy", lambda: {"storage": CompressedListStorage(400)}),
        ("dumps", lambda: {"storage": LazyTensorStorage(400), "sampler": PrioritizedSampler(400, 0.6, 0.4)}),
        (
            "deepcopy",
            lambda: {"storage": LazyTensorStorage(400), "sampler": PrioritizedSampler(400, 0.6, 0.4)},
        ),
        ("pickle", lambda: {"storage": LazyTensorStorage(400), "sampler": PrioritizedSampler(400, 0.6, 0.4)}),
        ("state_dict", lambda: {"storage": ListStorage(400)}),
    ],
)
def test_other_storages_and_samplers_round_trip(method, options, tmp_path):
    buffer = make_buffer([ROWS[:100]], **options())
    buffer.sample()
    restored = round_trip(method, buffer, make_buffer([ROWS[:30]], **options()), tmp_path)
    assert torch.equal(buffer.omega(), restored.omega())
    assert "omega" in restored.sample()
    restored.extend(ROWS[100:110])
    assert restored[105]["episode"] == 4


@pytest.mark.parametrize("method", ["dumps", "state_dict"])
@pytest.mark.parametrize("is_prefilled", [False, True])
@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_stock_checkpoint_gets_episode_ids(method, is_prefilled, storage, tmp_path):
    stock = TensorDictReplayBuffer(storage=storage(500), batch_size=64)
    for rows in make_reversal_episodes():
        stock.extend(rows)
    buffer = round_trip(
        method,
        stock,
        make_buffer(make_episodes([0, 0]) if is_prefilled else (), storage=storage(500)),
        tmp_path,
    )
    assert buffer[:]["episode"].tolist() == (torch.arange(500) // 25).roll(100).tolist()
    assert get_weight_fraction(buffer, lambda t: t >= 8) > 0.9


def assert_rejected(directory, message, **options):
    buffer = make_buffer([ROWS[:60]], **options)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        buffer.loads(directory)
    reference = make_buffer([ROWS[:60]], **options)
    assert (buffer[:] == reference[:]).all()
    assert (buffer.sample() == reference.sample()).all()


@pytest.mark.parametrize("name", ["omegabuffer.pt", "storage/action.memmap", "buffer_metadata.json"])
def test_truncated_checkpoint_is_rejected(name, tmp_path):
    make_buffer([ROWS[:100]]).dumps(tmp_path)
    file = tmp_path / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert_rejected(tmp_path, "cut off.*earlier checkpoint")


def test_truncated_stock_checkpoint_is_rejected(tmp_path):
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(10_000))
    stock.extend(ROWS.clone())
    stock.dumps(tmp_path)
    (tmp_path / "storage/action.memmap").write_bytes(b"short")
    assert_rejected(tmp_path, "cut off")


def test_failed_save_preserves_the_previous_checkpoint(tmp_path, monkeypatch):
    buffer = make_buffer([ROWS[:100]])
    buffer.dumps(tmp_path)
    buffer.extend(ROWS[100:])
    monkeypatch.setattr(buffer.writer, "dumps", lambda path: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        buffer.dumps(tmp_path)
    restored = make_buffer()
    restored.loads(tmp_path)
    assert len(restored) == 100


def test_newer_format_version_is_rejected(tmp_path):
    make_buffer([ROWS[:100]]).dumps(tmp_path)
    state = torch.load(tmp_path / "omegabuffer.pt")
    torch.save({**state, "version": 99}, tmp_path / "omegabuffer.pt")
    assert_rejected(tmp_path, "version 99.*Upgrade")


def test_mismatched_or_missing_checkpoint_is_rejected(tmp_path):
    make_buffer([ROWS[:100]], storage=LazyTensorStorage(200)).dumps(tmp_path)
    assert_rejected(tmp_path, "holds 200 rows")
    assert_rejected(tmp_path, "PredictiveEstimator.*preset", preset="paper")
    assert_rejected(tmp_path / "elsewhere", "no checkpoint")


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["prefetch.pkl", "omegabuffer.pt", "transform.t", "storage/other.pickle"])
def test_loads_executes_no_code(name, tmp_path):
    make_buffer([ROWS[:100]]).dumps(tmp_path)
    (tmp_path / name).write_bytes(pickle.dumps(TouchOnUnpickle(tmp_path / "ran"), protocol=2))
    if name == "prefetch.pkl":
        make_buffer().loads(tmp_path)
    else:
        assert_rejected(tmp_path, "damaged|could run code")
    assert not (tmp_path / "ran").exists()


def test_cuda_checkpoint_loads_on_a_cpu(tmp_path, monkeypatch):
    buffer = make_buffer([ROWS])
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        buffer.dumps(tmp_path)
    restored = make_buffer()
    restored.loads(tmp_path)
    assert torch.equal(restored.omega(), buffer.omega())
    restored.load_state_dict({**buffer.state_dict(), "_rng": (torch.zeros(16, dtype=torch.uint8), "cuda:0")})
    assert len(restored) == 400


def test_loads_completes_an_interrupted_save(tmp_path):
    make_buffer([ROWS[:100]]).dumps(tmp_path)
    make_buffer([ROWS]).dumps(tmp_path / ".saved")
    (tmp_path / ".saved/omegabuffer.pt").replace(tmp_path / "omegabuffer.pt")
    restored = make_buffer()
    restored.loads(tmp_path)
    assert len(restored) == 400


def test_memmap_storage_saves_in_place(tmp_path):
    def build_buffer(writes=()):
        return make_buffer(
            writes, storage=LazyMemmapStorage(400, scratch_dir=tmp_path / "storage", existsok=True)
        )

    buffer = build_buffer([ROWS[:100]])
    restored = round_trip("dumps", buffer, build_buffer(), tmp_path)
    assert (restored[:] == buffer[:]).all()
    assert len(restored) == 100


def test_dumps_preserves_unrelated_files(tmp_path):
    user_files = [
        tmp_path / name for name in ("storage/results.pkl", "storage/next/a.json", "writer/log", ".saved/x")
    ]
    for file in user_files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("kept")
    make_buffer([ROWS.copy().set("extra", torch.zeros(400))]).dumps(tmp_path)
    (tmp_path / "storage/action.memmap").chmod(0o600)
    make_buffer([ROWS[:100]], generator=None).dumps(tmp_path)
    assert [file.read_text() for file in user_files] == ["kept"] * 4
    assert not (tmp_path / "storage/extra.memmap").exists()
    assert not (tmp_path / "rng_state").exists()
    assert (tmp_path / "storage/action.memmap").stat().st_mode & 0o777 == 0o600
    restored = make_buffer()
    restored.loads(tmp_path)
    assert len(restored) == 100


@pytest.mark.parametrize("name", ["storage", "writer/metadata.json"])
def test_conflicting_file_aborts_the_save(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("kept")
    with pytest.raises(FileExistsError, match=name):
        make_buffer([ROWS[:100]]).dumps(tmp_path)
    assert (tmp_path / name).read_text() == "kept"


@pytest.mark.parametrize("scratch", [".", "storage", "storage/live", "link/storage"])
def test_live_memmap_survives_a_save_in_its_parent_directory(scratch, tmp_path):
    directory = tmp_path / "checkpoint"
    directory.mkdir()
    (directory / "link").symlink_to(directory)
    buffer = make_buffer(
        [ROWS[:100]], storage=LazyMemmapStorage(400, scratch_dir=directory / scratch, existsok=True)
    )
    for rows in ROWS[100:].split(150):
        buffer.dumps(directory)
        buffer.extend(rows)
    assert torch.equal(TensorDict.load_memmap(directory / scratch)["action"], ROWS["action"])
    restored = make_buffer(storage=LazyTensorStorage(400))
    restored.loads(directory)
    assert torch.equal(restored[:]["action"], ROWS["action"][:250])


def test_live_memmap_of_another_buffer_aborts_the_save(tmp_path):
    live = make_buffer([ROWS], storage=LazyMemmapStorage(400, scratch_dir=tmp_path / "storage"))
    with pytest.raises(FileExistsError, match="storage"):
        make_buffer([ROWS[:100]]).dumps(tmp_path)
    assert torch.equal(TensorDict.load_memmap(tmp_path / "storage")["action"], live[:]["action"])


def test_concurrent_dumps_and_loads_never_mix_checkpoints(tmp_path):
    savers = [make_buffer([rows], storage=LazyTensorStorage(400)) for rows in (ROWS[:100], ROWS[100:])]
    savers[0].dumps(tmp_path)
    loader = make_buffer(storage=LazyTensorStorage(400))
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(saver.dumps, tmp_path) for _ in range(8) for saver in savers]
        for _ in range(8):
            loader.loads(tmp_path)
            saver = savers[len(loader) == 300]
            assert (loader[:] == saver[:]).all()
            assert torch.equal(loader.omega(), saver.omega())
    assert [save.result() for save in saves] == [None] * 16


def test_state_file_from_another_save_is_rejected(tmp_path):
    for name, rows in (("a", ROWS[:100]), ("b", ROWS[100:200])):
        make_buffer([rows]).dumps(tmp_path / name)
    (tmp_path / "a/omegabuffer.pt").replace(tmp_path / "b/omegabuffer.pt")
    assert_rejected(tmp_path / "b", "two different saves")


def test_stock_and_weighted_checkpoints_are_interchangeable(tmp_path):
    make_buffer([ROWS[:100]]).dumps(tmp_path)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(10_000))
    stock.loads(tmp_path)
    assert len(stock) == 100
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(10_000))
    stock.extend(ROWS.clone())
    stock.dumps(tmp_path)
    restored = make_buffer()
    restored.loads(tmp_path)
    assert restored[:]["episode"].tolist() == (torch.arange(400) // 25).tolist()
    assert get_weight_fraction(restored, lambda t: t >= 8) > 0.85


@pytest.mark.parametrize("part", ["storage", "rng_state", "sampler"])
def test_symlinked_pickle_is_rejected(part, tmp_path):
    def options():
        return {"sampler": SamplerWithoutReplacement()}

    directory, outside = tmp_path / "checkpoint", tmp_path / "outside"
    make_buffer([ROWS[:100]], **options()).dumps(directory)
    TensorDict(note=NonTensorData(TouchOnUnpickle(tmp_path / "ran"))).memmap(outside)
    (directory / part / "note").symlink_to(outside / "note")
    metadata = json.loads((directory / part / "meta.json").read_text())
    metadata["note"] = json.loads((outside / "meta.json").read_text())["note"]
    (directory / part / "meta.json").write_text(json.dumps(metadata, indent=1))
    with pytest.raises(ValueError, match="could run code"):
        make_buffer(**options()).loads(directory)
    assert not (tmp_path / "ran").exists()


def test_compressed_storage_metadata_is_not_evaluated(tmp_path):
    def build_buffer(writes=()):
        return make_buffer(writes, storage=CompressedListStorage(30))

    build_buffer([TensorDict(observation=torch.randn(5, 2), reward=torch.randn(5, 1), batch_size=5)]).dumps(
        tmp_path
    )
    restored = build_buffer()
    restored.loads(tmp_path)
    assert len(restored) == 5
    file, code = tmp_path / "storage/metadata.json", f"open('{tmp_path}/ran', 'w') and torch.float32"
    file.write_text(file.read_text().replace("torch.float32", code, 1))
    with pytest.raises(ValueError, match="could run code"):
        build_buffer().loads(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_manifest_cannot_delete_files_outside_the_directory(tmp_path):
    directory, outside_file = tmp_path / "checkpoint", tmp_path / "victim"
    outside_file.write_text("kept")
    make_buffer([ROWS[:100]]).dumps(directory)
    state = torch.load(directory / "omegabuffer.pt")
    state["files"] |= {"../victim": 0, "storage/../../victim": 0, str(outside_file): 0}
    torch.save(state, directory / "omegabuffer.pt")
    make_buffer([ROWS[:100]]).dumps(directory)
    assert outside_file.exists()


@pytest.mark.parametrize("options", [{}, {"preset": "paper"}, {"estimator": SupervisedEstimator()}])
def test_pickle_references_only_public_classes(options):
    class_names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            class_names.update([name] if module.startswith("omegabuffer") else [])
            return super().find_class(module, name)

    buffer = make_buffer([ROWS], sampler=SliceSampler(slice_len=4), **options)
    restored = RecordingUnpickler(io.BytesIO(pickle.dumps(buffer))).load()
    assert class_names <= {"TimeWeightedReplayBuffer", *omegabuffer.estimators.__all__}
    assert b"omegabuffer.torchrl.storage_sync" not in pickle.dumps(buffer)
    assert torch.equal(restored.omega(), buffer.omega())
