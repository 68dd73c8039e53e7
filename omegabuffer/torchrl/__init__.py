"""The TorchRL layer. It converts TensorDicts to the core's arrays, and the core's samples to batches."""

from typing import TYPE_CHECKING

from omegabuffer.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from omegabuffer.torchrl.her import TimeWeightedHERReplayBuffer
    from omegabuffer.torchrl.trainer_hook import DiagnosticsHook

__all__ = ["DiagnosticsHook", "TimeWeightedHERReplayBuffer"]

__getattr__ = make_lazy_getattr(
    __name__, {"DiagnosticsHook": "trainer_hook", "TimeWeightedHERReplayBuffer": "her"}
)
