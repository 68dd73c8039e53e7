import io
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

from omegabuffer.changes import BayesianRegression, Method, Search
from omegabuffer.changes.linear import LinearModel

NOISE_VARIANCE = 0.3


def make_series(seed, row_count=7, input_count=2):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, input_count))
    return x, np.where(np.arange(row_count) < row_count // 2, 2, -2) * x.sum(1) + rng.normal(size=row_count)


def compute_reference_posterior(x, y, betas, to_prior=False):
    """Returns each row's log evidence and the final mean and covariance, by explicit matrix inversion."""
    precision, precision_mean, evidences = np.eye(x.shape[1]), np.zeros(x.shape[1]), []
    for row, target, beta in zip(x, y, betas, strict=True):
        precision, precision_mean = (
            beta * precision + to_prior * (1 - beta) * np.eye(len(row)),
            beta * precision_mean,
        )
        covariance = np.linalg.inv(precision)
        variance = row @ covariance @ row + NOISE_VARIANCE
        evidences.append(
            -0.5
            * (np.log(2 * np.pi * variance) + (target - row @ covariance @ precision_mean) ** 2 / variance)
        )
        precision, precision_mean = (
            precision + np.outer(row, row) / NOISE_VARIANCE,
            precision_mean + row * target / NOISE_VARIANCE,
        )
    return np.array(evidences), np.linalg.solve(precision, precision_mean), np.linalg.inv(precision)


def fit_regression(method, x, y, **options):
    model = BayesianRegression(x.shape[1], method=method, noise=NOISE_VARIANCE, **options)
    return model, model.run(x, y)[1]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_unpruned_beam_equals_exhaustive_enumeration(seed, exact):
    x, y = make_series(seed)
    beta, p = 0.5, 0.3
    joint = {}
    for flags in itertools.product([0, 1], repeat=len(x) - 1):
        evidences = compute_reference_posterior(x, y, [1, *(beta if flag else 1 for flag in flags)])[0]
        joint[flags] = evidences[1:] + np.log(np.where(flags, p, 1 - p))
    scores = {}
    for flags, terms in joint.items():
        siblings = [joint[(*flags[:t], 1 - flags[t], *flags[t + 1 :])][t] for t in range(len(flags))]
        scores[flags] = terms.sum() if exact else (terms - np.logaddexp(terms, siblings)).sum()
    total = logsumexp(list(scores.values()))
    expected = {tuple(np.flatnonzero(flags) + 1): np.exp(score - total) for flags, score in scores.items()}

    model, p_change = fit_regression(Method.beam_search(beta=beta, p=p, width=64, exact=exact), x, y)

    beam = dict(
        zip(
            (tuple(hypothesis.changes) for hypothesis in model.search.beam),
            model.search.probabilities,
            strict=True,
        )
    )
    assert beam == pytest.approx(expected)
    assert tuple(model.changes) == max(expected, key=expected.get)
    assert p_change[-1] == pytest.approx(
        sum(probability for changes, probability in expected.items() if len(x) - 1 in changes)
    )


@given(st.integers(0, 1000), st.integers(1, 5), st.integers(1, 3))
def test_vcl_equals_the_batch_posterior(seed, inputs, targets):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(20, inputs)), rng.normal(size=(20, targets))
    model = BayesianRegression(inputs, targets, method=Method.vcl(), noise=NOISE_VARIANCE, prior_variance=4)
    for row, target in zip(x, y, strict=True):
        model.update(row, target)
    covariance = np.linalg.inv(np.eye(inputs) / 4 + x.T @ x / NOISE_VARIANCE)
    mean = covariance @ x.T @ y / NOISE_VARIANCE
    (segment,) = model.segments()
    np.testing.assert_allclose(segment.posterior.covariance, covariance, atol=1e-12)
    np.testing.assert_allclose(model.predict(x[0]), x[0] @ mean, atol=1e-12)
    density = stats.norm.logpdf(y[0], x[0] @ mean, np.sqrt(x[0] @ covariance @ x[0] + NOISE_VARIANCE)).sum()
    assert model.log_density(x[0], y[0]) == pytest.approx(density)


@pytest.mark.parametrize(
    ("method", "beta"), [(Method.forgetting(beta=0.8), 0.8), (Method.independent(), 0), (Method.laplace(), 1)]
)
def test_baselines_equal_their_closed_forms(method, beta):
    x, y = make_series(0, 30, 3)
    _, mean, covariance = compute_reference_posterior(x, y, [beta] * 30, to_prior=True)
    posterior = fit_regression(method, x, y)[0].segments()[-1].posterior
    np.testing.assert_allclose(posterior.mean[:, 0], mean)
    np.testing.assert_allclose(posterior.covariance, covariance)


