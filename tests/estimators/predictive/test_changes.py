"""Abrupt changes with known truth, through `Reweighter`."""

import copy

import numpy as np
import pytest

from omegabuffer import Reweighter, Transitions
from omegabuffer.estimators import PredictiveSettings
from square import SquareStream, compute_effective_fraction


def reverse_on_right(state, indices):
    return np.where(state[:, :1] > 0.5, -1, 1)


def reverse_on_left(state, indices):
    return np.where(abs(state[:, :1]) > 0.5, -1, 1)


@pytest.mark.parametrize("change", [{"gain": [0, 1]}, {"gain": 0.5}, {"reward_sign": -1}], ids=str)
def test_first_change_is_found_within_400_rows(stream, change):
    stream.write_rows(400, **change)
    assert stream.changes == [60]
    assert stream.get_weight_fraction(slice(3000, None)) > 0.6
    assert compute_effective_fraction(stream.omega[3000:]) > 0.95
    assert stream.weights.diagnostics()["drift_evidence"] > 0.3


def test_row_weight_falls_with_its_own_error(stream):
    stream.write_rows(1000, gain=np.array([0.6, 1]))
    command, omega = abs(stream.action[:3000, 0]), stream.omega / stream.omega[-1]
    assert stream.changes == [60]
    assert omega[:3000][command > 0.4].max() < 0.02
    assert omega[:3000][command < 0.04].mean() > 0.7


def test_row_weight_falls_with_size_of_change(stream):
    streams = [copy.deepcopy(stream).write_rows(1500, offset=[size, 0]) for size in (0.003, 0.015, 0.05)]
    mild, moderate, severe = (each.omega[:3000].mean() / each.omega[-1] for each in streams)
    assert mild > 0.8
    assert 0.03 < moderate < 0.6
    assert severe < 0.01


def test_stored_reset_steps_do_not_hide_change():
    def insert_resets(state, next_state):
        next_state[24::25] = state[:2]

    stream = (
        SquareStream().write_rows(3000, corrupt=insert_resets).write_rows(400, gain=-1, corrupt=insert_resets)
    )
    assert stream.get_weight_fraction(slice(3000, None)) > 0.85


def test_local_change_keeps_unaffected_rows(stream):
    stream.write_rows(1000, gain=reverse_on_right)
    is_stale = (stream.state[:4000, 0] > 0.5) & (np.arange(4000) < 3000)
    assert stream.omega[is_stale].mean() < 0.1
    assert compute_effective_fraction(stream.omega[~is_stale]) > 0.85
    assert stream.omega.mean() == pytest.approx(1, abs=0.03)
    assert is_stale[stream.weights.sample(2000)].mean() < 0.03


def test_second_local_change_keeps_rows_that_neither_affects(stream):
    stream.write_rows(1500, gain=reverse_on_right).write_rows(1500, gain=reverse_on_left)
    position, omega = stream.state[:3000, 0], stream.omega[:3000]
    assert stream.changes == [60, 90]
    assert omega[abs(position) < 0.4].mean() > 0.9
    assert omega[abs(position) > 0.6].mean() < 0.1


def test_new_termination_rule_is_local_change(stream):
    stream.write_rows(1200, wall=0.7)
    is_stale = (stream.next_state[:4200, 1] > 0.7) & (np.arange(4200) < 3000)
    assert stream.omega[is_stale].mean() < 0.2
    assert compute_effective_fraction(stream.omega[~is_stale]) > 0.7


def test_large_change_in_few_states_is_found(stream):
    stream.write_rows(2000, gain=lambda state, _: np.where(state[:, :1] > 0.88, -6, 1))
    position = stream.state[:3000, 0]
    assert stream.omega[:3000][position > 0.9].mean() < 0.3
    assert stream.omega[:3000][position < 0.7].mean() > 0.95


@pytest.mark.parametrize("write_size", [1, 50])
def test_state_saved_during_local_change_resumes_exactly(stream, write_size):
    stream.write_rows(650, gain=reverse_on_right, write_size=write_size)
    resumed = copy.deepcopy(stream)
    resumed.weights.reset()
    resumed.weights.load_state_dict(stream.weights.state_dict())
    assert stream.weights.estimator.weighs_rows
    for each in (resumed, stream):
        each.write_rows(400, gain=reverse_on_right, write_size=write_size)
    assert np.array_equal(resumed.omega, stream.omega)


def test_rows_that_overwrite_stale_rows_have_full_weight():
    stream = SquareStream(capacity=2000).write_rows(2000).write_rows(1000, gain=reverse_on_right)
    assert stream.omega[:1000].min() > 0.9
    assert stream.write_rows(1100, gain=reverse_on_right).weights.is_uniform


