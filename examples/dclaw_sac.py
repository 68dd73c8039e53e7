"""SAC learns to turn D'Claw's valves, which change every two episodes, with time-weighted replay.

    python examples/dclaw_sac.py --size small --steps 48000 --seed 0 --out runs/dclaw

It writes `episodes.csv`, `curve.png` and a policy for `omegabuffer eval`, and the same command resumes
the run. Holding still returns -629; above 0, the valves turn. Add `--replay uniform` for the baseline.
"""

import argparse
from statistics import mean

import numpy as np
import torch
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.agents import envs
from omegabuffer.agents.agent import Batch
from omegabuffer.agents.envs.schedule import set_position
from omegabuffer.agents.replay import Replay
from omegabuffer.agents.rollout import Transition, stack_transitions
from omegabuffer.agents.run_log import open_run
from omegabuffer.agents.sac import SAC
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.training import train
from omegabuffer.agents.units import Units
from omegabuffer.cli.options import add_settings, parse_settings


def main(settings: Settings) -> list[dict[str, float]]:
    # The environment. `units` holds the factors that scale its values to about unit magnitude.
    env = envs.make(settings.env, **settings.get_env_options())
    units = Units.from_env(env, settings)

    # The buffer. Its class is all that differs between ω and uniform replay.
    buffer_class = TimeWeightedReplayBuffer if settings.replay == "omega" else TensorDictReplayBuffer
    buffer = buffer_class(
        storage=LazyTensorStorage(settings.capacity),
        generator=torch.Generator().manual_seed(settings.seed),
    )

    # The agent.
    agent = SAC(
        units.observation_size,
        units.action_size,
        hidden=settings.hidden,
        learning_rate=settings.learning_rate,
        gamma=settings.gamma,
        tau=settings.tau,
        temperature=settings.temperature,
        seed=settings.seed,
        device=settings.device,
    )

    # `log` resumes the run, shows progress and writes the output files.
    with open_run(settings, agent, Replay(buffer, settings.batch_size), units) as log:
        while not log.finished:
            episode = len(log.episodes)
            is_learning = episode >= max(settings.random_episodes, 1) and log.step >= settings.random_steps
            # The episode's index decides the valve, and the step whether a fault has begun.
            set_position(env, episode=episode, step=log.step)
            observation, _ = env.reset(seed=settings.seed * 10**9 + episode)
            observation = observation * units.observation_scale
            transitions: list[Transition] = []
            done = False
            while not done:
                # Act.
                if is_learning:
                    action = agent.act(observation)
                else:
                    action = env.np_random.uniform(-1, 1, units.action_size).astype(np.float32)
                next_observation, reward, terminated, truncated, _ = env.step(action)
                next_observation = next_observation * units.observation_scale
                done = terminated or truncated
                transitions.append(
                    Transition(
                        observation, action, reward, next_observation, terminated, done, len(transitions)
                    )
                )
                observation = next_observation

                # Sample and update. With ω, rows are sampled by their similarity to current data.
                if is_learning:
                    rows = buffer.sample(settings.batch_size)
                    agent.update(Batch.from_tensordict(rows))

            # Write the episode, as a TensorDict with TorchRL's standard keys. The buffer updates ω here.
            buffer.extend(stack_transitions(transitions, log.step, settings.reward_scale))
            episode_return = sum(transition.reward for transition in transitions)
            log.add_episode(
                {"episode": episode, "step": log.step + len(transitions), "return": episode_return}
            )
    return log.episodes


def requires_train(settings: Settings) -> bool:
    """Returns whether `settings` use an option that `train` implements and the shorter `main` does not."""
    return bool(
        settings.env not in envs.NAMES
        or settings.agent != "sac"
        or settings.replay not in ("omega", "uniform")
        or settings.eval_episodes
        or settings.video
        or settings.init
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="SAC with time-weighted replay on D'Claw.")
    add_settings(parser, Settings)
    settings = parse_settings(parser.parse_args(), Settings).filled()

    episodes = train(settings) if requires_train(settings) else main(settings)
    returns = [episode["return"] for episode in episodes[-100:]]
    print(f"Mean return of the last {len(returns)} episodes: {mean(returns):.0f}. Results: {settings.out}")
