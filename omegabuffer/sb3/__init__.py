"""The layer for Stable-Baselines3, sb3-contrib and SBX."""

from omegabuffer.sb3.buffer import TimeWeightedReplayBuffer
from omegabuffer.sb3.callback import DiagnosticsCallback
from omegabuffer.sb3.her import TimeWeightedHerReplayBuffer

__all__ = ["DiagnosticsCallback", "TimeWeightedHerReplayBuffer", "TimeWeightedReplayBuffer"]
