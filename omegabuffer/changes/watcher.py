"""Detects jumps in the mean of a stream of low-dimensional vectors."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from omegabuffer.changes.regression import AdaptiveRegression
from omegabuffer.changes.serialization import FORMAT_VERSION, validate_state_header

# A decay of 0.1 predicts nearly the previous vector, which tracks any smooth drift without lag.
_DECAYS = (1.0, 0.8, 0.1)
_NO_INPUTS = np.empty(0)


class JumpWatcher:
    """Detects jumps in the mean of a stream of vectors, and ignores noise and smooth drift.

    Units, noise variance and correlations are inferred. An isolated outlier raises the change probability at
    its step, and is removed from `changes` if the next vector is an inlier.

    Example:
        >>> vectors = np.random.default_rng(0).normal(size=(100, 4))
        >>> vectors[60:] += 20
        >>> watcher = JumpWatcher()
        >>> p_change = [watcher.update(vector) for vector in vectors]
        >>> watcher.changes
        [60]
    """

    def __init__(self) -> None:
        self._model: AdaptiveRegression | None = None

    def update(self, vector: ArrayLike) -> float:
        """Updates on `vector` and returns the probability of a jump that has not yet been reported."""
        vector = np.asarray(vector).reshape(-1)
        model = self._model or AdaptiveRegression(0, len(vector), paces=_DECAYS)
        p_change = model.update(_NO_INPUTS, vector)
        self._model = model
        return p_change

    @property
    def changes(self) -> list[int]:
        """The zero-based step indices of the latest 1,000 jumps. Later updates may revise the list."""
        return self._model.changes if self._model else []

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as built-in values and tensors."""
        size, model = (self._model.targets, self._model.state_dict()) if self._model else (0, None)
        return {"format": FORMAT_VERSION, "kind": "jump watcher", "size": size, "model": model}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores a state that `state_dict` returned."""
        validate_state_header(state, "jump watcher")
        model = None
        if state["size"]:
            model = AdaptiveRegression(0, state["size"], paces=_DECAYS)
            model.load_state_dict(state["model"])
        self._model = model
