import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.data import LazyTensorStorage

from synthetic import CountingEnv, get_weight_fraction, make_buffer, make_reversal_episodes


@pytest.mark.parametrize("collector_class", [MultiSyncCollector, MultiAsyncCollector])
def test_collector_processes_share_one_episode_counter(collector_class):
    buffer = make_buffer()
    env_factories = [partial(CountingEnv, 10, 0), partial(CountingEnv, 13, 1)]
    collector = collector_class(
        env_factories, None, frames_per_batch=48, total_frames=288, replay_buffer=buffer
    )
    try:
        for _ in collector:
            assert buffer.sample()["omega"].isfinite().all()
    finally:
        collector.shutdown()
    rows = buffer[:]
    pairs = torch.stack([rows["info", "serial"].flatten(), rows["episode"]], 1).unique(dim=0)
    assert len(pairs) == len(pairs[:, 0].unique()) == len(pairs[:, 1].unique()) > 20
    assert (buffer.omega() > 0.1).all()


@pytest.mark.parametrize("ndim", [1, 2])
def test_shared_buffer_trains_its_estimator_on_read(ndim):
    writes = [rows if ndim == 1 else rows[None] for rows in make_reversal_episodes()]
    buffer = make_buffer(writes[:5], storage=LazyTensorStorage(500, ndim=ndim), shared=True)
    buffer.sample()
    for rows in writes[5:]:
        buffer.extend(rows)
    assert get_weight_fraction(buffer, lambda t: t >= 12) > 0.9


def test_ray_actor_accepts_rows_from_several_collectors():
    """Runs in a network namespace of its own, in which there is only loopback."""
    unshare_command = ["unshare", "--map-root-user", "--net"]
    if not os.environ.get("CI") and (
        sys.platform != "linux" or subprocess.run([*unshare_command, "true"]).returncode
    ):
        pytest.skip("needs Linux network namespaces, to keep Ray off the network")
    support = Path(__file__).parents[1] / "support"
    command = [*unshare_command, sys.executable, str(support / "ray_scenario.py")]
    result = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(support)}, capture_output=True, text=True, timeout=480
    )
    assert "scenario passed" in result.stdout, result.stderr[-4000:]
