"""Write order defines the present, regardless of episode ids and timestamps."""

import pytest
import torch
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from synthetic import make_buffer, make_wind_rows, sample_new_wind_fraction

pytestmark = pytest.mark.filterwarnings("ignore:Got conflicting batch_sizes")


def write_rows(buffer, rows, layout, steps):
    for part in rows.split(steps, 1):
        if layout == "step by step":
            part = part.transpose(0, 1)
        buffer.extend(part if layout in ("slots", "ndim=2") else part.reshape(-1))
    return buffer


@pytest.mark.parametrize("layout", ["flat", "step by step", "slots", "ndim=2"])
@pytest.mark.parametrize(("length", "stagger"), [(10**9, 0), (70, 11)])
def test_parallel_environments_in_long_or_staggered_episodes(layout, length, stagger):
    rows = make_wind_rows([1] * 300 + [-1] * 200, 8, length, stagger)
    buffer = write_rows(
        make_buffer(storage=LazyTensorStorage(4000, ndim=2 if layout == "ndim=2" else 1)), rows, layout, 20
    )
    assert sample_new_wind_fraction(buffer) > 0.9
    stored = buffer[:].reshape(-1)
    pairs = torch.stack([stored["collector", "traj_ids"], stored["episode"]], 1).unique(dim=0)
    assert len(pairs) == len(pairs[:, 0].unique()) == len(pairs[:, 1].unique())


def test_change_within_one_flattened_write_of_parallel_environments():
    assert (
        sample_new_wind_fraction(make_buffer([make_wind_rows([1] * 1200 + [-1] * 800, 2).reshape(-1)])) > 0.9
    )


@pytest.mark.parametrize("layout", ["flat", "step by step"])
def test_constant_difference_between_environments_is_not_drift(layout):
    rows = make_wind_rows([0] * 400, 32)
    rows["next", "reward"][16:] += 5
    buffer = write_rows(make_buffer(storage=LazyTensorStorage(20_000)), rows, layout, 10)
    is_second_half = buffer[:]["collector", "traj_ids"] >= 16
    assert buffer.omega()[is_second_half].mean() == pytest.approx(1, abs=0.15)


TIMESTAMPS = {
    "restarts": lambda step, env: step % 330,
    "staggered": lambda step, env: step + 1000 * (3 - env),
    "decreasing": lambda step, env: -step,
    "constant": lambda step, env: 0 * step,
    "one outlier row": lambda step, env: torch.where((step == 100) & (env == 0), 10**12, step),
    "one outlier write": lambda step, env: torch.where(step // 25 == 4, 1000 * step, step),
}


@pytest.mark.parametrize("pattern", TIMESTAMPS)
@pytest.mark.parametrize(("key", "num_envs"), [("clock", 1), ("clock", 4), ("episode", 4)])
def test_write_order_overrides_timestamps_and_episode_ids(pattern, key, num_envs):
    rows = make_wind_rows([1] * 400 + [-1] * 400, num_envs, 50)
    rows[key] = TIMESTAMPS[pattern](rows["info", "step"], torch.arange(num_envs)[:, None])
    buffer = write_rows(make_buffer(time_key="clock" if key == "clock" else None), rows, "flat", 25)
    assert sample_new_wind_fraction(buffer) > 0.9
    assert sorted(buffer[:][key].tolist()) == sorted(rows[key].flatten().tolist())


@pytest.mark.parametrize("pattern", ["restarts", "one outlier row"])
def test_prefilled_storage_uses_write_order_when_timestamps_are_not_monotonic(pattern):
    rows = make_wind_rows([1] * 1000 + [-1] * 600, length=25)[0]
    rows["clock"] = TIMESTAMPS[pattern](rows["info", "step"] // (3 if pattern == "restarts" else 1), 0)
    storage = LazyTensorStorage(1600)
    TensorDictReplayBuffer(storage=storage).extend(rows)
    assert sample_new_wind_fraction(make_buffer(storage=storage, time_key="clock")) > 0.9


def test_outlier_timestamps_do_not_reorder_a_write():
    rows = make_wind_rows([1] * 1000 + [-1] * 600, length=25)[0]
    rows["clock"] = 1_700_000_000 + rows["info", "counter"]
    rows["clock"][100:125] *= 1000
    buffer = make_buffer([rows], time_key="clock")
    assert sample_new_wind_fraction(buffer) > 0.9
    assert max(buffer.diagnostics()["times"]) == 1_700_000_063


def test_time_key_does_not_affect_episode_ids():
    rows = make_wind_rows([1] * 200, length=20)[0].exclude("collector")
    buffer = make_buffer(rows.set("clock", rows["info", "step"] / 7).split(30), time_key="clock")
    assert torch.equal(buffer[:]["episode"], rows["info", "counter"])
    assert len(buffer.query()) == 10


@pytest.mark.parametrize(("num_envs", "before", "after", "steps"), [(4, 510, 200, 2), (512, 96, 48, 24)])
def test_change_within_a_period_is_found_for_any_environment_count(num_envs, before, after, steps):
    """The new wind also moves the states out of distribution, where only that period has old rows."""
    rows = make_wind_rows([1] * before + [-1] * after, num_envs)
    buffer = write_rows(make_buffer(storage=LazyTensorStorage(rows.numel())), rows, "flat", steps)
    assert sample_new_wind_fraction(buffer) > 0.9
