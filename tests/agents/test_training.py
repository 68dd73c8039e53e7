"""End-to-end runs: learning, output files, interruption and resuming."""

import csv
import itertools
import json
import runpy
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from omegabuffer.agents.demo import demo
from omegabuffer.agents.sac import SAC
from omegabuffer.agents.settings import REPLAYS, Settings
from omegabuffer.agents.trainer import Trainer
from omegabuffer.agents.training import train
from omegabuffer.cli import main

TINY = {"env": "rotate", "steps": 200, "hidden": 16, "batch_size": 16, "random_episodes": 2, "capacity": 5000}


def make_tiny_settings(out, **overrides):
    return Settings(**TINY | {"out": out, "plot": False, "progress": False, "replay": "uniform"} | overrides)


def read_episodes(directory):
    with (directory / "episodes.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_sac_learns_point_mass(tmp_path):
    settings = Settings(env="rotate", drift_speed=0, replay="uniform", steps=1500, out=tmp_path, plot=False)
    returns = [episode["return"] for episode in train(settings)]
    assert np.mean(returns[:10]) < -12
    assert np.mean(returns[-20:]) > -4


@pytest.mark.parametrize(
    ("context", "replay"),
    [(None, name) for name in REPLAYS] + [("predictive", "omega"), ("paper", "uniform")],
)
def test_resumed_run_equals_uninterrupted_run(tmp_path, context, replay):
    agent = "sac-context" if context else "sac"
    settings = make_tiny_settings(
        tmp_path / "uninterrupted", agent=agent, context=context, replay=replay, capacity=160, window=40
    )
    uninterrupted = train(replace(settings, checkpoint_seconds=0))
    assert not (settings.out / "checkpoint.pt").exists()
    settings = replace(settings, out=tmp_path / "interrupted", checkpoint_seconds=60)
    with pytest.MonkeyPatch.context() as patch:
        train_episode = Trainer.train_episode

        def interrupt_fifth_episode(trainer, earlier):
            if len(earlier) == 4:
                signal.raise_signal(signal.SIGINT)
            return train_episode(trainer, earlier)

        patch.setattr(Trainer, "train_episode", interrupt_fifth_episode)
        with pytest.raises(KeyboardInterrupt):
            train(settings)
    assert [row["step"] for row in read_episodes(settings.out)] == ["25", "50", "75", "100", "125"]
    assert train(settings) == uninterrupted


KILLED_IN_A_SAVE = """
import os, signal, sys, torch
from omegabuffer.agents.sac import SAC
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.training import train

save = torch.save
def kill_during_write(state, file):
    save(state, file)
    if len(state.get("episodes", ())) == 5:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = kill_during_write
train(Settings(**{settings}, replay="omega", out=sys.argv[1], checkpoint_seconds=1e-9))
"""


def test_run_killed_during_save_resumes_from_previous_checkpoint(tmp_path):
    out, script = tmp_path / "killed", KILLED_IN_A_SAVE.format(settings=TINY)
    assert subprocess.run([sys.executable, "-c", script, out], cwd=tmp_path).returncode == -signal.SIGKILL
    assert len(torch.load(out / "checkpoint.pt", weights_only=True)["episodes"]) == 4
    assert train(make_tiny_settings(out, replay="omega")) == train(
        make_tiny_settings(tmp_path / "uninterrupted", replay="omega")
    )
    assert not list(out.glob("*.partial"))


def test_resume_extends_steps_and_rejects_changed_settings(tmp_path):
    first = train(make_tiny_settings(tmp_path, steps=100))
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="seed was 0, now 1"):
        train(make_tiny_settings(tmp_path, seed=1))
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert train(make_tiny_settings(tmp_path, steps=50)) == first
    longer = train(make_tiny_settings(tmp_path))
    assert len(longer) == 8
    assert longer[:4] == first


def test_shorter_run_does_not_overwrite_results_without_checkpoint(tmp_path):
    train(make_tiny_settings(tmp_path, checkpoint_seconds=0))
    with pytest.raises(ValueError, match="no checkpoint"):
        train(make_tiny_settings(tmp_path, steps=50))
    assert len(read_episodes(tmp_path)) == 8


