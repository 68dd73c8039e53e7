"""Trains the transition model, runs the tests, and resolves their alarms, in jobs of a few milliseconds."""

import copy
from dataclasses import dataclass, field

import numpy as np

from omegabuffer.core.history import Flags, Ints, Regrouping
from omegabuffer.estimators.predictive import localization
from omegabuffer.estimators.predictive.calibration import compute_confidence
from omegabuffer.estimators.predictive.detector import Alarm, compute_statistics
from omegabuffer.estimators.predictive.effect import GATE_JOB_COUNT, Effect, GateTraining
from omegabuffer.estimators.predictive.network import BATCH_SIZE
from omegabuffer.estimators.predictive.regimes import ChangePoint, Regime, RegimeMap
from omegabuffer.estimators.predictive.state import Stateful
from omegabuffer.estimators.predictive.statistics import MIN_SAMPLE_ROWS, compute_serial_gain
from omegabuffer.estimators.predictive.transition_model import TransitionModel
from omegabuffer.estimators.predictive.windows import (
    Context,
    find_positions,
    select_env_window,
    select_period_pairs,
    select_window,
)
from omegabuffer.weights import Floats

_TRAIN_STEPS_PER_JOB = 3
_MAX_EFFECT_ROWS = 2048
_MAX_LISTED_CHANGES = 1000
# The largest factor by which training and testing slow down with a regime's age.
_MAX_ANNEALING = 16


