import io
import subprocess
import sys

import numpy as np
import pytest
import torch

from omegabuffer.changes import AdaptiveRegression, JumpWatcher, find_changes

JUMP_ROWS = [250, 520, 800]


def make_piecewise_regression(seed, noise=0.3):
    rng = np.random.default_rng(seed)
    x, errors = rng.normal(size=(1000, 3)), rng.normal(0, noise, 1000)
    weights = rng.normal(size=(4, 4))[np.searchsorted(JUMP_ROWS, np.arange(1000), side="right")]
    return x, weights[:, 0] + (weights[:, 1:] * x).sum(1) + errors, errors


def assert_jumps_detected(rows, early_tolerance):
    hits = [any(jump - early_tolerance <= row <= jump + 10 for row in rows) for jump in JUMP_ROWS]
    assert all(hits), rows
    assert len(rows) <= len(JUMP_ROWS) + 2


def round_trip_state(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("seed", range(5))
def test_detects_each_jump_with_error_near_noise_level(seed):
    x, y, errors = make_piecewise_regression(seed)
    model = AdaptiveRegression(3)
    predictions, p_change = model.run(x, y)
    assert_jumps_detected(np.flatnonzero(p_change > 0.5), 0)
    assert_jumps_detected(model.changes, 10)
    assert np.abs(predictions - y).mean() < 1.5 * np.abs(errors).mean()


@pytest.mark.parametrize("noise", [0, 1e-5])
def test_detects_jumps_in_noiseless_data(noise):
    x, y, _ = make_piecewise_regression(0, noise)
    model = AdaptiveRegression(3)
    predictions, _ = model.run(x, y)
    assert model.changes == JUMP_ROWS
    assert np.median(np.abs(predictions - y)) < 2e-5


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_results_are_invariant_to_scale_and_offset(scale):
    x, y, _ = make_piecewise_regression(1)
    expected, expected_p_change = AdaptiveRegression(3).run(x, y)
    transformed, transformed_p_change = AdaptiveRegression(3).run(
        (x + 1000) * [scale, 1, -1 / scale], (y - 300) * scale
    )
    np.testing.assert_allclose(transformed[1:] / scale + 300, expected[1:], atol=1e-4)
    np.testing.assert_allclose(transformed_p_change, expected_p_change, atol=1e-4)


def test_detects_jumps_with_constant_and_collinear_columns():
    rng = np.random.default_rng(0)
    signal, level = rng.normal(size=10_000), np.arange(10_000) // 2500 % 2 * 3
    x = np.column_stack([signal, 3 * signal, np.full_like(signal, 7), signal > 0, signal <= 0])
    model = AdaptiveRegression(5)
    predictions, _ = model.run(x, 2 * signal + level + rng.normal(0, 0.1, len(x)))
    assert model.changes == [2500, 5000, 7500]
    assert np.abs(predictions - 2 * signal - level)[-2000:].mean() < 0.03


def test_outlier_is_ignored_and_segments_use_original_units():
    rng = np.random.default_rng(0)
    x = rng.normal(50, 10, (400, 1))
    y = np.where(np.arange(400) < 200, 3, -1) * x[:, 0] + 20 + rng.normal(0, 0.5, 400)
    y[100] += 500
    model = AdaptiveRegression(1)
    model.run(x, y)
    assert model.changes == [200]
    assert [segment.posterior[0].item() for segment in model.segments()] == pytest.approx([3, -1], abs=0.05)
    assert [segment.posterior[1].item() for segment in model.segments()] == pytest.approx([20, 20], abs=2)


def test_gradual_drift_is_tracked_without_change_points():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 1))
    y = np.sin(np.arange(1000) / 80) * x[:, 0] + rng.normal(0, 0.1, 1000)
    model = AdaptiveRegression(1)
    predictions, _ = model.run(x, y)
    assert model.changes == []
    assert model.pace < 1
    assert np.abs(predictions - y).mean() < 0.13


def detect_mean_changes(values):
    model = AdaptiveRegression(0)
    model.run(np.empty((len(values), 0)), np.asarray(values, float))
    return model.changes


