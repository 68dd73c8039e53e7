"""The training loop: act, write, sample and update, for any agent, replay and environment."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data.replay_buffers import LazyTensorStorage

import omegabuffer
from omegabuffer.agents.agent import Agent
from omegabuffer.agents.baselines import make_baseline
from omegabuffer.agents.context import CONTEXT_AGENTS
from omegabuffer.agents.defaults import WRITE_STEPS
from omegabuffer.agents.replay import Replay
from omegabuffer.agents.rollout import RolloutCollector, Transition, stack_transitions
from omegabuffer.agents.sac import SAC
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.units import Units

# A row of `episodes.csv`.
Episode = dict[str, float]
# Called with (observation_size, action_size, seed).
AgentFactory = Callable[[int, int, int], Agent]

OMEGA_PRESETS: dict[str, Literal["default", "paper"]] = {"omega": "default", "paper": "paper"}
_AGENT, _REPLAY, _TRAINING, _EVALUATION = range(4)


def make_agent(settings: Settings, units: Units, seed: int) -> SAC:
    """Builds the agent that `settings.agent` and `settings.context` select."""
    return CONTEXT_AGENTS.get(settings.context, SAC)(
        units.observation_size,
        units.action_size,
        hidden=settings.hidden,
        learning_rate=settings.learning_rate,
        gamma=settings.gamma,
        tau=settings.tau,
        temperature=settings.temperature,
        seed=seed,
        device=settings.device,
    )


def make_replay(
    settings: Settings, *, feature_count: int, history_steps: int = 0, seed: int = 0, estimator: Any = None
) -> Replay:
    """Builds the replay `settings.replay`. `feature_count` is the observation size plus the action size."""
    if settings.replay not in OMEGA_PRESETS:
        if estimator is not None:
            raise ValueError(f"estimator requires replay='omega' or 'paper', got {settings.replay!r}")
        return make_baseline(settings, feature_count=feature_count, history_steps=history_steps, seed=seed)
    buffer = omegabuffer.TimeWeightedReplayBuffer(
        storage=LazyTensorStorage(settings.capacity),
        generator=torch.Generator().manual_seed(seed),
        preset=OMEGA_PRESETS[settings.replay],
        estimator=estimator,
    )
    return Replay(buffer, settings.batch_size, history_steps)


class Trainer:
    """An agent, its replay and its environment, advanced an episode at a time.

    Args:
        settings: The result of `Settings.filled`.
        agent: A factory that overrides `settings.agent`.
        estimator: Replaces the estimator of `omega` or `paper` replay.
    """

    def __init__(
        self, settings: Settings, *, agent: AgentFactory | None = None, estimator: Any = None
    ) -> None:
        self.settings = settings
        self.collector = RolloutCollector(settings)
        self.units = units = self.collector.units
        self._eval_collector = RolloutCollector(settings, units=units) if settings.eval_episodes else None
        if agent is None:
            self.agent: Agent = make_agent(settings, units, self._derive_seed(_AGENT))
        else:
            self.agent = agent(units.observation_size, units.action_size, self._derive_seed(_AGENT))
        self.replay = make_replay(
            settings,
            feature_count=units.observation_size + units.action_size,
            history_steps=self.agent.history_steps,
            seed=self._derive_seed(_REPLAY),
            estimator=estimator,
        )

    def train_episode(self, previous_episodes: list[Episode]) -> Episode:
        """Runs the episode after `previous_episodes`, with one update per step, and returns its log row.

        An episode without a time limit runs in segments, each with its own row. If it terminates, the last
        segment's row covers the whole episode, and has the first segment's index.
        """
        settings, index = self.settings, len(previous_episodes)
        step = get_start_step(previous_episodes, index)
        if not self.collector.in_episode:
            self._begin_episode(index, step)
        is_warmup_done = index >= settings.random_episodes and step >= settings.random_steps
        is_learning = is_warmup_done and len(self.replay.buffer) > 0
        # Sample at once as many batches as are expected to be used before the next write.
        batch_count = min(-(-step // index), WRITE_STEPS) if index else WRITE_STEPS
        batches = self.replay.iterate_batches(batch_count, step)
        pending: list[Transition] = []
        total_return = 0.0
        for transition in self.collector.collect_steps(self.agent, random_actions=not is_learning):
            pending.append(transition)
            total_return += transition.reward
            if is_learning:
                self.replay.update_priorities(self.agent.update(next(batches)))
            if transition.done or len(pending) == WRITE_STEPS:
                self.replay.write(stack_transitions(pending, step, settings.reward_scale))
                step, pending = step + len(pending), []
                batches = self.replay.iterate_batches(batch_count, step)

        if not self.collector.in_episode:
            index = self._episode_start[0]
            total_return += sum(segment["return"] for segment in previous_episodes[index:])
        episode = {"episode": index, "step": step, "return": total_return}
        if self._eval_collector is not None and (index + 1) % settings.eval_every == 0:
            episode["eval_return"] = self._evaluate_agent(self._eval_collector, index)
        return episode

    def write_source_rows(self, rows: TensorDictBase) -> None:
        """Fills the replay with another run's rows, oldest first, before the first episode."""
        self._begin_episode(0, 0)  # The oracle needs the length of the task vector.
        for segment in rows.split(WRITE_STEPS):
            self.replay.write_source_rows(segment.clone())

    def close(self) -> None:
        for collector in filter(None, (self.collector, self._eval_collector)):
            collector.close()

    def _begin_episode(self, index: int, step: int) -> None:
        self._episode_start = index, step
        self.replay.begin_episode(self.collector.reset(index, step, self._derive_seed(_TRAINING, index)))

    def _evaluate_agent(self, collector: RolloutCollector, index: int) -> float:
        """Returns the deterministic policy's mean return on the task of the latest episode."""
        total_return = 0.0
        for eval_index in range(self.settings.eval_episodes):
            collector.reset(*self._episode_start, self._derive_seed(_EVALUATION, index, eval_index))
            total_return += sum(step.reward for step in collector.collect_steps(self.agent, explore=False))
        return total_return / self.settings.eval_episodes

    def _derive_seed(self, *spawn_key: int) -> int:
        """Returns a seed for `spawn_key`. Episodes are seeded, so checkpoints omit environment state."""
        return int(np.random.SeedSequence(self.settings.seed, spawn_key=spawn_key).generate_state(1)[0])


def get_start_step(episodes: list[Episode], index: int) -> int:
    """Returns the run step at which the episode with `index` started."""
    return int(episodes[index - 1]["step"]) if index else 0
