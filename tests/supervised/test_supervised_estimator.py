import io

import numpy as np
import polars as pl
import pytest
import torch
from scipy.stats import norm

from omegabuffer.arrays import TimeWeights
from omegabuffer.core.transitions import Rows
from omegabuffer.estimators import SupervisedEstimator
from omegabuffer.supervised import StreamLoader
from omegabuffer.supervised.benchmark.streams import compute_class_priors

STEPS, ROWS = 30, 200
T = np.repeat(np.arange(STEPS), ROWS)
MEANS = np.sin(np.arange(STEPS) / 3.5)


def compute_effective_fraction(weights):
    return 1 / np.square(weights).mean()


@pytest.mark.parametrize("noise_column_count", [0, 50])
def test_input_weights_match_exact_gaussian_density_ratio(noise_column_count):
    x = np.random.default_rng(0).normal(size=(len(T), 1 + noise_column_count))
    x[:, 0] += MEANS[T]
    densities = norm.pdf(x[:, :1], MEANS)
    exact = densities[:, -1] / densities.mean(1)
    fit = TimeWeights(x, T)
    assert fit.estimator.drift == ["inputs"]
    assert np.abs(fit.weights - exact).mean() < 0.3 * np.abs(1 - exact).mean()


def test_variance_shift_is_corrected():
    x = np.random.default_rng(0).normal(size=len(T)) * np.where(T < 25, 2, 1)
    assert np.average(x**2, weights=TimeWeights(x, T).weights) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("seed", range(3))
def test_label_shift_is_corrected_with_300_noise_features(seed):
    rng = np.random.default_rng(seed)
    priors = compute_class_priors(STEPS, 10, 6).double().numpy()
    y = np.concatenate([rng.choice(10, ROWS, p=row / row.sum()) for row in priors])
    fit = TimeWeights(rng.normal(size=(len(T), 300)), T, y)
    before, after = (np.abs(np.bincount(y, w) / len(y) - priors[-1]).sum() for w in (None, fit.weights))
    assert fit.estimator.drift == ["labels"]
    assert after < before / 4
    assert compute_effective_fraction(fit.weights) > 0.3


def test_label_shift_is_corrected_with_two_times_and_sorted_labels():
    t = np.repeat([0, 1], 1000)
    y = np.concatenate([np.arange(1000) < 200, np.arange(1000) < 800])
    weights = TimeWeights(np.zeros(2000), t, y).weights
    np.testing.assert_allclose(weights, np.where(y, 0.8, 0.2) / 0.5, atol=0.06)


@pytest.mark.parametrize("columns", [3, 100])
def test_change_in_last_time_step_is_detected(columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(T), columns))
    y = np.where(T == STEPS - 1, -1, 1) * x[:, 0] + 0.3 * rng.normal(size=len(T))
    assert np.average(x[:, 0] * y, weights=TimeWeights(x, T, y).weights) < -0.7


def test_old_rows_of_current_regime_keep_their_weight():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(T), 3))
    is_current_regime = T // 5 % 2 == 1
    fit = TimeWeights(
        x, np.arange(len(T)), np.where(is_current_regime, 1, -1) * x[:, 0] + 0.5 * rng.normal(size=len(T))
    )
    assert fit.estimator.drift == ["relation"]
    assert fit.weights[~is_current_regime].mean() < 0.15
    assert fit.weights[is_current_regime & (T < 20)].mean() > 0.5


def test_covariate_shift_is_not_reported_as_label_shift():
    rng = np.random.default_rng(0)
    x = rng.normal(size=len(T)) + MEANS[T]
    assert "labels" not in TimeWeights(x, T, x + rng.logistic(size=len(T)) > 0).estimator.drift


@pytest.mark.parametrize("target", ["none", "classes", "many classes", "number"])
@pytest.mark.parametrize("columns", [2, 60])
def test_stationary_data_gets_uniform_weights(target, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(len(T), columns))
    noisy = x[:, 0] + rng.normal(size=len(T))
    y = {"none": None, "classes": noisy > 0, "many classes": (10 * noisy).round(), "number": noisy}[target]
    fit = TimeWeights(x, T, y)
    assert (fit.weights == 1).all()
    assert fit.diagnostics()["drift_evidence"] == 0


