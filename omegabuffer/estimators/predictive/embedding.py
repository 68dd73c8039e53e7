"""Predicts a row's outcome as μ(x) + U(x)·ψ, where ψ is an embedding of the world of the row's period."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss

from omegabuffer.core.history import Ints, Regrouping
from omegabuffer.estimators.networks import TrainedNetwork, build_mlp
from omegabuffer.estimators.predictive.encoding import Layout, RobustScaler, Table
from omegabuffer.estimators.predictive.reservoir import Reservoir
from omegabuffer.estimators.predictive.state import dump_state, load_state
from omegabuffer.weights import Floats

EMBEDDING_SIZE = 6
_HIDDEN = 64
_LEARNING_RATE = 3e-3
_PERIODS_IN_BATCH = 16
_ROWS_FROM_PERIOD = 16
_ROW_CHUNK_SIZE = 2048
# As a fraction of an outcome's variance: errors finer than this count no more for being finer.
_MIN_NOISE = 0.01
# In units of the noise: beyond this, an error has a constant gradient.
_HUBER = 2.0
# One episode may visit too few states to determine its embedding, so each is shrunk toward its neighbours'.
_NEIGHBOURS_PRIOR = 0.05
# Fewer outcomes than an embedding has numbers leave directions that change no prediction. Each gets at least
# this fraction of the prior, or embeddings would move along them at random, which looks like drift.
_MIN_PRIOR_FRACTION = 0.003


class EmbeddingNetwork(nn.Module):
    """Rewards and terminations have layers of their own, which also see s'.

    Otherwise the errors in predicting s' would hide their drift.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        sizes = [(layout.given, layout.changes), (layout.given + layout.changes, layout.results)]
        self._inputs = [inputs for inputs, outputs in sizes if outputs]
        self.trunks = nn.ModuleList(build_mlp([max(inputs, 1), _HIDDEN, _HIDDEN]) for inputs in self._inputs)
        self.heads = nn.ModuleList(
            nn.Linear(_HIDDEN, outputs * (1 + EMBEDDING_SIZE)) for _, outputs in sizes if outputs
        )

    def forward(self, rows: Tensor) -> Tensor:
        """Returns μ and then U for standardised rows, as [n, 1 + k, outcomes]."""
        hidden = [
            trunk(rows[:, :inputs] if inputs else rows.new_zeros(len(rows), 1)).relu()
            for trunk, inputs in zip(self.trunks, self._inputs, strict=True)
        ]
        outputs = [head(layer) for head, layer in zip(self.heads, hidden, strict=True)]
        return torch.cat([part.view(len(rows), 1 + EMBEDDING_SIZE, -1) for part in outputs], 2)