STATIONARY_GENERATORS = {
    "rare counts": lambda rng: rng.poisson(0.05, 500),
    "rare failures": lambda rng: rng.random(500) < 0.97,
    "zero-inflated exponential": lambda rng: (rng.random(500) < 0.2) * rng.exponential(5, 500),
    "runs of zeros": lambda rng: rng.normal(size=500) * (np.arange(500) // 100 % 2),
}


@pytest.mark.parametrize("kind", STATIONARY_GENERATORS)
def test_stationary_event_rate_has_no_change_points(kind):
    series = [STATIONARY_GENERATORS[kind](np.random.default_rng(seed)) for seed in range(3)]
    assert sum(len(detect_mean_changes(values)) for values in series) <= 2
    assert [find_changes(np.empty((500, 0)), values).changes for values in series] == [[]] * 3


@pytest.mark.parametrize(("before", "after"), [(0.1, 3), (3, 0)])
def test_detects_change_in_event_rate(before, after):
    counts = np.random.default_rng(0).poisson(np.repeat([before, after], 200))
    ((row, size, confidence),) = find_changes(np.empty((400, 0)), counts).changes
    assert row == pytest.approx(200, abs=5)
    assert size == pytest.approx(after - before, abs=0.4)
    assert confidence > 0.99


def test_detects_noiseless_steps_after_outlier():
    values = np.repeat([0.0, 5, 0], 100)
    values[50] = -9999
    assert detect_mean_changes(values) == [100, 200]


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("row", [0, 1, 3])
def test_warm_up_outlier_does_not_mask_change_after_resume(row, column):
    data = np.random.default_rng(0).normal(size=(150, 2))
    data[:, 1] += 3 * data[:, 0] + 8 * (np.arange(150) >= 60)
    data[row, column] = -1e9
    original, model = AdaptiveRegression(1), AdaptiveRegression(1)
    original.run(data[:10, :1], data[:10, 1])
    model.load_state_dict(round_trip_state(original.state_dict()))
    model.run(data[10:, :1], data[10:, 1])
    assert model.changes == [60]


def test_size_of_sign_flip_is_root_mean_square_shift():
    rng = np.random.default_rng(0)
    x = rng.choice([-1.0, 1.0], (400, 1))
    (change,) = find_changes(x, np.repeat([2, -2], 200) * x[:, 0] + rng.normal(0, 0.1, 400)).changes
    assert abs(change.size) == pytest.approx(4, abs=0.05)


def test_version_1_state_loads_and_resumes(shared):
    model = AdaptiveRegression(2)
    model.load_state_dict(torch.load(shared / "saved_v1/detector.pt", weights_only=True))
    model.update([0.0, 0.0], model.predict([0.0, 0.0]))
    assert model.changes == [200]


def test_load_state_dict_resumes_exactly():
    x, y, _ = make_piecewise_regression(2)
    original, resumed = AdaptiveRegression(3), AdaptiveRegression(3)
    original.run(x[:251], y[:251])
    resumed.load_state_dict(round_trip_state(original.state_dict()))
    np.testing.assert_array_equal(resumed.run(x[251:], y[251:]), original.run(x[251:], y[251:]))
    with pytest.raises(ValueError, match="on 3 inputs"):
        AdaptiveRegression(2).load_state_dict(original.state_dict())


@pytest.mark.parametrize("kind", ["noise", "correlated", "sinusoid", "random walk", "constant"])
def test_watcher_has_no_false_positives_without_jumps(kind):
    noise, steps = np.random.default_rng(0).normal(size=(400, 6)), np.arange(400)[:, None]
    vectors = {
        "noise": noise * 10.0 ** np.arange(-6, 6, 2),
        "correlated": noise[:, :1] + 0.01 * noise,
        "sinusoid": np.sin(steps / 25 + np.arange(6)) + 0.005 * noise,
        "random walk": noise.cumsum(0),
        "constant": np.ones_like(noise),
    }[kind]
    watcher = JumpWatcher()
    assert max(watcher.update(vector) for vector in vectors) < 0.5
    assert watcher.changes == []


@pytest.mark.parametrize("size", [1, 4, 8])
def test_watcher_detects_jumps_without_delay_after_resume(size):
    vectors = np.random.default_rng(size).normal(size=(160, size))
    vectors[:, 0] += 20 * (np.arange(160) // 40 % 2)
    watcher, flagged = JumpWatcher(), []
    for step, vector in enumerate(torch.from_numpy(vectors).float()):
        if step % 50 == 0:
            state, watcher = round_trip_state(watcher.state_dict()), JumpWatcher()
            watcher.load_state_dict(state)
        flagged += [step] * (watcher.update(vector) > 0.5)
    assert flagged == watcher.changes == [40, 80, 120]


def test_package_import_does_not_load_torch_scipy_or_numpy():
    code = "import sys, omegabuffer.changes; assert not {'torch', 'scipy', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
