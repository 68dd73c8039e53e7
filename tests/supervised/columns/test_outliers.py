import numpy as np
import pytest

from omegabuffer.supervised.columns.outliers import mask_outlier_times

DAYS = 19_000.0 + np.arange(3000) // 3


@pytest.mark.parametrize(
    "outliers",
    [[2_932_896], [2_932_896] * 900, [0] * 200, [23_000], [-719_162, 2_932_896], 80_000 + np.arange(25)],
    ids=["9999", "many 9999", "1970", "mistyped decade", "both ends", "mistyped century"],
)
def test_distant_times_are_masked(outliers):
    masked = mask_outlier_times(np.concatenate([DAYS, outliers]))
    np.testing.assert_array_equal(masked, np.concatenate([DAYS, np.full(len(outliers), np.nan)]))


@pytest.mark.parametrize(
    "times",
    [
        np.concatenate([DAYS, 40_000 + np.arange(100)]),
        np.concatenate([DAYS, np.full(100, 23_000)]),
        np.repeat([2000.0, 2001, 2020], 500),
        np.random.default_rng(0).exponential(size=3000),
    ],
    ids=["later campaign", "later batch", "three batches", "thinning"],
)
def test_real_gaps_are_kept(times):
    np.testing.assert_array_equal(mask_outlier_times(times), times)
