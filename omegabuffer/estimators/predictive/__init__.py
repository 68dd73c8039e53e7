"""The default estimator for RL. docs/weights.md describes how its parts fit together."""

from omegabuffer.estimators.predictive.estimator import PredictiveEstimator
from omegabuffer.estimators.predictive.settings import PredictiveSettings

__all__ = ["PredictiveEstimator", "PredictiveSettings"]
