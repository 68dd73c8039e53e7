import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage
from torchrl.envs import MultiStepTransform, SerialEnv

from synthetic import CountingEnv, make_buffer, make_episode, make_episodes


def get_stored_rows(buffer):
    return buffer[:].reshape(-1)


def assert_episode_ids_match(rows, expected=None):
    expected = rows["info", "serial"].flatten() if expected is None else expected
    pairs = torch.stack([expected, rows["episode"]], 1).unique(dim=0)
    assert len(pairs) == len(expected.unique()) == len(rows["episode"].unique())
    assert rows["episode"].unique().tolist() == list(range(len(pairs)))


def assert_episode_ids_follow_start_order(rows):
    global_steps = rows["info", "global_step"].flatten()
    starts = torch.stack(
        [global_steps[rows["episode"] == episode_id].min() for episode_id in rows["episode"].unique()]
    )
    assert (starts.diff() >= 0).all()


def make_batched_env(lengths=(7, 10, 13)):
    return SerialEnv(len(lengths), [lambda n=n, i=i: CountingEnv(n, i) for i, n in enumerate(lengths)])


def collect_batches(env, frames=48, batches=4, **options):
    collector = Collector(env, None, frames_per_batch=frames, total_frames=frames * batches, **options)
    return [batch.clone() for batch in collector]


