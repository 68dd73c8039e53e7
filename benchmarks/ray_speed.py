"""Times the buffer as a Ray actor beside TorchRL's own, by the wall clock, on one machine.

PYTHONPATH=tests/support unshare --map-root-user --net python benchmarks/ray_speed.py
"""

import tempfile
import time
from functools import partial

import torch
from buffer_speed import BATCH_SIZE, EPISODE_LENGTH, Buffer, generate_episodes, make_episodes
from torchrl.data import LazyTensorStorage

from isolated_ray import prepare_backend_options
from omegabuffer import TimeWeightedReplayBuffer

ROUND_COUNT, FILL_EPISODE_COUNT = 40, 2000


def time_actor(buffer: Buffer, rows: int) -> str:
    for first_episode in range(0, rows // EPISODE_LENGTH, FILL_EPISODE_COUNT):
        buffer.extend(make_episodes(first_episode, FILL_EPISODE_COUNT))
    write = read = 0.0
    for _, episode in zip(range(ROUND_COUNT), generate_episodes(rows), strict=False):
        start = time.perf_counter()
        buffer.extend(episode)
        written = time.perf_counter()
        for _ in range(EPISODE_LENGTH):
            buffer.sample()
        write, read = write + written - start, read + time.perf_counter() - written
    write, read = (1e6 * part / ROUND_COUNT / EPISODE_LENGTH for part in (write, read))
    return f"write {write:5.0f} µs   draw {read:5.0f} µs   step {write + read:5.0f} µs"


def main(home: str) -> None:
    options = prepare_backend_options(home)
    torch.set_num_threads(1)
    for rows in (100_000, 1_000_000):
        for name, buffer_class in {"ours": TimeWeightedReplayBuffer, "TorchRL": Buffer}.items():
            buffer = buffer_class(
                storage=partial(LazyTensorStorage, rows),
                batch_size=BATCH_SIZE,
                service_backend="ray",
                service_backend_options=options,
            )
            try:
                print(f"{rows:9,} rows  {name:8} {time_actor(buffer, rows)}", flush=True)
            finally:
                buffer.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
