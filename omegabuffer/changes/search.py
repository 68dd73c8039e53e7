"""Beam search over the change point histories of any model."""

from array import array
from collections.abc import Sequence
from math import exp, inf, log
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from omegabuffer.changes.methods import Method, Shift
from omegabuffer.changes.serialization import (
    FORMAT_VERSION,
    deserialize_value,
    serialize_value,
    validate_state_header,
)

# Log evidence, shift, and the pending update that `Model.posterior` completes.
Branch = tuple[float, Shift, Any]
# Score, parent, shift and pending update.
_Child = tuple[float, "Hypothesis", Shift, Any]

_FIRST_STEP_SHIFTS = (Shift(),)
_get_score = itemgetter(0)
# Takes a third of the time of a named tuple's constructor, which matters at a few microseconds per row.
make_named_tuple = tuple.__new__


class Model(Protocol):
    """The interface that `Search` requires. Beliefs are immutable named tuples of numbers and arrays."""

    def prior(self) -> Any:
        """Returns the belief before any data."""

    def branches(self, belief: Any, data: Any, shifts: Sequence[Shift]) -> Sequence[Branch]:
        """Returns (log evidence of `data` after the shift, shift, pending update) for each of `shifts`."""

    def posterior(self, pending_update: Any) -> Any:
        """Completes `pending_update` and returns the new belief. Not called for pruned branches."""


class Hypothesis(NamedTuple):
    """A history's log score, current belief, change points, and the final beliefs of its closed segments."""

    score: float
    belief: Any
    changes: "array[int]"
    closed_beliefs: tuple[Any, ...]


class Segment(NamedTuple):
    """Steps `start` to `stop - 1`, and the posterior after the last of them."""

    start: int
    stop: int
    posterior: Any


