"""The default estimator: ω is a factor for p(r, s', terminated | s, a), times a recency factor."""

from functools import partial
from typing import Any

import numpy as np
import torch

from omegabuffer.core.estimator import PicklesAsState
from omegabuffer.core.history import MIN_PERIOD_ROWS, History, Ints, Regrouping
from omegabuffer.estimators.predictive.drift import DriftTracker
from omegabuffer.estimators.predictive.encoding import FeatureEncoder, Table
from omegabuffer.estimators.predictive.recency import PolicyTest, compute_recency
from omegabuffer.estimators.predictive.regimes import Regime, RegimeMap
from omegabuffer.estimators.predictive.reservoir import Reservoir
from omegabuffer.estimators.predictive.settings import PredictiveSettings
from omegabuffer.estimators.predictive.state import dump_state, load_state
from omegabuffer.estimators.predictive.threads import limit_blas_threads
from omegabuffer.estimators.predictive.tracker import RegimeTracker
from omegabuffer.estimators.predictive.transition_model import TransitionModel
from omegabuffer.estimators.predictive.weighting import RegimeWeights
from omegabuffer.estimators.predictive.windows import Context
from omegabuffer.weights import LOG_RANGE, MIN_WEIGHT, Floats, effective_rows, keep_effective_rows

_MAX_ROWS_PER_PERIOD = 128
_MAX_ROWS_PER_WRITE = 16_384
_VERIFIED_ROWS = 32
# Between these effective fractions of the forecast's weights, recency fades out. A world that keeps changing
# needs its earlier visits more than it needs the present policy's rows.
_RECENCY_FADE_RANGE = (0.55, 0.8)
_SAVED_ATTRIBUTES = (
    "_encoder",
    "_tracker",
    "_policy_test",
    "_log_weights",
    "_regime_period_weights",
    "_weights_key",
    "_min_weight",
    "_uses_forecast",
    "_is_recurring",
    "_sampled_row_count",
    "_verified_at",
    "_next_restart",
    "evidence",
    "weighs_rows",
    "has_pending_work",
)