def add_step(loader, t, positives, shape=(2,)):
    y = (torch.rand(200) < positives).long()
    loader.add(torch.randn(200, *shape), y, t)


@pytest.mark.parametrize("shape", [(2,), (3, 16, 16)])
def test_loader_samples_current_class_priors_from_all_times(shape):
    torch.manual_seed(0)
    loader = StreamLoader(1000, batch_size=250)
    for t in range(6):
        add_step(loader, t / 2, 0.1 if t < 5 else 0.8, shape)
    x, y, weight = map(torch.cat, zip(*loader, strict=True))
    assert x.shape == (1000, *shape)
    assert (weight == 1).all()
    assert y.float().mean() == pytest.approx(0.8, abs=0.1)
    assert (loader.buffer.sample()["time"] < 2.5).float().mean() > 0.25


def test_paper_preset_returns_loss_weights():
    torch.manual_seed(0)
    loader = StreamLoader(400, preset="paper")
    add_step(loader, 0, 0.1)
    add_step(loader, 1, 0.9)
    _, y, weight = next(iter(loader))
    assert weight.max() == 1
    assert weight[y == 0].mean() < weight[y == 1].mean()


def test_state_without_optional_keys_loads():
    fit = TimeWeights(np.random.default_rng(0).normal(size=len(T)) + MEANS[T], T)
    state = fit.estimator.state_dict()
    del state["log_weights"], state["verdict"]["present"]
    loaded = SupervisedEstimator()
    loaded.load_state_dict(state)
    rows = Rows(torch.zeros(9, 0), torch.linspace(-2, 2, 9)[:, None])
    np.testing.assert_array_equal(loaded.row_log_weights(rows), fit.estimator.row_log_weights(rows))


def test_loader_rejects_mismatched_row_counts():
    with pytest.raises(ValueError, match=r"\[5, 2\], \[4\]"):
        StreamLoader(10).add(torch.zeros(5, 2), torch.zeros(4), 0)


@pytest.mark.parametrize("with_y", [True, False])
def test_state_dict_round_trip_preserves_weights(with_y):
    x = np.random.default_rng(0).normal(size=(len(T), 1)) + MEANS[T, None]
    y = np.random.default_rng(1).random((len(T), 1)) < 0.5 + 0.4 * MEANS[T, None]
    fit = TimeWeights(x, T, y if with_y else None)
    file = io.BytesIO()
    torch.save(fit.estimator.state_dict(), file)
    file.seek(0)
    restored = SupervisedEstimator()
    restored.load_state_dict(torch.load(file, weights_only=True))
    given, outcome = (x, y.astype(float)) if with_y else (x[:, :0], x)
    rows = Rows(*map(torch.tensor, (given, outcome, T)))
    assert restored.weighs_rows
    assert restored.row_log_weights(rows).std() > 0.1
    np.testing.assert_array_equal(restored.row_log_weights(rows), fit.estimator.row_log_weights(rows))


@pytest.mark.parametrize(("row_count", "is_classification"), [(1000, False), (3000, True), (20_000, False)])
def test_all_rows_since_a_reversal_get_equal_weight(row_count, is_classification):
    rng = np.random.default_rng(0)
    x, is_new = rng.normal(size=row_count), np.arange(row_count) >= row_count - 300
    y = np.where(is_new, -2, 2) * x + 0.3 * rng.normal(size=row_count)
    weights = TimeWeights(x, np.arange(row_count), y > 0 if is_classification else y).weights
    assert compute_effective_fraction(weights) * row_count == pytest.approx(300, rel=0.1)
    assert weights[is_new].sum() > 0.9 * row_count


def test_weights_that_help_only_the_ridge_regression_are_rejected(shared):
    """A ridge regression gains from weights on these days, but a logistic one then loses accuracy."""
    table = pl.read_csv(shared / "data/occupancy.csv.gz", try_parse_dates=True, infer_schema_length=None)
    table = table.sort("date").head(8794)
    fit = TimeWeights(table.drop("date", "Occupancy"), table["date"], table["Occupancy"], seed=103)
    assert (fit.weights == 1).all()
