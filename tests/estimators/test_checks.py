import numpy as np
import pytest

from omegabuffer.estimators import Estimator, PaperEstimator, PredictiveEstimator, SupervisedEstimator
from omegabuffer.estimators.checks import CHECKS, check_estimator


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("estimator_class", [PredictiveEstimator, PaperEstimator, SupervisedEstimator])
def test_builtin_estimators_satisfy_contract(estimator_class, check):
    check(estimator_class)


class Recency(Estimator):
    def update(self, history, rng):
        return np.arange(history.closed) / 10


def test_estimator_with_only_update_satisfies_contract():
    assert check_estimator(Recency) is None


class UnsavedStateEstimator(Recency):
    updates = 0

    def update(self, history, rng):
        self.updates += 1
        return super().update(history, rng) / self.updates


class GlobalRngEstimator(Recency):
    def update(self, history, rng):
        return np.random.random(history.closed)


class MutatingEstimator(Recency):
    def update(self, history, rng):
        history.times += 1
        return super().update(history, rng)


@pytest.mark.parametrize(
    ("estimator_class", "reason"),
    [
        (UnsavedStateEstimator, "state_dict"),
        (GlobalRngEstimator, "one seed"),
        (MutatingEstimator, "read-only"),
    ],
)
def test_contract_violation_is_reported(estimator_class, reason):
    with pytest.raises(AssertionError, match=reason):
        check_estimator(estimator_class)