class PredictiveEstimator(PicklesAsState):
    """Weights each row by how well it agrees with the present dynamics and rewards.

    A network predicts each row's outcome, and a calibrated test compares its residuals on new and old rows.
    After an abrupt change, each old row loses weight by how far its outcome would differ now. Under
    drift, periods are weighted by a forecast. Once the policy has changed, recent rows also count for more.

    Args:
        tolerance: A difference of this many nats a row is not worth giving up any rows for.
        least_rows: The floor on effective rows, up to half of those stored. By default 128 for each input
            column after the second, and at least 256; that default holds only under continuous drift.
        device: The device of the network that follows continuous drift.
        settings: Replaces the default `PredictiveSettings()`.
    """

    def __init__(
        self,
        *,
        tolerance: float = 0.05,
        least_rows: int | None = None,
        device: torch.device | str = "cpu",
        settings: PredictiveSettings | None = None,
    ) -> None:
        if not 0 <= tolerance < np.inf:
            raise ValueError(f"tolerance must be a finite number that is not negative, not {tolerance!r}.")
        if least_rows is not None and not least_rows >= 1:
            raise ValueError(f"least_rows must be 1 or more, not {least_rows!r}.")
        if not isinstance(settings, PredictiveSettings | None):
            raise TypeError(f"settings must be a PredictiveSettings, not {settings!r}.")
        self.tolerance = tolerance
        self.least_rows = least_rows
        self.device = torch.device(device)
        self.settings = settings or PredictiveSettings()
        self._tracker: RegimeTracker | None
        self._drift: DriftTracker | None
        self._regime_weights: RegimeWeights | None
        self._log_weights: Floats
        self._regime_period_weights: Floats
        self._weights_key: list[int]
        self._reset_state()

    @property
    def changes(self) -> list[float]:
        return list(self._tracker.change_times) if self._tracker else []

    @property
    def embeddings(self) -> Floats | None:
        """The drift embeddings and a count of the changes, so that no merge crosses a change point."""
        if self._tracker is None:
            return None
        starts = sorted(point.start for point in self._tracker.regime_map.change_points)
        columns = [1000.0 * np.searchsorted(starts, np.arange(len(self._reservoir)), side="right")]
        if self._drift and self._drift.is_ready(self._reservoir):
            columns.append(self._drift.model.embeddings)
        return np.column_stack(columns)

    def regroup(self, regrouping: Regrouping) -> None:
        self._log_weights = regrouping.apply(self._log_weights)
        self._regime_period_weights = regrouping.apply(self._regime_period_weights)
        for part in (self._reservoir, self._tracker, self._drift):
            if part is not None:
                part.regroup(regrouping)

    def update(self, history: History, rng: np.random.Generator) -> Floats:
        if len(self._reservoir) >= history.closed + self.has_pending_work:
            raise ValueError("This estimator was trained on other rows. Give each buffer a new one.")
        # A short write runs one job, so that a control loop never waits long. A longer one runs them all.
        is_short = history.last_write_rows < MIN_PERIOD_ROWS and not self.needs_refit
        with limit_blas_threads():
            if self._has_edited_rows(history, rng):
                is_short &= self._apply_edits(history)
            version = self._tracker and self._tracker.version
            has_new_periods = len(self._reservoir) < history.closed
            for periods, counts in self._split_new_periods(history):
                self._sample_periods(history, periods, counts, rng)
                if not is_short:
                    self._run_jobs(history, rng)
            if is_short or not has_new_periods:
                # Sampling a period takes the place of the job.
                self._run_jobs(history, rng, int(not has_new_periods) if is_short else np.inf)
            if self._tracker and (has_new_periods or version != self._tracker.version or self._drift):
                self._update_weights(history, self._tracker)
        self.needs_refit = False
        return self._log_weights

    def slot_log_weights(self, history: History, slots: Ints) -> Floats:
        assert self._regime_weights is not None
        periods = history.periods_of(slots)
        weights = self._regime_weights.compute_row_weights(
            history, slots, periods, partial(self._read_rows, history)
        )
        period_weights = np.append(self._regime_period_weights, 1.0).take(periods, mode="clip")
        return np.log(np.maximum(weights, self._min_weight) / period_weights)

    def resemblance(self, history: History, periods: Ints) -> Floats:
        if self._tracker is None:
            return np.ones((len(periods), len(periods)))
        if self._drift and self._uses_forecast:
            axes = self._drift.compute_forecast(history, self._reservoir, self.settings, self.tolerance).axes
            points = self._drift.model.embeddings[periods] @ axes
            return np.exp(-0.5 * np.square(points[:, None] - points).sum(2))
        regime_map, rows = self._tracker.regime_map, self._reservoir.rows
        probes = rows[:: -(-len(rows) // 256)]
        regimes, indices = np.unique(regime_map.find_regimes(periods, np.array(0)), return_inverse=True)
        distinct = regimes.tolist()
        pairs = [
            [regime_map.compute_weights(one, [other], probes, self.tolerance).mean() for other in distinct]
            for one in distinct
        ]
        return np.array(pairs)[np.ix_(indices, indices)]

    def state_dict(self) -> dict[str, Any]:
        if self._tracker is None:
            return {"needs_refit": True} if self.needs_refit else {}
        parts = {name: getattr(self, name) for name in _SAVED_ATTRIBUTES}
        parts["reservoir"] = self._reservoir.get_arrays()
        parts["regime_means"] = self._regime_weights and self._regime_weights.means
        return {"parts": dump_state(parts), "drift": self._drift and self._drift.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reset_state()
        if "parts" not in state:
            self.needs_refit = bool(state)  # Format version 2 holds another design.
            return
        parts = load_state(state["parts"])
        self._reservoir.append(*parts.pop("reservoir"))
        means = parts.pop("regime_means")
        vars(self).update({name: parts[name] for name in _SAVED_ATTRIBUTES})
        assert self._tracker is not None
        if means is not None:
            self._regime_weights = RegimeWeights(
                self._tracker.regime_map, self._weights_key[1], self.tolerance, means
            )
        if state["drift"]:
            self._drift = DriftTracker(self._encoder.layout, self.device, np.random.default_rng(0))
            self._drift.load_state_dict(state["drift"])

    def _reset_state(self) -> None:
        self._encoder, self._reservoir, self._policy_test = FeatureEncoder(), Reservoir(), PolicyTest()
        self._tracker = self._drift = self._regime_weights = None
        self._log_weights, self._regime_period_weights = np.zeros((2, 0))
        self._weights_key, self._min_weight = [0, 1], MIN_WEIGHT
        self._uses_forecast = self._is_recurring = False
        self._sampled_row_count = self._verified_at = self._next_restart = 0
        self.evidence, self.weighs_rows, self.has_pending_work, self.needs_refit = 0.0, False, False, False

    def _read_rows(self, history: History, slots: Ints) -> Table:
        return self._encoder.encode_rows(history.read(slots))

    def _has_edited_rows(self, history: History, rng: np.random.Generator) -> bool:
        """Returns whether a sample of the reservoir differs from the store, as after relabelling."""
        if self._sampled_row_count < self._verified_at + self.settings.short_window_rows // 2:
            return False
        self._verified_at, reservoir = self._sampled_row_count, self._reservoir
        indices = rng.integers(len(reservoir.rows), size=_VERIFIED_ROWS * bool(len(reservoir)))
        slots, periods = (
            reservoir.slots[indices],
            reservoir.counts.cumsum().searchsorted(indices, side="right"),
        )
        is_stored = history.periods_of(slots) == periods
        if not is_stored.any():
            return False
        stored, sampled = self._read_rows(history, slots[is_stored]), reservoir.rows[indices[is_stored]]
        is_edited = np.abs(stored - sampled) > 1e-3 * np.fmax.reduce(np.abs(sampled))
        # A few rows can differ because their next observation has arrived since they were sampled.
        return int(is_edited.any(1).sum()) > _VERIFIED_ROWS // 4

    def _apply_edits(self, history: History) -> bool:
        """Reloads the reservoir, or starts again if the edits may have undone a change. Returns False if so.

        Starting again takes seconds, so it happens at most once for each fifth of the stored rows.
        """
        has_changes = self._tracker is not None and bool(self._tracker.regime_map.change_points)
        if has_changes and history.rows_seen >= self._next_restart:
            self._reset_state()
            self._next_restart = history.rows_seen + len(history) // 5
            return False
        is_stored = history.periods_of(self._reservoir.slots) == self._reservoir.periods
        self._reservoir.reload_rows(is_stored, partial(self._read_rows, history))
        return True

    def _split_new_periods(self, history: History) -> list[tuple[Ints, Ints]]:
        """Returns the new periods and their sample sizes, in parts that are each tested before the next."""
        periods = np.arange(len(self._reservoir), history.closed)
        if not len(periods):
            return []
        counts = history.counts[periods]
        budget = _MAX_ROWS_PER_WRITE
        if (
            self._sampled_row_count > self.settings.annealing_rows // 4
            and history.rows_seen > 2 * self.settings.annealing_rows
        ):
            budget = min(max(int(counts.sum()) // 16, _MAX_ROWS_PER_PERIOD), budget)
        counts = np.minimum(counts, np.clip(budget // len(periods), 1, _MAX_ROWS_PER_PERIOD))
        part_count = min(-(-2 * int(counts.sum()) // self.settings.short_window_rows), len(periods))
        return list(zip(np.array_split(periods, part_count), np.array_split(counts, part_count), strict=True))

    def _sample_periods(
        self, history: History, periods: Ints, counts: Ints, rng: np.random.Generator
    ) -> None:
        slots = history.sample_slots(periods, counts, rng)
        rows = self._read_rows(history, slots)
        self._reservoir.append(rows, slots, history.get_env_indices(slots), counts)
        if self._tracker is None:
            self._tracker = RegimeTracker(
                RegimeMap([Regime(TransitionModel.create(self._encoder.layout, rows, rng))])
            )
        written_count = int(history.counts[periods].sum())
        self._sampled_row_count += len(rows)
        self._tracker.record_rows(self._get_context(history, rng), len(rows), written_count)
        self._policy_test.test_rows(self._reservoir.rows, self._encoder.layout, self._sampled_row_count, rng)
        if self._drift:
            self._drift.record_rows(len(rows), written_count, len(periods))

    def _get_context(self, history: History, rng: np.random.Generator) -> Context:
        read_rows = partial(self._read_rows, history)
        return Context(history, self._reservoir, read_rows, self.settings, self.tolerance, rng)

    def _run_jobs(self, history: History, rng: np.random.Generator, max_count: float = np.inf) -> None:
        tracker, reservoir, context = self._tracker, self._reservoir, self._get_context(history, rng)
        job_count = 0
        while tracker is not None and len(reservoir):
            needs_drift = tracker.is_drifting or len(tracker.regime_map.change_points) >= 2
            if not needs_drift:
                self._drift = None
            elif self._drift is None:
                self._drift = DriftTracker(self._encoder.layout, self.device, rng)
                self._drift.record_rows(len(reservoir.rows), history.rows_seen, len(reservoir))
            drift = self._drift if self._drift and self._drift.has_work(reservoir) else None
            self.has_pending_work = tracker.has_work or drift is not None
            # A forecast that is in use needs each new period's embedding at once, whatever the budget.
            is_urgent = drift is not None and self._uses_forecast and not drift.is_ready(reservoir)
            if not self.has_pending_work or (job_count >= max_count and not is_urgent):
                return
            job_count += 1
            if drift and (is_urgent or not tracker.jobs):
                drift.run_job(reservoir, self.settings, rng)
            else:
                tracker.run_job(context)
        self.has_pending_work = False

    def _update_weights(self, history: History, tracker: RegimeTracker) -> None:
        counts, settings, regime_map = history.counts[: history.closed], self.settings, tracker.regime_map
        is_new_version = self._weights_key != [tracker.version, history.num_envs]
        if is_new_version:
            self._weights_key, self._regime_weights = [tracker.version, history.num_envs], None
            if regime_map.change_points:
                self._regime_weights = RegimeWeights.estimate(
                    regime_map, self._reservoir, history.num_envs, self.tolerance
                )
        weights, self.weighs_rows = np.ones(len(counts)), False
        if self._regime_weights:
            weights, self.weighs_rows = self._regime_weights.compute_period_weights(len(counts))

        default_floor = settings.rows_per_column * max(self._encoder.layout.given - 2, 2)
        floor = min(self.least_rows or default_floor, len(history) / 2)
        forecast = None
        may_recur = tracker.has_returned and len(tracker.change_times) >= 3
        if self._drift and self._drift.is_ready(self._reservoir) and (tracker.is_drifting or may_recur):
            kernel = self._drift.compute_forecast(history, self._reservoir, settings, self.tolerance)
            forecast = keep_effective_rows(
                kernel.compute_log_weights(self._drift.model.embeddings), floor, counts
            )
            if is_new_version and may_recur:
                # The forecast follows the next return within a period, if its embeddings separate regimes.
                masses = np.exp(forecast) * counts
                self._is_recurring = bool(masses @ (1 - weights) < masses.sum() / 4)
        self._is_recurring &= may_recur
        self._uses_forecast = forecast is not None and (tracker.is_drifting or self._is_recurring)
        self.evidence = tracker.regime.detector.drift_level if tracker.is_drifting else 0.0
        if any(point.start for point in regime_map.change_points):
            self.evidence = tracker.evidence

        fraction = settings.recency_share * self._policy_test.strength
        start = max((point.start for point in regime_map.change_points if point.env_mask is None), default=0)
        maturity = min(
            int(counts[0 if self._uses_forecast else start :].sum()) / max(settings.recency_rows, 1), 1
        )
        if forecast is not None and self._uses_forecast:
            fraction *= np.interp(
                effective_rows(forecast, counts) / counts.sum(), _RECENCY_FADE_RANGE, (0, 1)
            )
            weights, self.weighs_rows = np.exp(forecast), False
        else:
            self._min_weight = self._compute_min_weight(float(weights @ counts), int(counts.sum()), floor)
            weights = np.maximum(weights, self._min_weight)
        self._regime_period_weights = weights
        recency = compute_recency(
            weights * counts + MIN_WEIGHT, fraction, settings.recency_halvings * maturity**2
        )
        self._log_weights = np.log(np.maximum(weights * recency, MIN_WEIGHT))

    def _compute_min_weight(self, valid_rows: float, row_count: int, floor: float) -> float:
        """Returns `MIN_WEIGHT`, or the smallest stale-row weight that gives `least_rows` effective rows."""
        if self.least_rows is None or valid_rows >= floor:
            return MIN_WEIGHT
        counts = np.array([valid_rows, row_count - valid_rows])
        return max(float(np.exp(keep_effective_rows([0, -LOG_RANGE], floor, counts)[1])), MIN_WEIGHT)
