"""Scores the default weights on synthetic streams with known stale rows, with ablations.

    python benchmarks/known_worlds.py [WORLD ...] [--seeds 0-4]

Actions are random. `stale` is the fraction of all weight on rows that no longer hold, and `kept` is the
effective fraction of the rows that do. Both are taken at the end, except that in a world that never changes
`kept` is the lowest after the first 2,000 rows.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from rl import parse_seed_range

from omegabuffer import Reweighter
from omegabuffer.agents.envs import make
from omegabuffer.core import Transitions
from omegabuffer.estimators import PredictiveEstimator, PredictiveSettings
from omegabuffer.runs.statistics import compute_confidence_interval, format_markdown_table

# Observations, actions, rewards, next observations, terminations, and whether each row is stale at the end.
Episode = list[np.ndarray]
World = Callable[[np.random.Generator], Iterator[Episode]]
Motor = Callable[[Any], Any]
HEALTHY_ROWS = 6000


def collect_episode(env: gym.Env, rng: np.random.Generator, motor: Motor, current_motor: Motor) -> Episode:
    """One episode whose actions pass through `motor`. An environment that renders is seen in pixels."""

    def observe(state: np.ndarray) -> np.ndarray:
        return env.render()[::4, ::4] if env.render_mode else state

    env.action_space.seed(seed := int(rng.integers(2**30)))
    observation, steps, done = observe(env.reset(seed=seed)[0]), [], False
    while not done:
        action = env.action_space.sample()
        state, reward, terminated, truncated, _ = env.step(motor(action))
        is_stale = np.any(motor(action) != current_motor(action))
        steps.append((observation, action, reward, observation := observe(state), terminated, is_stale))
        done = terminated or truncated
    return [np.array(column) for column in zip(*steps, strict=True)]


def make_fault_stream(build: Callable[[], gym.Env], fault: Motor) -> World:
    """A task whose actions pass through `fault` for the last 400 rows or so."""

    def world(rng: np.random.Generator) -> Iterator[Episode]:
        env = build()
        for rows, motor in ((HEALTHY_ROWS, np.positive), (400, fault)):
            while rows > 0:
                yield (episode := collect_episode(env, rng, motor, fault))
                rows -= len(episode[0])

    return world


def generate_sticky_floor(rng: np.random.Generator) -> Iterator[Episode]:
    """For the last 1,000 rows, the point cannot move in one corner of its square."""
    for row in range(0, HEALTHY_ROWS + 1000, 50):
        state, action = rng.uniform(-1, 1, (2, 50, 2))
        corner = (state > 0).all(1)
        moved = (
            state + 0.2 * action * ~(corner & (row >= HEALTHY_ROWS))[:, None] + rng.normal(0, 0.01, (50, 2))
        )
        yield [state, action, moved[:, 0], moved, np.zeros(50, bool), corner & (row < HEALTHY_ROWS)]


def generate_shuffled_gains(rng: np.random.Generator, steady: int = 3) -> Iterator[Episode]:
    """Episodes with one of three motor gains at random, and then `steady` with the largest."""
    env = gym.make("Pendulum-v1")
    for gain in [*rng.choice([0.25, 0.5, 1.0], HEALTHY_ROWS // 200), *[1.0] * steady]:
        yield collect_episode(env, rng, np.float32(gain).__mul__, np.positive)


def generate_covariate_shift(rng: np.random.Generator) -> Iterator[Episode]:
    """Nothing changes, but each episode starts further along a bumpy road."""
    for row in range(0, HEALTHY_ROWS, 50):
        action = rng.uniform(-1, 1, (50, 1))
        state = row / 300 + 0.05 * action.cumsum(0) - 0.05 * action
        moved = state + 0.05 * action
        yield [state, action, np.sin(3 * moved[:, 0]), moved, *np.zeros((2, 50), bool)]


# Each world, and the settings that ablate, one at a time, the components that it needs.
WORLDS: dict[str, tuple[World, dict[str, Any]]] = {
    "sticky-floor": (generate_sticky_floor, {}),
    "shuffled-gains": (generate_shuffled_gains, {"steady_rows": 0, "neighbour_share": 0}),
    "covariate-shift": (generate_covariate_shift, {}),
    "pixels": (
        make_fault_stream(lambda: make("rotate", drift_speed=0, render_mode="rgb_array"), np.negative),
        {},
    ),
    "acrobot": (
        make_fault_stream(lambda: gym.make("Acrobot-v1", max_episode_steps=200), lambda action: 2 - action),
        {},
    ),
}


def measure_weights(episodes: list[Episode], settings: PredictiveSettings, seed: int) -> tuple[float, float]:
    """Returns `stale` and `kept`."""
    *columns, is_stale = (np.concatenate(column) for column in zip(*episodes, strict=True))
    weights = Reweighter(
        len(is_stale),
        lambda slots: Transitions(*(column[slots] for column in columns)),
        estimator=PredictiveEstimator(settings=settings),
        seed=seed,
    )
    kept = []
    for number, episode in enumerate(episodes):
        weights.add(len(weights) + np.arange(len(episode[0])), episode=number)
        if len(weights) > 2000:
            valid_weights = weights.omega(np.flatnonzero(~is_stale[: len(weights)]))
            kept.append(
                valid_weights.sum() ** 2 / max(np.square(valid_weights).sum() * len(valid_weights), 1e-99)
            )
    return weights.omega(np.flatnonzero(is_stale)).sum() / len(is_stale), kept[-1] if is_stale.any() else min(
        kept
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("worlds", nargs="*", metavar="WORLD", help=f"of {', '.join(WORLDS)}")
    parser.add_argument("--seeds", type=parse_seed_range, default=range(5), help="one, or FIRST-LAST")
    arguments = parser.parse_args()
    if unknown := set(arguments.worlds) - set(WORLDS):
        parser.error(f"no world is called {', '.join(unknown)}")
    torch.set_num_threads(1)
    table = [["world", "settings", "stale", "kept"]]
    for name in arguments.worlds or WORLDS:
        world, ablations = WORLDS[name]
        episodes_by_seed = {seed: list(world(np.random.default_rng(seed))) for seed in arguments.seeds}
        for changed in [{}, *({setting: value} for setting, value in ablations.items())]:
            scores = [
                measure_weights(rows, PredictiveSettings(**changed), seed)
                for seed, rows in episodes_by_seed.items()
            ]
            cells = (
                "{:.2f} ± {:.2f}".format(*compute_confidence_interval(column))
                for column in zip(*scores, strict=True)
            )
            table.append([name, str(changed or "default"), *cells])
    print(format_markdown_table(table))


if __name__ == "__main__":
    main()