def test_corrupt_and_newer_checkpoints_are_rejected(tmp_path):
    train(make_tiny_settings(tmp_path, steps=25, capacity=1_000_000))
    path = tmp_path / "checkpoint.pt"
    assert path.stat().st_size < 100_000, "unfilled rows are not saved"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="damaged"):
        train(make_tiny_settings(tmp_path, capacity=1_000_000))
    torch.save({"version": 99}, path)
    with pytest.raises(ValueError, match="format 99"):
        train(make_tiny_settings(tmp_path, capacity=1_000_000))


@pytest.mark.parametrize(("eager", "expected_count"), [(False, 3), (True, 50)])
def test_eager_setting_runs_python_code_on_every_update(tmp_path, eager, expected_count):
    counter = itertools.count()

    class CountingSAC(SAC):
        def losses(self, batch):
            next(counter)
            return super().losses(batch)

    settings = make_tiny_settings(tmp_path, steps=100, eager=eager)
    train(settings, agent=lambda *sizes_and_seed: CountingSAC(*sizes_and_seed[:2], hidden=8))
    assert next(counter) == expected_count


def test_evaluation_does_not_affect_training(tmp_path):
    baseline = train(make_tiny_settings(tmp_path / "plain"))
    evaluated = train(make_tiny_settings(tmp_path / "evaluated", eval_episodes=2, eval_every=4))
    assert [row["return"] for row in evaluated] == [row["return"] for row in baseline]
    assert [row["episode"] for row in read_episodes(tmp_path / "evaluated") if row["eval_return"]] == [
        "3",
        "7",
    ]


def test_long_episodes_are_written_in_chunks_and_truncation_is_not_termination():
    trainer = Trainer(make_tiny_settings(None, env="Pendulum-v1", random_episodes=0).filled())
    trainer.train_episode([trainer.train_episode([])])
    stored = trainer.replay.buffer[:]
    assert stored["run_step"].tolist() == list(range(400))
    assert stored["next", "done"].nonzero()[:, 0].tolist() == [199, 399]
    assert not stored["next", "terminated"].any()


def test_train_command_writes_all_files(tmp_path, capsys):
    threads = torch.get_num_threads()
    options = "--env switch --steps 300 --threads 2 --video --tensorboard"
    assert main(["train", *options.split(), "--out", str(tmp_path)]) == 0
    assert str(tmp_path) in capsys.readouterr().out
    assert torch.get_num_threads() == threads
    assert list(read_episodes(tmp_path)[0]) == [
        "episode",
        "step",
        "return",
        "effective_rows",
        "drift_evidence",
    ]
    assert (
        json.loads((tmp_path / "settings.json").read_text()).items()
        >= {"env": "switch", "hidden": 64}.items()
    )
    buffer = json.loads((tmp_path / "buffer.json").read_text())
    assert np.shape(buffer["resemblance"]) == (len(buffer["resemblance_times"]),) * 2
    with Image.open(tmp_path / "curve.png") as curve, Image.open(tmp_path / "episode.gif") as video:
        assert curve.format == "PNG"
        assert video.n_frames > 10

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("return")][-1] == 300


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--steps 0", "steps must be"),
        ("--gamma 2", "at most 1"),
        ("--drift-speed nan", "drift_speed must be"),
        ("--env rotat", "rotat"),
        ("--env CartPole-v1", "continuous"),
        ("--env Pendulum-v1 --replay oracle", "drifting environment"),
        ("--env rotate --device gpu", "device 'gpu'"),
        ("--env rotate --capacity 10", "capacity"),
        ("--env rotate --replay uniform --learning-rate 1e30 --steps 500", "NaN"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_invalid_options_print_one_line_and_write_no_files(tmp_path, capsys, options, cause):
    assert main(["train", *options.split(), "--no-progress", "--out", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["dclaw_sac", "windvel_sac_context"])
def test_examples_run(tmp_path, monkeypatch, name):
    options = "--size small --steps 100 --seed 0 --random-episodes 1 --batch-size 16"
    monkeypatch.setattr(sys, "argv", [name, *options.split(), "--out", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    assert int(read_episodes(tmp_path)[-1]["step"]) >= 100
    assert (tmp_path / "curve.png").exists()
    assert main(["train", "--steps", "200", "--no-plot", "--out", str(tmp_path)]) == 0
    assert int(read_episodes(tmp_path)[-1]["step"]) == 200


def test_demo_writes_plot_and_prints_its_path(tmp_path, capsys):
    directories = demo(tmp_path, seeds=2, steps=300)
    assert [len(read_episodes(directory)) for directory in directories] == [3] * 4
    assert str(tmp_path / "demo.png") in capsys.readouterr().out
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
