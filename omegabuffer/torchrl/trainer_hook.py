"""A hook for TorchRL's trainers that logs the buffer's diagnostics."""

from typing import Any

from torchrl.trainers import Trainer, TrainerHookBase

from omegabuffer.torchrl.buffer import TimeWeightedReplayBuffer

_LOGGED_KEYS = ("effective_rows", "effective_share", "drift_evidence")


class DiagnosticsHook(TrainerHookBase):
    """Logs `effective_rows`, `effective_share` and `drift_evidence` under "omega/" after each batch."""

    def __init__(self, buffer: TimeWeightedReplayBuffer) -> None:
        if not hasattr(buffer, "diagnostics"):
            raise TypeError(f"buffer must be a TimeWeightedReplayBuffer, not {type(buffer).__name__}.")
        self.buffer = buffer

    def __call__(self, batch: Any) -> dict[str, float]:
        diagnostics = self.buffer.diagnostics()
        return {f"omega/{key}": diagnostics[key] for key in _LOGGED_KEYS}

    def register(self, trainer: Trainer, name: str = "omega_diagnostics") -> None:
        trainer.register_module(name, self)
        trainer.register_op("post_steps_log", self)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The hook has no state."""
