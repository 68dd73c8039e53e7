"""Loading, evaluating and exporting a trained policy, and initialising a run from it."""

import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

from omegabuffer.agents import load_policy
from omegabuffer.agents.evaluation import evaluate
from omegabuffer.agents.replay import get_saved_rows
from omegabuffer.agents.run_log import open_run
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.trainer import Trainer
from omegabuffer.agents.training import train
from omegabuffer.cli import main
from omegabuffer.runs.directory import read_tensors

TINY = {
    "steps": 100,
    "hidden": 16,
    "batch_size": 16,
    "random_episodes": 1,
    "replay": "uniform",
    "plot": False,
}


def train_tiny_run(out, context=None, **overrides):
    agent = "sac-context" if context else "sac"
    train(Settings(out=out, agent=agent, context=context, capacity=1000, **TINY | overrides))
    return out


def run_episode(policy, env, **reset):
    policy.reset()
    # A stale reward from the previous episode must not affect the first action.
    observation, reward, total, done = env.reset(**reset)[0], 9.0, 0.0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(policy(observation, reward=reward))
        total, done = total + reward, terminated or truncated
    return total


@pytest.mark.parametrize("context", [None, "predictive", "paper"])
@pytest.mark.parametrize(("name", "env_id"), [("Pendulum-v1",) * 2, ("windvel", "omegabuffer/WindVel-v0")])
def test_policy_on_original_env_matches_agent_on_scaled_env(tmp_path, name, env_id, context):
    """The pendulum's actions reach 2, and WindVel's observations are scaled."""
    steps = {"episode_steps": 50} if name == env_id else {}
    settings = Settings.from_run(train_tiny_run(tmp_path, context, env=name, reward_scale=0.3, **steps))
    trainer = Trainer(settings)
    with open_run(settings, trainer.agent, trainer.replay, trainer.units):
        trainer.collector.reset(1, 50, seed=0)
        expected = sum(step.reward for step in trainer.collector.collect_steps(trainer.agent, explore=False))
    policy, env = load_policy(tmp_path), gym.make(env_id, max_episode_steps=50)
    for _ in range(2):
        assert run_episode(policy, env, seed=0, options={"episode": 1}) == pytest.approx(expected, rel=1e-3)
    assert evaluate(tmp_path, 1) == pytest.approx([expected], rel=1e-3)


WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["omegabuffer"] = None
plain, context = (torch.export.load(path).module() for path in sys.argv[1:])
observation, history = torch.tensor([0.5, -0.5]), torch.zeros(15, 5)
for reward in (0.0, -1.0):
    action, history = context(observation, torch.tensor(reward), history)
print([plain(observation).tolist(), action.tolist()])
"""


def test_exported_policy_runs_without_package(tmp_path):
    expected = []
    for context in (None, "predictive"):
        policy = load_policy(
            train_tiny_run(tmp_path / str(context), context, env="rotate", checkpoint_seconds=0)
        )
        policy.export(tmp_path / f"{context}.pt2")
        expected.append([policy([0.5, -0.5], reward) for reward in (0, -1)][-1])
    assert policy.state_dict()["actor.mlp.0.weight"].shape[0] == 16
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, "None.pt2", "predictive.pt2"]
    stdout = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    np.testing.assert_allclose(json.loads(stdout), expected, atol=1e-6)


def test_invalid_inputs_raise_descriptive_errors(tmp_path):
    with pytest.raises(ValueError, match="missing"):
        load_policy(tmp_path)
    policy = load_policy(train_tiny_run(tmp_path, env="rotate"))
    with pytest.raises(ValueError, match="2 elements, got 3"):
        policy([1, 2, 3])
    with pytest.raises(ValueError, match="NaN"):
        policy([1, np.nan])
    with pytest.raises(ValueError, match="has 2 observations and 2 actions"):
        evaluate(tmp_path, env="Pendulum-v1")


def test_eval_command_prints_return_and_records_video(tmp_path, capsys):
    train_tiny_run(tmp_path, env="switch")
    assert main(["eval", str(tmp_path), "--episodes", "3", "--video"]) == 0
    assert f"3 episodes: {np.mean(evaluate(tmp_path, 3)):.2f} ±" in capsys.readouterr().out
    with Image.open(tmp_path / "episode.gif") as video:
        assert video.n_frames > 5


@pytest.mark.parametrize("replay", ["omega", "oracle"])
def test_init_loads_agent_and_rows(tmp_path, replay):
    source, out = (
        train_tiny_run(tmp_path / "simulated", "predictive", env="rotate", steps=125),
        tmp_path / "real",
    )
    before = (source / "checkpoint.pt").read_bytes()
    options = f"--replay {replay} --fault-step 0 --fault-reward all --steps 25 --learning-rate 1e-9"
    assert main(["train", "--init", str(source), "--out", str(out), *options.split()]) == 0
    assert (source / "checkpoint.pt").read_bytes() == before
    torch.testing.assert_close(load_policy(out).state_dict(), load_policy(source).state_dict())

    old, new = (read_tensors(directory / "checkpoint.pt") for directory in (source, out))
    assert new["agent"]["_extra_state"]["optimiser"]["log_alpha"]["step"] == 100 + 25
    rows = get_saved_rows(new["replay"])
    assert rows["run_step"].tolist() == list(range(-125, 25))
    assert (rows[:125].exclude("run_step") == get_saved_rows(old["replay"]).exclude("run_step")).all()
    assert [row["return"] > 0 for row in new["episodes"]] == [True]

    source.rename(tmp_path / "moved")
    assert len(train(Settings(out=out, steps=50))) == 2


def test_init_keeps_observation_scale_and_rejects_incompatible_settings(tmp_path):
    source = train_tiny_run(tmp_path / "windvel", env="windvel")
    train(Settings(init=source, env="HalfCheetah-v5", episode_steps=10, steps=10, out=tmp_path / "cheetah"))
    assert load_policy(tmp_path / "cheetah").units.observation_scale[-1] == pytest.approx(0.15)
    with pytest.raises(ValueError, match="requires hidden=16, got 32"):
        train(Settings(init=source, hidden=32, out=tmp_path / "wider"))
    with pytest.raises(ValueError, match="17 observations"):
        train(Settings(init=source, env="rotate", out=tmp_path / "other"))
