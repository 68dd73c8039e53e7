import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omegabuffer.weights import clip, effective_rows, keep_effective_rows, log_omega, normalise

any_logits = st.lists(st.floats(), min_size=1, max_size=40).map(np.array)
moderate = st.lists(st.floats(-50, 50), min_size=1, max_size=40).map(np.array)


def test_known_values():
    assert np.exp(normalise(np.log([1, 3]))) == pytest.approx([0.5, 1.5])
    assert np.exp(normalise(np.log([1, 3]), counts=[3, 1])) == pytest.approx([2 / 3, 2])
    assert np.exp(clip(np.log([0.5, 4]))) == pytest.approx([0.5, 1])
    assert effective_rows(np.log([1, 1, 2])) == pytest.approx(16 / 6)
    assert effective_rows(np.log([1, 2]), counts=[2, 1]) == pytest.approx(16 / 6)


@given(any_logits)
def test_normalised_weights_are_finite_and_positive_with_mean_one(logits):
    for rule in (np.asarray, clip, lambda values: keep_effective_rows(values, len(values) / 2)):
        weights = np.exp(normalise(rule(logits)))
        assert np.isfinite(weights).all()
        assert (weights.astype(np.float32) > 0).all()
        assert weights.mean() == pytest.approx(1)


@given(any_logits)
def test_current_row_has_weight_one(g):
    assert (np.exp(log_omega(g, g)) == 1).all()


@given(moderate, st.integers(0, 1000))
def test_log_omega_is_invariant_to_time_independent_offset(today, seed):
    then, added = np.random.default_rng(seed).normal(scale=10, size=(2, len(today)))
    assert log_omega(today + added, then + added) == pytest.approx(log_omega(today, then), abs=1e-9)


@given(any_logits, st.floats(0, 1))
def test_effective_size_floor_holds_and_preserves_order(logits, fraction):
    floored = keep_effective_rows(logits, fraction * len(logits))
    assert effective_rows(floored) >= fraction * len(logits) - 1e-9
    assert (np.diff(floored[np.argsort(np.nan_to_num(logits))]) >= 0).all()


@pytest.mark.parametrize("scale", [3, 1e3, 1e9])
def test_effective_size_floor_is_tight(scale):
    logits = scale * np.random.default_rng(0).normal(size=1000)
    assert effective_rows(keep_effective_rows(logits, 200)) == pytest.approx(200, rel=0.02)


def test_satisfied_floor_is_identity_and_unreachable_floor_is_uniform():
    logits = np.log([1, 0.5, 0.25])
    assert keep_effective_rows(logits, 2) == pytest.approx(logits)
    assert keep_effective_rows(logits, 4) == pytest.approx(0)
