"""The estimator as published in "Data Drift Correction via Time-Varying Importance Weight Estimator"."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from omegabuffer.core.estimator import PicklesAsState
from omegabuffer.core.history import History
from omegabuffer.core.transitions import Rows
from omegabuffer.estimators.networks import (
    IMAGE_FEATURES,
    Standardiser,
    TrainedNetwork,
    build_convnet,
    build_mlp,
)
from omegabuffer.weights import Floats, clip, log_omega

_CONVOLUTIONS = (16, 32, 32, 32, 32)


def compute_classification_loss(
    method: int, g_second: Tensor, g_first: Tensor | None, label: Tensor
) -> Tensor:
    """Line 8 of Algorithm 1 for Method 1, and equation 19 for Method 2, which needs no `g_first`."""
    logit = g_second if method == 2 or g_first is None else g_second - g_first
    return softplus(-label * logit).mean()


def generate_data(
    row_times: Floats, other_times: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """Algorithm 2: returns (t₂, t₁, z), where z is 1 if t₂ is the row's own time and -1 if t₁ is."""
    label = np.where(rng.random(len(row_times)) >= 0.5, 1.0, -1.0)
    return np.where(label > 0, row_times, other_times), np.where(label > 0, other_times, row_times), label


class _Classifier(nn.Module):
    span: Tensor

    def __init__(self, columns: int, channels: int, hidden: list[int]) -> None:
        super().__init__()
        self.standardise = Standardiser(columns)
        self.see = build_convnet(channels, _CONVOLUTIONS) if channels else None
        self.layers = build_mlp([columns + IMAGE_FEATURES * bool(channels) + 1, *hidden, 1], batch_norm=True)
        self.register_buffer("span", torch.zeros(2, dtype=torch.float64))

    def forward(self, columns: Tensor, image: Tensor | None, times: Floats) -> Tensor:
        """Returns g for n rows at [k, n] times."""
        features = self.standardise(columns)
        if self.see is not None and image is not None:
            features = torch.cat([features, self.see(image.to(features))], 1)
        first, last = self.span
        scaled = (torch.as_tensor(times, device=first.device) - first) / (last - first) * 4 - 2
        inputs = torch.cat([features.repeat(len(times), 1), scaled.float().reshape(-1, 1)], 1)
        return self.layers(inputs).view(len(times), -1)


class PaperEstimator(PicklesAsState):
    """A classifier g(x, t) that tells a row's own time from another, with ω clipped at 1 and not normalised.

    The defaults are the paper's Table 2. It does not give the layers' width.

    Args:
        method: 1 fits g(x, t₂) - g(x, t₁), and 2, which the paper's experiments use, fits g(x, t₂).
        updates: Gradient steps each time that a period, usually an episode, is complete.
        batch_size: Rows in each step.
        learning_rate: Adam's.
        hidden: The widths of the hidden layers. Images first pass five convolutions and a linear layer.
        sees_outcome: Whether g sees the outcome too, as it sees (x, y) in supervised learning.
        device: The device of g.
    """

    normalised = False

    def __init__(
        self,
        *,
        method: Literal[1, 2] = 2,
        updates: int = 4,
        batch_size: int = 512,
        learning_rate: float = 1e-4,
        hidden: tuple[int, ...] = (64, 64, 64),
        sees_outcome: bool = False,
        device: torch.device | str = "cpu",
    ) -> None:
        if method not in (1, 2):
            raise ValueError(f"method must be 1 or 2, not {method!r}.")
        self.method = method
        self.updates = updates
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.hidden = hidden
        self.sees_outcome = sees_outcome
        self.device = torch.device(device)
        self._shape: list[int] = []
        self._g: TrainedNetwork[_Classifier] | None = None
        self._today = 0.0
        self._rows_at_rescale = 0

    def update(self, history: History, rng: np.random.Generator) -> Floats:
        first, self._today = float(history.ticks[0]), float(history.ticks[-1])
        if history.closed > 1 and first < self._today:
            g = self._prepare_network(history, rng)
            g.network.span.copy_(torch.tensor([first, self._today], dtype=torch.float64))
            g.network.train()
            for _ in range(self.updates):
                self._train_step(g, history, rng)
            g.network.eval()
        return np.zeros(history.closed)

    def row_log_weights(self, rows: Rows) -> Floats:
        return clip(self._compute_log_ratio(rows, self._today))

    def resemblance(self, history: History, periods: np.ndarray) -> Floats:
        rows = history.draw_within(periods, 8, np.random.default_rng(0))
        omega = np.exp([clip(self._compute_log_ratio(rows, today)) for today in history.ticks[periods]])
        return omega.reshape(len(periods), len(periods), -1).mean(2)

    def state_dict(self) -> dict[str, Any]:
        return {
            "shape": self._shape,
            "g": self._g and self._g.state_dict(),
            "today": self._today,
            "rows_at_rescale": self._rows_at_rescale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._g, self.weighs_rows = None, False
        self._today, self._rows_at_rescale = state["today"], state["rows_at_rescale"]
        if state["g"]:
            self._build_network(state["shape"], np.random.default_rng(0)).load_state_dict(state["g"])

    def _build_network(self, shape: list[int], rng: np.random.Generator) -> TrainedNetwork[_Classifier]:
        self._shape, self.weighs_rows = shape, True
        columns, channels = shape
        self._g = TrainedNetwork(
            lambda: _Classifier(columns, channels, list(self.hidden)), rng, self.learning_rate, self.device
        )
        self._g.network.eval()
        return self._g

    def _prepare_network(self, history: History, rng: np.random.Generator) -> TrainedNetwork[_Classifier]:
        if self._g and history.rows_seen < min(
            2 * self._rows_at_rescale, self._rows_at_rescale + len(history)
        ):
            return self._g
        self._rows_at_rescale = history.rows_seen
        rows = history.draw(1024, rng)
        columns = self._select_columns(rows)
        g = self._g or self._build_network(
            [columns.shape[1], 0 if rows.image is None else rows.image.shape[1]], rng
        )
        g.network.standardise.fit(columns)
        return g

    def _train_step(self, g: TrainedNetwork[_Classifier], history: History, rng: np.random.Generator) -> None:
        rows = history.draw(self.batch_size, rng)
        row_times = rows.time.numpy()
        # The other time is uniform over the stored times, less the row's own.
        other_times = row_times.copy()
        for _ in range(16):
            same = np.flatnonzero(other_times == row_times)
            if not len(same):
                break
            other_times[same] = rng.choice(history.ticks, len(same))
        second, first, label = generate_data(row_times, other_times, rng)
        values = g.network(
            self._select_columns(rows), rows.image, np.stack([second, first][: 3 - self.method])
        )
        g_first = values[1] if self.method == 1 else None
        g.step(
            compute_classification_loss(self.method, values[0], g_first, torch.from_numpy(label).to(values))
        )

    def _select_columns(self, rows: Rows) -> Tensor:
        if self.sees_outcome or (not rows.given.shape[1] and rows.image is None):
            return torch.cat([rows.given, rows.outcome], 1)
        return rows.given

    def _compute_log_ratio(self, rows: Rows, today: float) -> Floats:
        # Rows that arrived since the last update are today's.
        row_times = np.minimum(rows.time.numpy(), self._today)
        if self._g is None:
            return np.zeros_like(row_times)
        with torch.no_grad():
            g = self._g.network(
                self._select_columns(rows), rows.image, np.stack([np.full_like(row_times, today), row_times])
            )
        return np.where(row_times == today, 0.0, log_omega(*g.float().numpy(force=True)))
