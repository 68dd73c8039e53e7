"""Drift in the inputs: g(x, t) = φ(x)·ψ(t) + b(t), trained to tell a row's block from all the others."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from omegabuffer.estimators.networks import TrainedNetwork, build_mlp
from omegabuffer.estimators.supervised.blocks import find_drifting_directions
from omegabuffer.weights import LOG_RANGE

_RANK = 6
_HIDDEN = 32
# ψ and b are sums of piecewise-linear tables: the blocks between knots, and how fast each table learns.
_TABLES = ((1, 0.5), (4, 1.0), (16, 1.0))
_LEARNING_RATE = 1e-2
_BATCH_SIZE = 512
_STEPS_PER_ROUND = 20
_MAX_ROUNDS = 20
_EARLY_STOPPING_ROUNDS = 3
_NEWEST_BLOCKS = 4
_MAX_HELD_OUT_ROWS = 4096
_MIN_Z_SCORE = 3.0  # standard errors


class InputRatio(nn.Module):
    """Maps standardised inputs to g for every block: log p_t(x), up to a term that depends on x alone."""

    directions: Tensor
    knots: Tensor

    def __init__(self, column_count: int, projection_size: int, block_count: int, knot_count: int) -> None:
        super().__init__()
        self.shape = [column_count, projection_size, block_count, knot_count]
        self.curved = build_mlp([projection_size, _HIDDEN, _RANK])
        self.straight = nn.Linear(projection_size, _RANK)
        self.tables = nn.Linear(knot_count, _RANK + 1, bias=False)
        self.register_buffer("directions", torch.zeros(column_count, projection_size, dtype=torch.float32))
        self.register_buffer("knots", torch.zeros(block_count, knot_count, dtype=torch.float32))

    def compute_features(self, x: Tensor) -> Tensor:
        """φ(x)."""
        projected = x @ self.directions
        return self.curved(projected) + self.straight(projected)

    def forward(self, x: Tensor) -> Tensor:
        tables = self.tables(self.knots)
        return torch.addmm(tables[:, -1], self.compute_features(x), tables[:, :-1].T)

    def compute_ratios(self, x: Tensor, presents: Tensor, masses: Tensor) -> Tensor:
        """p_present(x) / p̄(x), [rows, n], where the [n, blocks] `presents` mix p_present and `masses` p̄."""
        mixture_weights = (masses / masses.sum(1, keepdim=True)).T
        ratios = x.new_empty(len(x), len(presents))
        for rows, out in zip(x.split(_BATCH_SIZE), ratios.split(_BATCH_SIZE), strict=True):
            g = self(rows)
            densities = g.sub_(g.amax(1, keepdim=True)).clamp_(min=-LOG_RANGE).exp_()
            out.copy_(densities @ presents.T / (densities @ mixture_weights))
        return ratios


def build_input_ratio(shape: Sequence[int], rng: np.random.Generator) -> TrainedNetwork[InputRatio]:
    return TrainedNetwork(lambda: InputRatio(*shape), rng, _LEARNING_RATE, torch.device("cpu"))


def fit_input_ratio(x: Tensor, half: Tensor, rng: np.random.Generator) -> tuple[InputRatio, float] | None:
    """Trains g with early stopping. Returns it and its held-out gain in nats per row, if significant."""
    block = half // 2
    blocks = int(block.max()) + 1
    # The newest blocks define the present, so they get a quarter of the sample weight.
    newest = block >= blocks - _NEWEST_BLOCKS
    sample_weights = 0.75 / len(block) + 0.25 * newest.float() / newest.sum()
    log_prior = block.bincount(sample_weights).log()
    order = torch.from_numpy(rng.permutation(len(x)))
    held_out = order[: min(len(x) // 4, _MAX_HELD_OUT_ROWS)]
    train = order[len(held_out) :]
    held_inputs, held_weights = x[held_out], sample_weights[held_out] / sample_weights[held_out].sum()

    directions, knots = find_drifting_directions(x[train], block[train]), _build_knot_basis(blocks)
    trained = build_input_ratio([*directions.shape, *knots.shape], rng)
    g = trained.network
    g.directions.copy_(directions)
    g.knots.copy_(knots)
    nn.init.zeros_(g.tables.weight)
    totals = sample_weights[train].double().cumsum(0)

    best, best_gain, best_error, rounds_without_gain = g, 0.0, 0.0, 0
    for round_index in range(_MAX_ROUNDS):
        trained.optimiser.param_groups[0]["lr"] = (
            _LEARNING_RATE * (1 - round_index / _MAX_ROUNDS) / 2**rounds_without_gain
        )
        points = torch.from_numpy(rng.random((_STEPS_PER_ROUND, _BATCH_SIZE))) * totals[-1]
        for rows in train[torch.searchsorted(totals, points)]:
            trained.step(cross_entropy(g(x[rows]) + log_prior, block[rows]))
        with torch.no_grad():
            gains = -cross_entropy(g(held_inputs) + log_prior, block[held_out], reduction="none")
        gains -= log_prior[block[held_out]]
        gain = float(held_weights @ gains)
        if gain > best_gain:
            best, best_gain, rounds_without_gain = copy.deepcopy(g), gain, 0
            best_error = float((held_weights * (gains - gain)).norm())
        elif (rounds_without_gain := rounds_without_gain + 1) == _EARLY_STOPPING_ROUNDS:
            break
    return (best.requires_grad_(False), best_gain) if best_gain > _MIN_Z_SCORE * best_error else None


def _build_knot_basis(blocks: int) -> Tensor:
    """Returns [blocks, knots] piecewise-linear basis functions, aligned to the newest block."""
    age = torch.arange(blocks, dtype=torch.float32).flip(0)[:, None]
    hat_functions = [
        step_size * (1 - (age - torch.arange(0, blocks + spacing - 1, spacing)).abs() / spacing).relu()
        for spacing, step_size in _TABLES
    ]
    return torch.cat(hat_functions, 1)
