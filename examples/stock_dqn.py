"""TorchRL's own DQN on a task whose controls switch. Only the buffer class differs from stock TorchRL.

python examples/stock_dqn.py
python examples/stock_dqn.py --uniform
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.agents import envs

MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)


def train(buffer_class: type[TensorDictReplayBuffer], episodes: int, seed: int) -> list[float]:
    torch.manual_seed(seed)
    discrete_env = gym.wrappers.TransformAction(
        envs.make("switch"), MOVES.__getitem__, gym.spaces.Discrete(4)
    )
    env = GymWrapper(discrete_env, categorical_action_encoding=True)
    env.set_seed(seed)
    values = QValueActor(MLP(2, 4, num_cells=[64, 64], activation_class=torch.nn.ReLU), spec=env.action_spec)
    loss = DQNLoss(values, action_space=env.action_spec)
    loss.make_value_estimator(gamma=0.9)
    target = SoftUpdate(loss, tau=0.02)
    optimiser = torch.optim.Adam(loss.parameters(), lr=2e-3, fused=True)
    policy = TensorDictSequential(values, EGreedyModule(env.action_spec, eps_init=0.1, eps_end=0.1))
    collector = Collector(env, policy, frames_per_batch=25, total_frames=25 * episodes)

    buffer = buffer_class(storage=LazyTensorStorage(100_000), batch_size=128)

    returns = []
    for episode in collector:
        buffer.extend(episode)
        returns.append(episode["next", "reward"].sum().item())
        for _ in range(25):
            optimiser.zero_grad()
            loss(buffer.sample())["loss"].backward()
            optimiser.step()
            target.step()
    collector.shutdown()
    return returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--uniform", action="store_true", help="use TorchRL's buffer")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    buffer_class = TensorDictReplayBuffer if arguments.uniform else TimeWeightedReplayBuffer
    final_returns = train(buffer_class, arguments.episodes, arguments.seed)[arguments.episodes // 2 :]
    print(f"mean return over the second half: {sum(final_returns) / len(final_returns):.2f}")
