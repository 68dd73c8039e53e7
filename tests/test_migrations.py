import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, SliceSampler

from omegabuffer import Reweighter, TimeWeightedReplayBuffer, Transitions
from omegabuffer.estimators import PaperEstimator
from omegabuffer.migrations import load_pickle
from synthetic import get_weight_fraction, make_buffer, make_reversal_episodes

SAVED_DIRECTORY = Path(__file__).parent / "saved"
ROWS = torch.cat(make_reversal_episodes(8))


def assert_resumes_mid_episode(buffer):
    assert buffer[:]["episode"].tolist() == (torch.arange(390) // 25).tolist()
    buffer.extend(ROWS[390:])
    assert buffer[399]["episode"] == 15


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_checkpoint_directory_of_each_version_loads(version):
    buffer = make_buffer(storage=LazyTensorStorage(400))
    buffer.loads(SAVED_DIRECTORY / version)
    assert get_weight_fraction(buffer, lambda t: t >= 8) > 0.9
    assert_resumes_mid_episode(buffer)


def test_version_1_pickle_keeps_paper_classifier_optimizer_and_sampler():
    saved = load_pickle(SAVED_DIRECTORY / "version_1_paper.pickle")
    buffer = saved["buffer"]
    assert type(buffer) is TimeWeightedReplayBuffer
    assert buffer.estimator is saved["estimator"]
    assert buffer.estimator.hidden == (8,)
    # The last episode was unfinished, and is now the newest period.
    assert torch.allclose(buffer.omega()[:375], saved["omega"][:375], atol=1e-6)
    assert saved["omega"].min() < 0.9
    assert buffer.estimator.state_dict()["g"]["optimiser"]["state"][0]["step"] == saved["updates"]
    assert type(buffer.sampler) is SliceSampler
    assert torch.equal(*buffer.sample(8)["episode"].view(2, 4).T[[0, -1]])
    assert_resumes_mid_episode(pickle.loads(pickle.dumps(buffer)))


def test_paper_classifier_is_refitted_if_version_1_omitted_an_observation():
    buffer = TimeWeightedReplayBuffer(storage=LazyTensorStorage(100), estimator=PaperEstimator(hidden=(4,)))
    buffer.load_state_dict(torch.load(SAVED_DIRECTORY / "version_1_compact_paper.pt"))
    assert buffer[:]["episode"].tolist() == (torch.arange(100) // 25).tolist()
    assert buffer[:]["joints"].shape == (100, 3)
    assert buffer.estimator.state_dict()["shape"] == [5, 0]
    assert buffer.omega().max() == 1


def test_load_pickle_reads_current_pickles(tmp_path):
    buffer = make_buffer([ROWS])
    # A storage's unused slots hold whatever was in memory, even the name of version 1's module.
    (tmp_path / "buffer.pickle").write_bytes(pickle.dumps([buffer, b"omegabuffer.buffer"]))
    assert torch.equal(load_pickle(tmp_path / "buffer.pickle")[0].omega(), buffer.omega())


def get_current_wind_fraction(buffer):
    return float(buffer.omega()[buffer[:]["wind"] < 0].sum() / len(buffer))


@pytest.mark.parametrize("name", ["buffer", "buffer_state.pt", "buffer.pickle"])
def test_version_1_buffer_files_load(shared, name):
    path, buffer = shared / "saved_v1" / name, make_buffer(storage=LazyTensorStorage(2500))
    if name == "buffer":
        buffer.loads(path)
    elif name == "buffer.pickle":
        buffer = load_pickle(path)
    else:
        buffer.load_state_dict(torch.load(path))
    expected = torch.load(shared / "saved_v1" / "rows.pt")
    for key in ("observation", "action", "episode"):
        assert torch.equal(buffer[:][key], expected[key])
    assert get_current_wind_fraction(buffer) > 0.9
    buffer.extend(buffer[:50].exclude("episode").clone())
    assert buffer[2049]["episode"] == 40


def test_version_1_timestamps_are_removed_from_the_episode_key(shared):
    buffer = make_buffer(storage=LazyTensorStorage(2500), time_key="clock")
    buffer.loads(shared / "saved_v1" / "buffer_with_clock")
    assert buffer[:]["episode"].tolist() == (torch.arange(2000) // 50).tolist()
    assert buffer[:]["clock"].tolist() == (1000 + torch.arange(2000) // 100).tolist()
    assert get_current_wind_fraction(buffer) > 0.9


def test_version_1_paper_buffer_keeps_its_classifier(shared):
    buffer = make_buffer(storage=LazyTensorStorage(600), preset="paper")
    buffer.loads(shared / "saved_v1" / "buffer_paper")
    saved = torch.load(shared / "saved_v1" / "buffer_paper" / "omegabuffer.pt")["weighting"]["estimator"]
    torch.testing.assert_close(buffer.estimator.state_dict()["g"]["network"], saved["g"]["network"])
    assert math.isclose(buffer.omega().max(), 1)


@pytest.fixture
def version_2_rows(shared):
    return TensorDict(torch.load(shared / "saved_v2" / "rows.pt"), [2000])


@pytest.mark.parametrize("name", ["buffer", "buffer_state.pt", "buffer.pickle"])
def test_version_2_buffer_files_load(shared, version_2_rows, name, tmp_path):
    path, buffer = shared / "saved_v2" / name, make_buffer(storage=LazyTensorStorage(2500))
    if name == "buffer":
        buffer.loads(shutil.copytree(path, tmp_path / name))
    elif name == "buffer.pickle":
        buffer = pickle.loads(path.read_bytes())
        assert buffer.estimator.tolerance == 0.1
    else:
        buffer.load_state_dict(torch.load(path))
    assert set(buffer[:].keys(True, True)) == set(version_2_rows.keys(True, True))
    assert (buffer[:] == version_2_rows).all()
    assert buffer.diagnostics()["changes"] == [25]
    assert buffer.omega()[1250:].sum() > 0.9 * 2000
    buffer.extend(version_2_rows[-50:].exclude("episode", "index"))
    assert buffer[2049]["episode"] == 40
    assert (buffer.sample()["info", "wind"] < 0).float().mean() > 0.9


def test_version_2_reweighter_state_loads(shared, version_2_rows):
    keys = "observation", "action", ("next", "reward"), ("next", "observation")
    reweighter = Reweighter(2000, lambda slots: Transitions(*(version_2_rows[key][slots] for key in keys)))
    reweighter.load_state_dict(torch.load(shared / "saved_v2" / "reweighter.pt"))
    assert len(reweighter) == 2000
    assert reweighter.diagnostics()["changes"] == [25]
    assert (reweighter.sample(200) >= 1250).mean() > 0.9


def test_version_2_sb3_pickle_loads(shared, version_2_rows):
    buffer = pickle.loads((shared / "saved_v2" / "sb3_buffer.pkl").read_bytes())
    assert buffer.size() == 2000
    assert np.array_equal(buffer.observations[:2000, 0], version_2_rows["observation"])
    assert np.array_equal(buffer.actions[:2000, 0], version_2_rows["action"])
    assert buffer.diagnostics()["changes"] == [25]
    assert buffer.omega()[1250:].sum() > 0.9 * 2000
    for row in version_2_rows[-50:].numpy()["observation"]:
        buffer.add(row, row, row, np.zeros(1), np.zeros(1), [{}])
    assert buffer.diagnostics()["times"][-1] == 40
    assert buffer.sample(8).observations.shape == (8, 2)
