"""The default estimator's settings."""

from dataclasses import dataclass, fields
from math import inf


@dataclass(frozen=True, kw_only=True)
class PredictiveSettings:
    """The tuned parameters of `PredictiveEstimator`. One set of defaults serves every task.

    Attributes:
        false_alarm_rate: The nominal probability that one test of a window of healthy rows raises an alarm.
        short_window_rows: The rows of the test that finds large changes early.
        long_window_rows: The rows of the test that finds small changes. The models train on older rows only.
        prior_statistic: The mean healthy statistic that is assumed before any was measured, in nats a row.
        calibration_windows: How many past windows the calibration remembers.
        min_action_bias: The smallest offset in an action that is a fault, in standard deviations.
        min_conflict: The smallest conflict between neighbouring rows that is a change, in nats a row.
        drift_statistic: The world is drifting if the serial gain's running mean exceeds this, in nats a row.
        learning_rate: Adam's step size for the transition model and the gates.
        rows_per_step: The rows between two training steps, at the start of a regime.
        annealing_rows: Training and testing become less frequent after this many rows of one regime.
        lead_rows: The forecast horizon in rows, because an agent takes some updates to follow its data.
        steady_rows: After this many stationary rows the forecast is constant; 0 disables that rule.
        neighbour_share: The fraction by which embeddings are smoothed toward their neighbours in training.
        rows_per_column: The default floor on effective rows under drift, per input column after the second.
        recency_share: The fraction of all weight that decays with age, once the policy has changed.
        recency_halvings: How often that weight halves between the newest row and the oldest.
        recency_rows: It halves less often until this many rows have followed the latest change, or the start.
    """

    false_alarm_rate: float = 1e-4
    short_window_rows: int = 200
    long_window_rows: int = 1000
    prior_statistic: float = 0.04
    calibration_windows: int = 30
    min_action_bias: float = 2.3
    min_conflict: float = 0.15
    drift_statistic: float = 0.04
    learning_rate: float = 0.01
    rows_per_step: int = 8
    annealing_rows: int = 30_000
    lead_rows: int = 75
    steady_rows: int = 500
    neighbour_share: float = 0.7
    rows_per_column: int = 128
    recency_share: float = 0.5
    recency_halvings: float = 40.0
    recency_rows: int = 15_000

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value, limit = getattr(self, name), 1 if name.endswith(("_share", "alarm_rate")) else inf
            if not 0 <= value < limit:
                raise ValueError(f"{name} must be at least 0 and below {limit}, not {value!r}.")
            if not value and name not in _MAY_BE_ZERO:
                raise ValueError(f"{name} must be positive, not {value!r}.")
        if not 50 <= self.short_window_rows <= self.long_window_rows <= 4096:
            raise ValueError(
                f"short_window_rows={self.short_window_rows} and long_window_rows={self.long_window_rows} "
                "must be in increasing order, from 50 to 4096."
            )


_MAY_BE_ZERO = {"lead_rows", "steady_rows", "neighbour_share", "rows_per_column"} | {
    f"recency_{name}" for name in ("share", "halvings", "rows")
}
