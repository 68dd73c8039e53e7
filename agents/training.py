"""Trains an agent from start to finish: the `train` command."""

from contextlib import closing
from typing import Any

from omegabuffer.agents.checkpoints import load_init_run
from omegabuffer.agents.evaluation import record_video, validate_rendering
from omegabuffer.agents.run_log import open_run
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.trainer import AgentFactory, Episode, Trainer, get_start_step


def train(settings: Settings, *, estimator: Any = None, agent: AgentFactory | None = None) -> list[Episode]:
    """Trains one agent, or resumes the run in `settings.out`, and writes its results there.

    Ctrl-C ends the episode, saves the run and then raises KeyboardInterrupt.

    Args:
        settings: The run's settings.
        estimator: Replaces the estimator of `omega` or `paper` replay.
        agent: A factory of a custom `Agent`, called with (observation_size, action_size, seed).

    Returns:
        The rows of `episodes.csv`.
    """
    settings = settings.filled()
    if settings.video:
        validate_rendering(settings)
    with (
        closing(Trainer(settings, agent=agent, estimator=estimator)) as trainer,
        open_run(settings, trainer.agent, trainer.replay, trainer.units) as log,
    ):
        if settings.init is not None and not log.episodes:
            load_init_run(trainer)
        while not log.finished:
            log.add_episode(trainer.train_episode(log.episodes))
    if settings.video:
        last_index = len(log.episodes) - 1
        record_video(
            settings, trainer.agent, trainer.units, last_index, get_start_step(log.episodes, last_index)
        )
    return log.episodes
