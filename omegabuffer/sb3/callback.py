"""A callback that logs the buffer's diagnostics."""

from stable_baselines3.common.callbacks import BaseCallback

from omegabuffer.sb3.base import WeightedBufferBase

_LOGGED_KEYS = ("effective_rows", "effective_share", "drift_evidence")


class DiagnosticsCallback(BaseCallback):
    """Logs the buffer's `effective_rows`, `effective_share` and `drift_evidence` under "omega/".

    Args:
        every: The logging interval, in environment steps.

    Attributes:
        log: The logged records, in the format of `write_report(buffer, log=...)`.
    """

    def __init__(self, every: int = 1000) -> None:
        super().__init__()
        self.every = every
        self.log: list[dict[str, float]] = []

    def _on_training_start(self) -> None:
        buffer = getattr(self.model, "replay_buffer", None)
        if not isinstance(buffer, WeightedBufferBase):
            raise TypeError(
                f"The model's replay buffer is a {type(buffer).__name__}, which has no ω. Pass "
                "replay_buffer_class=TimeWeightedReplayBuffer. After loading a stock buffer's rows, set "
                "model.replay_buffer = TimeWeightedReplayBuffer.from_buffer(model.replay_buffer)."
            )
        self._buffer = buffer

    def _on_step(self) -> bool:
        if not self.log or abs(self.num_timesteps - self.log[-1]["step"]) >= self.every:
            diagnostics = self._buffer.diagnostics()
            self.log.append(
                {"step": self.num_timesteps, **{name: diagnostics[name] for name in _LOGGED_KEYS}}
            )
        # The logger clears its values on each dump.
        for name in _LOGGED_KEYS:
            self.logger.record(f"omega/{name}", self.log[-1][name])
        return True
