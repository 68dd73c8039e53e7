"""Network components that estimators share."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

IMAGE_FEATURES = 32
_MAX_Z_SCORE = 8.0


def build_mlp(sizes: Sequence[int], *, batch_norm: bool = False) -> nn.Sequential:
    """Linear layers of the given sizes with ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), *([nn.BatchNorm1d(outputs)] if batch_norm else []), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


def build_convnet(channels: int, widths: Sequence[int] = (16, 16, 16)) -> nn.Sequential:
    """Maps images of any size and brightness scale to `IMAGE_FEATURES` numbers."""
    layers: list[nn.Module] = [nn.GroupNorm(1, channels, eps=1e-12, affine=False)]
    for depth, (inputs, outputs) in enumerate(pairwise([channels, *widths])):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2 if depth < 3 else 1, padding=1), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * widths[-1], IMAGE_FEATURES)
    )


class Standardiser(nn.Module):
    """Standardizes columns to float32 and clips outliers. `centre` and `spread` are checkpoint keys."""

    centre: Tensor
    spread: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(columns, dtype=torch.float64))
        self.register_buffer("spread", torch.zeros(columns, dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        scaled = (values.to(self.centre.device) - self.centre).div_(self.spread)
        return scaled.float().nan_to_num_().clamp_(-_MAX_Z_SCORE, _MAX_Z_SCORE)

    def fit(self, values: Tensor) -> bool:
        """Refits the columns whose mean or scale has shifted, and returns whether there were any.

        Other columns are unchanged, because each refit perturbs the downstream network.
        """
        if not values.numel():
            return False
        values = values.to(self.centre).nan_to_num(0.0, 0.0, 0.0).clamp(-1e150, 1e150)
        ordered = values.sort(0).values
        low, high = ordered[len(values) // 200], ordered[-1 - len(values) // 200]
        # A column that is constant but for rare values, such as a sparse reward, keeps them.
        trimmed = torch.where(low < high, values.clamp(low, high), values)
        spread, centre = torch.std_mean(trimmed, 0, correction=0)
        needs_refit = (
            (spread > 2 * self.spread) | (spread < self.spread / 2) | ((centre - self.centre).abs() > spread)
        )
        needs_refit &= (spread > 0) | (self.spread == 0) & (centre != self.centre)
        self.centre.copy_(torch.where(needs_refit, centre, self.centre))
        self.spread.copy_(torch.where(needs_refit, spread, self.spread))
        return bool(needs_refit.any())


class TrainedNetwork[Network: nn.Module]:
    """A network and its Adam optimiser, initialised without touching torch's global random state.

    Args:
        build: Makes the network. Buffers start at zero.
        rng: Seeds the parameters.
        learning_rate: Adam's.
        device: The network's device.
    """

    def __init__(
        self,
        build: Callable[[], Network],
        rng: np.random.Generator,
        learning_rate: float,
        device: torch.device,
    ) -> None:
        with torch.device("meta"):
            self.network = build()
        self.network.to_empty(device=device)
        for buffer in self.network.buffers():
            buffer.zero_()
        for layer in self.network.modules():
            if isinstance(layer, nn.BatchNorm1d):
                layer.float().reset_parameters()
            elif isinstance(layer, nn.Linear | nn.Conv2d):
                bound = layer.float().weight[0].numel() ** -0.5
                for parameter in layer.parameters():
                    parameter.detach().copy_(torch.from_numpy(rng.uniform(-bound, bound, parameter.shape)))
        self.optimiser = torch.optim.Adam(self.network.parameters(), lr=learning_rate, fused=True)

    def step(self, loss: Tensor) -> None:
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy({"network": self.network.state_dict(), "optimiser": self.optimiser.state_dict()})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimiser.load_state_dict(copy.deepcopy(state["optimiser"]))
