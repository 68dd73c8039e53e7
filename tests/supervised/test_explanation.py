import numpy as np
import polars as pl
import pytest

from omegabuffer.supervised.columns import encode_features
from omegabuffer.supervised.explanation import explain_weights

A, B, C = np.random.default_rng(0).normal(size=(3, 1000))


def build_explanation(y, weights=None, **columns):
    inputs = encode_features(pl.DataFrame(columns), 1000)
    return " ".join(explain_weights(inputs, pl.Series("y", y), np.ones(1000) if weights is None else weights))


@pytest.mark.parametrize(
    ("y", "leaks"),
    [
        (np.exp(A), "'a' gives"),
        (A > 0.3, "'a' gives"),
        (np.array(["low", "mid", "high"])[np.digitize(B, [-1, 1])], "'b' gives"),
        (A + 2 * B, "'a' and 'b' together give"),
    ],
)
def test_leaking_columns_are_reported(y, leaks):
    assert build_explanation(y, a=A, b=B, c=C).startswith(f"{leaks} 'y' away")


@pytest.mark.parametrize("y", [A + 0.1 * C, A + 0.2 * C > 0, C > 3, np.ones(1000)])
def test_strong_predictor_is_not_reported_as_leak(y):
    assert build_explanation(y, a=A, b=B) == ""


def test_class_frequencies_and_shifted_inputs_are_reported():
    is_new = np.arange(1000) >= 750
    text = build_explanation(np.where(is_new & (C > 0), "on", "off"), 4.0 * is_new, a=A, b=B + 8 * is_new)
    fraction = (is_new & (C > 0)).mean()
    assert f"on {fraction:.1%} → {4 * fraction:.1%}" in text
    assert "after weighting: b " in text
    assert " a " not in text
