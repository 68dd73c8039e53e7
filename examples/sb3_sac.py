"""Stable-Baselines3's SAC on a pendulum whose motor is reversed half-way. One argument switches ω on.

pip install ".[sb3]"
python examples/sb3_sac.py
python examples/sb3_sac.py --uniform
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.monitor import Monitor

from omegabuffer.agents.envs import FaultWrapper
from omegabuffer.report import write_report
from omegabuffer.sb3 import DiagnosticsCallback, TimeWeightedReplayBuffer


def train(steps: int, seed: int, uniform: bool, report: Path) -> list[float]:
    """Returns each episode's return."""
    env: Monitor = Monitor(FaultWrapper(gym.make("Pendulum-v1"), steps // 2, gains={0: -1}))
    if uniform:
        SAC("MlpPolicy", env, seed=seed, verbose=1).learn(steps)
    else:
        model = SAC("MlpPolicy", env, replay_buffer_class=TimeWeightedReplayBuffer, seed=seed, verbose=1)
        # The callback and the report are optional. They show the buffer's diagnostics.
        diagnostics = DiagnosticsCallback(every=200)
        model.learn(steps, callback=diagnostics)
        write_report(model.replay_buffer, report, log=diagnostics.log)
    return env.get_episode_rewards()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--uniform", action="store_true", help="use the stock buffer")
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--report", type=Path, default=Path("report.html"))
    returns = train(**vars(parser.parse_args()))
    print(f"mean return after the fault: {np.mean(returns[len(returns) // 2 :]):.0f}")
