"""DQN in one file, in the manner of CleanRL, on a CartPole whose controls are swapped half-way.

The replay is a few NumPy arrays. The three lines marked ω are all that `Reweighter` adds.

python examples/single_file_dqn.py
python examples/single_file_dqn.py --uniform
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from omegabuffer import Reweighter, Transitions

CAPACITY, BATCH_SIZE, GAMMA = 50_000, 128, 0.98
RANDOM_STEPS, TRAIN_EVERY, TARGET_EVERY, EPSILON = 500, 2, 200, 0.05


def train(steps: int, seed: int, uniform: bool) -> list[tuple[int, float]]:
    """Returns the last step and the return of each episode."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    env = gym.make("CartPole-v1", max_episode_steps=200)
    q_network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    target_network = copy.deepcopy(q_network)
    optimiser = torch.optim.Adam(q_network.parameters(), lr=1e-3, fused=True)

    observations, next_observations = np.zeros((2, CAPACITY, 4), np.float32)
    actions = np.zeros(CAPACITY, np.int64)
    rewards, terminations = np.zeros((2, CAPACITY), np.float32)

    def read_transitions(slots: np.ndarray) -> Transitions:
        columns = observations, actions, rewards, next_observations, terminations
        return Transitions(*(column[slots] for column in columns))

    weights = Reweighter(CAPACITY, read_transitions, seed=seed)  # ω

    episodes: list[tuple[int, float]] = []
    observation, episode_return = env.reset(seed=seed)[0], 0.0
    for step in range(steps):
        if step < RANDOM_STEPS or rng.random() < EPSILON:
            action = int(rng.integers(2))
        else:
            with torch.no_grad():
                action = int(q_network(torch.from_numpy(observation)).argmax())
        is_swapped = step >= steps // 2
        next_observation, reward, terminated, truncated, _ = env.step(1 - action if is_swapped else action)

        slot = step % CAPACITY
        observations[slot], actions[slot], rewards[slot] = observation, action, reward
        next_observations[slot], terminations[slot] = next_observation, terminated
        weights.add(slot, episode=len(episodes))  # ω

        observation, episode_return = next_observation, episode_return + float(reward)
        if terminated or truncated:
            episodes.append((step, episode_return))
            observation, episode_return = env.reset()[0], 0.0

        if step >= RANDOM_STEPS and step % TRAIN_EVERY == 0:
            # ω
            slots = rng.integers(len(weights), size=BATCH_SIZE) if uniform else weights.sample(BATCH_SIZE)
            batch = Transitions(*map(torch.from_numpy, read_transitions(slots)))
            with torch.no_grad():
                next_value = target_network(batch.next_observation).amax(1)
                target = batch.reward + GAMMA * (1 - batch.terminated) * next_value
            value = q_network(batch.observation).gather(1, batch.action[:, None])[:, 0]
            optimiser.zero_grad()
            nn.functional.mse_loss(value, target).backward()
            optimiser.step()
        if step % TARGET_EVERY == 0:
            target_network.load_state_dict(q_network.state_dict())
    return episodes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--uniform", action="store_true", help="sample rows uniformly")
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    final_returns = [value for step, value in train(**vars(arguments)) if step > 0.75 * arguments.steps]
    print(f"mean return over the last quarter: {np.mean(final_returns):.0f}")