class Search:
    """Tracks the most probable change point histories, online and in bounded memory.

    Args:
        model: Computes beliefs and their evidence.
        method: The candidate shifts and the beam width.
        memory: The maximum number of change points stored per hypothesis. The oldest are discarded.
        hindsight: The maximum number of closed segments whose final posterior is stored.

    Attributes:
        beam: The hypotheses, in descending order of score.
        steps: The number of steps processed.
    """

    def __init__(self, model: Model, method: Method, *, memory: int = 1000, hindsight: int = 10) -> None:
        if hindsight < 0 or memory < 1:
            raise ValueError(f"memory ({memory}) must be at least 1, and hindsight ({hindsight}) at least 0")
        self.model, self.method, self.memory = model, method, memory
        # Each stored segment needs a stored change point as its start.
        self.hindsight = min(hindsight, memory - 1)
        self.beam = [Hypothesis(0.0, model.prior(), array("q"), ())]
        self.steps = 0

    def update(self, data: Any) -> float:
        """Updates on one step's `data` and returns the probability of a change point at this step."""
        method, beam = self.method, self.beam
        shifts = method.shifts if self.steps else _FIRST_STEP_SHIFTS
        children: list[_Child] = []
        for parent in beam:
            branches = self.model.branches(parent.belief, data, shifts)
            base_score = parent.score
            if not method.exact and len(beam) > 1:
                base_score -= _logsumexp_scores(
                    [(log_evidence + shift.log_prior,) for log_evidence, shift, _ in branches]
                )
            for log_evidence, shift, pending_update in branches:
                children.append((base_score + log_evidence + shift.log_prior, parent, shift, pending_update))

        best = children[0]
        for child in children:
            if child[0] > best[0]:
                best = child
        total_mass = change_mass = 0.0
        for score, _, shift, _ in children:
            mass = exp(score - best[0])
            total_mass += mass
            if shift.change:
                change_mass += mass
        if not total_mass < inf:
            raise ValueError(f"the evidence of step {self.steps} is not finite; the data may be too large")

        if method.width == 1 or len(children) == 1:
            self.beam = [self._build_hypothesis(best)]
        else:
            self.beam = [self._build_hypothesis(child) for child in _prune_children(children, method)]
        self.steps += 1
        return change_mass / total_mass

    @property
    def changes(self) -> list[int]:
        """The zero-based step indices of the best hypothesis' change points. Updates may revise them."""
        return self.beam[0].changes.tolist()

    @property
    def probabilities(self) -> list[float]:
        """The probability of each hypothesis of the beam."""
        log_total = _logsumexp_scores(self.beam)
        return [exp(hypothesis.score - log_total) for hypothesis in self.beam]

    def segments(self) -> list[Segment]:
        """Returns the latest segments of the best hypothesis, each with its final posterior."""
        best = self.beam[0]
        posteriors = [*best.closed_beliefs, best.belief]
        boundaries = [0, *best.changes, self.steps][-len(posteriors) - 1 :]
        return [Segment(*parts) for parts in zip(boundaries[:-1], boundaries[1:], posteriors, strict=True)]

    def adopt_history(self, source: "Search", penalty: float) -> None:
        """Copies the best history of `source` and its score minus `penalty`. Current beliefs are kept."""
        score, _, changes, closed_beliefs = source.beam[0]
        score_offset = score - penalty - self.beam[0].score
        self.beam = [
            Hypothesis(hypothesis.score + score_offset, hypothesis.belief, changes, closed_beliefs)
            for hypothesis in self.beam
        ]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as built-in values and tensors, for `torch.load(weights_only=True)`."""
        beam = [
            (
                hypothesis.score,
                serialize_value(hypothesis.belief),
                hypothesis.changes.tolist(),
                serialize_value(hypothesis.closed_beliefs),
            )
            for hypothesis in self.beam
        ]
        return {"format": FORMAT_VERSION, "kind": self._get_kind(), "steps": self.steps, "beam": beam}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the `state_dict` of a search with the same model and method."""
        validate_state_header(state, self._get_kind())
        template = self.model.prior()
        self.beam = [
            Hypothesis(
                score,
                deserialize_value(belief, template),
                array("q", changes),
                tuple(deserialize_value(closed_belief, template) for closed_belief in closed_beliefs),
            )
            for score, belief, changes, closed_beliefs in state["beam"]
        ]
        self.steps = state["steps"]

    def _get_kind(self) -> str:
        return f"search over {type(self.model).__name__}"

    def _build_hypothesis(self, child: _Child) -> Hypothesis:
        score, parent, shift, pending_update = child
        changes, closed_beliefs = parent.changes, parent.closed_beliefs
        if shift.change:
            changes = changes[len(changes) >= self.memory :]
            changes.append(self.steps)
            closed_beliefs = (*closed_beliefs, parent.belief)[len(closed_beliefs) >= self.hindsight :]
        return make_named_tuple(
            Hypothesis, (score, self.model.posterior(pending_update), changes, closed_beliefs)
        )


def _logsumexp_scores(scored: Sequence[tuple[Any, ...]]) -> float:
    max_score = max(map(_get_score, scored))
    return max_score + log(sum([exp(item[0] - max_score) for item in scored]))


def _prune_children(children: list[_Child], method: Method) -> list[_Child]:
    """Returns the children that form the next beam, in descending order of score."""
    children.sort(key=_get_score, reverse=True)
    restarts = [child for child in children if child[2].beta == 0]
    if restarts:
        # All restarts have the same posterior, so they merge. The other children have distinct run lengths.
        merged = (_logsumexp_scores(restarts), *restarts[0][1:])
        kept = sorted([merged, *(child for child in children if child[2].beta)], key=_get_score, reverse=True)
        return kept[: method.width]

    min_score = children[0][0] - method.margin
    if method.merge:
        children = [child for child in children if child[0] >= min_score]
        if len(children) <= method.width:
            return children
        histories = [(child[1].changes[-2:], child[2]) for child in children]
        kept = [child for index, child in enumerate(children) if histories[index] not in histories[:index]]
        return kept[: method.width]
    # Each parent's best child has priority, so that one parent's children cannot fill the beam.
    parent_ids: set[int] = set()
    best_per_parent: list[_Child] = []
    siblings: list[_Child] = []
    for child in children[: round(4 * method.width / 3)]:
        if child[0] >= min_score:
            (siblings if id(child[1]) in parent_ids else best_per_parent).append(child)
            parent_ids.add(id(child[1]))
    return sorted((best_per_parent + siblings)[: method.width], key=_get_score, reverse=True)
