"""Encodes rows of any width as a bounded number of columns, and standardizes those."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omegabuffer.core.transitions import Rows, compute_dct_coefficients
from omegabuffer.estimators.predictive.state import Stateful

Table = NDArray[np.float32]

_MAX_COLUMNS = 128
_SKETCH_COLUMNS = 64
_IMAGE_FREQUENCIES = 5
_MAX_MAGNITUDE = 1e18
MAX_Z_SCORE = 8.0


@dataclass
class Layout(Stateful):
    """The column count of each part of an encoded row, in this order.

    Attributes:
        actions: a.
        states: s, and any other input.
        changes: s' - s, and any other outcome that depends only on the inputs.
        results: The reward and the termination, which may also depend on s'.
    """

    actions: int = 0
    states: int = 0
    changes: int = 0
    results: int = 0

    @property
    def given(self) -> int:
        return self.actions + self.states

    @property
    def outcomes(self) -> int:
        return self.changes + self.results


@dataclass
class FeatureEncoder(Stateful):
    """Converts `Rows` to one float32 table, with NaN for missing values.

    A part with too many columns is reduced by a count sketch: each column is scaled, given a random sign and
    added to one of 64 sums. The first rows fix the scales, so that all rows stay comparable.
    """

    layout: Layout = field(default_factory=Layout)
    sketch_factors: dict[str, np.ndarray] = field(default_factory=dict)

    def encode_rows(self, rows: Rows) -> Table:
        given, outcome = rows.given, rows.outcome
        if rows.is_missing is not None:
            values = torch.cat([given, outcome], 1).masked_fill(rows.is_missing, torch.nan)
            given, outcome = values[:, : given.shape[1]], values[:, given.shape[1] :]
        first, end = rows.actions
        states = [torch.cat([given[:, :first], given[:, end:]], 1) if first else given[:, end:]]
        results = [outcome[:, : rows.rewards]]
        if rows.image is not None:
            states.append(compute_dct_coefficients(rows.image, _IMAGE_FREQUENCIES))
        if rows.terminated is not None:
            results.append(rows.terminated[:, None])
        parts = [given[:, first:end]], states, [outcome[:, rows.rewards :]], results
        sketches = [
            [self._sketch_columns(f"{part_index}.{index}", piece) for index, piece in enumerate(part)]
            for part_index, part in enumerate(parts)
        ]
        self.layout = Layout(*(sum(piece.shape[1] for piece in part) for part in sketches))
        table = torch.cat([piece for part in sketches for piece in part], 1)
        return table.clamp_(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).float().numpy(force=True)

    def _sketch_columns(self, name: str, values: Tensor) -> Tensor:
        width = values.shape[1]
        if width <= _MAX_COLUMNS:
            return values
        if name not in self.sketch_factors:
            std = values.double().nan_to_num().std(0, correction=0).nan_to_num().cpu()
            median_std = std[std > 0].median().nan_to_num(1.0)
            signs = np.random.default_rng(0).choice([-1.0, 1.0], width)
            self.sketch_factors[name] = signs / std.clamp(min=median_std).numpy()
        scaled = values * torch.from_numpy(self.sketch_factors[name]).to(values)
        whole = width - width % _SKETCH_COLUMNS
        sums = scaled[:, :whole].unflatten(1, (-1, _SKETCH_COLUMNS)).sum(1)
        sums[:, : width - whole] += scaled[:, whole:]
        return sums


@dataclass
class RobustScaler(Stateful):
    """Each column's mean and standard deviation after winsorization, so that outliers do not move them."""

    mean: Table
    std: Table

    @classmethod
    def fit(cls, rows: Table) -> "RobustScaler":
        ordered = np.sort(rows, 0).astype(np.float64)
        is_present = ~np.isnan(ordered)
        counts, columns = is_present.sum(0).clip(1), np.arange(rows.shape[1])
        low, high = ordered[counts // 16, columns], ordered[counts - 1 - counts // 16, columns]
        # A column that is constant but for rare values, such as a sparse reward, keeps them.
        clipped = np.where(low < high, ordered.clip(1.5 * low - high / 2, 1.5 * high - low / 2), ordered)
        mean = clipped.sum(0, where=is_present) / counts
        variance = np.square(clipped - mean).sum(0, where=is_present) / counts
        return cls(mean.astype(np.float32), np.sqrt(variance).astype(np.float32))

    def transform(self, rows: Table, limit: float = MAX_Z_SCORE) -> Table:
        """Returns z-scores, clipped at `limit`. A missing value becomes its column's mean."""
        min_std = 1e-6 * np.abs(self.mean) + np.float32(1 / _MAX_MAGNITUDE)
        scaled = (rows - self.mean) / np.maximum(self.std, min_std)
        scaled[np.isnan(scaled)] = 0
        return scaled.clip(-limit, limit, out=scaled)

    def refit(self, rows: Table) -> "RobustScaler | None":
        """Refits the columns whose mean or scale has shifted, or returns None if none has."""
        new = RobustScaler.fit(rows)
        is_shifted = (
            (new.std > 2 * self.std) | (new.std < self.std / 2) | (abs(new.mean - self.mean) > new.std)
        )
        is_shifted &= (new.std > 0) | (self.std == 0) & (new.mean != self.mean)
        if not is_shifted.any():
            return None
        return RobustScaler(
            np.where(is_shifted, new.mean, self.mean), np.where(is_shifted, new.std, self.std)
        )
