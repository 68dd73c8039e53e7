"""Tracks the state of random generators during a traced call."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class GeneratorTracker:
    """Detects any change to a generator's state other than by a recorded operator.

    Args:
        generators: Generators to track from the start, besides the global ones.

    Attributes:
        used: The PyTorch generators that operators have used, by identifier.
    """

    def __init__(self, generators: Iterable[Any]) -> None:
        self.used: dict[int, torch.Generator] = {}
        self._initial_states: dict[int, Tensor] = {}
        self._expected_states: dict[int, tuple[Any, Any]] = {}
        for generator in (torch.default_generator, random, np.random, *generators):
            self.accept_state(generator)

    def accept_state(self, generator: Any) -> None:
        """Makes the current state of `generator` the expected one."""
        self._expected_states[get_generator_id(generator)] = generator, _get_state(generator)

    def register_use(self, generator: torch.Generator) -> bool:
        """Call before an operator uses `generator`. Returns whether its state is the expected one."""
        key = get_generator_id(generator)
        self.used.setdefault(key, generator)
        self._initial_states.setdefault(key, generator.get_state())
        return key not in self._expected_states or self._expected_states[key][1] == _get_state(generator)

    def has_expected_states(self) -> bool:
        return all(state == _get_state(generator) for generator, state in self._expected_states.values())

    def roll_back(self) -> None:
        """Restores each used generator to its state before the first use."""
        for key, generator in self.used.items():
            generator.set_state(self._initial_states[key])


def get_generator_id(generator: Any) -> int:
    """Returns an identifier that all Python wrappers of one PyTorch generator share."""
    return generator._cdata if isinstance(generator, torch.Generator) else id(generator)  # type: ignore[attr-defined]


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return repr(generator.get_state(legacy=False))
