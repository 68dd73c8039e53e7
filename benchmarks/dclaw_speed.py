"""Times the built-in D'Claw beside the published model, and compares how far each turns its valves.

    python benchmarks/dclaw_speed.py MODEL_DIR

MODEL_DIR contains the published models, valve0.xml to valve9.xml. Both run through `env.step` on the same
actions, interleaved by episode, and times are CPU time.
"""

import argparse
import itertools
import math
import time

import gymnasium as gym
import numpy as np

from omegabuffer.agents.envs import make


def build_gaits() -> list[np.ndarray]:
    """Returns open-loop action sequences in which the fingers close, sweep, open and return."""
    episodes = []
    for steps, (middle, tip), direction in itertools.product(
        (8, 10, 12), ((-0.5, 0.5), (-0.4, 0.3)), (1, -1)
    ):
        phases = math.tau * np.arange(40) / steps
        finger = np.c_[direction * np.sin(phases), middle + 0.4 * np.cos(phases), np.full(40, tip)]
        episodes.append(np.tile(finger, 3).astype(np.float32))
    return episodes


def time_episode(env: gym.Env, valve: int, actions: np.ndarray) -> tuple[float, float, float]:
    """Returns an episode's CPU seconds, its return, and the final valve angle."""
    start = time.process_time()
    env.reset(options={"episode": valve})
    total = sum(float(env.step(action)[1]) for action in actions)
    return time.process_time() - start, total, env.data.joint("valve_OBJRx").qpos.item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model_dir")
    parser.add_argument("--episodes", type=int, default=20, help="random episodes for each valve")
    arguments = parser.parse_args()
    all_valves = {"valves": range(10), "period": 1}
    published = {**all_valves, "model_dir": arguments.model_dir}
    envs = {
        "published": make("dclaw", **published),
        "built-in": make("dclaw", **all_valves),
        "built-in, physics_steps=40": make("dclaw", physics_steps=40, **all_valves),
        "published, physics_steps=80": make("dclaw", physics_steps=80, **published),
    }
    rng = np.random.default_rng(0)
    random_actions = [rng.uniform(-1, 1, (40, 9)).astype(np.float32) for _ in range(10 * arguments.episodes)]
    policies = {
        "random actions": [(index % 10, actions) for index, actions in enumerate(random_actions)],
        "turning gaits": list(itertools.product(range(10), build_gaits())),
    }
    for policy, episodes in policies.items():
        results = np.array([[time_episode(env, *episode) for env in envs.values()] for episode in episodes])
        seconds, returns, angles = results.T
        print(f"\n{policy}, {len(episodes)} episodes")
        print("| model | steps/s | speed-up | return ± 95% | mean turn | mean gap | median gap |")
        print("|---" * 7 + "|")
        for row, name in enumerate(envs):
            errors = abs(angles[row] - angles[0])
            print(
                f"| {name} | {40 / seconds[row].mean():,.0f} | {seconds[0].sum() / seconds[row].sum():.2f} "
                f"| {returns[row].mean():.0f} ± {1.96 * returns[row].std(ddof=1) / len(episodes) ** 0.5:.0f} "
                f"| {abs(angles[row]).mean():.2f} | {errors.mean():.2f} | {np.median(errors):.2f} |"
            )


if __name__ == "__main__":
    main()
