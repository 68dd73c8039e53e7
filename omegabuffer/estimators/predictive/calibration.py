"""Turns a statistic's own healthy history into a threshold with a given false-alarm rate."""

import math
from dataclasses import dataclass, field

from omegabuffer.estimators.predictive.settings import PredictiveSettings
from omegabuffer.estimators.predictive.state import Stateful


@dataclass
class Calibration(Stateful):
    """Models the healthy statistic as exponential, and estimates its mean. The prior counts as one window.

    Attributes:
        total: The discounted sum of past values, each weighted by the fraction of its window that was new.
        window_count: The discounted sum of those weights.
        pending: The (value, weight) pairs of the last window. They may hold the start of a change.
    """

    total: float = 0.0
    window_count: float = 0.0
    pending: list[list[float]] = field(default_factory=list)

    def compute_threshold(self, settings: PredictiveSettings, tolerance: float, window_rows: int) -> float:
        """Adds a minimum effect size, which is larger for a short window, as one odd episode can fill it."""
        min_effect = 2 / 3 * tolerance * settings.long_window_rows / window_rows
        mean = (settings.prior_statistic + self.total) / (1 + self.window_count)
        return -math.log(settings.false_alarm_rate) * mean + min_effect

    def record_value(self, value: float, weight: float, settings: PredictiveSettings) -> None:
        self.pending.append([value, weight])
        while sum(weight for _, weight in self.pending[1:]) >= 1:
            value, weight = self.pending.pop(0)
            discount = math.exp(-weight / settings.calibration_windows)
            self.total = discount * self.total + weight * value
            self.window_count = discount * self.window_count + weight


def compute_confidence(ratio: float, settings: PredictiveSettings) -> float:
    """Returns α / (α + p) for a statistic of `ratio` times its threshold. It is 0.5 at the threshold."""
    return 1 / (1 + settings.false_alarm_rate ** (ratio - 1))
