"""Times the buffer beside TorchRL's own, in CPU time on one thread.

python benchmarks/buffer_speed.py                       # a step's work at 100,000 and 1,000,000 rows
python benchmarks/buffer_speed.py --rows 10000000
python benchmarks/buffer_speed.py --shapes              # add(), many environments, wide rows, Atari frames
python benchmarks/buffer_speed.py --shapes add --estimator zero   # one of them, without the estimator's cost
python benchmarks/buffer_speed.py --interfaces          # add, pixels, other samplers and checkpoints
python benchmarks/buffer_speed.py --soak 10000000       # a writer and a reader thread
"""

import argparse
import logging
import math
import resource
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.estimators import Estimator

EPISODE_LENGTH, BATCH_SIZE, OBSERVATION_SIZE, ACTION_SIZE = 50, 256, 17, 6
Buffer = TensorDictReplayBuffer


def make_episodes(first_episode: int, episode_count: int, *, pixels: bool = False) -> TensorDict:
    """Episodes whose reward drifts, so that the estimator runs its most expensive path."""
    rows = episode_count * EPISODE_LENGTH
    step = torch.arange(first_episode * EPISODE_LENGTH, first_episode * EPISODE_LENGTH + rows)
    state, action = torch.randn(rows, OBSERVATION_SIZE), torch.randn(rows, ACTION_SIZE)
    reward = (state[:, 0] - torch.sin(step // EPISODE_LENGTH * math.tau / 200)).abs()
    done = (step % EPISODE_LENGTH == EPISODE_LENGTH - 1)[:, None]
    outcome = {"observation": state + 0.1 * torch.randn_like(state), "reward": reward[:, None], "done": done}
    data = TensorDict(observation=state, action=action, next=outcome, batch_size=rows)
    if pixels:
        data["pixels"] = data["next", "pixels"] = torch.randint(256, (rows, 3, 64, 64), dtype=torch.uint8)
    return data


def make_filled_buffer(
    buffer_class: type[Buffer], rows: int, *, pixels: bool = False, **options: object
) -> Buffer:
    buffer = buffer_class(storage=LazyTensorStorage(rows), batch_size=BATCH_SIZE, **options)
    chunk = min(rows, 1_000_000) // EPISODE_LENGTH
    for first_episode in range(0, rows // EPISODE_LENGTH, chunk):
        buffer.extend(make_episodes(first_episode, chunk, pixels=pixels))
    return buffer


def generate_episodes(rows: int, *, pixels: bool = False) -> Iterator[TensorDict]:
    return (make_episodes(index, 1, pixels=pixels) for index in count(rows // EPISODE_LENGTH))


def sample_batch(buffer: Buffer) -> None:
    batch = buffer.sample()
    if isinstance(buffer.sampler, PrioritizedSampler):
        buffer.update_priority(batch["index"], batch["next", "reward"].flatten())


def measure_cpu_time(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def compare_buffers(
    buffers: dict[str, Buffer], writes: Iterator[TensorDict], rounds: int, *, by_row: bool = False
) -> None:
    """Alternates between the buffers, one episode each, and prints the mean cost of a step."""
    durations = {name: [0.0, 0.0] for name in buffers}
    for _ in range(rounds):
        rows = next(writes)
        for name, buffer in buffers.items():
            pieces = rows.clone().unbind(0) if by_row else [rows.clone()]
            for piece in pieces:
                durations[name][0] += measure_cpu_time(
                    partial(buffer.add if by_row else buffer.extend, piece)
                )
                for _ in range(EPISODE_LENGTH // len(pieces)):
                    durations[name][1] += measure_cpu_time(partial(sample_batch, buffer))
    for name, parts in durations.items():
        write, read = (1e6 * part / rounds / EPISODE_LENGTH for part in parts)
        print(
            f"  {name:28} write {write:7.0f} µs   draw {read:7.0f} µs   step {write + read:7.0f} µs",
            flush=True,
        )


def benchmark_steps(rows: int) -> None:
    print(f"{rows:,} rows")
    buffers = {
        "ours": make_filled_buffer(TimeWeightedReplayBuffer, rows),
        "TorchRL prioritized": make_filled_buffer(Buffer, rows, sampler=PrioritizedSampler(rows, 0.6, 0.4)),
        "TorchRL uniform": make_filled_buffer(Buffer, rows),
    }
    compare_buffers(buffers, generate_episodes(rows), 120)


def benchmark_interfaces(rows: int) -> None:
    def make_pair(
        size: int, sampler: Callable[[], object] | None = None, pixels: bool = False
    ) -> dict[str, Buffer]:
        buffer_classes = {"ours": TimeWeightedReplayBuffer, "TorchRL": Buffer}
        return {
            name: make_filled_buffer(buffer_class, size, sampler=sampler, pixels=pixels)
            for name, buffer_class in buffer_classes.items()
        }

    print(f"{rows:,} rows, add() row by row")
    compare_buffers(plain := make_pair(rows), generate_episodes(rows), 20, by_row=True)
    for name, buffer in plain.items():
        with tempfile.TemporaryDirectory() as directory:
            saving, loading = (
                measure_cpu_time(partial(method, directory)) for method in (buffer.dumps, buffer.loads)
            )
        print(f"  {name:28} dumps {1e3 * saving:7.0f} ms   loads {1e3 * loading:6.0f} ms")
    samplers = {
        "prioritized": lambda: PrioritizedSampler(rows, 0.6, 0.4),
        "without replacement": SamplerWithoutReplacement,
        "slices": lambda: SliceSampler(slice_len=8, end_key=("next", "done"), cache_values=True),
    }
    for name, sampler in samplers.items():
        print(f"{rows:,} rows, {name}")
        compare_buffers(make_pair(rows, sampler), generate_episodes(rows), 10)
    print(f"{rows // 100:,} rows with 64×64 pixels")
    compare_buffers(make_pair(rows // 100, pixels=True), generate_episodes(rows // 100, pixels=True), 5)


class Shape(NamedTuple):
    """A workload. Each write holds `steps` steps of each environment. Each step draws once."""

    observation: tuple[int, ...]
    num_envs: int = 1
    steps: int = EPISODE_LENGTH
    batch: int = BATCH_SIZE
    capacity: int = 100_000
    timed_writes: int = 100
    uses_add: bool = False
    is_shuffled: bool = False


class ZeroEstimator(Estimator):
    """Costs nothing, so that a timing shows the overhead of the layer and of the core's index."""

    def update(self, history, rng):
        return np.zeros(history.closed)


class RampEstimator(Estimator):
    """Costs nothing either, but its weights are not uniform, so that batches are sampled by ω."""

    def update(self, history, rng):
        return np.linspace(-1, 0, history.closed)


ESTIMATORS = {"default": lambda: None, "zero": ZeroEstimator, "ramp": RampEstimator}


SHAPES = {
    "episodes": Shape((OBSERVATION_SIZE,), timed_writes=60),
    "add": Shape((OBSERVATION_SIZE,), timed_writes=40, uses_add=True),
    "2,048 unrelated rows": Shape((OBSERVATION_SIZE,), 2048, 1, timed_writes=400, is_shuffled=True),
    "64 environments": Shape((OBSERVATION_SIZE,), 64, 1, timed_writes=2000),
    "4,096 environments": Shape((OBSERVATION_SIZE,), 4096, 1, capacity=2**20, timed_writes=400),
    "2,000 features": Shape((2000,), capacity=20_000),
    "4×84×84 frames": Shape((4, 84, 84), batch=32, capacity=10_000, timed_writes=60),
}


def generate_writes(shape: Shape) -> Iterator[TensorDict]:
    """Writes whose reward drifts. Each environment's episodes last 200 steps, and end at its own times."""
    size = (shape.num_envs, shape.steps)
    pool = torch.randn(shape.num_envs, shape.steps + 7, *shape.observation)
    if len(shape.observation) > 1:
        pool = (128 + 32 * pool).clamp(0, 255).byte()
    for index in count():
        step = index * shape.steps + torch.arange(shape.steps).expand(size)
        states = pool[:, (index * shape.steps + torch.arange(shape.steps + 1)) % pool.shape[1]]
        action = torch.randn(*size, ACTION_SIZE)
        age = step + torch.arange(shape.num_envs)[:, None]
        reward = (action[..., 0] - torch.sin(step * math.tau / 10_000)).abs()
        outcome = {
            "observation": states[:, 1:],
            "reward": reward[..., None],
            "done": age[..., None] % 200 == 199,
        }
        ids = {"traj_ids": age // 200 * shape.num_envs + torch.arange(shape.num_envs)[:, None]}
        rows = TensorDict(
            observation=states[:, :-1], action=action, next=outcome, collector=ids, batch_size=size
        )
        if shape.is_shuffled:
            # No row continues another, and no id says so.
            del rows["collector"]
            rows["observation"] = torch.randn_like(rows["observation"])
        yield rows.reshape(-1)


def benchmark_shapes(name: str, estimator: str) -> None:
    """Times the writes and draws that follow the filling of a buffer, and the filling too."""
    shape, writes = SHAPES[name], generate_writes(SHAPES[name])
    buffer_factories = [
        partial(TimeWeightedReplayBuffer, estimator=ESTIMATORS[estimator]()),
        partial(Buffer, sampler=PrioritizedSampler(shape.capacity, 0.6, 0.4)),
    ]
    buffers = [
        make(storage=LazyTensorStorage(shape.capacity), batch_size=shape.batch) for make in buffer_factories
    ]
    fill_write_count = shape.capacity // (shape.num_envs * shape.steps)
    durations = torch.zeros(2, 2, dtype=torch.float64)
    for index in range(fill_write_count + shape.timed_writes):
        rows, is_full = next(writes), index >= fill_write_count
        for buffer_index, buffer in enumerate(buffers):
            uses_add = shape.uses_add and is_full
            for piece in rows.clone().unbind(0) if uses_add else [rows.clone()]:
                duration = measure_cpu_time(partial(buffer.add if uses_add else buffer.extend, piece))
                for _ in range(1 if uses_add else shape.steps * is_full):
                    duration += measure_cpu_time(partial(sample_batch, buffer))
                durations[int(is_full), buffer_index] += duration
    weighted, prioritized = 1e6 * durations[1] / shape.timed_writes / shape.steps
    print(
        f"{name:20} step {weighted:6.0f} µs   prioritized {prioritized:6.0f} µs   "
        f"ratio {weighted / prioritized:.2f}   "
        f"filling {durations[0, 0]:.1f} s against {durations[0, 1]:.1f}",
        flush=True,
    )


def run_soak_test(total: int, capacity: int = 1_000_000, episodes_in_write: int = 40) -> None:
    buffer = TimeWeightedReplayBuffer(storage=LazyTensorStorage(capacity), batch_size=BATCH_SIZE)
    buffer.extend(make_episodes(0, 1))
    finished, draws = threading.Event(), []

    def read() -> None:
        while not finished.wait(0.01):
            start = time.thread_time()
            assert buffer.sample()["omega"].isfinite().all()
            draws.append(time.thread_time() - start)

    reader = threading.Thread(target=read)
    reader.start()
    tenth = total // EPISODE_LENGTH // 10
    try:
        for part in range(10):
            start = time.thread_time()
            for first_episode in range(part * tenth, (part + 1) * tenth, episodes_in_write):
                buffer.extend(make_episodes(first_episode, episodes_in_write))
            write = 1e6 * (time.thread_time() - start) / tenth / EPISODE_LENGTH
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            median = 1e6 * statistics.median(draws)
            draws.clear()
            print(
                f"{buffer.write_count:12,} rows  write {write:4.1f} µs a row  "
                f"draw {median:4.0f} µs  peak {peak:.0f} MB",
                flush=True,
            )
    finally:
        finished.set()
        reader.join()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--shapes", nargs="*", choices=SHAPES)
    parser.add_argument("--estimator", choices=ESTIMATORS, default="default", help="for --shapes")
    parser.add_argument("--interfaces", action="store_true")
    parser.add_argument("--soak", type=int, metavar="ROWS")
    arguments = parser.parse_args()
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if arguments.soak:
        run_soak_test(arguments.soak)
        return
    if arguments.shapes is not None:
        for name in arguments.shapes or SHAPES:
            benchmark_shapes(name, arguments.estimator)
        return
    for rows in arguments.rows:
        (benchmark_interfaces if arguments.interfaces else benchmark_steps)(rows)


if __name__ == "__main__":
    main()
