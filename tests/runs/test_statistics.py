import io

import numpy as np
import pytest

from omegabuffer.report.figures import draw_curves
from omegabuffer.runs.statistics import Curve, compute_band, compute_confidence_interval, compute_score


def test_confidence_interval_matches_t_table():
    mean, half_width = compute_confidence_interval([1, 2, 3, 4, 5])
    assert mean == 3
    assert half_width == pytest.approx(2.776 * np.sqrt(2.5 / 5), abs=1e-3)
    assert np.isnan(compute_confidence_interval([1])[1])


def test_score_is_mean_of_second_half():
    assert Curve(np.array([10, 20, 30, 40]), np.array([9.0, 9, 1, 3])).compute_second_half_mean() == 2


def test_fault_score_weights_episodes_after_fault_by_length():
    steps, returns = np.array([90, 110, 120, 150]), np.array([99.0, 99, 1, 5])
    assert compute_score(Curve(steps, returns), 100) == 4


def test_band_interpolates_curves_over_common_step_range():
    steps = [np.arange(1.0, 1001), np.arange(2.0, 801, 2)]
    result = compute_band([Curve(steps[0], steps[0] + 10), Curve(steps[1], steps[1] - 10)], max_points=20)
    assert len(result.steps) == 20
    assert result.steps[-1] < 800
    np.testing.assert_allclose(result.mean, result.steps, atol=0.5)
    np.testing.assert_allclose(result.half_width, 12.706 * 10, rtol=0.05)


def test_labels_are_escaped_and_single_point_curve_renders():
    curve = Curve(np.array([5.0]), np.array([1.0]))
    figure = draw_curves({r"$\oops$": {r"_$\oops$": [curve]}})
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == [r"_$\oops$"]
