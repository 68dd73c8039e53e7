"""The public core: it indexes a store's rows, keeps an estimator trained on them, and draws by ω."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from omegabuffer.core.estimator import Estimator, validate_estimator
from omegabuffer.core.history import MAX_PERIOD_COUNT, ROWS_PER_ADD, History, Ints, Regrouping
from omegabuffer.core.sampling import Distribution, Uniform
from omegabuffer.core.transitions import Rows, Transitions
from omegabuffer.core.versions import FORMAT_VERSION, deserialize_state, serialize_state, validate_version
from omegabuffer.weights import LOG_RANGE, Floats


class Reweighter:
    """Implements `omegabuffer.Reweighter`, which documents the arguments. Here `estimator` is required."""

    def __init__(
        self,
        capacity: int,
        read: Callable[[Ints], Transitions | Rows],
        *,
        estimator: Estimator,
        seed: int | None = None,
    ) -> None:
        if not isinstance(capacity, int | np.integer) or capacity < 1:
            raise ValueError(f"capacity must be a positive integer, not {capacity!r}.")
        self.estimator = validate_estimator(estimator)
        self._read = read
        self._seed = None if seed is None else int(seed)
        self._initial_state = self.estimator.state_dict()
        self._log_weights: Floats
        self._distribution: Distribution
        self._initialize_state(int(capacity))

    def __len__(self) -> int:
        return len(self.history)

    @property
    def is_uniform(self) -> bool:
        """Whether every row has the same weight."""
        return self._get_distribution().is_uniform

    @property
    def rows_per_add(self) -> int:
        """How many written rows a layer may gather before `add`. Pending work advances with each call."""
        return 1 if self.estimator.has_pending_work else ROWS_PER_ADD

    def add(self, slots: Any, *, episode: Any = None, time: Any = None, num_envs: int = 1) -> None:
        """Indexes rows that were just written, replacing the previous rows of those slots, and trains g.

        Args:
            slots: One slot or several, in chronological order.
            episode: The number of the rows' episode, for all or for each. It marks where episodes end, and
                labels the diagnostics. Leave it out for a task that never ends.
            time: A timestamp, instead of `episode`. Rows of one call with equal `time` form one period.
            num_envs: How many environments run in parallel. Give their rows step by step.
        """
        if episode is not None and time is not None:
            raise ValueError("Pass episode or time, not both.")
        if num_envs < 1:
            raise ValueError(f"num_envs must be 1 or more, not {num_envs!r}.")
        slots = self._validate_slots(slots)
        if time is None:
            times = _broadcast_to_slots("episode", 0 if episode is None else episode, len(slots))
        else:
            times = _broadcast_to_slots("time", time, len(slots))
        if not len(slots):
            return
        if not self.history.rows_seen:
            self._has_outcomes = bool(self._read_rows(slots[:1]).outcome.shape[1])
        if (latest := _find_last_writes(slots)) is not None:
            slots, times = slots[latest], times[latest]

        history = self.history
        self._apply_regrouping(history.remove(slots))
        has_closed_period = history.append(slots, times, counts_episodes=time is None, num_envs=num_envs)
        if new_period_count := len(history.times) - len(self._log_weights):
            # New periods have the maximum weight until the next estimator update.
            self._log_weights = np.append(
                self._log_weights, [self._log_weights.max(initial=-LOG_RANGE)] * new_period_count
            )
            self._log_weights -= self._log_weights.max()
        while len(history.times) > MAX_PERIOD_COUNT:
            self._apply_regrouping(history.merge(self.estimator.embeddings))
        self._distribution.set_log_weights(self._log_weights)
        is_due = has_closed_period or (self.estimator.has_pending_work and history.closed)
        if is_due and self._has_outcomes:
            self._update_estimator()

    def remove(self, slots: Any) -> None:
        """Removes the rows in these slots, so that they are never drawn."""
        self._apply_regrouping(self.history.remove(np.unique(self._validate_slots(slots))))
        self._distribution.set_log_weights(self._log_weights)

    def reset(self, capacity: int | None = None) -> None:
        """Removes all rows and restores the untrained estimator. `capacity` resizes the index."""
        with enable_float32_autograd():
            self.estimator.load_state_dict(self._initial_state)
        self._initialize_state(capacity or self.history.capacity)

    def sample(self, batch_size: int) -> Ints:
        """Returns slots drawn in proportion to ω, with replacement. Their loss needs no further weights."""
        return self.draw(batch_size)[0]

    def draw(self, batch_size: int, uniform: Uniform | None = None) -> tuple[Ints, Floats]:
        """Returns what `sample` does, and those rows' ω.

        Args:
            batch_size: The number of rows.
            uniform: Replaces the internal generator. It returns that many random numbers in [0, 1).
        """
        if not len(self):
            raise RuntimeError("Cannot sample before any rows were added. Call add() first.")
        return self._get_distribution().draw(batch_size, uniform or self._draw_rng.random)

    def omega(self, slots: Any) -> Floats:
        """Returns today's ω for these slots. Its mean over all rows is 1, except with the paper's estimator.

        A slot that holds no row gets a negligible weight.
        """
        return self._get_distribution().compute_omega(self._validate_slots(slots)).reshape(np.shape(slots))

    def diagnostics(self) -> dict[str, Any]:
        """Describes the present weights in plain values.

        Returns:
            `effective_rows` and `effective_share`, the effective sample size in rows and as a fraction;
            `drift_evidence`, how much new and old rows disagree when held out, in nats a row; `times` and
            `weight_by_time`, the mean ω of each stored period; and `changes`, the times of abrupt changes.
        """
        effective = self._get_distribution().compute_effective_rows() if len(self) else 0.0
        return {
            "effective_rows": effective,
            "effective_share": effective / max(len(self), 1),
            "drift_evidence": float(self.estimator.evidence),
            "times": self.history.times.tolist(),
            "weight_by_time": self._distribution.compute_period_means().tolist() if len(self) else [],
            "changes": self.estimator.changes,
        }

    def resemblance(self, size: int = 200) -> tuple[Floats, Floats]:
        """Returns up to `size` evenly spaced times, and how much each resembles each other, from 0 to 1."""
        self._get_distribution()
        closed = self.history.closed
        periods = np.linspace(0, closed - 1, min(size, closed)).round().astype(np.int64)
        if not closed or not self._has_outcomes:
            return self.history.times[periods], np.ones((len(periods), len(periods)))
        return self.history.times[periods], self.estimator.resemblance(self.history, periods)

    def state_dict(self) -> dict[str, Any]:
        """Returns all but the rows, as tensors and plain values that `torch.load` reads safely."""
        return {
            "version": FORMAT_VERSION,
            "estimator_class": type(self.estimator).__name__,
            "estimator": self.estimator.state_dict(),
            "untrained": copy.deepcopy(self._initial_state),
            "seed": self._seed,
            "history": self.history.state_dict(),
            "log_weights": torch.from_numpy(self._log_weights.copy()),
            "has_outcomes": self._has_outcomes,
            "rngs": json.dumps([rng.bit_generator.state for rng in (self._training_rng, self._draw_rng)]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores `state_dict()`, for a store that holds the same rows. A bad state changes nothing."""
        capacity = state["history"]["capacity"]
        if capacity != self.history.capacity:
            raise ValueError(
                f"The state is of a store with {capacity} slots, but this one has {self.history.capacity}."
            )
        self.validate_state(state)
        self.restore(state)

    def validate_state(self, state: dict[str, Any]) -> None:
        """Raises if a state is damaged, too new or of another estimator, by loading it into a copy."""
        Reweighter(1, self._read, estimator=copy.deepcopy(self.estimator)).restore(state)

    def restore(self, state: dict[str, Any]) -> None:
        """Loads a state with its capacity. It is not atomic, so call `validate_state` first."""
        validate_version(state)
        validate_estimator_class(state["estimator_class"], self.estimator)
        with enable_float32_autograd():
            self.estimator.load_state_dict(state["estimator"])
        self.history.load_state_dict(state["history"])
        self._initial_state, self._seed = copy.deepcopy(state["untrained"]), state["seed"]
        self._has_outcomes = state["has_outcomes"]
        self._training_rng.bit_generator.state, self._draw_rng.bit_generator.state = json.loads(state["rngs"])
        self._set_weights(state["log_weights"].numpy(force=True).copy())

    def __getstate__(self) -> dict[str, Any]:
        return {"read": self._read, "estimator": self.estimator, "state": serialize_state(self.state_dict())}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._read, self.estimator, self._seed = saved["read"], saved["estimator"], None
        self._initialize_state(1)
        self.restore(deserialize_state(saved["state"]))

    def _initialize_state(self, capacity: int) -> None:
        self.history = History(self._read_rows, capacity)
        self._training_rng = np.random.default_rng(self._seed)
        self._draw_rng = self._training_rng.spawn(1)[0]
        self._has_outcomes = True
        self._set_weights(np.zeros(0))

    def _get_distribution(self) -> Distribution:
        if self.estimator.needs_refit and self.history.closed:
            self._update_estimator()
        return self._distribution

    def _read_rows(self, slots: Ints) -> Rows:
        rows = self._read(slots)
        if isinstance(rows, Transitions):
            rows = rows.encode()
        if not isinstance(rows, Rows):
            raise TypeError(f"read must return omegabuffer.Transitions, not {type(rows).__name__}.")
        if len(rows.outcome) != len(slots):
            raise ValueError(f"read was given {len(slots)} slots, but returned {len(rows.outcome)} rows.")
        return rows

    def _update_estimator(self) -> None:
        history = self.history
        with enable_float32_autograd():
            log_weights = np.asarray(self.estimator.update(history, self._training_rng), np.float64)
        if log_weights.shape != (history.closed,) or not np.isfinite(log_weights.max()):
            raise ValueError(
                f"{type(self.estimator).__name__}.update must return a log weight, and no NaN, for each of "
                f"the {history.closed} closed periods, but returned {log_weights}."
            )
        log_weights = np.maximum(log_weights - log_weights.max(), -LOG_RANGE)
        self._set_weights(np.append(log_weights, [0.0] * history.is_open))

    def _set_weights(self, log_weights: Floats) -> None:
        estimator, self._log_weights = self.estimator, log_weights
        row_log_weights = estimator.slot_log_weights if estimator.weighs_rows else None
        self._distribution = Distribution(self.history, log_weights, row_log_weights, estimator.normalised)

    def _apply_regrouping(self, regrouping: Regrouping | None) -> None:
        if regrouping is not None:
            self._log_weights = regrouping.apply(self._log_weights)
            self.estimator.regroup(regrouping)

    def _validate_slots(self, slots: Any) -> Ints:
        slots = _as_array(slots).reshape(-1)
        if len(slots) and slots.dtype.kind not in "iu":
            raise TypeError(f"Slots must be integers, not {slots.dtype}.")
        if len(slots) and not 0 <= slots.min() <= slots.max() < self.history.capacity:
            raise IndexError(
                f"Slots run from 0 to {self.history.capacity - 1}, not from {slots.min()} to {slots.max()}."
            )
        return slots.astype(np.int64, copy=False)


def validate_estimator_class(saved: str, estimator: Estimator) -> None:
    """Raises ValueError if `saved` names another class than that of `estimator`."""
    if saved != type(estimator).__name__:
        raise ValueError(
            f"The checkpoint was made with a {saved}, but this one has a {type(estimator).__name__}. "
            "Use the preset or estimator that saved it."
        )


@contextmanager
def enable_float32_autograd() -> Iterator[None]:
    """Lets an estimator train in float32, even under the caller's no_grad, inference_mode or autocast."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


def _as_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def _broadcast_to_slots(name: str, values: Any, count: int) -> Floats:
    array = _as_array(values).reshape(-1)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite numbers, not {values!r}. Nothing was added.")
    if len(array) not in (1, count):
        raise ValueError(f"{name} has {len(array)} values for {count} slots. Nothing was added.")
    return array.astype(np.float64).repeat(count if len(array) == 1 else 1)


def _find_last_writes(slots: Ints) -> Ints | None:
    """Returns the index of the last write to each slot, or None if `slots` has no duplicates."""
    if (slots[1:] > slots[:-1]).all() or np.diff(np.sort(slots)).all():
        return None
    return np.sort(len(slots) - 1 - np.unique(slots[::-1], return_index=True)[1])