@pytest.mark.parametrize("size", [1, 7, 25, 60, 100])
def test_episode_ids_are_independent_of_write_size(size):
    rows = torch.cat(make_episodes([0] * 4))
    buffer = make_buffer(rows.split(size) if size > 1 else ())
    for row in rows if size == 1 else ():
        buffer.add(row)
    assert buffer[:]["episode"].tolist() == (torch.arange(100) // 25).tolist()


def test_done_flags_delimit_episodes_without_an_observation_chain():
    rows = torch.cat(make_episodes([0] * 4))
    rows["observation"] = torch.randn(100, 2)
    assert make_buffer(rows.split(30))[:]["episode"].tolist() == (torch.arange(100) // 25).tolist()


def test_truncated_rollouts_are_separate_episodes():
    env = CountingEnv(50)
    assert_episode_ids_match(get_stored_rows(make_buffer([env.rollout(8) for _ in range(5)])))


@pytest.mark.parametrize("options", [{}, {"reset_at_each_iter": True}, {"set_truncated": True}], ids=str)
@pytest.mark.parametrize("parallel", [False, True])
def test_collector_batches_get_correct_episode_ids(options, parallel):
    env = make_batched_env() if parallel else CountingEnv()
    rows = get_stored_rows(make_buffer([batch.reshape(-1) for batch in collect_batches(env, **options)]))
    assert_episode_ids_match(rows)
    assert_episode_ids_follow_start_order(rows)


@pytest.mark.parametrize("lengths", [(7, 10, 13), (8, 8, 8)])
@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("layout", ["flat", "ndim=2", "whole", "steps", "flat steps"])
def test_batched_environments_get_correct_episode_ids(layout, ids, lengths):
    batches = [
        batch if ids else batch.exclude("collector") for batch in collect_batches(make_batched_env(lengths))
    ]
    buffer = make_buffer(storage=LazyTensorStorage(999, ndim=2 if layout in ("ndim=2", "steps") else 1))
    for batch in batches:
        if layout.endswith("steps"):
            for steps in batch.split(2, 1) if layout == "steps" else batch.unbind(1):
                buffer.extend(steps)
        else:
            buffer.extend(batch.reshape(-1) if layout == "flat" else batch)
    rows = get_stored_rows(buffer)
    if layout == "flat steps" and not ids:
        # Nothing in the very first step shows that its rows come from different environments.
        rows = rows[3:]
        rows["episode"] = rows["episode"].unique(return_inverse=True)[1]
    assert_episode_ids_match(rows)
    if ids or not layout.startswith("flat"):
        assert_episode_ids_follow_start_order(rows)


def test_padding_of_split_trajectories_is_never_sampled():
    batches = collect_batches(make_batched_env(), split_trajs=True)
    buffer = make_buffer([batch.reshape(-1) for batch in batches])
    rows = get_stored_rows(buffer)
    valid_mask = rows["collector", "mask"]
    assert not valid_mask.all()
    assert (rows["episode"][~valid_mask] == -1).all()
    assert_episode_ids_match(rows[valid_mask])
    assert buffer.sample()["collector", "mask"].all()


def test_restarted_collector_starts_new_episodes():
    assert_episode_ids_match(
        get_stored_rows(
            make_buffer(collect_batches(CountingEnv(10, 0), 7, 1) + collect_batches(CountingEnv(10, 1), 7, 5))
        )
    )


def test_interleaved_collectors_with_equal_trajectory_ids_are_distinguished():
    rounds = zip(collect_batches(CountingEnv(10, 0), 7), collect_batches(CountingEnv(10, 1), 7), strict=True)
    assert_episode_ids_match(get_stored_rows(make_buffer([batch for batches in rounds for batch in batches])))


def test_truncated_flag_does_not_end_an_episode():
    rows = torch.cat(make_episodes([0] * 2))
    rows["next", "truncated"] = torch.ones(50, 1, dtype=torch.bool)
    assert make_buffer([rows])[:]["episode"].unique().tolist() == [0, 1]


def test_multi_step_transform_preserves_episode_ids():
    buffer = make_buffer(
        collect_batches(CountingEnv(), 16), transform=MultiStepTransform(n_steps=3, gamma=0.9)
    )
    assert len(buffer) == 61
    assert_episode_ids_match(buffer.storage[:])


def test_continuing_task_is_one_episode_with_nonuniform_weights():
    rows = torch.cat([make_episode(0.0, 1500), make_episode(3.0, 1000, seed=1)]).exclude(("next", "done"))
    rows["next", "observation"] -= rows["observation"]
    rows["observation"] = torch.zeros(2500, 2)
    rows["next", "reward"].zero_()
    buffer = make_buffer(rows.split(50))
    assert buffer[:]["episode"].bincount().tolist() == [2500]
    assert buffer.omega()[1500:].sum() > 0.9 * 2500


def test_rewritten_rows_keep_their_episode_ids():
    buffer = make_buffer(make_episodes([0] * 3))
    buffer[:25] = buffer[:25].clone()
    buffer.extend(make_episode(seed=9))
    assert buffer[:]["episode"].tolist() == (torch.arange(100) // 25).tolist()


def test_user_episode_ids_are_preserved():
    writes = [rows.set("episode", torch.full((25,), 70 + i)) for i, rows in enumerate(make_episodes([0, 0]))]
    assert make_buffer([*writes, make_episode(seed=5)])[:]["episode"].unique().tolist() == [70, 71, 72]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("ids", "flat"), [(True, True), (True, False), (False, True), (False, False)])
def test_many_environments_written_step_by_step_get_correct_episode_ids(seed, ids, flat):
    generator, count = torch.Generator().manual_seed(seed), 40
    expected, state = torch.arange(count), torch.randn(count, 2, generator=generator)
    writes = []
    for step in range(30):
        next_state = torch.randn(count, 2, generator=generator)
        # Once, all episodes end together.
        done = (torch.rand(count, generator=generator) < 0.15) | (step == 20)
        outcome = {"observation": next_state, "reward": next_state[:, :1], "done": done[:, None]}
        rows = TensorDict(observation=state, next=outcome, info={"serial": expected}, batch_size=count)
        if ids:
            rows["collector", "traj_ids"] = expected
        writes.append(rows if flat else rows[:, None])
        expected = torch.where(done, expected.max() + done.cumsum(0), expected)
        state = torch.where(done[:, None], torch.randn(count, 2, generator=generator), next_state)
    # The first flat write shows no chain yet, so without ids it reads as one environment.
    rows = get_stored_rows(make_buffer(writes))[0 if ids or not flat else 21 * count :]
    assert torch.equal(
        rows["episode"].unique(return_inverse=True)[1], rows["info", "serial"].unique(return_inverse=True)[1]
    )
