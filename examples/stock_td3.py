"""TorchRL's own TD3 on a task whose controls slowly rotate. Only the buffer class differs from stock TorchRL.

python examples/stock_td3.py
python examples/stock_td3.py --uniform
"""

import argparse

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import MLP, Actor, AdditiveGaussianModule, ValueOperator
from torchrl.objectives import SoftUpdate, TD3Loss

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.agents import envs


def train(buffer_class: type[TensorDictReplayBuffer], episodes: int, seed: int) -> list[float]:
    torch.manual_seed(seed)
    env = GymWrapper(envs.make("rotate"))
    env.set_seed(seed)
    network = MLP(2, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    actor = Actor(torch.nn.Sequential(network, torch.nn.Tanh()), spec=env.action_spec)
    critic = ValueOperator(
        MLP(4, 1, num_cells=[64, 64], activation_class=torch.nn.ReLU), in_keys=["observation", "action"]
    )
    loss = TD3Loss(actor, critic, action_spec=env.action_spec, loss_function="l2")
    loss.make_value_estimator(gamma=0.9)
    targets = SoftUpdate(loss, tau=0.04)
    actor_optimiser = torch.optim.Adam(loss.actor_network_params.values(True, True), lr=1e-3, fused=True)
    critic_optimiser = torch.optim.Adam(loss.qvalue_network_params.values(True, True), lr=2e-3, fused=True)
    noise = AdditiveGaussianModule(env.action_spec, sigma_init=0.3, sigma_end=0.3)
    collector = Collector(
        env,
        TensorDictSequential(actor, noise),
        frames_per_batch=25,
        total_frames=25 * episodes,
        init_random_frames=250,
    )

    buffer = buffer_class(storage=LazyTensorStorage(100_000), batch_size=128)

    returns = []
    for episode in collector:
        buffer.extend(episode)
        returns.append(episode["next", "reward"].sum().item())
        for update in range(25 if len(buffer) >= 250 else 0):
            batch = buffer.sample()
            critic_optimiser.zero_grad()
            loss.value_loss(batch)[0].backward()
            critic_optimiser.step()
            if update % 2:
                actor_optimiser.zero_grad()
                loss.actor_loss(batch)[0].backward()
                actor_optimiser.step()
                targets.step()
    collector.shutdown()
    return returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--uniform", action="store_true", help="use TorchRL's buffer")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    buffer_class = TensorDictReplayBuffer if arguments.uniform else TimeWeightedReplayBuffer
    for seed in arguments.seeds:
        final_returns = train(buffer_class, arguments.episodes, seed)[arguments.episodes // 2 :]
        print(
            f"seed {seed}: mean return over the second half {sum(final_returns) / len(final_returns):.2f}",
            flush=True,
        )
