"""The change test: it compares the newest window with earlier rows, and calibrates on its own results."""

from dataclasses import dataclass, field

import numpy as np

from omegabuffer.core.history import Ints
from omegabuffer.estimators.predictive import statistics
from omegabuffer.estimators.predictive.calibration import Calibration
from omegabuffer.estimators.predictive.encoding import Table
from omegabuffer.estimators.predictive.settings import PredictiveSettings
from omegabuffer.estimators.predictive.state import Stateful
from omegabuffer.estimators.predictive.transition_model import TransitionModel
from omegabuffer.estimators.predictive.windows import Context, Window
from omegabuffer.weights import Floats

_MAX_CHANGED_COLUMNS = 6
_MAX_CATEGORY = 16


@dataclass
class Alarm(Stateful):
    """A statistic above its threshold, with the fields of its `Window`."""

    predictor: str
    statistic: str
    columns: Ints
    value: float
    threshold: float
    kind: str
    reference: Table
    rows: Table
    slots: Ints
    size: int

    @property
    def ratio(self) -> float:
        return self.value / self.threshold


def compute_statistics(
    model: TransitionModel, predictor: str, reference: Table, new: Table, names: list[str]
) -> dict[str, Floats]:
    """Returns the statistics `names` for each output of `predictor`, less those that lack rows."""
    values = {}
    if "bias" in names and predictor != "inverse":
        values["bias"] = statistics.compute_outcome_biases(model, predictor, reference, new)
    comparison = statistics.compare_rows(model, predictor, reference, new)
    if comparison is None:
        return values
    if "shift" in names:
        values["shift"] = statistics.compute_chow_gains(comparison)
    if "conflict" in names:
        values["conflict"] = statistics.compute_neighbour_conflicts(comparison)
    if "bias" in names and predictor == "inverse":
        # Only a continuous command can hold a trim. Another discrete action is a change of policy.
        actions = reference[:, model.predictors[predictor].outputs]
        is_continuous = ((actions % 1 > 0) | (abs(actions) > _MAX_CATEGORY)).any(0)
        old_loss, new_loss = (
            float(np.median(model.compute_row_losses(rows[::4]))) for rows in (reference, new)
        )
        biases = statistics.compute_action_biases(comparison, new_loss - old_loss) * is_continuous
        values["bias"] = biases * (biases == biases.max())
    return values


@dataclass
class Detector(Stateful):
    """The calibration of one regime's tests.

    Attributes:
        calibrations: By window kind, predictor and statistic.
        drift_level: The running mean of the serial gain, in nats a row.
    """

    calibrations: dict[str, Calibration] = field(default_factory=dict)
    drift_level: float = 0.0

    def test_window(
        self, context: Context, model: TransitionModel, predictor: str, window: Window, new_count: int
    ) -> list[Alarm]:
        """Tests one predictor on a window, of which `new_count` rows were in no earlier one of its kind."""
        settings, tolerance = context.settings, context.tolerance
        names = ["bias"] if predictor == "inverse" else ["shift", "conflict", "bias"]
        alarms, new = [], window.rows[-window.size :]
        for name, values in compute_statistics(model, predictor, window.reference, new, names).items():
            key, value = f"{window.kind}.{predictor}.{name}", float(values.sum())
            calibration = self.calibrations.setdefault(key, Calibration())
            threshold = calibration.compute_threshold(settings, tolerance, window.size)
            if name == "conflict":
                threshold = max(threshold, settings.min_conflict)
            elif name == "bias":
                threshold = max(threshold, float(statistics.convert_bias(settings.min_action_bias)))
            if value > threshold:
                columns = np.argsort(-values)[:_MAX_CHANGED_COLUMNS]
                columns = columns[values[columns] > values.max() / 10]
                alarms.append(Alarm(predictor, name, columns, value, threshold, *window))
            else:
                calibration.record_value(value, min(new_count / window.size, 1), settings)
        return alarms

    def update_drift_level(self, gain: float, is_drifting: bool, settings: PredictiveSettings) -> bool:
        """Returns whether the world drifts. The level then falls slowly, as a policy can hide a drift."""
        rate = 0.03 if is_drifting and gain < self.drift_level else 0.2
        self.drift_level += rate * (min(gain, 3 * settings.drift_statistic) - self.drift_level)
        return self.drift_level > settings.drift_statistic / (4 if is_drifting else 1)

    def record_drift(self, alarm: Alarm, settings: PredictiveSettings) -> None:
        """Records that `alarm` was raised by continuous drift, so that as much is expected from now on."""
        key = f"{alarm.kind}.{alarm.predictor}.{alarm.statistic}"
        self.calibrations.setdefault(key, Calibration()).record_value(alarm.value, 1.0, settings)
        self.drift_level = max(self.drift_level, 2 * settings.drift_statistic)
