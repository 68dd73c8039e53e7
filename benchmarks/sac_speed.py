"""Measures training steps per second of our SAC with ω, and of other libraries' SAC.

    pip install -e ".[benchmark]"
    python benchmarks/sac_speed.py [--size small]

Each trains on WindVel with one update a step: at size paper with two layers of 256 units and batches of 256,
and at size small with 96 and 128. A step is acting, simulating, storing, sampling and updating.
Times are CPU time on one core, after warming up (and compiling).
"""

import argparse
import copy
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from omegabuffer.agents import envs
from omegabuffer.agents.networks import HISTORY_STEPS, LOG_STD_RANGE, GRUEncoder
from omegabuffer.agents.run_log import configure_cpu_math
from omegabuffer.agents.settings import SIZES, Settings
from omegabuffer.agents.trainer import Episode, Trainer

OBSERVATION_SIZE, ACTION_SIZE, EPISODE_STEPS = 17, 6, 50
RANDOM_STEPS = 2000

# Trains for the given number of additional steps.
Learner = Callable[[int], object]


def build_mlp(settings: Settings, inputs: int, outputs: int) -> MLP:
    return MLP(inputs, outputs, num_cells=[settings.hidden] * 2, activation_class=nn.ReLU)


def make_omegabuffer_learner(settings: Settings, **overrides: Any) -> Learner:
    """The loop of `omegabuffer train`."""
    trainer = Trainer(replace(settings, **overrides))
    episodes: list[Episode] = []

    def learn(steps: int) -> None:
        with configure_cpu_math(threads=1):
            for _ in range(steps // EPISODE_STEPS):
                episodes.append(trainer.train_episode(episodes) | trainer.replay.get_diagnostics())

    learn(RANDOM_STEPS)
    return learn


def make_sb3_learner(module: str, settings: Settings) -> Learner:
    """Stable-Baselines3 and SBX share an interface."""
    model = import_module(module).SAC(
        "MlpPolicy",
        envs.make("windvel"),
        learning_starts=RANDOM_STEPS,
        batch_size=settings.batch_size,
        policy_kwargs={"net_arch": [settings.hidden] * 2},
        seed=0,
    )
    model.learn(RANDOM_STEPS)
    return partial(model.learn, reset_num_timesteps=False)


def make_torchrl_learner(settings: Settings) -> Learner:
    network = nn.Sequential(build_mlp(settings, OBSERVATION_SIZE, 2 * ACTION_SIZE), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        default_interaction_type=InteractionType.RANDOM,
    )
    critic = ValueOperator(
        build_mlp(settings, OBSERVATION_SIZE + ACTION_SIZE, 1), in_keys=["observation", "action"]
    )
    loss = SACLoss(actor, critic, loss_function="l2", target_entropy=-ACTION_SIZE)
    loss.make_value_estimator(gamma=settings.gamma)
    target = SoftUpdate(loss, tau=settings.tau)
    optimiser = torch.optim.Adam(loss.parameters(), settings.learning_rate)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(settings.capacity), batch_size=settings.batch_size
    )
    episodes = iter(
        Collector(
            GymWrapper(envs.make("windvel")),
            actor,
            frames_per_batch=EPISODE_STEPS,
            auto_register_policy_transforms=False,
        )
    )
    for _ in range(RANDOM_STEPS // EPISODE_STEPS):
        buffer.extend(next(episodes))

    def learn(steps: int) -> None:
        for step in range(steps):
            if step % EPISODE_STEPS == 0:
                buffer.extend(next(episodes))
            losses = loss(buffer.sample())
            optimiser.zero_grad()
            (losses["loss_qvalue"] + losses["loss_actor"] + losses["loss_alpha"]).backward()
            optimiser.step()
            target.step()

    return learn


class ContextNetwork(nn.Module):
    """A GRU over the history, and MLPs that read its last state."""

    def __init__(self, settings: Settings, inputs: int, outputs: int, heads: int) -> None:
        super().__init__()
        self.gru = nn.GRU(ACTION_SIZE + 1 + OBSERVATION_SIZE, GRUEncoder.size, batch_first=True)
        self.heads = nn.ModuleList(
            build_mlp(settings, inputs + GRUEncoder.size, outputs) for _ in range(heads)
        )

    def encode_context(self, history: Tensor) -> Tensor:
        return self.gru(history)[1][0]

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.stack([head(*inputs) for head in self.heads])


class EagerContextSAC:
    """SAC + context with `nn.GRU`, autograd and Adam. Stores each row's full history, for fast sampling."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.actor = ContextNetwork(settings, OBSERVATION_SIZE, 2 * ACTION_SIZE, 1)
        self.critic = ContextNetwork(settings, OBSERVATION_SIZE + ACTION_SIZE, 1, 2)
        self.target = copy.deepcopy(self.critic)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.actor_parameters = [*self.actor.parameters(), self.log_alpha]
        self.optimiser = torch.optim.Adam(
            [*self.actor_parameters, *self.critic.parameters()], settings.learning_rate
        )
        self.env = envs.make("windvel")
        self.rows: list[Tensor] = []
        self(RANDOM_STEPS)

    def sample_action(self, observation: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(observation, self.actor.encode_context(history))[0].chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(*LOG_STD_RANGE).exp(), validate_args=False)
        unsquashed = normal.rsample()
        action = unsquashed.tanh()
        return action, (normal.log_prob(unsquashed) - torch.log(1 - action**2 + 1e-6)).sum(-1, keepdim=True)

    def update(self) -> None:
        settings = self.settings
        rows = torch.stack(
            [self.rows[i] for i in np.random.randint(len(self.rows), size=settings.batch_size)]
        )
        history, next_observation = rows[:, :-1], rows[:, -1, -OBSERVATION_SIZE:]
        action, reward, observation = history[:, -1].split([ACTION_SIZE, 1, OBSERVATION_SIZE], 1)
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            sampled_action, log_prob = self.sample_action(next_observation, history[:, 1:])
            value = self.target(
                next_observation, self.target.encode_context(history[:, 1:]), sampled_action
            ).amin(0)
            target_value = reward + settings.gamma * (value - alpha * log_prob)
        self.optimiser.zero_grad()
        context = self.critic.encode_context(history[:, :-1])
        (self.critic(observation, context, action) - target_value).square().sum(0).mean().backward()
        sampled_action, log_prob = self.sample_action(observation, history[:, :-1])
        loss = alpha * log_prob - self.critic(observation, context.detach(), sampled_action).amin(0)
        (loss - self.log_alpha * (log_prob.detach() - ACTION_SIZE)).mean().backward(
            inputs=self.actor_parameters
        )
        self.optimiser.step()
        for target_parameter, parameter in zip(
            self.target.parameters(), self.critic.parameters(), strict=True
        ):
            target_parameter.data.lerp_(parameter.data, settings.tau)

    def __call__(self, steps: int) -> None:
        for _ in range(steps // EPISODE_STEPS):
            observation = torch.from_numpy(self.env.reset()[0])
            history = torch.zeros(HISTORY_STEPS, ACTION_SIZE + 1 + OBSERVATION_SIZE)
            for _ in range(EPISODE_STEPS):
                with torch.no_grad():
                    action = self.sample_action(observation[None], history[None])[0][0]
                raw_observation, reward, *_ = self.env.step(action.numpy())
                step = torch.cat([action, torch.tensor([reward]), observation])
                observation = torch.from_numpy(raw_observation)
                row = torch.vstack([history, step, nn.functional.pad(observation, (ACTION_SIZE + 1, 0))])
                history = row[1:-1]
                self.rows.append(row)
                if len(self.rows) > RANDOM_STEPS:
                    self.update()


LEARNERS: dict[str, Callable[[Settings], Learner]] = {
    "omegabuffer": make_omegabuffer_learner,
    "omegabuffer-uniform": partial(make_omegabuffer_learner, replay="uniform"),
    "torchrl": make_torchrl_learner,
    "sb3": partial(make_sb3_learner, "stable_baselines3"),
    "sbx": partial(make_sb3_learner, "sbx"),
    "omegabuffer-context": partial(make_omegabuffer_learner, agent="sac-context", context="predictive"),
    "omegabuffer-paper-context": partial(make_omegabuffer_learner, agent="sac-context", context="paper"),
    "eager-paper-context": EagerContextSAC,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", choices=SIZES, default="paper")
    parser.add_argument("--only", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument(
        "--episodes", type=int, default=2, help="episodes of 50 steps in a round (default: 2)"
    )
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds per learner (default: 5)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # JAX sizes its thread pool by this.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    settings = Settings(env="windvel", size=arguments.size, random_steps=RANDOM_STEPS).filled()
    learners = {name: LEARNERS[name](settings) for name in arguments.only}
    for learn in learners.values():
        learn(EPISODE_STEPS)
    steps = arguments.episodes * EPISODE_STEPS
    times: dict[str, list[float]] = {name: [] for name in learners}
    for _ in range(arguments.rounds):
        for name, learn in learners.items():
            start = time.process_time()
            learn(steps)
            times[name].append((time.process_time() - start) / steps * 1000)

    print("| SAC | ms a step, median | range | steps a second |\n| --- | ---: | ---: | ---: |")
    for name, samples in times.items():
        median = np.median(samples)
        print(f"| {name} | {median:.2f} | {min(samples):.2f} to {max(samples):.2f} | {1000 / median:.0f} |")


if __name__ == "__main__":
    main()
