"""The estimator contract, which `omegabuffer.estimators.checks.check_estimator` tests."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from omegabuffer.core.history import History, Ints, Regrouping
from omegabuffer.core.transitions import Rows
from omegabuffer.core.versions import FORMAT_VERSION, deserialize_state, serialize_state
from omegabuffer.weights import Floats

_ROW_CHUNK_SIZE = 16_384


class Estimator(ABC):
    """Learns g from a `History` and weights each row for the present. Only `update` is required.

    A row's log weight is its period's log weight plus, if `weighs_rows` is set, a term of its own. An
    estimator owns all of its state, and changes nothing that it is given.

    Attributes:
        weighs_rows: Whether `row_log_weights` has anything to add. It may change at each update.
        normalised: Whether weights are scaled to mean 1 and may set the sampling probabilities. If not,
            they are left unchanged for the loss to apply.
        evidence: The held-out evidence of drift, in nats a row; 0 if there is none.
        has_pending_work: Whether to call `update` after the next write even if that closes no period.
        needs_refit: Whether to call `update` before the weights are next used, as after loading a state of
            an earlier design.
    """

    weighs_rows = False
    normalised = True
    evidence = 0.0
    has_pending_work = False
    needs_refit = False

    @abstractmethod
    def update(self, history: History, rng: np.random.Generator) -> Floats:
        """Learns from the history, and returns a log weight for each of its closed periods.

        It is called with gradients on, whenever periods were closed. All randomness must come from `rng`.
        """

    def row_log_weights(self, rows: Rows) -> Floats:
        """Returns each row's own term."""
        return np.zeros(len(rows.outcome))

    def slot_log_weights(self, history: History, slots: Ints) -> Floats:
        """Returns the same for stored rows. Every draw calls it, so override it to answer from memory."""
        chunks = (slots[start : start + _ROW_CHUNK_SIZE] for start in range(0, len(slots), _ROW_CHUNK_SIZE))
        return np.concatenate([self.row_log_weights(history.read(chunk)) for chunk in chunks])

    def regroup(self, regrouping: Regrouping) -> None:  # noqa: B027
        """Called after an eviction or merge. Pass each per-period array through `regrouping.apply`."""

    @property
    def embeddings(self) -> Floats | None:
        """[periods, k] for the periods seen so far, or None. The closest neighbours are merged first."""
        return None

    @property
    def changes(self) -> list[float]:
        """The `history.times` at which the world was found to change abruptly."""
        return []

    def resemblance(self, history: History, periods: Ints) -> Floats:
        """Returns how much each of these closed periods resembles each other, from 0 to 1, for reports."""
        return np.eye(len(periods))

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of all that was learned, as tensors and plain values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restores `state_dict`, on this estimator's device."""


class PicklesAsState(Estimator):
    """An estimator whose pickle holds only its arguments and `state_dict()`, and none of its internals.

    Each argument must be kept as an attribute of the same name.
    """

    def __getstate__(self) -> dict[str, Any]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {
            "attributes": public,
            "state": serialize_state({"version": FORMAT_VERSION, "state": self.state_dict()}),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        state = deserialize_state(saved["state"])["state"]
        # A user's subclass may take other arguments, so the class that opted in is the one to set up.
        base_class = next(
            base_class for base_class in type(self).__mro__ if PicklesAsState in base_class.__bases__
        )
        names = inspect.signature(base_class).parameters.keys() & saved["attributes"].keys()
        vars(base_class)["__init__"](self, **{name: saved["attributes"][name] for name in names})
        vars(self).update(saved["attributes"])
        self.load_state_dict(state)


def validate_estimator(estimator: object) -> Estimator:
    if not isinstance(estimator, Estimator):
        raise TypeError(
            f"estimator must be an instance of omegabuffer.estimators.Estimator, not {estimator!r}."
        )
    return estimator
