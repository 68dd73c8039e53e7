import datetime
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.linear_model import LogisticRegression

from omegabuffer import time_weights
from omegabuffer.arrays import TimeWeights
from omegabuffer.estimators import PaperEstimator


@pytest.fixture(scope="module")
def alternating_data():
    """The label follows x's sign in times 0-3 and 8-11, and opposes it in between and at the end."""
    rng = np.random.default_rng(0)
    t = np.repeat(np.arange(16), 100)
    x = rng.normal(size=(len(t), 2))
    y = (x[:, 0] + 0.3 * rng.normal(size=len(t)) > 0) ^ (t // 4 % 2 == 1)
    return x, t, y, time_weights(x, t, y)


def test_weights_improve_a_scikit_learn_model(alternating_data):
    x, t, y, weights = alternating_data
    assert weights.shape == t.shape
    assert weights.mean() == pytest.approx(1)
    assert LogisticRegression().fit(x, y).score(x[t == 15], y[t == 15]) < 0.7
    assert LogisticRegression().fit(x, y, sample_weight=weights).score(x[t == 15], y[t == 15]) > 0.85


def test_rows_after_an_abrupt_change_keep_their_weight():
    rng = np.random.default_rng(0)
    t = np.arange(6000) // 10
    x = rng.normal(size=(len(t), 3))
    is_new = t >= 450
    y = np.where(is_new, -2, 2) * x[:, 0] + x[:, 1] + rng.normal(size=len(t))
    weights = time_weights(x, t, y)
    assert weights[is_new].sum() > 0.95 * weights.sum()
    assert weights.sum() ** 2 / np.square(weights).sum() > 0.8 * is_new.sum()


def test_weights_are_invariant_to_row_order(alternating_data):
    x, t, y, weights = alternating_data
    order = np.random.default_rng(1).permutation(len(t))
    np.testing.assert_array_equal(time_weights(x[order], t[order], y[order]), weights[order])


CONTAINERS = {
    "lists": lambda x, t, y: (x.tolist(), t.tolist(), y.tolist()),
    "tensors": lambda x, t, y: (torch.tensor(x, requires_grad=True), torch.tensor(t), torch.tensor(y)),
    "datetime64": lambda x, t, y: (x, np.datetime64("2020-01") + t.astype("m8[M]"), y),
    "nanoseconds": lambda x, t, y: (x, 1_700_000_000 * 10**9 + t * 10**9, y),
    "iso text": lambda x, t, y: (x, (np.datetime64("2020-01-01") + t.astype("m8[D]")).astype(str), y),
    "dates": lambda x, t, y: (x, [datetime.date(2020, 1, 1 + day) for day in t], y),
    "months": lambda x, t, y: (x, [f"{2020 + month // 12}-{month % 12 + 1:02}" for month in t], y),
    "text": lambda x, t, y: (pd.DataFrame(x).astype(str), t.astype(str), y),
    "ordered category": lambda x, t, y: (x, pd.Series(t, dtype="category"), y),
    "polars": lambda x, t, y: (pl.DataFrame(x), pl.Series(t).cast(pl.Date), pl.Series(y)),
    "pandas": lambda x, t, y: (
        pd.DataFrame(x).astype("Float64"),
        pd.Series(pd.to_datetime(t, unit="D", utc=True).tz_convert("Asia/Tokyo")),
        pd.Series(y),
    ),
    "cells of arrays": lambda x, t, y: (pd.DataFrame({"x": list(x)}), t, y),
    "pandas index": lambda x, t, y: (pd.DataFrame(x), pd.to_datetime(t, unit="D", utc=True), pd.DataFrame(y)),
    "pandas periods": lambda x, t, y: (x, pd.Series(pd.to_datetime(t, unit="D").to_period("D")), y),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_give_equal_weights(alternating_data, kind):
    *data, weights = alternating_data
    np.testing.assert_allclose(time_weights(*CONTAINERS[kind](*data)), weights, rtol=1e-6)


def test_categories_missing_values_and_text_labels_are_accepted(alternating_data):
    x, t, y, _ = alternating_data
    frame = pd.DataFrame(
        {
            "sign": pd.Categorical(np.where(x[:, 0] > 0, "up", None)),
            "incomplete": np.where(x[:, 1] > 1, np.nan, 1e12 + 1e3 * x[:, 1]),
            "name": [f"row {row}" for row in range(len(t))],
            "empty": None,
        }
    )
    weights = time_weights(frame, t, np.where(y, "yes", "no"))
    assert weights[t // 4 % 2 == 1].sum() > 0.85 * len(t)


def test_drift_in_one_integer_category_is_detected():
    rng = np.random.default_rng(0)
    t, store, x = np.arange(5000) // 50, rng.integers(20, size=5000), rng.normal(size=5000)
    changed = (store == 7) & (t >= 70)
    y = 10 * rng.normal(size=20)[store] + x + 3 * changed + 0.5 * rng.normal(size=5000)
    fit = TimeWeights(pd.DataFrame({"store": pd.Categorical(store), "x": x}), t, y)
    assert fit.weights[changed].sum() > 0.8 * fit.weights[store == 7].sum()
    assert fit.explanation[0] == "The effect on 'y' changed for: store=7."
    as_text = time_weights(pd.DataFrame({"store": store.astype(str), "x": x}), t, y)
    np.testing.assert_array_equal(as_text, fit.weights)


@pytest.mark.parametrize("column", [0, 1])
def test_sentinel_values_do_not_mask_drift(column):
    rng = np.random.default_rng(0)
    t, data = np.arange(1000) // 10, rng.normal(size=(1000, 2))
    data[:, 1] = np.where(t < 50, 1, -1) * data[:, 0] + 0.3 * data[:, 1]
    data[::50, column] = -9999
    assert time_weights(data[:, 0], t, data[:, 1])[t >= 50].sum() > 850


def test_pickle_preserves_diagnostics(alternating_data):
    fit = TimeWeights(*alternating_data[:3])
    loaded = pickle.loads(pickle.dumps(fit))
    assert (loaded.diagnostics(), loaded.explanation) == (fit.diagnostics(), fit.explanation)
    np.testing.assert_array_equal(loaded.resemblance()[1], fit.resemblance()[1])


def test_diagnostics_identify_recurring_periods(alternating_data):
    x, t, y, weights = alternating_data
    fit = TimeWeights(x, t, y)
    diagnostics = fit.diagnostics()
    assert diagnostics["effective_rows"] == pytest.approx(weights.sum() ** 2 / np.square(weights).sum())
    assert diagnostics["drift_evidence"] > 0.1
    np.testing.assert_allclose(diagnostics["weight_by_time"], weights.reshape(16, -1).mean(1))
    times, resemblance = fit.resemblance()
    assert times[resemblance[-1] > 0.7].tolist() == [4, 5, 6, 7, 12, 13, 14, 15]


def test_paper_estimator_weights_are_clipped_at_one(alternating_data):
    x, t, y, _ = alternating_data
    weights = time_weights(x, t, y, estimator=PaperEstimator(sees_outcome=True))
    assert weights.min() < weights.max() == 1


def test_global_random_state_is_unchanged(alternating_data):
    before = torch.get_rng_state()
    with torch.inference_mode():
        time_weights(*alternating_data[:3])
    assert torch.equal(before, torch.get_rng_state())


def test_weights_are_invariant_to_default_dtype(alternating_data):
    x, t, y, weights = alternating_data
    by_inputs = time_weights(x + t[:, None] / 8, t)
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(time_weights(x, t, y), weights)
        np.testing.assert_array_equal(time_weights(x + t[:, None] / 8, t), by_inputs)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("x", "t", "y", "message"),
    [
        ([1, 2], [5, 5], None, "two different times"),
        ([1, 2, 3], [1, 2], None, "x has 3 rows, but t has 2"),
        ([1, 2], [1, 2], [1], "y has 1 rows"),
        ([1, 2], [1, np.nan], None, "t is missing or infinite at row 1"),
        ([1, 2], [1, 2], [np.nan, 1], "y is missing or infinite at row 0"),
        ([1, 2], [1, 2], ["a", None], "y is missing"),
        ([1, 2], [1, 2], np.array(["a", pd.NA]), "y is missing"),
        ([1, 2], [1, 2], np.ma.masked_equal([3, -1], -1), "y is missing or infinite at row 1"),
        ([1, 2], [1, 2], np.ma.masked_equal(["a", "?"], "?"), "y is missing or infinite at row 1"),
        ([1, 2], np.ma.array(np.arange(2).astype("M8[D]"), mask=[0, 1]), None, "t is missing"),
        ([1, 2], ["01/02/2024", "02/02/2024"], None, "01/02/2024"),
        ([1, 2], ["2024-13-45", "2024-13-46"], None, "t "),
        ([1, 2], [[1, 2], [3, 4]], None, "one value a row"),
        ([], [], None, "one or more rows"),
    ],
)
def test_invalid_input_raises_value_error(x, t, y, message):
    with pytest.raises(ValueError, match=message):
        time_weights(x, t, y)


@settings(max_examples=25)
@given(
    values=arrays(float, (6, 3), elements=st.floats(-1e200, 1e200)),
    rows=st.integers(2, 300),
    step=st.integers(1, 100),
    with_y=st.booleans(),
)
def test_weights_are_positive_with_mean_one(values, rows, step, with_y):
    data = values[np.arange(rows) * len(values) // rows]
    t = np.arange(rows) // min(step, rows - 1)
    weights = time_weights(data[:, :2], t, data[:, 2] if with_y else None)
    assert (weights > 0).all()
    assert weights.mean() == pytest.approx(1)


def test_import_does_not_load_torchrl_or_torchvision():
    code = (
        "import sys, omegabuffer.arrays; assert not {'torchrl', 'torchvision', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
