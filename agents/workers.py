"""A process pool for parallel training runs."""

import multiprocessing
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.pool import Pool

import mujoco


@contextmanager
def open_worker_pool(processes: int) -> Iterator[Pool]:
    """Yields a pool of `processes` workers. They are reused across runs, so each imports PyTorch once."""
    with multiprocessing.get_context("spawn").Pool(processes, _initialize_worker) as pool:
        yield pool
        pool.close()
        pool.join()


def _initialize_worker() -> None:
    # On SIGINT the parent process terminates the workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    mujoco.set_mju_user_warning(_report_mujoco_warning)


def _report_mujoco_warning(message: str) -> None:
    # Gymnasium's own models use this deprecated setting, and a user can do nothing about it.
    if "settotalmass" not in message:
        print(f"MuJoCo: {message}", file=sys.stderr)
