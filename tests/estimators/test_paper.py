import numpy as np
import pytest
import torch

from omegabuffer.estimators import PaperEstimator
from omegabuffer.estimators.paper import compute_classification_loss, generate_data
from synthetic import make_reweighter


def make_drifting_gaussian(rows_per_time=400, times=12, step=0.15):
    """Returns x, t and the exact log p_T(x) / p_t(x)."""
    time = np.repeat(np.arange(times), rows_per_time)
    x = np.random.default_rng(0).normal(step * time)
    exact = ((x - step * time) ** 2 - (x - step * (times - 1)) ** 2) / 2
    return x[:, None], time, exact


def compute_omega(x, time, method=2):
    estimator = PaperEstimator(method=method, updates=40, learning_rate=1e-3)
    return make_reweighter(estimator, x[:, :0], x, time, 400).omega(np.arange(len(x)))


@pytest.mark.parametrize("method", [1, 2])
@pytest.mark.parametrize("unit", [1, 1e7])
def test_weights_match_clipped_density_ratio_of_drifting_gaussian(method, unit):
    x, time, exact = make_drifting_gaussian()
    omega = compute_omega(unit * (x + 100), unit * time, method)
    assert omega.max() == 1
    assert (omega[time == time[-1]] == 1).all()
    assert np.abs(omega - np.minimum(np.exp(exact), 1)).mean() < 0.08
    assert np.polyfit(np.minimum(exact, 0), np.log(omega), 1)[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    "transform_time", [lambda t: t % 7, lambda t: np.where(t == 3, 1e12, t), np.negative]
)
def test_weights_are_invariant_to_nonmonotonic_timestamps(transform_time):
    x, time, _ = make_drifting_gaussian()
    assert np.array_equal(compute_omega(x, transform_time(time)), compute_omega(x, time))


def test_classification_losses_match_paper():
    second, first, label = torch.tensor([2.0, 0.5]), torch.tensor([1.0, 3.0]), torch.tensor([1.0, -1.0])
    assert compute_classification_loss(1, second, first, label) == pytest.approx(
        np.log1p(np.exp([-1, -2.5])).mean()
    )
    assert compute_classification_loss(2, second, None, label) == pytest.approx(
        np.log1p(np.exp([-2, 0.5])).mean()
    )


def test_algorithm_2_labels_row_time():
    second, first, label = generate_data(np.zeros(2000), np.ones(2000), np.random.default_rng(0))
    assert ((second == 0) == (label == 1)).all()
    assert (first == 1 - second).all()
    assert abs(label.mean()) < 0.1
