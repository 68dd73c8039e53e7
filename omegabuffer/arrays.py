"""`time_weights` and `TimeWeights`: sample weights for arrays and data frames."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch

from omegabuffer.core import Reweighter
from omegabuffer.core.estimator import Estimator
from omegabuffer.core.history import Ints
from omegabuffer.core.transitions import Rows
from omegabuffer.core.versions import FORMAT_VERSION, deserialize_state, serialize_state
from omegabuffer.estimators import SupervisedEstimator
from omegabuffer.estimators.supervised.label_shift import MAX_ONE_HOT_CLASSES
from omegabuffer.supervised.columns import FeatureMatrix, is_category, is_measured_in_days, to_float_array
from omegabuffer.supervised.columns.encoding import compute_inlier_range, format_cell
from omegabuffer.supervised.columns.frames import read_inputs, read_targets, read_times
from omegabuffer.supervised.columns.outliers import mask_outlier_times
from omegabuffer.supervised.explanation import explain_weights
from omegabuffer.supervised.horizons import compute_default_horizon, find_longest_cycle, parse_horizon
from omegabuffer.weights import Floats, effective_rows, normalise

_ROW_CHUNK_SIZE = 2**14
_CYCLE_SAMPLE_ROWS, _CYCLE_SAMPLE_COLUMNS = 2**15, 64
# A numeric target is clipped to its inlier range with this margin, so that a sentinel cannot hide its drift.
_TARGET_MARGIN = 3.0


def time_weights(
    x: Any, t: Any, y: Any = None, *, horizon: Any = None, estimator: Estimator | None = None, seed: int = 0
) -> Floats:
    """Returns a sample weight for each row, with mean 1, for a model that is deployed for `horizon`.

    Held-out rows decide whether the labels, the inputs or the relation between them drift. Without evidence
    of drift every weight is 1. The order of the rows does not matter.

    Args:
        x: The inputs: an array or tensor with a row for each example, or a pandas or polars data frame. It
            may hold numbers, categories, dates and missing values.
        t: Each row's time, as numbers or dates. A time far from all others counts as the oldest.
        y: The labels or numeric targets. Without them, rows are weighted by the drift in `x`.
        horizon: How long the model will serve: a number in the units of `t` or, for dates, a `timedelta` or
            text such as "30 days". The default covers the longest cycle in the data.
        estimator: Replaces `SupervisedEstimator()`. It is trained in place.
        seed: Seeds the sampling of held-out rows.

    Example:
        >>> t = np.repeat([2023, 2024], 1000)
        >>> y = np.arange(2000) % 10 < np.where(t == 2023, 2, 8)
        >>> x = np.random.default_rng(0).normal(y)
        >>> print(y.mean(), np.average(y, weights=time_weights(x, t, y)).round(1))
        0.5 0.8
    """
    return TimeWeights(x, t, y, horizon=horizon, estimator=estimator, seed=seed).weights


class TimeWeights:
    """Computes `time_weights` and keeps its diagnostics. Dates are reported as days since 1970.

    Attributes:
        weights: The sample weight of each row.
        estimator: The trained estimator.
        horizon: The span that the weights are for, in the units of `t`; for dates, in days.
        cycle: The period of the slowest cycle in the data, in the same units, or None.
        explanation: Sentences on the columns that drifted, the class priors, and any column that leaks
            the target.
    """

    def __init__(
        self,
        x: Any,
        t: Any,
        y: Any = None,
        *,
        horizon: Any = None,
        estimator: Estimator | None = None,
        seed: int = 0,
    ) -> None:
        timestamps = read_times(t)
        times = mask_outlier_times(to_float_array(timestamps))
        inputs = read_inputs(x, times)
        is_outlier = np.isnan(times)
        if is_outlier.any():
            times = np.where(is_outlier, np.nanmin(times), times)
        targets = [] if y is None else read_targets(y, len(times))
        if not targets and not inputs.names:
            raise ValueError("x has no column that can show drift, and there is no y.")
        outcome = _encode_targets(targets) if targets else np.empty((len(times), 0))
        order = np.lexsort((_hash_rows(inputs.compact) + _hash_rows(outcome), times))

        self.estimator = estimator or SupervisedEstimator()
        dates = is_measured_in_days(timestamps)
        self.cycle = _find_cycle(times, inputs, outcome, order, dates)
        if horizon is None:
            self.horizon = getattr(estimator, "horizon", None) or compute_default_horizon(
                times[order], self.cycle
            )
        else:
            self.horizon = parse_horizon(horizon, dates=dates)
        if isinstance(self.estimator, SupervisedEstimator):
            self.estimator.horizon, self.estimator.cycle = self.horizon, self.estimator.cycle or self.cycle
        elif horizon is not None:
            raise ValueError(
                f"horizon is a setting of SupervisedEstimator, not of {type(estimator).__name__}."
            )

        def read_rows(slots: Ints) -> Rows:
            features, outcomes = torch.from_numpy(inputs[slots]), torch.from_numpy(outcome[slots])
            return Rows(features, outcomes) if targets else Rows(outcomes, features)

        reweighter = Reweighter(len(times), read_rows, estimator=self.estimator, seed=seed)
        reweighter.add(order, time=times[order])
        sorted_weights = reweighter.omega(order)
        if self.estimator.normalised:
            log_weights = normalise(np.log(sorted_weights))
            sorted_weights = np.exp(log_weights)
        self.weights = np.empty(len(order))
        self.weights[order] = sorted_weights
        self.explanation = explain_weights(inputs, targets[0] if len(targets) == 1 else None, self.weights)
        if is_outlier.any():
            example = format_cell(timestamps[int(is_outlier.argmax())])
            self.explanation.append(
                f"Rows with a time far from all others, such as {example}, count as the oldest: "
                f"{is_outlier.sum():,}."
            )

        history, effective_row_count = reweighter.history, effective_rows(np.log(sorted_weights))
        period_totals: Floats = np.add.reduceat(sorted_weights, history.edges[:-1])
        self._diagnostics = reweighter.diagnostics() | {
            "effective_rows": effective_row_count,
            "effective_share": effective_row_count / len(sorted_weights),
            "weight_by_time": (period_totals / history.counts).tolist(),
        }
        self._reweighter = reweighter

    def diagnostics(self) -> dict[str, Any]:
        """Returns the keys of `TimeWeightedReplayBuffer.diagnostics`, computed on every row."""
        return dict(self._diagnostics)

    def resemblance(self, size: int = 200) -> tuple[Floats, Floats]:
        """Returns up to `size` times, and a matrix of how much each resembles each other, from 0 to 1."""
        return self._reweighter.resemblance(size)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the fitted state, without the rows."""
        state = {"version": FORMAT_VERSION, "reweighter": self._reweighter.state_dict()}
        return vars(self) | {"_reweighter": serialize_state(state)}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        self._reweighter = Reweighter(len(self.weights), _reject_read, estimator=self.estimator)
        self._reweighter.load_state_dict(deserialize_state(saved["_reweighter"])["reweighter"])


