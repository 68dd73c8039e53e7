"""`Reweighter` with the default estimator, which `omegabuffer.core` does not import."""

from collections.abc import Callable

from omegabuffer import core
from omegabuffer.core import Rows, Transitions
from omegabuffer.core.history import Ints
from omegabuffer.estimators import Estimator, PredictiveEstimator


class Reweighter(core.Reweighter):
    """Weights the rows of any store by how much they resemble today, and draws them by that weight.

    It keeps no copy of the rows. Tell it which slots you have written, and it reads what it needs. Today is
    what was added last.

    Args:
        capacity: How many slots the store has. They are numbered from 0.
        read: Takes an array of slots, and returns their `Transitions`, or `Rows` for other kinds of data.
        estimator: Replaces the default `PredictiveEstimator()`. It is trained in place.
        seed: Seeds the estimator's training and the draws.

    Attributes:
        history: The index of the rows, by period.

    Example:
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> state, action = rng.normal(size=(2, 2000, 3))
        >>> wind = np.where(np.arange(2000) < 1000, 1, -1)[:, None]
        >>> next_state = state + action + wind + 0.1 * rng.normal(size=(2000, 3))
        >>> def read(slots):
        ...     return Transitions(state[slots], action[slots], next_observation=next_state[slots])
        >>> weights = Reweighter(2000, read, seed=0)
        >>> for episode in range(40):
        ...     weights.add(np.arange(50) + 50 * episode, episode=episode)
        >>> bool((wind[weights.sample(256)] == -1).mean() > 0.9)
        True
    """

    def __init__(
        self,
        capacity: int,
        read: Callable[[Ints], Transitions | Rows],
        *,
        estimator: Estimator | None = None,
        seed: int | None = None,
    ) -> None:
        estimator = PredictiveEstimator() if estimator is None else estimator
        super().__init__(capacity, read, estimator=estimator, seed=seed)
