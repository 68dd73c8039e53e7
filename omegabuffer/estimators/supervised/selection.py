"""Selects a mixture of weighting rules from their forward-validation losses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from omegabuffer.estimators.supervised.blocks import sum_by_group

MIN_Z_SCORE = 3.0  # standard errors
# Across time segments, a gain must reach one of these two z-scores.
_MIN_CLUSTERED_Z_SCORE, _MIN_STEP_Z_SCORE = 2.5, 6.0
_UPPER_QUARTILE_OF_DIFFERENCES = 1.63  # of |a - b|, for standard normal a and b
_UNIFORM_FRACTIONS = torch.tensor([0, 0.05, 0.1, 0.2, 0.35, 0.5], dtype=torch.float32)[:, None]
_LOSS_TOLERANCE = 0.02
_GAIN_TOLERANCE = 0.15
_MAX_NEWEST_LOSS_RATIO = 1.1
# The non-inferiority test: its margin as a fraction of the unweighted loss, and the dilutions that it tries.
_HARM_MARGIN = 0.01
_FALLBACK_FRACTIONS = torch.tensor([0, 0.3, 0.6], dtype=torch.float32)[:, None]


class ValidationResult:
    """The proxy model's losses under several weighting rules.

    Args:
        losses: [rules, rows] on the test rows.
        importance: The weight of each test row; it sums to 1.
        newest_mean_losses: [rules], the mean loss on the newest half, trained on all rows before it.
        segment: The time segment of each row, or None. Errors within a segment may be correlated.
    """

    def __init__(
        self, losses: Tensor, importance: Tensor, newest_mean_losses: Tensor, segment: Tensor | None
    ) -> None:
        self.losses, self.importance, self._segment = losses, importance, segment
        self.newest_mean_losses = newest_mean_losses
        self.means = losses @ importance
        self.best = int(self.means.argmin())

    def compute_z_scores(self, differences: Tensor) -> Tensor:
        """Returns the mean of each row of `differences` over its standard error, for independent rows."""
        mean = differences @ self.importance
        return mean / ((differences - mean[..., None]) * self.importance).norm(dim=-1).clamp(min=1e-9)

    def compute_robust_z_score(self, differences: Tensor) -> float:
        """Returns `compute_z_scores`, capped by tests across time segments that allow for autocorrelation.

        The gain must be consistent across segments, or a step far larger than those between neighbours.
        """
        z_score = float(self.compute_z_scores(differences))
        if self._segment is None or self._segment.max() < 2:
            return z_score
        segment_weights = sum_by_group(self._segment, self.importance)
        gains = sum_by_group(self._segment, differences * self.importance) / segment_weights.clamp(min=1e-30)

        # Clipped, so that no single segment dominates.
        limit = 2 * gains.abs().quantile(0.5)
        clipped = gains.clamp(-limit, limit)
        error = (segment_weights * (clipped - segment_weights @ clipped)).norm() / (
            1 - segment_weights @ segment_weights
        ).sqrt()
        clustered_z_score = segment_weights @ clipped / error.clamp(min=1e-9)
        # One lasting change leaves most differences between neighbours as small as they were.
        robust_std = gains.diff().abs().quantile(0.75) / _UPPER_QUARTILE_OF_DIFFERENCES
        step_z_score = segment_weights @ gains / (robust_std * segment_weights.norm()).clamp(min=1e-9)
        return min(
            z_score,
            MIN_Z_SCORE
            * float(max(clustered_z_score / _MIN_CLUSTERED_Z_SCORE, step_z_score / _MIN_STEP_Z_SCORE)),
        )


class Selection(NamedTuple):
    """A mixture of the block weighting rules, its losses, and the mixture before any fallback dilution."""

    mixture: Tensor
    losses: Tensor
    undiluted: Tensor


def is_harmless(results: list[ValidationResult], index: int) -> bool:
    """Returns whether weighting `index` is significantly non-inferior to weighting 0 in all `results`."""
    return all(
        result.compute_robust_z_score(
            result.losses[0] + _HARM_MARGIN * result.means[0] - result.losses[index]
        )
        >= MIN_Z_SCORE
        for result in results
    )


def select_mixture(
    result: ValidationResult,
    evaluate_mixtures: Callable[[Tensor], ValidationResult],
    evaluate_harm: Callable[[Tensor], list[ValidationResult]],
) -> Selection:
    """Mixes the rules that tie with the best, and adds uniform weight until the mixture `is_harmless`.

    Returns uniform weights, rule 0, if there is no significant gain or no harmless mixture.
    `evaluate_harm` returns a result for the squared error, followed by any for error rates.
    """
    differences = result.losses - result.losses[result.best]
    z_scores = result.compute_z_scores(differences)
    uniform = torch.eye(len(z_scores), dtype=torch.float32)[0]
    # A rule that barely acted at past origins can have a significant but negligible gain, and is untested.
    is_negligible = result.means[result.best] >= (1 - _HARM_MARGIN) * result.means[0]
    if is_negligible or result.compute_robust_z_score(differences[0]) < MIN_Z_SCORE:
        return Selection(uniform, result.losses[0], uniform)
    # The user's model may need more rows than the proxy, so add uniform weight up to the tolerance.
    mixtures = torch.lerp((-z_scores.square() / 2).softmax(0), uniform, _UNIFORM_FRACTIONS)
    smoothed = evaluate_mixtures(mixtures)
    gain = (result.means[0] - smoothed.means.min()).relu()
    max_loss = smoothed.means.min() + torch.minimum(
        _LOSS_TOLERANCE * smoothed.means.min(), _GAIN_TOLERANCE * gain
    )
    # After a sudden change only the newest rows show what the old ones cost.
    within_tolerance = (smoothed.means <= max_loss) & (
        smoothed.newest_mean_losses <= _MAX_NEWEST_LOSS_RATIO * smoothed.newest_mean_losses[0]
    )
    max_uniform_index = int((within_tolerance * torch.arange(len(mixtures))).max())
    candidates = torch.lerp(mixtures[max_uniform_index], uniform, _FALLBACK_FRACTIONS)
    harm = evaluate_harm(torch.cat([uniform[None], candidates]))
    # A regime that has just ended still dominates the mean loss, and only the newest rows show it.
    is_current = harm[0].newest_mean_losses <= _MAX_NEWEST_LOSS_RATIO * harm[0].newest_mean_losses[0]
    harmless = [
        index for index in range(1, len(is_current)) if is_current[index] and is_harmless(harm, index)
    ]
    if not harmless:
        return Selection(uniform, result.losses[0], uniform)
    # Dilution can pass the test merely by having less variance, so a weighting that dominates it passes too.
    is_dominant = torch.stack([check.means <= check.means[harmless[0]] for check in harm]).all(0)
    mixture = candidates[(is_dominant & is_current)[1:]][0]
    return Selection(mixture, evaluate_mixtures(mixture[None]).losses[0], candidates[0])
