"""Run directories: locking, write failures, resuming, and files from earlier releases."""

import json
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from omegabuffer.agents import load_policy
from omegabuffer.agents.agent import Batch
from omegabuffer.agents.replay import get_saved_rows
from omegabuffer.agents.run_log import open_run
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.trainer import Trainer
from omegabuffer.agents.training import train
from omegabuffer.cli import main
from omegabuffer.runs.directory import RunDirectory, read_settings, read_tensors

TINY = ["train", "--no-progress", "--no-plot", "--env", "switch", "--steps", "50", "--replay", "uniform"]
VERSION_1 = Path(__file__).parent / "saved"


def test_resume_requires_only_output_directory(tmp_path, capsys):
    assert main([*TINY, "--seed", "3", "--drift-speed", "2", "--out", str(tmp_path)]) == 0
    first = read_settings(tmp_path)
    assert main(["train", "--steps", "100", "--eval-episodes", "2", "--out", str(tmp_path)]) == 0
    assert read_settings(tmp_path) == first | {"steps": 100, "eval_episodes": 2, "progress": True}
    assert len(train(Settings(out=tmp_path))) == 4
    assert main(["train", "--seed", "0", "--out", str(tmp_path)]) == 1
    assert "seed was 3, now 0" in capsys.readouterr().err


def test_numpy_scalars_are_saved_as_json_numbers(tmp_path):
    train(Settings(env="switch", steps=25, seed=np.int64(1), gamma=np.float32(0.5), out=tmp_path, plot=False))
    assert read_settings(tmp_path).items() >= {"seed": 1, "gamma": 0.5}.items()


def test_default_directory_does_not_supply_omitted_settings(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*TINY, "--fault-step", "0", "--fault-reward", "all"]) == 0
    assert main(TINY) == 1
    assert "fault_step was 0, now None" in capsys.readouterr().err


def test_lock_rejects_concurrent_run(tmp_path):
    settings = Settings(env="switch", steps=25, replay="uniform", out=tmp_path, plot=False).filled()
    second_directory = RunDirectory(tmp_path, replace(settings, seed=1))
    with RunDirectory(tmp_path, settings).locked(), pytest.raises(ValueError, match="another run is writing"):
        train(settings)
    train(settings)
    with pytest.raises(ValueError, match="seed was 0, now 1"), second_directory.locked():
        pass


@pytest.mark.parametrize("max_file_size", [100, 3000, 100_000])
def test_write_failure_prints_one_line_and_preserves_files(tmp_path, capsys, max_file_size):
    assert main([*TINY, "--out", str(tmp_path)]) == 0
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))
    try:
        assert main([*TINY, "--out", str(tmp_path)]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (line,) = capsys.readouterr().err.splitlines()
    assert "File too large" in line
    assert str(tmp_path) in line
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("name", ["sac", "sac-context"])
def test_version_1_checkpoint_preserves_agent_and_optimiser(tmp_path, name, monkeypatch):
    """`expected.json` is what version 1 computed from these checkpoints, with one update without noise."""
    directory = shutil.copytree(VERSION_1 / name, tmp_path / name)
    expected = json.loads((VERSION_1 / "expected.json").read_text())[name]

    def compute_action():
        policy = load_policy(directory)
        return [policy([0.5, -0.5], reward) for reward in (0, -1)][-1]

    np.testing.assert_allclose(compute_action(), expected["action"], atol=1e-6)

    history = torch.linspace(-1, 1, 8 * 16 * 5).mul(37).sin().view(8, 16, 5)
    actions, reward, observation = history[:, -1].split([2, 1, 2], 1)
    outcome = {"observation": history[:, 0, :2], "reward": reward, "terminated": reward > 9}
    batch = TensorDict(
        {"observation": observation, "action": actions, "history": history, "next": outcome}, [8]
    )
    settings = Settings(agent=name, out=directory).filled()
    trainer = Trainer(settings)
    with open_run(settings, trainer.agent, trainer.replay, trainer.units), monkeypatch.context() as patch:
        patch.setattr(torch, "randn", lambda shape, **_: torch.zeros(shape))
        np.testing.assert_allclose(
            trainer.agent.update(Batch.from_tensordict(batch)), expected["td_error"], atol=1e-5
        )
    # The GRU's gates now have two biases, which both move.
    np.testing.assert_allclose(
        compute_action(), expected["action_after_update"], atol=1e-4 if settings.context else 1e-6
    )
    assert np.abs(compute_action() - expected["action"]).max() > 1e-3

    episodes = read_tensors(VERSION_1 / name / "checkpoint.pt")["episodes"]
    assert train(Settings(out=directory, steps=125))[:4] == episodes


@pytest.mark.parametrize("name", ["sac", "sac-context"])
def test_shared_version_1_runs_resume(tmp_path, shared, name):
    source = shared / "saved_v1" / f"run_{name}"
    for path in source.iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    assert main(["train", "--env", "switch", "--agent", name, "--steps", "2025", "--out", str(tmp_path)]) == 0
    old, new = (
        torch.load(directory / "checkpoint.pt", weights_only=True) for directory in (source, tmp_path)
    )
    assert new["episodes"][:-1] == old["episodes"]
    steps = new["agent"]["_extra_state"]["optimiser"]["log_alpha"]["step"]
    assert steps == old["agent"]["parameters"]["steps"] + 25


@pytest.mark.parametrize("name", ["sac", "sac-context"])
def test_shared_version_2_runs_load_and_resume(tmp_path, shared, name):
    source = shared / "saved_v2" / f"run_{name}"
    for path in source.iterdir():
        shutil.copyfile(path, tmp_path / path.name)
    old = read_tensors(source / "checkpoint.pt")
    policy = load_policy(tmp_path)
    weights = {key: value for key, value in policy.state_dict().items() if key.startswith("actor.")}
    torch.testing.assert_close(weights, {key: old["agent"][key] for key in weights}, atol=0, rtol=0)
    assert np.abs(policy([0.5, -0.5])).max() <= 1

    assert main(["train", "--steps", "2025", "--no-progress", "--out", str(tmp_path)]) == 0
    new = read_tensors(tmp_path / "checkpoint.pt")
    assert new["episodes"][:-1] == old["episodes"]
    assert (get_saved_rows(new["replay"])[:2000] == get_saved_rows(old["replay"])).all()
    old_steps, new_steps = (
        state["agent"]["_extra_state"]["optimiser"]["log_alpha"]["step"] for state in (old, new)
    )
    assert new_steps == old_steps + 25
