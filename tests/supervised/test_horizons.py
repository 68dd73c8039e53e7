import datetime

import numpy as np
import pandas as pd
import pytest

from omegabuffer.arrays import TimeWeights
from omegabuffer.supervised.horizons import find_longest_cycle, parse_horizon


@pytest.mark.parametrize(
    "horizon",
    [14, "14", "2 weeks", "2W", "336h", datetime.timedelta(14), np.timedelta64(2, "W"), pd.Timedelta("14D")],
)
def test_horizon_is_parsed_as_days(horizon):
    assert parse_horizon(horizon, dates=True) == pytest.approx(14)


@pytest.mark.parametrize("horizon", [0, -1, np.nan, np.inf, "", "3m", "soon"])
def test_invalid_or_ambiguous_horizon_is_rejected(horizon):
    with pytest.raises(ValueError, match="horizon must be"):
        parse_horizon(horizon, dates=True)


def test_longest_cycle_is_detected():
    t = np.arange(5000.0)
    noise = np.random.default_rng(0).normal(size=(5000, 2))
    values = noise + np.column_stack([np.sin(2 * np.pi * t / 24), np.sin(2 * np.pi * t / 168) + t / 1000])
    assert find_longest_cycle(t, values, dates=False) == pytest.approx(168, rel=0.01)


def test_annual_cycle_needs_fewer_repeats_than_other_cycles():
    t = np.arange(600.0)
    values = (np.sin(2 * np.pi * t / 365.25) + np.random.default_rng(0).normal(size=600))[:, None]
    assert [find_longest_cycle(t, values, dates=dates) for dates in (True, False)] == [365.25, None]


@pytest.mark.parametrize("seed", range(3))
def test_noise_random_walks_and_steps_have_no_cycle(seed):
    t, noise = np.arange(2000.0), np.random.default_rng(seed).normal(size=(2000, 9))
    values = np.hstack([noise[:, :3], noise[:, 3:6].cumsum(0), noise[:, 6:] + 5 * (t[:, None] > 1300)])
    assert find_longest_cycle(t, values, dates=False) is None


def make_seasonal_data(days):
    """Four rows a day. Heat raises sales in summer and lowers them in winter."""
    rng, day = np.random.default_rng(0), np.repeat(np.arange(days), 4)
    season, x = np.sin(2 * np.pi * day / 365.25), rng.normal(size=len(day))
    return (
        x,
        np.datetime64("2020-01-01") + day.astype("m8[D]"),
        2 * season + x * season + 0.5 * rng.normal(size=len(day)),
        season,
    )


def test_default_horizon_keeps_all_seasons_and_short_horizon_selects_next():
    x, t, y, season = make_seasonal_data(3 * 365 + 70)
    fit = TimeWeights(x, t, y)
    assert fit.horizon == fit.cycle == 365.25
    assert abs(np.average(season, weights=fit.weights)) < 0.15
    assert np.average(season, weights=TimeWeights(x, t, y, horizon="1 month").weights) > 0.7


def test_level_shift_is_detected_in_seasonal_data():
    x, t, y, _ = make_seasonal_data(4 * 365)
    is_new = t >= t[-1] - np.timedelta64(100, "D")
    assert np.average(is_new, weights=TimeWeights(x, t, y - 12 * is_new).weights) > 0.8


def test_unlabelled_weights_cover_a_whole_cycle():
    _, t, y, season = make_seasonal_data(3 * 365 + 70)
    assert abs(np.average(season, weights=TimeWeights(y, t).weights)) < 0.15


def test_vanished_class_keeps_a_tenth_of_its_frequency():
    rng, t = np.random.default_rng(0), np.arange(3000) // 100
    y = rng.random(3000) < np.where(t < 20, 0.45, 0)
    weights = TimeWeights(rng.normal(size=3000), t, y).weights
    assert np.average(y, weights=weights) == pytest.approx(y.mean() / 10, rel=0.1)
