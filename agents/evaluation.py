"""Evaluates a saved policy, and records videos."""

import os
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from omegabuffer.agents.agent import SupportsAct
from omegabuffer.agents.policy import Policy, load_policy
from omegabuffer.agents.rollout import RolloutCollector
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.units import Units
from omegabuffer.files import open_atomic
from omegabuffer.runs.directory import EPISODES_FILE

VIDEO_FILE = "episode.gif"
MAX_FRAMES = 500


def evaluate(
    folder: str | os.PathLike, episodes: int = 10, *, video: bool = False, seed: int = 0, env: Any = None
) -> list[float]:
    """Runs a saved policy deterministically, on the task of its last training episode.

    Args:
        folder: The run directory.
        episodes: The number of evaluation episodes.
        video: Whether to write the first episode to `episode.gif` in the run directory.
        seed: The first episode's seed. It is incremented for each later episode.
        env: Overrides the run's environment. Required if that was a function or a "module:Task-v0" id.

    Returns:
        Each episode's return.
    """
    if episodes < 1 or seed < 0:
        raise ValueError(f"episodes must be at least 1 and seed at least 0, got {episodes} and {seed}")
    settings = replace(Settings.from_run(folder, env), seed=seed)
    policy = load_policy(folder, env=env)
    agent, episode_start = _UnscaledPolicy(policy), _read_last_episode_start(Path(folder))
    if video:
        validate_rendering(settings)
    returns = []
    with closing(RolloutCollector(settings)) as collector:
        collector.units.load_observation_scale(policy.units)
        for episode_index in range(episodes):
            collector.reset(*episode_start, seed + episode_index)
            returns.append(sum(step.reward for step in collector.collect_steps(agent, explore=False)))
    if video:
        record_video(settings, agent, collector.units, *episode_start)
    return returns


class _UnscaledPolicy:
    """Exposes a policy's actor without its scaling, which `RolloutCollector` applies itself."""

    def __init__(self, policy: Policy) -> None:
        self.history_steps, self._actor = policy.history_steps, policy.network.actor

    def act(
        self, observation: np.ndarray, history: np.ndarray | None = None, *, explore: bool = False
    ) -> np.ndarray:
        histories = None if history is None else torch.from_numpy(history[None])
        return self._actor.mode(self._actor.encode_state(torch.from_numpy(observation[None]), histories))[
            0
        ].numpy()


def _read_last_episode_start(run_directory: Path) -> tuple[int, int]:
    """Returns the index and the start step of the run's last episode."""
    from omegabuffer.runs.reader import read_rows  # A lazy import: training does not need Polars.

    steps = [0, *read_rows(run_directory / EPISODES_FILE, {"step": float}, ())["step"]]
    return len(steps) - 2, int(steps[-2])


def validate_rendering(settings: Settings) -> None:
    """Raises ValueError if the environment cannot render. Called before training, to fail early."""
    with closing(RolloutCollector(settings, render_mode="rgb_array")) as collector:
        collector.reset(0, 0, settings.seed)
        try:
            image = collector.env.render()
        except Exception as error:  # Each rendering backend has its own exception type.
            raise ValueError(
                f"{settings.env_name} failed to render a video frame ({error!r}); "
                "without a display, set the environment variable MUJOCO_GL to egl or osmesa"
            ) from error
    if not isinstance(image, np.ndarray):
        raise ValueError(
            f"{settings.env_name} returned no image from render(); video requires render_mode='rgb_array'"
        )


def record_video(settings: Settings, agent: SupportsAct, units: Units, episode: int, step: int) -> None:
    """Writes `episode.gif`: up to `MAX_FRAMES` deterministic steps on the task of `episode` and `step`."""
    with closing(RolloutCollector(settings, units=units, render_mode="rgb_array")) as collector:
        collector.reset(episode, step, settings.seed)
        steps = islice(collector.collect_steps(agent, explore=False), MAX_FRAMES)
        first_frame, *other_frames = (
            Image.fromarray(np.asarray(collector.env.render())).quantize() for _ in steps
        )
    # Browsers slow down GIFs whose frames are shorter than 20 ms.
    frame_milliseconds = max(1000 / collector.env.metadata.get("render_fps", 20), 20)
    with open_atomic(settings.out / VIDEO_FILE) as file:
        first_frame.save(
            file, "GIF", save_all=True, append_images=other_frames, duration=frame_milliseconds, loop=0
        )
