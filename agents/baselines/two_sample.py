"""Likelihood-free importance weights (Sinha et al. 2022), the paper's "standard propensity"."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import softplus

from omegabuffer.agents.networks import (
    build_mlp,
    get_optimiser_state,
    load_optimiser_state,
    seed_initialization,
)
from omegabuffer.agents.recording import Recording
from omegabuffer.agents.replay import Replay

TEMPERATURE = 7.5


class TwoSampleWeights:
    """A classifier of recent rows against all rows. A row's weight increases with its logit."""

    def __init__(self, feature_count: int, hidden: int, learning_rate: float, seed: int) -> None:
        with seed_initialization(seed):
            self.classifier = build_mlp(feature_count, hidden, hidden, 1)
        self.optimiser = torch.optim.Adam(self.classifier.named_parameters(), learning_rate, fused=True)
        self._recorded_update = Recording(self._update_classifier)

    def __call__(self, recent: Tensor, reference: Tensor) -> Tensor:
        """Trains on each pair of batches, and returns the weights of `reference`, with mean 1 per batch.

        Both arguments are `[batches, batch_size, features]`.
        """
        logits = torch.stack([self._recorded_update(*pair) for pair in zip(recent, reference, strict=True)])
        weights = (logits / TEMPERATURE).sigmoid()
        return weights / weights.mean(1, keepdim=True)

    def _update_classifier(self, recent: Tensor, reference: Tensor) -> Tensor:
        recent_logits, logits = self.classifier(torch.cat([recent, reference])).flatten().chunk(2)
        cross_entropy = (softplus(-recent_logits) + softplus(logits)).mean() / 2
        self.optimiser.zero_grad()
        cross_entropy.backward()
        self.optimiser.step()
        return logits.detach()

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.classifier.state_dict(), "optimiser": get_optimiser_state(self.optimiser)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.classifier.load_state_dict(state["weights"])
        load_optimiser_state(self.optimiser, state["optimiser"])


class TwoSampleReplay(Replay):
    """Samples uniformly, and weights each row by the similarity of its (s, a) to the newest 10% of rows."""

    def __init__(self, *arguments: Any, weights: TwoSampleWeights) -> None:
        super().__init__(*arguments)
        self._weights = weights

    def _sample_rows(self, batch_count: int) -> TensorDictBase:
        features = []
        for window_size in (max(len(self.buffer) // 10, 1), len(self.buffer)):
            self.buffer.sampler.window_size = window_size
            rows = super()._sample_rows(batch_count)
            features.append(
                torch.cat([rows["observation"], rows["action"]], 1).unflatten(0, (batch_count, -1))
            )
        return rows.set("priority_weight", self._weights(*features).flatten())

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": super().state_dict(), "classifier": self._weights.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["buffer"])
        self._weights.load_state_dict(state["classifier"])
