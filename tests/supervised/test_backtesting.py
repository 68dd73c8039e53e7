import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, VotingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from omegabuffer import backtest

T = np.arange(2000) // 50
X, NOISE = np.random.default_rng(0).normal(size=(2, 2000))
Y = np.where(T < 18, 1, -1) * X + 0.1 * NOISE


def test_methods_are_trained_before_and_tested_after_each_origin():
    model = LinearRegression()
    results = backtest(model, X[:, None], T, Y, horizon=2, origins=3)
    assert results["origin"].to_list() == [33, 35, 37]
    known, tested = T <= 37, T > 37
    errors = LinearRegression().fit(X[known, None], Y[known]).predict(X[tested, None]) - Y[tested]
    assert results["no weights"][-1] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert results["omega"].max() < 0.15
    assert results["last 2 units of time"].max() < 0.15
    assert not hasattr(model, "coef_")


def test_classifier_pipeline_accepts_data_frame_and_reports_error_rate():
    model = make_pipeline(StandardScaler(), LogisticRegression())
    results = backtest(
        model, pd.DataFrame({"x": X}), pd.to_datetime(T, unit="D"), pd.Series(Y > 0), origins=2
    )
    assert results["omega"].max() < 0.1 < results["no weights"].mean()


def run_backtest(model):
    return backtest(model, X[::4, None], T[::4], Y[::4], horizon=4, origins=1).row(0)


def test_fitted_state_is_discarded():
    model = GradientBoostingRegressor(n_estimators=5, warm_start=True, random_state=0)
    expected = run_backtest(model)
    assert run_backtest(model.fit(X[:, None], Y)) == expected


@pytest.mark.parametrize("uses_routing", [False, True])
def test_weights_reach_the_final_estimator_of_nested_models(uses_routing):
    expected = run_backtest(LinearRegression())
    nested = make_pipeline(StandardScaler(), make_pipeline(StandardScaler(), LinearRegression()))
    with config_context(enable_metadata_routing=uses_routing):
        for model in (nested, GridSearchCV(nested, {}, cv=2), TransformedTargetRegressor(nested)):
            assert run_backtest(model) == pytest.approx(expected)


def test_weights_follow_metadata_requests():
    expected = run_backtest(LinearRegression())
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(
            StandardScaler().set_fit_request(sample_weight=False),
            LinearRegression().set_fit_request(sample_weight=True),
        )
        assert run_backtest(VotingRegressor([("only", pipeline)])) == pytest.approx(expected)


def test_model_without_sample_weight_is_rejected():
    class UnweightedModel(LinearRegression):
        def fit(self, x, y):
            return super().fit(x, y)

    with pytest.raises(ValueError, match="cannot weight UnweightedModel"):
        run_backtest(make_pipeline(StandardScaler(), UnweightedModel()))


def test_outlier_time_sets_no_origin():
    times = np.append(T[:-1], 10**6)
    results = backtest(LinearRegression(), X[:, None], times, Y, horizon=2, origins=1)
    assert results["origin"].to_list() == [37]
