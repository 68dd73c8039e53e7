import numpy as np
import polars as pl
import pytest

from omegabuffer.supervised.columns import encode_features


def encode_values(values):
    return encode_features([pl.Series("a", values)], len(values))


@pytest.mark.parametrize("sentinels", [[-9999], [-9999, -999], [1e9]])
@pytest.mark.parametrize("stride", [3, 100])
@pytest.mark.parametrize("kind", ["normal", "rating"])
def test_sentinels_are_encoded_as_missing(sentinels, stride, kind):
    rng = np.random.default_rng(0)
    values = rng.normal(size=1000) if kind == "normal" else rng.integers(1, 6, 1000) * 1.0
    with_nan = values.copy()
    with_nan[::stride] = np.nan
    values[::stride] = np.resize(sentinels, len(values[::stride]))
    np.testing.assert_array_equal(encode_values(values)[:], encode_values(with_nan)[:])


def test_heavy_tail_is_preserved():
    values = np.random.default_rng(0).lognormal(0, 3, 1000)
    np.testing.assert_array_equal(encode_values(values)[:][:, 0], values)


def test_frequent_categories_beyond_the_top_32_are_encoded():
    stores = np.arange(2000) % 100
    features = encode_values([f"{store:02}" for store in stores])
    np.testing.assert_array_equal(features[:], np.eye(100)[stores])
    assert len(encode_values([f"{store:02}" for store in stores[:500]]).names) == 32
