"""Estimators of g and ω. They know rows and times, and nothing of RL."""

from omegabuffer.core.estimator import Estimator
from omegabuffer.estimators.paper import PaperEstimator
from omegabuffer.estimators.predictive import PredictiveEstimator, PredictiveSettings
from omegabuffer.estimators.supervised.estimator import SupervisedEstimator

__all__ = ["Estimator", "PaperEstimator", "PredictiveEstimator", "PredictiveSettings", "SupervisedEstimator"]
