"""A buffer in a Ray actor, fed by remote collectors. `test_processes.py` isolates and runs it."""

import tempfile

from isolated_ray import prepare_backend_options


def collect_rows(client, name):
    import math

    from torchrl.collectors import Collector

    from synthetic import CountingEnv

    class SignedRewardEnv(CountingEnv):
        def _step(self, tensordict):
            step = super()._step(tensordict)
            step["reward"] *= math.copysign(1, sign)
            return step

    batches = iter(Collector(SignedRewardEnv(25, name), None, frames_per_batch=20, total_frames=-1))
    while True:
        sign = yield
        for _ in range(5):
            client.extend(next(batches))


class RemoteCollector:
    def __init__(self, client, name):
        self.generator = collect_rows(client, name)
        next(self.generator)

    def write_rows(self, sign):
        self.generator.send(sign)


def main(home):
    options = prepare_backend_options(home)

    import ray
    import torch
    from torchrl.data import LazyTensorStorage

    from omegabuffer import TimeWeightedReplayBuffer

    buffer = TimeWeightedReplayBuffer(
        storage=lambda: LazyTensorStorage(10_000),
        batch_size=256,
        service_backend="ray",
        service_backend_options=options,
    )
    try:
        collectors = [ray.remote(RemoteCollector).remote(buffer.client(), name) for name in range(2)]
        for sign in [1] * 4 + [-1] * 4:
            ray.get([collector.write_rows.remote(sign) for collector in collectors])
        rows = buffer[:]
        pairs = torch.stack([rows["info", "serial"].flatten(), rows["episode"]], 1).unique(dim=0)
        assert len(pairs) == len(pairs[:, 0].unique()) == len(pairs[:, 1].unique()) == 64
        assert (buffer.sample()["episode"] >= 32).float().mean() > 0.85
        assert buffer.client().diagnostics()["drift_evidence"] > 1
        print("scenario passed")
    finally:
        buffer.shutdown()
        ray.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
