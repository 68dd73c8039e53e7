"""The stock buffer against ω in Stable-Baselines3 and SBX, with the library's stock settings.

The hindsight task compares the two HER buffers. Its short episodes need other settings, which both share.

    pip install -e ".[benchmark]"
    python benchmarks/sb3.py                                  # every task
    python benchmarks/sb3.py --tasks dqn-cartpole --seeds 0-4
    python benchmarks/sb3.py --speed                          # a SAC step with each buffer, in turns

A fault comes at the first reset after half of the steps. Each run is scored twice, with each episode counting
by its steps: over the second quarter, when nothing has broken yet, and after the fault. Finished runs are
skipped, so the same command resumes.
"""

import argparse
import json
import time
from collections.abc import Callable
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from rl import parse_seed_range
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.monitor import Monitor

from omegabuffer.agents.envs import FaultWrapper
from omegabuffer.files import write_text
from omegabuffer.runs.statistics import (
    Curve,
    compute_confidence_interval,
    compute_paired_differences,
    compute_score,
)
from omegabuffer.sb3 import TimeWeightedHerReplayBuffer, TimeWeightedReplayBuffer

BUFFERS = {"stock": None, "omega": TimeWeightedReplayBuffer}
HER_BUFFERS = {"stock": HerReplayBuffer, "omega": TimeWeightedHerReplayBuffer}


def make_pendulum(fault_step: int) -> gym.Env:
    return FaultWrapper(gym.make("Pendulum-v1"), fault_step, gains={0: -1})


def make_cartpole(fault_step: int) -> gym.Env:
    """The discrete action is mapped to a motor command of -1 or 1, which the fault reverses."""
    motor = gym.spaces.Box(-1, 1, (1,))
    env: gym.Env = gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda push: int(push[0] > 0), motor)
    env = FaultWrapper(env, fault_step, gains={0: -1})
    return gym.wrappers.TransformAction(env, lambda side: np.array([2.0 * side - 1]), gym.spaces.Discrete(2))


def make_cheetah(fault_step: int) -> gym.Env:
    return FaultWrapper(gym.make("HalfCheetah-v5", max_episode_steps=200), fault_step, gains={0: -1, 3: -1})


class PointReachEnv(gym.Env):
    """A point in a square must reach a random goal. The reward is 0 within 0.2 of it, and -1 elsewhere."""

    def __init__(self) -> None:
        self.action_space = square = gym.spaces.Box(-1, 1, (2,))
        self.observation_space = gym.spaces.Dict(
            observation=square, achieved_goal=square, desired_goal=square
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._position, self._goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        return self._make_observation(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        displacement = 0.2 * action + self.np_random.normal(0, 0.01, 2)
        self._position = np.clip(self._position + displacement, -1, 1).astype(np.float32)
        reward = float(self.compute_reward(self._position, self._goal, {}))
        return self._make_observation(), reward, False, False, {}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.2).astype(np.float32)

    def _make_observation(self) -> dict[str, np.ndarray]:
        return {"observation": self._position, "achieved_goal": self._position, "desired_goal": self._goal}


def make_point_reach(fault_step: int) -> gym.Env:
    """Five discrete actions (stay, or move along one axis), whose directions the fault reverses."""
    moves = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)
    env = FaultWrapper(gym.wrappers.TimeLimit(PointReachEnv(), 25), fault_step, gains={0: -1, 1: -1})
    return gym.wrappers.TransformAction(env, moves.__getitem__, gym.spaces.Discrete(len(moves)))


HER_OPTIONS = {
    "buffer_size": 20_000,
    "learning_rate": 1e-3,
    "batch_size": 128,
    "gamma": 0.9,
    "train_freq": 2,
    "target_update_interval": 100,
    "exploration_final_eps": 0.1,
}


class Task(NamedTuple):
    library: str
    algorithm: str
    make_env: Callable[[int], gym.Env]
    steps: int
    is_hindsight: bool = False


TASKS = {
    "sac-pendulum": Task("stable_baselines3", "SAC", make_pendulum, 10_000),
    "dqn-cartpole": Task("stable_baselines3", "DQN", make_cartpole, 160_000),
    "sbx-cheetah": Task("sbx", "SAC", make_cheetah, 30_000),
    "her-reach": Task("stable_baselines3", "DQN", make_point_reach, 12_000, is_hindsight=True),
}


def load_or_train(task: Task, buffer: str, seed: int, file: Path) -> Curve:
    """Trains, unless the file already has the run's episodes."""
    if not file.exists():
        env: Monitor = Monitor(task.make_env(task.steps // 2))
        algorithm = getattr(import_module(task.library), task.algorithm)
        policy, options = "MlpPolicy", {"replay_buffer_class": BUFFERS[buffer]}
        if task.is_hindsight:
            policy, options = "MultiInputPolicy", {"replay_buffer_class": HER_BUFFERS[buffer], **HER_OPTIONS}
        algorithm(policy, env, seed=seed, **options).learn(task.steps)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(
            file, json.dumps([np.cumsum(env.get_episode_lengths()).tolist(), env.get_episode_rewards()])
        )
    return Curve(*map(np.array, json.loads(file.read_text())))


def compute_half_score(curve: Curve, end: int) -> float:
    """The mean return over the second half of the steps up to `end`."""
    return compute_score(Curve(*(values[curve.steps <= end] for values in curve)), end // 2)


def compare_buffers(name: str, buffers: list[str], seeds: range, out: Path) -> None:
    task = TASKS[name]
    curves = {
        (buffer, seed): load_or_train(task, buffer, seed, out / name / buffer / f"{seed}.json")
        for seed, buffer in product(seeds, buffers)
    }
    for label, end in (("intact", task.steps // 2), ("broken", task.steps)):
        scores = {
            buffer: {seed: compute_half_score(curves[buffer, seed], end) for seed in seeds}
            for buffer in buffers
        }
        columns: dict[str, Any] = {buffer: list(by_seed.values()) for buffer, by_seed in scores.items()}
        if len(scores) == len(BUFFERS):
            columns["omega less stock"] = compute_paired_differences(scores["omega"], scores["stock"])
        cells = (
            "{} {:.1f} ± {:.1f}".format(key, *compute_confidence_interval(values))
            for key, values in columns.items()
        )
        print(f"{name}, {label}:", "   ".join(cells), flush=True)


def benchmark_speed(rounds: int = 20, steps: int = 200) -> None:
    """Times whole SAC steps on Half-Cheetah, after 10,000 random ones."""
    options = {"learning_starts": 10_000, "seed": 0}
    models = {
        name: SAC("MlpPolicy", make_cheetah(11_000), replay_buffer_class=buffer_class, **options).learn(
            10_000 + steps
        )
        for name, buffer_class in BUFFERS.items()
    }
    durations = dict.fromkeys(models, 0.0)
    for _, (name, model) in product(range(rounds), models.items()):
        start = time.process_time()
        model.learn(steps, reset_num_timesteps=False)
        durations[name] += 1e3 * (time.process_time() - start) / rounds / steps
    stock, omega = durations["stock"], durations["omega"]
    print(f"stock {stock:.2f} ms   omega {omega:.2f} ms   ratio {omega / stock:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--buffers", nargs="+", choices=BUFFERS, default=list(BUFFERS))
    parser.add_argument("--seeds", type=parse_seed_range, default=range(5), help="one, or FIRST-LAST")
    parser.add_argument("--out", type=Path, default=Path("runs/sb3"))
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.speed:
        benchmark_speed()
        return
    for name in arguments.tasks:
        compare_buffers(name, arguments.buffers, arguments.seeds, arguments.out)


if __name__ == "__main__":
    main()
