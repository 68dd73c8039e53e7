"""Label shift: forecasts the class priors from recent class counts."""

import torch
from torch import Tensor

from omegabuffer.estimators.supervised.schedule import Schedule

MAX_CLASSES = 1024
MAX_ONE_HOT_CLASSES = 16
_QUANTILE_BINS = 8
_HALF_LIVES = torch.tensor([0.01, 1.0, 4.0, 16.0], dtype=torch.float64)
_PSEUDO_COUNT = 2.0
_NOISE_LEVEL = 2.0  # standard errors
_PRIOR_PRECISION = 4.0
_MIN_EVIDENCE = 3.0  # nats in all


def find_classes(outcome: Tensor) -> tuple[Tensor, bool]:
    """Returns edges for `assign_classes`, and whether `outcome` is discrete. If not, they are quantiles."""
    keys = _compute_class_keys(outcome)
    distinct = keys.unique()
    repeated = len(distinct) <= min(MAX_CLASSES, len(keys) / 20) and bool((outcome == outcome.round()).all())
    if len(distinct) <= MAX_ONE_HOT_CLASSES or repeated:
        return (distinct[1:] + distinct[:-1]) / 2, True
    return keys.quantile(torch.arange(1, _QUANTILE_BINS).double() / _QUANTILE_BINS).unique(), False


def assign_classes(outcome: Tensor, edges: Tensor) -> Tensor:
    return torch.bucketize(_compute_class_keys(outcome), edges)


def forecast_class_priors(counts: Tensor, schedule: Schedule) -> Tensor | None:
    """Returns the class priors forecast before each half and after the last, or None if they are stationary.

    A multinomial regression, shared by all classes, predicts the horizon after the middle of each block from
    the log ratios of recent to long-run class frequencies. Its coefficients set the memory and the shrinkage.

    Args:
        counts: [halves, classes], oldest first.
        schedule: Defines the horizon.
    """
    counts = counts.double()
    cumulative_counts = torch.cat([torch.zeros_like(counts[:1]), counts.cumsum(0)]) + 0.5
    overall = cumulative_counts / cumulative_counts.sum(1, keepdim=True)
    log_ratios = _compute_log_ratios(counts, overall)
    held_out = schedule.average_over_horizon(counts)[1::2]
    predictors, base_logits = log_ratios[1:-1:2], overall[1:-1:2].log()

    def compute_log_posterior(coefficients: Tensor) -> float:
        fit = (held_out * (base_logits + predictors @ coefficients).log_softmax(1)).sum()
        return float(fit - _PRIOR_PRECISION * coefficients.square().sum() / 2)

    null_coefficients = coefficients = counts.new_zeros(log_ratios.shape[2])
    prior = _PRIOR_PRECISION * torch.eye(len(coefficients)).double()
    for _ in range(8):  # Newton's method, with halved steps where it overshoots.
        priors = (base_logits + predictors @ coefficients).softmax(1)
        centred = (predictors - priors[:, None] @ predictors).flatten(0, 1)
        curvature = centred.T * (priors * held_out.sum(1, keepdim=True)).flatten() @ centred + prior
        step = torch.linalg.solve(curvature, held_out.flatten() @ centred - _PRIOR_PRECISION * coefficients)
        coefficients = max(
            (coefficients + step / 2**halvings for halvings in range(6)), key=compute_log_posterior
        )
    # Laplace's approximation penalises the fitted coefficients.
    evidence = (
        compute_log_posterior(coefficients)
        - compute_log_posterior(null_coefficients)
        - (curvature.logdet() - prior.logdet()) / 2
    )
    return (
        (overall.log() + log_ratios @ coefficients).softmax(1).float() if evidence > _MIN_EVIDENCE else None
    )


def _compute_class_keys(outcome: Tensor) -> Tensor:
    """Returns a scalar per row that distinguishes the classes under any encoding."""
    return (outcome.double() * (1 + torch.pi * torch.arange(outcome.shape[1]).double()).rsqrt()).sum(1)


def _compute_log_ratios(counts: Tensor, overall: Tensor) -> Tensor:
    """Returns log ratios of recent to expected counts, and their soft-thresholded parts."""
    half_count = torch.arange(len(overall))[:, None]
    half = torch.arange(len(counts))
    age = ((half_count - 1) // 2 - half // 2).clamp(min=0)
    recent = (0.5 ** (age / _HALF_LIVES[:, None, None]) * (half < half_count)) @ counts
    expected = recent.sum(2, keepdim=True) * overall + _PSEUDO_COUNT
    log_ratio = ((recent + _PSEUDO_COUNT) / expected).log()
    noise = _NOISE_LEVEL * expected.rsqrt()
    return torch.cat([log_ratio, (log_ratio - noise).relu(), -(-log_ratio - noise).relu()]).permute(1, 2, 0)
