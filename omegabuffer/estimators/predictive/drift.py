"""Weights periods while the world keeps changing: it trains the embeddings and applies their forecast."""

from typing import Any

import numpy as np
import torch

from omegabuffer.core.history import MIN_PERIOD_ROWS, History, Regrouping
from omegabuffer.estimators.predictive.embedding import EmbeddingModel
from omegabuffer.estimators.predictive.encoding import Layout
from omegabuffer.estimators.predictive.forecast import Forecast, compute_forecast
from omegabuffer.estimators.predictive.reservoir import Reservoir
from omegabuffer.estimators.predictive.settings import PredictiveSettings

_STEPS_PER_JOB = 2
_MAX_WARMUP_STEPS = 600


class DriftTracker:
    """Keeps an `EmbeddingModel` trained on a reservoir. It starts with a warm-up on the rows so far."""

    def __init__(self, layout: Layout, device: torch.device, rng: np.random.Generator) -> None:
        self.model = EmbeddingModel(layout, rng, device)
        self._counters: dict[str, Any] = {
            "credit": 0.0,
            "sampled": 0,
            "written": 0,
            "rescaled": 0,
            "is_warm": False,
        }

    def is_ready(self, reservoir: Reservoir) -> bool:
        return self._counters["is_warm"] and len(self.model.embeddings) == len(reservoir)

    def has_work(self, reservoir: Reservoir) -> bool:
        return self._counters["credit"] >= 1 or not self.is_ready(reservoir)

    def record_rows(self, sampled_count: int, written_count: int, period_count: int) -> None:
        """Credits new rows with their part of 500 early steps and of 1,500 later ones, and 1 in 256 rows."""
        counters = self._counters
        early = 500 * _compute_progress(counters["sampled"], sampled_count, 2000)
        later = (
            1500
            * _compute_progress(counters["written"], written_count, 20_000)
            * sampled_count
            / written_count
        )
        credit = counters["credit"] + early + later + min(written_count / 256, period_count)
        counters["credit"] = min(credit, _MAX_WARMUP_STEPS)
        counters["sampled"] += sampled_count
        counters["written"] += written_count

    def run_job(self, reservoir: Reservoir, settings: PredictiveSettings, rng: np.random.Generator) -> None:
        counters = self._counters
        if counters["sampled"] > counters["rescaled"] + min(counters["rescaled"] // 4, 5000):
            counters["rescaled"] = counters["sampled"]
            counters["credit"] += 20 * self.model.refit_scaler(reservoir, rng)
        elif len(self.model.embeddings) < len(reservoir):
            self.model.embed_periods(reservoir, rng)
        elif counters["credit"] >= 1:
            step_count = min(int(counters["credit"]), _STEPS_PER_JOB)
            self.model.train(reservoir, step_count, rng, settings.neighbour_share)
            counters["credit"] -= step_count
        else:
            # The embeddings so far were fitted to an untrained network.
            counters["is_warm"] = True
            self.model.clear_embeddings()

    def compute_forecast(
        self, history: History, reservoir: Reservoir, settings: PredictiveSettings, tolerance: float
    ) -> Forecast:
        period_rows = max(float(history.counts[: len(reservoir)][-8:].mean()), MIN_PERIOD_ROWS)
        lead = max(int(settings.lead_rows / period_rows), 1)
        steady = len(reservoir) - reservoir.find_window_start(settings.steady_rows)
        return compute_forecast(self.model.embeddings, self.model.metric, tolerance, lead, steady)

    def regroup(self, regrouping: Regrouping) -> None:
        self.model.regroup(regrouping)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "counters": dict(self._counters)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self._counters = dict(state["counters"])


def _compute_progress(before: int, added: int, half_way: int) -> float:
    """Returns the increase in rows / (rows + half_way)."""
    return half_way / (before + half_way) - half_way / (before + added + half_way)
