"""Weighting methods of the stream benchmark: the paper's baselines, its method, and ω."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from omegabuffer.estimators import Estimator, PaperEstimator
from omegabuffer.supervised.benchmark.learners import fit_logistic_regression
from omegabuffer.supervised.benchmark.settings import StreamSettings
from omegabuffer.supervised.benchmark.streams import Examples, Stream
from omegabuffer.supervised.loader import StreamLoader

_FREQUENCIES = 256
_ROW_CHUNK_SIZE = 4096


def compute_row_weights(
    method: str, stream: Stream, origin: int, settings: StreamSettings, seed: int = 0
) -> Tensor:
    """A method's weights for the examples up to `origin`. Those of fine-tune are for its first stage."""
    examples, times = stream.get_examples_until(origin)
    priors = stream.class_priors
    match method:
        case "everything":
            return torch.ones(len(times))
        case "recent":
            return (times == origin).float()
        case "fine-tune":
            return (times < origin).float()
        case "propensity":
            return compute_propensity_weights(examples, times == origin)
        case "paper-1" | "paper-2":
            number: Literal[1, 2] = 1 if method == "paper-1" else 2
            paper = PaperEstimator(method=number, updates=settings.paper_updates, sees_outcome=True)
            pixels = examples.pixels if settings.paper_input == "pixels" else None
            return _compute_omega(
                examples.features if pixels is None else pixels, examples.labels, times, paper, seed
            )
        case "omega":
            return _compute_omega(examples.features, examples.labels, times, None, seed)
        case "paper-oracle" if priors is not None:
            return (priors[origin] / priors)[times, examples.labels].clamp(max=1)
        case "omega-oracle" if priors is not None:
            return (priors[origin] / priors[: origin + 1].mean(0))[examples.labels]
    raise ValueError(f"there is no method {method!r} for this stream")


@torch.no_grad()
def compute_propensity_weights(examples: Examples, is_new: Tensor) -> Tensor:
    """The paper's equation 2: the odds of a classifier of (x, y) that tells the newest rows from the rest."""
    inputs = torch.cat([examples.features, one_hot(examples.labels)], 1)
    labels = is_new.long()
    balance = 1 / labels.bincount()[labels]
    logits = fit_logistic_regression(inputs, labels, balance, classes=2, penalty=inputs.shape[1] / 50)(inputs)
    return (logits[:, 1] - logits[:, 0]).exp()


def compute_mmd(past: Tensor, weights: Tensor, present: Tensor, present_weights: Tensor) -> Tensor:
    """Maximum mean discrepancy between the present and the past under each row of `weights`, as in Figure 2.

    The kernel is Gaussian, with the median distance as its width, and is approximated by random features.
    """
    generator = torch.Generator().manual_seed(0)
    width = torch.pdist(present[:: 1 + len(present) // 500]).median().clamp(min=1e-9)
    frequencies = torch.randn(past.shape[1], _FREQUENCIES, generator=generator) / width

    def compute_mean_embedding(x: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros(len(weights), 2 * _FREQUENCIES)
        for rows, chunk_weights in zip(
            x.split(_ROW_CHUNK_SIZE), weights.split(_ROW_CHUNK_SIZE, 1), strict=True
        ):
            angles = rows @ frequencies
            total += torch.cat([chunk_weights @ angles.cos(), chunk_weights @ angles.sin()], 1)
        return total / weights.sum(1, keepdim=True) / _FREQUENCIES**0.5

    return (
        compute_mean_embedding(past, weights) - compute_mean_embedding(present, present_weights[None])
    ).norm(dim=1)


def _compute_omega(x: Tensor, y: Tensor, times: Tensor, estimator: Estimator | None, seed: int) -> Tensor:
    loader = StreamLoader(len(times), estimator=estimator, generator=torch.Generator().manual_seed(seed))
    loader.add(x, y, times)
    return loader.buffer.omega()
