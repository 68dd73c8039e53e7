"""Times the buffer and SAC on a GPU by the wall clock, with the buffer beside TorchRL's uniform one.

python benchmarks/gpu_speed.py
"""

import logging
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from buffer_speed import OBSERVATION_SIZE, Shape, generate_writes
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.agents.settings import Settings
from omegabuffer.agents.training import train

CAPACITY, BATCH_SIZE, TIMED_STEPS = 2**20, 4096, 1000


def measure_buffer_step(buffer_class: type[TensorDictReplayBuffer], num_envs: int) -> float:
    """Returns the seconds that a full buffer takes to write one step of each environment and draw a batch."""
    buffer = buffer_class(storage=LazyTensorStorage(CAPACITY, device="cuda"), batch_size=BATCH_SIZE)
    writes = generate_writes(Shape((OBSERVATION_SIZE,), num_envs, 1))
    for step_count in (CAPACITY // num_envs, TIMED_STEPS):
        steps = [rows.cuda() for rows in islice(writes, step_count)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for rows in steps:
            buffer.extend(rows)
            buffer.sample()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / TIMED_STEPS


def measure_training(steps: int, replay: str) -> float:
    """Returns the seconds that `train` takes on WindVel, with 2 × 256 units and batches of 256."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"size": "paper", "random_steps": 1000, "progress": False, "plot": False}
        settings = Settings(
            env="windvel", steps=steps, replay=replay, device="cuda", out=Path(directory), **options
        )
        start = time.perf_counter()
        train(settings)
        return time.perf_counter() - start


def main() -> None:
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print(torch.cuda.get_device_name())
    for num_envs in (1024, 4096):
        weighted, uniform = (
            measure_buffer_step(each, num_envs) for each in (TimeWeightedReplayBuffer, TensorDictReplayBuffer)
        )
        print(f"{num_envs} environments: {1e6 * weighted:.0f} µs, uniform {1e6 * uniform:.0f} µs")
    measure_training(1200, "omega")  # Warms up the device.
    for replay in ("omega", "uniform"):
        short, long = (measure_training(steps, replay) for steps in (3000, 13_000))
        print(f"SAC with {replay} replay, steps 3,000 to 13,000: {10_000 / (long - short):.0f} a second")


if __name__ == "__main__":
    main()
