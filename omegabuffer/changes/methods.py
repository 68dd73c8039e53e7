"""Belief transitions between time steps: variational beam search and its baselines."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Shift:
    """A transition from the previous posterior to the next prior.

    Attributes:
        beta: The fraction of the precision that is retained.
        to_prior: Whether the initial prior replaces the discarded precision. If False, the mean is unchanged.
        log_prior: The prior log probability of this shift.
        change: Whether this shift is recorded as a change point.
    """

    beta: float = 1.0
    to_prior: bool = False
    log_prior: float = 0.0
    change: bool = False


@dataclass(frozen=True)
class Method:
    """The candidate shifts and the search settings. Construct one with a class method.

    Attributes:
        shifts: The candidates at every step after the first.
        width: The beam width.
        exact: Score a hypothesis by its joint probability with the data. The published score omits the
            parent's predictive likelihood.
        margin: Hypotheses whose score is more than this many nats below the best are pruned.
        map_fit: Fit networks by their mode and Fisher information instead of the ELBO.
        merge: When the beam is full, keep only the best of the hypotheses with the same latest changes.
    """

    shifts: tuple[Shift, ...]
    width: int = 1
    exact: bool = False
    margin: float = math.inf
    map_fit: bool = False
    merge: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.width, int) or self.width < 1:
            raise ValueError(f"width must be an integer of at least 1, not {self.width!r}")

    @classmethod
    def beam_search(
        cls, *, beta: float, p: float = 0.5, width: int = 1, exact: bool = False, to_prior: bool = False
    ) -> "Method":
        """Variational beam search (Li, Boyd, Smyth and Mandt, NeurIPS 2021). Width 1 is greedy search.

        Args:
            beta: The fraction of the precision that is retained at a change.
            p: The prior probability of a change at each step.
            width: The beam width.
            exact: Score hypotheses by their joint probability with the data.
            to_prior: At a change, apply one step of Bayesian forgetting instead of variance inflation.
        """
        change_shift = Shift(_validate_fraction("beta", beta), to_prior)
        return cls(_make_binary_shifts(change_shift, _validate_fraction("p", p)), width, exact)

    @classmethod
    def vcl(cls) -> "Method":
        """Variational continual learning: each posterior is the next prior."""
        return cls((Shift(),))

    @classmethod
    def laplace(cls) -> "Method":
        """Laplace propagation. On the linear and word models it equals `vcl`."""
        return cls((Shift(),), map_fit=True)

    @classmethod
    def forgetting(cls, *, beta: float) -> "Method":
        """Bayesian forgetting: the next prior is posterior^beta · initial prior^(1 - beta)."""
        return cls((Shift(_validate_fraction("beta", beta), to_prior=True),))

    @classmethod
    def bocd(cls, *, hazard: float, width: int = 6) -> "Method":
        """Bayesian online change point detection over the `width` most probable run lengths."""
        shifts = _make_binary_shifts(Shift(0.0, to_prior=True), _validate_fraction("hazard", hazard))
        return cls(shifts, width, exact=True)

    @classmethod
    def independent(cls) -> "Method":
        """Independent batches: each step starts from the initial prior."""
        return cls((Shift(0.0, to_prior=True),))


def _make_binary_shifts(change_shift: Shift, p: float) -> tuple[Shift, Shift]:
    """Returns the identity shift with probability 1 - `p`, and `change_shift` with probability `p`."""
    return Shift(log_prior=math.log1p(-p)), replace(change_shift, log_prior=math.log(p), change=True)


def _validate_fraction(name: str, value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, not {value!r}")
    return float(value)
