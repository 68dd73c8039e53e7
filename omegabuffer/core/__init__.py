"""Weights for any store of rows, with no RL framework: transitions → periods → estimator → weights → draw."""

from omegabuffer.core.history import History, Regrouping
from omegabuffer.core.reweighter import Reweighter
from omegabuffer.core.transitions import Rows, Transitions

__all__ = ["History", "Regrouping", "Reweighter", "Rows", "Transitions"]
