import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omegabuffer.core.history import MAX_PERIOD_COUNT, History, Regrouping


def get_slots_in_write_order(history):
    return history.slots_at(np.arange(history.edges[0], history.edges[-1]))


@given(st.integers(0, 10_000), st.booleans(), st.sampled_from([1, 3]), st.booleans())
def test_index_matches_list_under_random_overwrites(seed, counts_episodes, num_envs, is_round_robin):
    rng = np.random.default_rng(seed)
    history, expected_slots, cursor, timestamp, ticks = History(None, 150), [], 0, 0.0, np.zeros(0)
    for _ in range(30):
        count = int(rng.choice([1, 7, 40, 150]))
        slots = (cursor + np.arange(count)) % 150 if is_round_robin else rng.choice(150, count, replace=False)
        times = timestamp + np.cumsum(rng.random(count) < 0.05)
        cursor, timestamp = cursor + count, times[-1]
        if regrouping := history.remove(slots):
            ticks = regrouping.apply(ticks)
        assert np.array_equal(ticks, history.ticks)
        history.append(slots, times, counts_episodes=counts_episodes, num_envs=num_envs)
        expected_slots, ticks = (
            [slot for slot in expected_slots if slot not in set(slots)] + slots.tolist(),
            history.ticks,
        )
        assert get_slots_in_write_order(history).tolist() == expected_slots
        assert (history.counts > 0).all()
        assert (np.diff(history.ticks) >= 0).all()
        expected = np.repeat(np.arange(len(history.times)), history.counts)
        assert (history.periods_of(np.array(expected_slots)) == expected).all()


@pytest.mark.parametrize("rows_in_write", [1, 7, 25, 500])
def test_periods_match_episodes_for_any_write_size(rows_in_write):
    history = History(None, 1000)
    for start in range(0, 500, rows_in_write):
        slots = np.arange(start, min(start + rows_in_write, 500))
        history.append(slots, (slots // 25).astype(float))
    assert history.counts.tolist() == [25] * 20
    assert history.times.tolist() == history.ticks.tolist() == list(range(20))


def test_equal_timestamps_form_one_period_in_write_order():
    history = History(None, 600)
    history.append(np.arange(600), np.repeat([5.0, 1e9, -3.0], 200), counts_episodes=False)
    assert history.times.tolist() == [5, 1e9, -3]
    assert history.ticks.tolist() == [0, 1, 2]


@pytest.mark.parametrize("num_envs", [1, 4])
def test_long_episode_is_split_into_periods(num_envs):
    history = History(None, 4000)
    history.append(np.arange(1000 * num_envs), np.arange(1000.0 * num_envs) % num_envs, num_envs=num_envs)
    assert history.counts.tolist() == [100] * 10 * num_envs


def test_regrouping_averages_merged_periods_and_drops_evicted_periods():
    regrouping = Regrouping(
        np.array([False, True, False, True, False]), np.array([1, 3]), np.array([0.25, 0.5])
    )
    assert regrouping.apply(np.array([9.0, 0, 4, 1, 3])).tolist() == [1, 2]
    assert regrouping.apply(np.array([[9.0], [0], [4], [1]])).tolist() == [[1], [1]]


def test_merge_preserves_regime_boundaries():
    history, regimes = History(None, 10**6), np.zeros((0, 1))
    for write in range(80):
        slots = np.arange(write * 2000, (write + 1) * 2000)
        history.append(slots, (slots // 20).astype(float))
        while len(history.times) > MAX_PERIOD_COUNT:
            regimes = history.merge(regimes).apply(regimes)
        regimes = np.concatenate([regimes, history.times[len(regimes) :, None] // 37 % 2])
    assert len(history) == 160_000
    assert set(regimes[:, 0]) == {0, 1}