@pytest.mark.parametrize("fault_rows", [200, 1000])
def test_repair_restores_old_rows(stream, fault_rows):
    stream.write_rows(fault_rows, gain=-1).write_rows(400)
    faulty = slice(3000, 3000 + fault_rows)
    assert stream.changes == [60, 60 + fault_rows // 50]
    assert stream.get_weight_fraction(faulty) < 0.02
    assert compute_effective_fraction(np.delete(stream.omega, faulty)) > 0.9


def test_change_inside_one_large_write_is_found():
    stream = SquareStream().write_rows(
        6000, gain=lambda _, index: np.where(index < 4000, 1, -1)[:, None], write_size=6000
    )
    assert stream.get_weight_fraction(slice(4000, None)) > 0.95
    assert stream.changes == [80]


@pytest.mark.parametrize("regime_rows", [300, 400, 500, 600])
def test_several_changes_inside_one_large_write_are_separated(regime_rows):
    indices = np.arange(4 * regime_rows)
    stream = SquareStream().write_rows(
        len(indices), gain=lambda _, index: (-1) ** (index // regime_rows)[:, None], write_size=len(indices)
    )
    assert stream.get_weight_fraction(indices // regime_rows % 2 == 1) > 0.9


def test_least_rows_holds_after_change():
    stream = SquareStream(least_rows=1000).write_rows(2000).write_rows(300, gain=-1)
    assert stream.weights.diagnostics()["effective_rows"] == pytest.approx(1000, rel=0.05)


def test_change_is_found_in_thousands_of_features():
    mixing = np.random.default_rng(1).normal(size=(2, 2000))
    stream = SquareStream(observe=lambda state: np.tanh(state @ mixing)).write_rows(1500)
    assert stream.write_rows(400, reward_sign=-1).get_weight_fraction(slice(1500, None)) > 0.75


def test_reversed_controls_are_found_in_pixels():
    axis = np.linspace(-1.3, 1.3, 32)

    def render(state):
        across, down = (np.exp(-np.square((axis - state[:, [index]]) / 0.5)) for index in (0, 1))
        return (255 * down[:, None, :, None] * across[:, None, None, :]).astype(np.uint8)

    stream = (
        SquareStream(observe=render).write_rows(2500, reward_sign=0).write_rows(400, gain=-1, reward_sign=0)
    )
    assert stream.get_weight_fraction(slice(2500, None)) > 0.85


def test_fault_hidden_by_feedback_is_found():
    """A controller holds a height. When the motor weakens, only the command changes."""
    rng, gain = np.random.default_rng(0), np.where(np.arange(6000) < 4000, 1.0, 0.7)
    height, noise = rng.normal(size=(2, 6000))
    command = (10 - 0.3 * height + 0.3 * noise) / gain
    next_height = height + 0.05 * (gain * command - 10) + rng.normal(0, 0.5, 6000)
    weights = Reweighter(
        6000, lambda slots: Transitions(height[slots], command[slots], None, next_height[slots]), seed=0
    )
    for episode, slots in enumerate(np.arange(6000).reshape(-1, 100)):
        weights.add(slots, episode=episode)
    assert weights.diagnostics()["changes"] == [40]
    assert weights.omega(np.arange(4000)).mean() < 0.1


def test_broken_robot_in_fleet_is_found_and_other_rows_are_kept():
    def reverse_first_env(state, indices):
        return np.where(indices % 8 == 0, -1, 1)[:, None]

    options = {"write_size": 8, "num_envs": 8}
    stream = (
        SquareStream(14_000).write_rows(4800, **options).write_rows(3200, gain=reverse_first_env, **options)
    )
    assert len(stream.changes) == 1
    assert stream.weights.is_uniform

    omega = stream.write_rows(4000, **options).omega.reshape(-1, 8)
    assert len(stream.changes) == 2
    assert omega[630:970, 0].mean() < 0.05
    assert omega[:, 1:].min() > 0.9


def test_change_in_all_parallel_environments_discounts_all_old_rows():
    options = {"write_size": 8, "num_envs": 8}
    stream = SquareStream().write_rows(4000, **options).write_rows(1200, gain=-1, **options)
    assert len(stream.changes) == 1
    assert stream.get_weight_fraction(slice(3800)) < 0.02


@pytest.mark.parametrize(
    "setting",
    [
        {"recency_share": 1.0},
        {"lead_rows": -1},
        {"steady_rows": np.nan},
        {"false_alarm_rate": 0},
        {"short_window_rows": 5000},
    ],
    ids=str,
)
def test_invalid_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        PredictiveSettings(**setting)