def test_bocd_equals_the_sum_over_segmentations():
    x, y = make_series(1)
    mass = np.zeros(len(x))
    for flags in itertools.product([0, 1], repeat=len(x) - 1):
        evidences = compute_reference_posterior(x, y, [1, *(1 - flag for flag in flags)], to_prior=True)[0]
        mass[np.flatnonzero([1, *flags])[-1]] += np.exp(evidences.sum()) * np.where(flags, 0.2, 0.8).prod()
    search = fit_regression(Method.bocd(hazard=0.2, width=len(x)), x, y)[0].search
    actual = {
        max(hypothesis.changes, default=0): p
        for hypothesis, p in zip(search.beam, search.probabilities, strict=True)
    }
    assert actual == pytest.approx(dict(enumerate(mass / mass.sum())))


def test_count_twice_uses_posterior_predictive_density():
    x, y = make_series(2, 1)
    model = LinearModel(2, noise=NOISE_VARIANCE, count_twice=True)
    ((score, _, _),) = model.branches(model.prior(), (x[0], float(y[0])), Method.vcl().shifts)
    assert score == pytest.approx(compute_reference_posterior(x.repeat(2, 0), y.repeat(2), [1, 1])[0][1])


def test_pruning_keeps_best_child_of_each_parent():
    evidence = {"": (0, -1), "0": (0, -2), "1": (0, -2), "00": (0, -0.1), "10": (0, -0.1), "01": (0, -9)}

    class LookupTableModel:
        def prior(self):
            return None

        def branches(self, belief, data, shifts):
            if belief is None:
                return [(0, shifts[0], "")]
            return [(evidence[belief][i], shift, belief + str(i)) for i, shift in enumerate(shifts)]

        def posterior(self, pending_update):
            return pending_update

    search = Search(LookupTableModel(), Method.beam_search(beta=0.5, width=2, exact=True))
    for _ in range(4):
        search.update(None)
    assert [hypothesis.belief for hypothesis in search.beam] == ["000", "100"]


def test_segments_contain_final_posteriors():
    y = np.repeat([0.0, 8.0, -8.0], 10)
    model, _ = fit_regression(Method.beam_search(beta=0.001, p=0.01, width=3), np.ones((30, 1)), y)
    assert [(segment.start, segment.stop) for segment in model.segments()] == [(0, 10), (10, 20), (20, 30)]
    assert [segment.posterior.mean.item() for segment in model.segments()] == pytest.approx(
        [0, 8, -8], abs=0.4
    )


def test_collinear_columns_stay_stable_for_a_million_steps_in_bounded_memory():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=1_000_000)
    x = np.column_stack([signal, 3 * signal, np.full_like(signal, 7), np.ones_like(signal), 0 * signal])
    model = BayesianRegression(5, method=Method.beam_search(beta=1 / 1.2, p=0.6), noise=0.01)
    predictions, _ = model.run(x, 2 * signal + 1 + rng.normal(0, 0.1, len(x)))
    assert np.abs(predictions - 2 * signal - 1)[-10_000:].mean() < 0.05
    assert len(model.changes) == 1000
    assert [(segment.start, segment.stop) for segment in model.segments()][-1] == (model.changes[-1], len(x))
    assert len(model.segments()) == 11


def test_load_state_dict_resumes_exactly_and_rejects_incompatible_state():
    x, y = make_series(3, 60)
    method = Method.beam_search(beta=0.3, width=3)
    uninterrupted, p_change = fit_regression(method, x, y)
    file = io.BytesIO()
    torch.save(fit_regression(method, x[:40], y[:40])[0].state_dict(), file)
    resumed = BayesianRegression(2, method=method, noise=NOISE_VARIANCE)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    np.testing.assert_array_equal(resumed.run(x[40:], y[40:])[1], p_change[40:])
    assert resumed.changes == uninterrupted.changes
    with pytest.raises(ValueError, match="shape"):
        BayesianRegression(3, method=method, noise=NOISE_VARIANCE).load_state_dict(uninterrupted.state_dict())
    with pytest.raises(ValueError, match="format 99"):
        resumed.load_state_dict(uninterrupted.state_dict() | {"format": 99})


def test_invalid_input_raises_and_leaves_state_unchanged():
    model = BayesianRegression(2, method=Method.vcl(), noise=1)
    for x, y, message in [
        ([1, np.nan], 0.0, r"x\[1\] is nan"),
        ([1, 2], np.inf, "y is inf"),
        ([1], 0, "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.update(x, y)
    assert model.search.steps == 0
    with pytest.raises(ValueError, match="beta must lie"):
        Method.beam_search(beta=1.2)