@dataclass
class RegimeTracker(Stateful):
    """Follows the regimes of a stream.

    Attributes:
        regime_map: The regimes and their change points.
        main: The regime of most environments. Its model trains, and its rows are tested together.
        jobs: The queue, as [method name, *arguments].
        change_times: The `history.times` of the changes.
        evidence: The latest change's log likelihood ratio, in nats a row.
        is_drifting: Whether the world changes continuously.
        has_returned: Whether the latest change led to an earlier regime.
        version: Increases whenever the weight of a stored row changes.
        alarm: The strongest alarm of the round of tests that is running.
        refit_alarm: The alarm of the latest change, while its effect is refitted to further rows.
        gate_training: The gate that "train_gate" jobs train.
    """

    regime_map: RegimeMap
    main: int = 0
    jobs: list[list] = field(default_factory=list)
    change_times: list[float] = field(default_factory=list)
    evidence: float = 0.0
    is_drifting: bool = False
    has_returned: bool = False
    version: int = 0
    alarm: Alarm | None = None
    refit_alarm: Alarm | None = None
    gate_training: GateTraining | None = None
    step_credit: float = 0.0
    next_rescale: int = 0
    next_refit: int = 0
    rows_since_change: int = 0
    rounds_since_change: int = 0
    untested_rows: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("short", "long", "env"), 0))
    env_losses: Floats = field(default_factory=lambda: np.zeros(0))

    @property
    def has_work(self) -> bool:
        return bool(self.jobs) or self.step_credit >= 1

    @property
    def regime(self) -> Regime:
        return self.regime_map.regimes[self.main]

    def record_rows(self, context: Context, sampled_count: int, written_count: int) -> None:
        """Queues the training and the tests that newly sampled rows make due."""
        settings, regime = context.settings, self.regime
        annealing = min(1 + (regime.written_row_count / settings.annealing_rows) ** 2, _MAX_ANNEALING)
        warmup_steps = 500 * 2000 / (regime.sampled_row_count + 2000) ** 2
        self.step_credit += sampled_count * (warmup_steps + 1 / settings.rows_per_step / annealing)
        regime.sampled_row_count += sampled_count
        regime.written_row_count += written_count
        self.rows_since_change += sampled_count

        short, long, slowdown = settings.short_window_rows, settings.long_window_rows, int(annealing)
        strides = {"short": min(short / 2 * slowdown, short), "long": min(long / 5 * slowdown, long)}
        strides["short"] /= 2 if regime.sampled_row_count < long else 1
        if context.history.num_envs > 1:
            strides["env"] = min(short * slowdown, long)
        is_idle = not self.jobs
        if is_idle and self.refit_alarm and self.rows_since_change > self.next_refit:
            self.jobs.append(["refit_effect"])
        for kind, stride in strides.items():
            self.untested_rows[kind] += sampled_count
            if is_idle and self.untested_rows[kind] >= stride:
                names = [name for name in self._model.predictors if name != "inverse" or kind == "long"]
                self.jobs += [["run_test", kind, name, self.untested_rows[kind]] for name in names]
                self.jobs += [["test_drift"]] * (kind == "long")
                self.jobs += [["test_return"], ["test_recurrence"]] * (
                    kind == "short" and bool(self.regime_map.change_points)
                )
                self.untested_rows[kind] = 0

    def run_job(self, context: Context) -> None:
        name, *arguments = self.jobs.pop(0) if self.jobs else ["train_model"]
        getattr(self, f"_{name}")(context, *arguments)
        if self.alarm and not self.jobs:
            self.jobs, self.alarm = [["locate_change", self.alarm]], None

    def regroup(self, regrouping: Regrouping) -> None:
        self.regime_map.regroup(regrouping)

    @property
    def _model(self) -> TransitionModel:
        assert self.regime.model is not None
        return self.regime.model

    def _find_training_rows(self, context: Context) -> Ints:
        """Returns the main regime's rows without the newest, which the tests hold out."""
        indices, settings = self.regime_map.find_rows(context.reservoir, self.main), context.settings
        held_out = max(len(indices) // 3, min(settings.short_window_rows, len(indices) // 2))
        return indices[: len(indices) - min(held_out, settings.long_window_rows)]

    def _train_model(self, context: Context) -> None:
        """Draws half of each batch from the newest training rows, which resemble the tested ones most."""
        settings, rng, rows = context.settings, context.rng, context.reservoir.rows
        indices = self._find_training_rows(context)
        if not len(indices):
            self.step_credit = 0.0
        elif self.regime.sampled_row_count >= self.next_rescale:
            self._model.fit_scales(rows[rng.choice(indices, 1024)])
            self.next_rescale = int(1.3 * self.regime.sampled_row_count) + 1
            self.step_credit += 10
        else:
            pools = indices, indices[-2 * settings.long_window_rows :]
            for _ in range(min(int(self.step_credit), _TRAIN_STEPS_PER_JOB)):
                batch = np.concatenate(
                    [pool[rng.integers(len(pool), size=BATCH_SIZE // 2)] for pool in pools]
                )
                self._model.train_step(rows[batch], settings.learning_rate)
                self.step_credit -= 1

    def _run_test(self, context: Context, kind: str, predictor: str, new_count: int) -> None:
        if kind == "env":
            env_index = self._select_env(context)
            window = select_env_window(context, env_index, self.regime_map.find_last_start(env_index) + 1)
        else:
            indices = self.regime_map.find_rows(context.reservoir, self.main)
            window = select_window(context, kind, indices, self.rows_since_change)
        if window is not None:
            alarms = self.regime.detector.test_window(context, self._model, predictor, window, new_count)
            self.alarm = max(filter(None, [*alarms, self.alarm]), key=lambda alarm: alarm.ratio, default=None)
            self.rounds_since_change += kind == "short" and predictor == next(iter(self._model.predictors))

    def _select_env(self, context: Context) -> int:
        """Returns the environment whose loss has moved most from its running mean."""
        reservoir, count, size = (
            context.reservoir,
            context.history.num_envs,
            context.settings.short_window_rows,
        )
        losses = np.log1p(self._model.compute_row_losses(reservoir.rows[-2 * size :]))
        envs = reservoir.env_indices[-2 * size :] % count
        if len(self.env_losses) != count:
            self.env_losses = np.full(count, float(losses.mean()))
        moves = np.bincount(envs, losses - self.env_losses[envs], count)
        moves /= np.bincount(envs, minlength=count).clip(1)
        self.env_losses += 0.1 * moves
        return int(np.abs(moves).argmax())

    def _test_drift(self, context: Context) -> None:
        indices, rows = self._find_training_rows(context), context.reservoir.rows
        pairs = select_period_pairs(context.reservoir.periods[indices], context.rng)
        if pairs is None or self.alarm:
            return
        distant = context.rng.integers(len(indices), size=512)
        is_distant = abs(distant - pairs[:, 1, :1]) > len(indices) / 4
        gain = compute_serial_gain(self._model, rows[indices[pairs]], rows[indices[distant]], is_distant)
        # Entering drift discards the regimes, so a gain that a new regime's own errors can give counts half.
        if self.regime_map.change_points and gain < 2 * context.settings.drift_statistic:
            gain /= 2
        if self.regime.detector.update_drift_level(gain, self.is_drifting, context.settings):
            self._start_drift()
        elif self.is_drifting:
            self.is_drifting, self.version = False, self.version + 1

    def _test_return(self, context: Context) -> None:
        """Tests whether the latest change was undone. It serves a regime that is too short for the main test,
        or that only some environments are in.
        """
        regime_map, reservoir = self.regime_map, context.reservoir
        if not regime_map.change_points:
            return
        point = regime_map.change_points[-1]
        regime = regime_map.regimes[point.regime]
        model, effect = regime_map.regimes[regime.parent].model, regime.effect
        if model is None or effect is None or effect.predictor == "inverse":
            return
        if point.regime == self.main and self.rows_since_change > 3 * context.settings.short_window_rows:
            return
        indices = regime_map.find_rows(reservoir, point.regime)[-2 * context.settings.short_window_rows :]
        indices = indices[reservoir.periods[indices] >= point.start]
        indices = indices[effect.compute_weights(reservoir.rows[indices], 0) < 0.1]
        if len(indices) >= localization.RETURN_ROWS:
            log_ratios = effect.compute_log_ratios(model, reservoir.rows[indices])
            if row := localization.find_return_row(log_ratios, reservoir.periods[indices]):
                mask = regime_map.find_current_regimes(context.history.num_envs) == point.regime
                self._commit_change(context, int(reservoir.periods[indices[row]]), mask, regime.parent)

    def _test_recurrence(self, context: Context) -> None:
        """Tests whether an earlier regime's model predicts new rows that the main one cannot."""
        reservoir, regime_map = context.reservoir, self.regime_map
        indices = regime_map.find_rows(reservoir, self.main)
        indices = indices[-min(context.settings.short_window_rows, self.rows_since_change) :]
        if found := localization.find_recurrence(
            regime_map, self.main, reservoir.rows[indices], reservoir.periods[indices]
        ):
            mask = regime_map.find_current_regimes(context.history.num_envs) == self.main
            self._commit_change(context, found[1], mask, found[0])

    def _locate_change(self, context: Context, alarm: Alarm) -> None:
        model = self._model
        effect = Effect.fit(model, alarm.predictor, alarm.columns, alarm.rows[-alarm.size :])
        log_ratios, periods = (
            effect.compute_log_ratios(model, alarm.rows),
            context.history.periods_of(alarm.slots),
        )
        row = localization.find_change_row(log_ratios, effect.affected_fraction, periods)
        if not row or len(alarm.rows) - row < MIN_SAMPLE_ROWS:
            return
        if effect.is_rare and alarm.statistic != "bias" and not context.history.num_envs > 1:
            # Rare outliers may only be the first visits to a small region.
            rows = np.concatenate([alarm.reference, alarm.rows[row : (row + len(alarm.rows)) // 2]])
            self.gate_training = GateTraining.create(copy.deepcopy(effect), model, rows)
            self.jobs[:0] = [["train_gate"]] * GATE_JOB_COUNT + [["confirm_change", alarm, row, effect]]
        elif alarm.statistic != "shift" or not localization.is_gradual(
            *effect.compute_levels(model, alarm.rows), row
        ):
            self.jobs.insert(0, ["classify_change", alarm, row, effect])
        elif alarm.kind != "env":
            self.regime.detector.record_drift(alarm, context.settings)
            self._start_drift()

    def _train_gate(self, context: Context) -> None:
        assert self.gate_training is not None
        self.gate_training.train_steps(2 * context.settings.learning_rate, context.rng)

    def _confirm_change(self, context: Context, alarm: Alarm, row: int, effect: Effect) -> None:
        """Drops the alarm if a gate that was trained on both samples as one world predicts later outliers."""
        assert self.gate_training is not None
        pooled, self.gate_training = self.gate_training.effect, None
        rows = alarm.rows[(row + len(alarm.rows)) // 2 :]
        outliers = rows[effect.compute_log_ratios(self._model, rows) > 0]
        if len(outliers) and pooled.compute_gate(outliers).mean() < 0.6:
            self.jobs.insert(0, ["classify_change", alarm, row, effect])

    def _classify_change(self, context: Context, alarm: Alarm, row: int, effect: Effect) -> None:
        """Decides which environments changed, and whether to a new regime, to an earlier one, or by drift."""
        history, regime_map = context.history, self.regime_map
        start, rows = int(history.periods_of(alarm.slots[row : row + 1])[0]), alarm.rows[row:]
        if not 0 < start < history.closed:
            return
        current, envs = (
            regime_map.find_current_regimes(history.num_envs),
            history.get_env_indices(alarm.slots[row:]),
        )
        tested_env = int(envs[-1]) if alarm.kind == "env" else None
        parent = self.main if tested_env is None else int(current[tested_env])
        mask = current == parent
        positions = find_positions(
            history, start, np.arange(len(mask)), max(_MAX_EFFECT_ROWS // len(mask), 8)
        )
        if len(mask) > 1 and len(positions):
            log_ratios = effect.compute_log_ratios(self._model, context.read_positions(positions))
            mask &= localization.find_affected_envs(log_ratios.reshape(positions.shape), tested_env)
        if not mask[envs].any():
            return

        if self.is_drifting and mask.all():
            # The forecast follows the jump, so it is only listed.
            self.regime.detector.record_drift(alarm, context.settings)
            self._list_change(context, start)
            self.rows_since_change = 0
            return
        returned = localization.find_matching_regime(context, regime_map, alarm, parent, rows[mask[envs]])
        self.evidence = float(effect.compute_log_ratios(self._model, rows[mask[envs]]).clip(0).mean())
        if returned is not None:
            self._commit_change(context, start, mask, returned)
        elif self.rounds_since_change <= 1 and mask.all() and regime_map.change_points:
            # The previous change led to no stationary regime, so both are part of one drift.
            del self.change_times[-1:]
            self.regime.detector.record_drift(alarm, context.settings)
            self._start_drift()
        else:
            model, confidence = (
                regime_map.regimes[parent].model,
                compute_confidence(alarm.ratio, context.settings),
            )
            regime = Regime(copy.deepcopy(model), parent=parent, effect=effect, confidence=confidence)
            self._commit_change(context, start, mask, regime_map.add_regime(regime))
            self.has_returned, self.refit_alarm, self.jobs = False, alarm, [["refit_effect"]]

    def _list_change(self, context: Context, start: int) -> None:
        self.change_times = [
            *self.change_times[1 - _MAX_LISTED_CHANGES :],
            float(context.history.times[start]),
        ]
        self.rows_since_change, self.rounds_since_change = int(context.reservoir.counts[start:].sum()), 0

    def _commit_change(self, context: Context, start: int, mask: Flags, regime: int) -> None:
        self.regime_map.add_change(ChangePoint(start, regime, None if mask.all() else mask), len(mask))
        self._list_change(context, start)
        self.has_returned, self.is_drifting, self.version = True, False, self.version + 1
        self.jobs, self.alarm, self.refit_alarm, self.gate_training = [], None, None, None
        main = int(np.bincount(self.regime_map.find_current_regimes(len(mask))).argmax())
        if main != self.main:
            self.main, self.next_rescale = main, context.settings.long_window_rows

    def _refit_effect(self, context: Context) -> None:
        """Refits the latest change's effect to the rows since."""
        alarm, regime, point = (
            self.refit_alarm,
            self.regime_map.regimes[-1],
            self.regime_map.change_points[-1],
        )
        envs = np.flatnonzero(np.ones(context.history.num_envs) if point.env_mask is None else point.env_mask)
        envs = envs[:: -(-len(envs) // 128)] % context.history.num_envs
        positions = find_positions(context.history, point.start, envs, _MAX_EFFECT_ROWS // len(envs))
        model = self.regime_map.regimes[regime.parent].model
        if alarm is None or model is None or not positions.size or not point.start:
            self.refit_alarm = None
            return
        rows, self.next_refit = context.read_positions(positions), int(1.4 * self.rows_since_change)
        effect = Effect.fit(model, alarm.predictor, alarm.columns, rows, regime.effect)
        self.gate_training = GateTraining.create(effect, model, rows)
        self.jobs[:0] = [["train_gate"]] * (GATE_JOB_COUNT * effect.is_local) + [["install_effect"]]

    def _install_effect(self, context: Context) -> None:
        """Replaces the latest change's effect, and tests the rows since the change again."""
        alarm, training, regime = self.refit_alarm, self.gate_training, self.regime_map.regimes[-1]
        model = self.regime_map.regimes[regime.parent].model
        assert alarm is not None and training is not None and model is not None
        rows = training.rows[: context.settings.long_window_rows]
        for values in compute_statistics(
            model, alarm.predictor, alarm.reference, rows, [alarm.statistic]
        ).values():
            regime.raise_confidence(
                compute_confidence(float(values.sum()) / alarm.threshold, context.settings)
            )
        regime.replace_effect(training.effect)
        self.gate_training, self.version = None, self.version + 1
        if self.rows_since_change >= _MAX_EFFECT_ROWS:
            self.refit_alarm = None

    def _start_drift(self) -> None:
        """Merges all regimes, because none of them is stationary."""
        if not self.is_drifting:
            self.regime_map, self.main = self.regime_map.merge_into(self.main), 0
            self.jobs, self.alarm, self.refit_alarm, self.gate_training = [], None, None, None
            self.is_drifting, self.has_returned, self.version = True, False, self.version + 1
            self.rows_since_change = self.regime.sampled_row_count