class EmbeddingModel:
    """The network, its scales, and an embedding for each period.

    Attributes:
        embeddings: [periods, k].
        noise: The running variance of each standardised outcome's errors.
        metric: The running mean of UᵀU, in units of the noise. Embeddings that differ by δ predict outcomes
            δᵀ·metric·δ / 2 nats a row apart.
    """

    def __init__(self, layout: Layout, rng: np.random.Generator, device: torch.device) -> None:
        self.layout = layout
        self._scaler: RobustScaler | None = None
        self.embeddings: Floats = np.zeros((0, EMBEDDING_SIZE))
        self.noise = np.ones(layout.outcomes, np.float32)
        self.metric: Floats = np.zeros((EMBEDDING_SIZE, EMBEDDING_SIZE))
        self._steps = 0
        self.device = device
        self._trained = TrainedNetwork(lambda: EmbeddingNetwork(layout), rng, _LEARNING_RATE, device)

    def embed_periods(self, reservoir: Reservoir, rng: np.random.Generator) -> None:
        """Fits the embeddings of the next periods that have none, up to `_ROW_CHUNK_SIZE` rows."""
        periods = np.arange(len(self.embeddings), len(reservoir))
        row_count = min(
            int(reservoir.counts[periods].max()), max(8 * _ROW_CHUNK_SIZE // len(periods), 16), 128
        )
        periods = periods[: _ROW_CHUNK_SIZE // row_count]
        priors = np.tile(self.embeddings[-1] if periods[0] else np.zeros(EMBEDDING_SIZE), (len(periods), 1))
        scaled = self._get_scaler().transform(reservoir.draw_rows(periods, row_count, rng))
        with torch.no_grad():
            outputs = self._trained.network(torch.from_numpy(scaled).to(self.device)).numpy(force=True)
        residuals, basis = self._group_by_period(scaled, outputs, len(periods))
        fitted = self._solve_embeddings(residuals, basis, None, priors)
        for _ in range(2):
            fitted = self._solve_embeddings(residuals, basis, fitted, priors)
        self.embeddings = np.concatenate([self.embeddings, fitted])

    def clear_embeddings(self) -> None:
        self.embeddings = self.embeddings[:0]

    def regroup(self, regrouping: Regrouping) -> None:
        self.embeddings = regrouping.apply(self.embeddings)

    def refit_scaler(self, reservoir: Reservoir, rng: np.random.Generator) -> bool:
        """Refits the scales of columns that have shifted, and returns whether there were any."""
        rows = reservoir.rows[rng.integers(len(reservoir.rows), size=1024)]
        scaler = self._scaler.refit(rows) if self._scaler else RobustScaler.fit(rows)
        self._scaler = scaler or self._scaler
        return scaler is not None

    def train(self, reservoir: Reservoir, steps: int, rng: np.random.Generator, blend: float = 0.0) -> None:
        """Alternating least squares: the network moves toward the embeddings, and they toward it.

        Training on the stored embeddings keeps their meaning fixed, so old periods need no pass of their own.
        Each is first moved toward its neighbours by the fraction `blend`, so that the network does not learn
        to explain one episode's own errors by it.
        """
        for _ in range(steps):
            periods = self._draw_periods(max(len(self.embeddings) - 8, 0), rng)
            current, neighbours = self.embeddings[periods], self._average_neighbours(periods)
            blended = current
            if blend:
                # A cubic through four neighbours follows a fast drift, which the mean of two would flatten.
                blended = current + blend * (
                    (4 * neighbours - self._average_neighbours(periods, 2)) / 3 - current
                )
            residuals, basis = self._train_step(reservoir, periods, blended, rng)
            fitted = self._solve_embeddings(residuals, basis, current, neighbours)
            self.embeddings[periods] = current + 0.3 * (fitted - current)

    def state_dict(self) -> dict[str, Any]:
        parts = [self.embeddings, self.noise, self.metric, self._scaler, self._steps]
        return {"parts": dump_state(parts), "network": self._trained.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.embeddings, self.noise, self.metric, self._scaler, self._steps = load_state(state["parts"])
        self._trained.load_state_dict(state["network"])

    def _get_scaler(self) -> RobustScaler:
        assert self._scaler is not None
        return self._scaler

    @property
    def _precision(self) -> Table:
        return (self.noise + np.float32(_MIN_NOISE)) ** np.float32(-0.5)

    def _draw_periods(self, first_recent: int, rng: np.random.Generator) -> Ints:
        """Draws periods, a quarter of them among the recent ones."""
        periods = rng.integers(len(self.embeddings), size=_PERIODS_IN_BATCH)
        recent = periods[: _PERIODS_IN_BATCH // 4]
        recent[:] = first_recent + recent % (len(self.embeddings) - first_recent)
        return periods

    def _train_step(
        self, reservoir: Reservoir, periods: Ints, embeddings: Floats, rng: np.random.Generator
    ) -> tuple[Table, Table]:
        """Takes one gradient step, and returns the batch as `_group_by_period` does."""
        scaled = self._get_scaler().transform(reservoir.draw_rows(periods, _ROWS_FROM_PERIOD, rng))
        mix = np.insert(embeddings, 0, 1, axis=1).astype(np.float32).repeat(_ROWS_FROM_PERIOD, 0)
        rows, mixes, precision = (
            torch.from_numpy(part).to(self.device) for part in (scaled, mix, self._precision)
        )
        outputs = self._trained.network(rows)
        errors = (rows[:, self.layout.given :] - (mixes[:, :, None] * outputs).sum(1)) * precision
        self._trained.step(huber_loss(errors, torch.zeros_like(errors), delta=_HUBER))
        self._steps += 1

        residuals, basis = self._group_by_period(scaled, outputs.numpy(force=True), len(periods))
        rate = max(1 / self._steps, 0.05)
        clipped = np.minimum(np.square(errors.numpy(force=True)), np.float32(16))
        self.noise += rate * (clipped.mean(0) * (self.noise + np.float32(_MIN_NOISE)) - self.noise)
        self.metric += rate * ((basis @ basis.mT).sum(0) / len(scaled) - self.metric)
        return residuals, basis

    def _group_by_period(self, scaled: Table, outputs: Table, periods: int) -> tuple[Table, Table]:
        """Returns y - μ, [periods, m], and U, [periods, k, m], where m runs over rows and outcomes."""
        precision = self._precision
        residuals = (scaled[:, self.layout.given :] - outputs[:, 0]) * precision
        basis = (outputs[:, 1:] * precision).reshape(periods, -1, EMBEDDING_SIZE, len(precision))
        return residuals.reshape(periods, -1), basis.swapaxes(1, 2).reshape(periods, EMBEDDING_SIZE, -1)

    def _solve_embeddings(
        self, residuals: Table, basis: Table, guesses: Floats | None, priors: Floats
    ) -> Floats:
        """One round of reweighted least squares for the embeddings, which discounts the guesses' outliers."""
        weighted, rows = basis, residuals.shape[1] / len(self.noise)
        if guesses is not None:
            errors = residuals[:, None] - guesses[:, None].astype(np.float32) @ basis
            weighted = (basis / np.maximum(np.abs(errors) / (2 * _HUBER), 1)).astype(np.float32, copy=False)
        prior = rows * self._compute_prior()
        precision = weighted @ basis.mT + (prior + np.eye(EMBEDDING_SIZE))
        return np.linalg.solve(precision, weighted @ residuals[..., None] + (priors @ prior)[..., None])[
            ..., 0
        ]

    def _compute_prior(self) -> Floats:
        """The precision, for each row, with which an embedding is held to its neighbours'."""
        precision = _NEIGHBOURS_PRIOR * self.metric
        if len(self.noise) >= EMBEDDING_SIZE:
            return precision
        strengths = np.linalg.eigvalsh(precision)
        return precision + max(_MIN_PRIOR_FRACTION * strengths.sum() - strengths[0], 0) * np.eye(
            EMBEDDING_SIZE
        )

    def _average_neighbours(self, periods: Ints, distance: int = 1) -> Floats:
        """The mean of the two embeddings that lie this many periods before and after each."""
        return self.embeddings.take([periods - distance, periods + distance], 0, mode="clip").mean(0)
