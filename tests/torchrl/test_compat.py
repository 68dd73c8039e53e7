"""Contract tests of the private TorchRL and tensordict names in `compat.py`, and a guard against others."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBufferEnsemble,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers import StreamingSliceSampler
from torchrl.objectives import LossModule

import omegabuffer
import omegabuffer.agents
import omegabuffer.supervised
from omegabuffer.torchrl import compat
from synthetic import make_episodes

ROWS = torch.cat(make_episodes([0, 0], steps=6))
ROWS["step_count"], ROWS["episode"] = torch.arange(12) % 6, torch.arange(12) // 6


def make_stock_buffer(size=10, **options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(size), **options)
    for rows in ROWS.split(6):
        buffer.extend(rows.clone())
    return buffer


class RecordingBuffer(compat.BufferBase):
    def _after_init(self):
        self.calls = ["init"]

    def _sample_batch(self, batch_size):
        self.calls.append(batch_size)
        return self._sample_stock_batch(batch_size)


def test_hooks_and_accessors(tmp_path):
    generator = torch.Generator()
    buffer = RecordingBuffer(storage=LazyTensorStorage(20), generator=generator, delayed_init=True)
    buffer._ensure_init()
    assert not buffer._has_plain_batches
    buffer._store_rows(ROWS.select("action"), False, True)
    assert buffer._has_plain_batches and buffer._active_transform is None
    buffer.append_transform(lambda rows: rows.select("action"), invert=True)
    assert list(compat.apply_inverse(buffer._active_transform, ROWS.copy()).keys()) == ["action"]
    assert not buffer._has_plain_batches
    with buffer._pause(buffer.sampler), buffer._thread_lock, buffer._process_lock:
        assert list(buffer._sample_without_info(3).keys()) == ["action", "index"]
    assert buffer.calls == ["init", 3]
    assert buffer._generator is generator is compat.get_generator(buffer.sampler)
    assert buffer._active_sampler is buffer.sampler is buffer.__getstate__()[compat.SAMPLER_ATTRIBUTE]
    assert ReplayBufferEnsemble(buffer).sampler[0] is buffer._active_sampler
    buffer.dumps(tmp_path)
    assert not list(tmp_path.rglob("*.pkl"))


@pytest.mark.parametrize("sampler", [None, lambda: PrioritizedSampler(10, 0.5, 1)])
def test_writes_leave_the_same_state_as_stock_writes(sampler):
    """Covers `_store_columns` and `_store_rows`, with wrap-around and with priorities in the rows."""
    weighted, stock = (
        buffer_class(storage=LazyTensorStorage(10), sampler=sampler)
        for buffer_class in (omegabuffer.TimeWeightedReplayBuffer, TensorDictReplayBuffer)
    )
    writes = [ROWS[:4], ROWS[4], ROWS[5:12], ROWS[:10], ROWS[3]]
    writes += [ROWS[:3].set("td_error", torch.full((3,), 9.0))] * bool(sampler)
    for rows in writes:
        indices = [(buffer.extend if rows.ndim else buffer.add)(rows.clone()) for buffer in (weighted, stock)]
        torch.testing.assert_close(*indices)
        assert (weighted[:].exclude("td_error") == stock[:].exclude("td_error")).all()
        assert weighted.writer.state_dict() == stock.writer.state_dict()
        for name in ("_last_cursor", "_last_cursor_index", "_mutation_revision"):
            torch.testing.assert_close(getattr(weighted.storage, name), getattr(stock.storage, name))
        if sampler:
            states = [compat.get_prioritized_state(buffer.sampler) for buffer in (weighted, stock)]
            assert torch.equal(states[0]["priorities"], states[1]["priorities"])


def test_state_dict_layout():
    state = make_stock_buffer(generator=torch.Generator()).state_dict()
    assert set(compat.STATE_PARTS) <= set(state)
    assert "action" in compat.get_saved_columns(state)
    assert state["_rng"][1] == "cpu"
    assert compat.drop_unavailable_generator(state) is state


def test_storage_and_writer_accessors():
    buffer = make_stock_buffer()
    storage, writer = buffer.storage, buffer.writer
    assert (
        compat.get_write_count(writer),
        compat.get_cursor(writer),
        compat.get_oldest_index(storage, writer),
    ) == (
        12,
        2,
        2,
    )
    compat.move_attachment(buffer, storage, storage)
    assert (
        compat.get_write_count(writer),
        compat.get_cursor(writer),
        compat.get_oldest_index(storage, writer),
    ) == (
        12,
        0,
        2,
    )
    compat.set_table(storage, compat.get_table(storage).copy().set("new", torch.arange(10)))
    assert storage.get(3)["new"] == 3
    assert compat.get_table(ListStorage(3)) is None


def test_gather_equals_indexing():
    table = ROWS.copy().set("agents", TensorDict(size=torch.rand(12, 3), batch_size=[12, 3]))
    index = torch.tensor([5, 0, 5])
    assert (compat.gather_rows(table, index) == table[index]).all()
    assert compat.gather_rows(table, index)["agents"].shape == (3, 3)
    compat.set_columns(table, {"a": torch.ones(12), ("b", "c"): torch.ones(12)})
    assert table[3]["a"] == table[3]["b", "c"] == 1


def test_priorities():
    buffer = make_stock_buffer(sampler=PrioritizedSampler(10, 0.5, 1, eps=0))
    buffer.update_priority(torch.arange(10), (1 + torch.arange(10.0)) ** 2)
    assert compat.get_priorities(buffer.sampler, torch.tensor([1, 4])).tolist() == [2, 5]
    assert compat.get_priority_sum_and_min(buffer.sampler, 10) == (55, 1)


def test_prioritized_state_round_trips_without_pickle(tmp_path):
    buffer = make_stock_buffer(sampler=PrioritizedSampler(10, 0.5, 1, eps=0))
    buffer.update_priority(torch.arange(10), (1 + torch.arange(10.0)) ** 2)
    torch.save(compat.get_prioritized_state(buffer.sampler), tmp_path / "state.pt")
    sampler = PrioritizedSampler(10, 0.5, 1, eps=0)
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    compat.load_prioritized_state(sampler, state, sampler.load_state_dict)
    assert compat.get_priority_sum_and_min(sampler, 10) == (55, 1)


def test_empty_calls_the_clear_hook():
    class CountingSampler(compat.StatelessHookSampler):
        clear_count = 0
        sample = state_dict = load_state_dict = dumps = loads = None

        def clear(self):
            self.clear_count += 1

    buffer = make_stock_buffer(sampler=CountingSampler())
    buffer.empty()
    assert buffer.sampler.clear_count == 1


def test_slice_sampler_accessors():
    buffer = make_stock_buffer(sampler=SliceSampler(num_slices=2))
    sampler, storage = buffer.sampler, buffer.storage
    assert compat.get_slice_shape(sampler, 6) == (3, 2)
    starts, lengths = compat.get_contiguous_trajectories(sampler, storage)
    assert sorted(zip(starts[:, 0].tolist(), lengths.tolist(), strict=True)) == [(2, 4), (6, 6)]
    index, info = compat.finalize_slices(sampler, storage, torch.tensor([[2], [3], [6], [7]]), 2, 2, None)
    assert index[0].tolist() == [2, 3, 6, 7]
    assert info["next", "truncated"].flatten().tolist() == [False, True, False, True]

    buffer = make_stock_buffer(sampler=SliceSampler(num_slices=2, fragmented=True))
    runs = compat.get_fragmented_trajectories(buffer.sampler, buffer.storage, 6)
    assert [part.tolist() for part in runs] == [[2, 3, 4, 5, 6, 7, 8, 9, 0, 1], [0, 4], [4, 6]]
    assert (
        compat.count_queued_slices(make_stock_buffer(12, sampler=StreamingSliceSampler(slice_len=3)).sampler)
        == 4
    )


def test_plain_mean_reduction():
    loss, terms, weights = LossModule(), torch.tensor([[1.0, 1], [3, 3]]), torch.tensor([0.1, 0.3])
    assert loss._reduce_loss(terms, reduction="mean", weights=weights) == pytest.approx(2.5)
    compat.PlainMean(loss).install()
    assert loss._reduce_loss(terms, reduction="mean", weights=weights) == pytest.approx(0.5)


LIBRARIES = ("torchrl", "tensordict")


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def is_library_module(name):
    return name.partition(".")[0] in LIBRARIES


def collect_library_names():
    """Returns the private attribute names of the library objects that the source handles."""
    buffer = make_stock_buffer(sampler=SliceSampler(slice_len=2))
    objects = buffer, buffer.storage, buffer.writer, buffer.sampler, PrioritizedSampler(4, 1, 1), ROWS
    names = {name for instance in (*objects, ListStorage(1), LossModule()) for name in dir(instance)}
    # A loss inherits from `nn.Module`, which is not part of either library.
    return set(filter(is_private, names)) - set(dir(torch.nn.Module()))


def find_private_uses(source, namespace, library_names):
    """Returns the private library names that `source` imports, accesses or overrides.

    `self.name` and `def name` count only in a class that inherits from a library class in `namespace`.
    """
    uses = set()

    def visit(node, inherited_names):
        if isinstance(node, ast.ClassDef):
            bases = [eval(ast.unparse(base), dict(namespace)) for base in node.bases]
            ancestors = [ancestor for base in bases for ancestor in getattr(base, "__mro__", ())]
            inherited = [ancestor for ancestor in ancestors if is_library_module(ancestor.__module__)]
            class_names = {name for ancestor in inherited for name in vars(ancestor)}
            uses.update(class_names & {getattr(child, "name", "") for child in node.body})
            inherited_names = class_names | library_names if inherited else set()
        elif isinstance(node, ast.ImportFrom) and is_library_module(node.module or ""):
            uses.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            uses.update(*(alias.name.split(".") for alias in node.names if is_library_module(alias.name)))
        elif isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "super()")
            uses.update({node.attr} & (inherited_names if is_own else library_names))
        elif isinstance(node, ast.Constant):
            uses.update({node.value} & inherited_names)
        for child in ast.iter_child_nodes(node):
            visit(child, inherited_names)

    visit(ast.parse(source), set())
    return set(filter(is_private, uses))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("buffer._storage", {"_storage"}),
        ("from torchrl._utils import logger", {"_utils"}),
        ("from tensordict.utils import _is_tensorclass", {"_is_tensorclass"}),
        ("class A(SliceSampler):\n def sample(self): return self._rng", {"_rng"}),
        ("class A(SliceSampler):\n def _empty(self): getattr(self, '_sum_tree')", {"_empty", "_sum_tree"}),
        ("class A:\n def _empty(self): return self._rng", set()),
    ],
)
def test_guard_detects_private_names(source, expected):
    assert find_private_uses(source, globals(), collect_library_names()) == expected


def test_only_compat_uses_private_library_names():
    packages, library_names = (
        (omegabuffer, omegabuffer.agents, omegabuffer.supervised),
        collect_library_names(),
    )
    names = {
        module.name
        for package in packages
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    } - {compat.__name__, "omegabuffer.__main__"}
    uses = {}
    for module in map(importlib.import_module, sorted(names)):
        source = Path(module.__file__).read_text(encoding="utf-8")
        uses[module.__name__] = find_private_uses(source, vars(module), library_names)
    assert len(uses) > 100
    assert {name: found for name, found in uses.items() if found} == {}
