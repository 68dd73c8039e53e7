"""A small perceptron with Adam, in NumPy. At this size autograd's overhead would double a step's cost."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from omegabuffer.estimators.predictive.encoding import Table
from omegabuffer.estimators.predictive.state import Stateful

BATCH_SIZE = 128


@dataclass
class Network(Stateful):
    """Two smooth hidden layers, and a linear path from the inputs to the outputs.

    Attributes:
        shapes: The shape of each parameter.
        arrays: [4, parameters]: the parameters, their moving average, and Adam's two moments.
        step_count: The training steps taken.
    """

    shapes: list[list[int]]
    arrays: Table
    step_count: int = 0

    @classmethod
    def create(
        cls, input_size: int, hidden_size: int, output_size: int, rng: np.random.Generator
    ) -> "Network":
        hidden_bound = hidden_size**-0.5
        layers = [
            ([input_size, hidden_size], 1.5 / max(input_size, 1) ** 0.5),
            ([1, hidden_size], 0.5),
            ([hidden_size, hidden_size], 1.5 * hidden_bound),
            ([1, hidden_size], 0.1),
            ([hidden_size, output_size], 0.1 * hidden_bound),
            ([1, output_size], 0.0),
            ([input_size, output_size], 0.0),
        ]
        values = np.concatenate([rng.uniform(-bound, bound, shape).ravel() for shape, bound in layers])
        return cls([shape for shape, _ in layers], np.outer([1, 1, 0, 0], values).astype(np.float32))

    def predict(self, inputs: np.ndarray) -> tuple[Table, Table]:
        """Returns the outputs and the last hidden layer, under the averaged parameters."""
        w1, b1, w2, b2, w3, b3, skip = self._split_parameters(self.arrays[1])
        hidden = _activate(_activate(inputs @ w1 + b1)[0] @ w2 + b2)[0]
        return hidden @ w3 + inputs @ skip + b3, hidden

    def train_step(self, inputs: Table, compute_gradient: Callable[[Table], Table], step_size: float) -> None:
        """Takes one AdamW step. `compute_gradient` maps the outputs to the loss's gradient in them."""
        parameters, average, mean, square = self.arrays
        w1, b1, w2, b2, w3, b3, skip = self._split_parameters(parameters)
        first, first_slope = _activate(inputs @ w1 + b1, with_slope=True)
        second, second_slope = _activate(first @ w2 + b2, with_slope=True)
        delta3 = compute_gradient(second @ w3 + inputs @ skip + b3)
        delta2 = delta3 @ w3.T * second_slope
        delta1 = delta2 @ w2.T * first_slope
        ones = np.ones((len(inputs), 1), np.float32)
        layers = inputs, ones, first, ones, second, ones, inputs
        deltas = delta1, delta1, delta2, delta2, delta3, delta3, delta3
        gradient = np.concatenate(
            [(layer.T @ delta).ravel() for layer, delta in zip(layers, deltas, strict=True)]
        )

        self.step_count += 1
        gradient += 1e-12  # Keeps the moments out of the slow subnormal range.
        mean += 0.1 * (gradient - mean)
        square += max(0.01, 1 / self.step_count) * (gradient * gradient - square)
        parameters -= step_size * (mean / (np.sqrt(square) + 1e-6) + 0.01 * parameters)
        average += max(0.05, 4 / (self.step_count + 4)) * (parameters - average)

    def _split_parameters(self, flat: Table) -> list[Table]:
        ends = [0]
        for rows, columns in self.shapes:
            ends.append(ends[-1] + rows * columns)
        return [
            flat[start:end].reshape(shape)
            for (start, end), shape in zip(pairwise(ends), self.shapes, strict=True)
        ]


def _activate(values: Table, *, with_slope: bool = False) -> tuple[Table, Table]:
    """Returns x·sigmoid(x) with an algebraic sigmoid, which is cheaper than exp, and optionally its slope."""
    squares = values * values
    squares += 1
    ratio = values / np.sqrt(squares)
    ratio *= 0.5
    gate = ratio + 0.5
    return values * gate, gate + ratio / squares if with_slope else gate