def _reject_read(slots: Ints) -> Rows:
    raise RuntimeError("A pickled TimeWeights holds no rows.")


def _find_cycle(
    times: Floats, inputs: FeatureMatrix, outcome: Floats, order: Ints, dates: bool
) -> float | None:
    # Sample at random: a fixed stride could alias with the row order within a time step, such as store IDs.
    sample = np.random.default_rng(0).permutation(len(order))[:_CYCLE_SAMPLE_ROWS]
    rows = order[np.sort(sample)]
    stride = 1 + inputs.compact.shape[1] // _CYCLE_SAMPLE_COLUMNS
    columns: list[Floats] = [outcome[rows, :MAX_ONE_HOT_CLASSES], inputs.compact[:, ::stride][rows]]
    values = np.hstack(columns)
    return find_longest_cycle(times[rows], values, dates=dates)


def _encode_targets(targets: list[pl.Series]) -> Floats:
    """Encodes a numeric target as clipped values, and a label as its class index plus one-hot columns."""
    parts = []
    for column in targets:
        if is_category(column):
            labels = column.cast(pl.String).rank("dense").cast(pl.Int64).to_numpy()
            parts += [
                labels,
                *(labels % MAX_ONE_HOT_CLASSES == label for label in np.unique(labels % MAX_ONE_HOT_CLASSES)),
            ]
        else:
            values = to_float_array(column)
            is_continuous = column.n_unique() > MAX_ONE_HOT_CLASSES
            parts.append(
                values.clip(*compute_inlier_range(np.sort(values), _TARGET_MARGIN))
                if is_continuous
                else values
            )
    return np.column_stack(parts).astype(np.float64, copy=False)


def _hash_rows(values: np.ndarray) -> Floats:
    """Returns a content hash for each row, which breaks ties between equal times deterministically."""
    multipliers = np.sqrt(np.arange(2, values.shape[1] + 2))
    starts = range(0, len(values), _ROW_CHUNK_SIZE)
    chunks: Iterator[Floats] = (np.arcsinh(values[start : start + _ROW_CHUNK_SIZE]) for start in starts)
    hashes: list[Floats] = [(chunk * multipliers).sum(1) for chunk in chunks]
    return np.concatenate(hashes)
