"""Normalises the units and origins of a stream of rows, online."""

from typing import Any, NamedTuple

import numpy as np

MAX_MAGNITUDE = 1e100
# The intercept's nominal range. It is small, so that the intercept's prior is effectively flat.
INTERCEPT_RANGE = 1e-3
# The step size of the moving fraction of repeated targets, and the fraction above which they are discrete.
_REPEAT_STEP_SIZE, _DISCRETE_THRESHOLD = 0.01, 0.2


class Observation(NamedTuple):
    """A normalised row, the input of `AdaptiveModel`.

    Attributes:
        x: The inputs, followed by 1 for the intercept.
        y: The target vector, or a float for a single target.
        noise_floor: The variance due to floating-point rounding.
        input_ranges: Each input's maximum absolute deviation from its origin, to within a factor of 2.
        expanded_columns: The indices of the inputs whose range this row increased.
        repeated: Whether each target equals its value in the previous row, or False if none does.
        is_discrete: Whether such repeats are frequent, as they are for counts and binary outcomes.
    """

    x: np.ndarray
    y: Any
    noise_floor: Any
    input_ranges: np.ndarray
    expanded_columns: list[int]
    repeated: Any = False
    is_discrete: bool = False


class Frame:
    """An online normaliser. The first row is the origin, and a column's first deviation from it is its unit.

    The attribute names are keys in saved state dicts.

    Attributes:
        per_unit: The reciprocal of each input's unit, or 0 while the input has been constant.
        limit: The deviation above which an input's unit is set or its range is increased.
        reach: The `Observation.input_ranges`.
        repeat_share: The moving fraction of rows in which a target equals its previous value.
        rows: The number of rows observed.
    """

    def __init__(self, input_count: int, target_count: int) -> None:
        self.x_origin, self.y_origin = np.zeros(input_count), np.zeros(target_count)
        self.per_unit = np.zeros(input_count)
        self.limit = np.zeros(input_count)
        self.reach = np.append(np.ones(input_count), INTERCEPT_RANGE)
        self.started = False
        self.last_y = np.full(target_count, np.nan)
        self.repeat_share, self.rows = 0.0, 0

    def observe_row(self, x: np.ndarray, y: Any) -> Observation:
        """Updates the normalisation with (`x`, `y`), and returns the normalised row."""
        if not self.started:
            self.x_origin[:], self.y_origin[:], self.started = x, y, True
            # Deviations below this threshold are rounding error.
            self.limit = 1e-13 * np.abs(x) + 1 / MAX_MAGNITUDE
        expanded_columns = []
        if len(x):
            centered_x = x - self.x_origin
            deviation = np.abs(centered_x)
            exceeds_limit = deviation > self.limit
            for column in exceeds_limit.nonzero()[0].tolist():
                if self.per_unit[column]:
                    expanded_columns.append(column)
                else:
                    self.per_unit[column] = 1 / deviation[column]
                self.reach[column] = deviation[column] * self.per_unit[column]
                self.limit[column] = 2 * deviation[column]
        if type(y) is float:
            repeated = any_repeated = y == self.last_y.item()
        else:
            repeated = y == self.last_y
            any_repeated = bool(repeated.any())
        self.last_y[:] = y
        self.rows += 1
        self.repeat_share += max(1 / self.rows, _REPEAT_STEP_SIZE) * (any_repeated - self.repeat_share)
        return self.normalize_row(x, y, expanded_columns, any_repeated and repeated)

    def normalize_row(
        self, x: np.ndarray, y: Any, expanded_columns: list[int], repeated: Any = False
    ) -> Observation:
        """Returns the normalised row, without updating the normalisation."""
        centered_y = y - (self.y_origin.item() if type(y) is float else self.y_origin)
        noise_floor = 1e-12 * centered_y * centered_y + 1e-26 * y * y + MAX_MAGNITUDE**-2
        is_discrete = self.repeat_share > _DISCRETE_THRESHOLD
        return Observation(
            self.normalize_inputs(x),
            centered_y,
            noise_floor,
            self.reach,
            expanded_columns,
            repeated,
            is_discrete,
        )

    def normalize_inputs(self, x: np.ndarray) -> np.ndarray:
        """Returns the normalised `x`, followed by 1 for the intercept."""
        result = np.empty(len(x) + 1)
        result[-1] = 1.0
        if len(x):
            centered_x, input_view = x - self.x_origin, result[:-1]
            np.multiply(centered_x, self.per_unit, out=input_view)
        return result

    def denormalize_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the coefficients and intercepts in the original units of the data."""
        input_weights, bias, input_scales = weights[:-1], weights[-1], self.per_unit[:, None]
        coefficients = input_weights * input_scales
        intercepts = self.y_origin + bias - self.x_origin @ coefficients
        return coefficients, intercepts
