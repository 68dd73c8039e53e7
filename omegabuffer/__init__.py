"""Replay that weights experience by how much it resembles today."""

from typing import TYPE_CHECKING

from omegabuffer.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from omegabuffer.arrays import time_weights
    from omegabuffer.core import Transitions
    from omegabuffer.reweighter import Reweighter
    from omegabuffer.supervised.backtesting import backtest
    from omegabuffer.torchrl.buffer import TimeWeightedReplayBuffer
    from omegabuffer.torchrl.losses import weight_critic_only

_MODULE_OF = {
    "Reweighter": "reweighter",
    "TimeWeightedReplayBuffer": "torchrl.buffer",
    "Transitions": "core",
    "backtest": "supervised.backtesting",
    "time_weights": "arrays",
    "weight_critic_only": "torchrl.losses",
}

__all__ = [
    "Reweighter",
    "TimeWeightedReplayBuffer",
    "Transitions",
    "backtest",
    "time_weights",
    "weight_critic_only",
]

__getattr__ = make_lazy_getattr(__name__, _MODULE_OF)
