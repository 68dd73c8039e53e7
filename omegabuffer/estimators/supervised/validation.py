"""Decides by forward validation which corrections to apply: block weights, class priors, an input ratio."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omegabuffer.estimators.supervised.blocks import Blocks, sum_by_group
from omegabuffer.estimators.supervised.forward import ForwardValidation, LabelShift, flatten_weights
from omegabuffer.estimators.supervised.input_ratio import InputRatio, fit_input_ratio
from omegabuffer.estimators.supervised.label_shift import MAX_ONE_HOT_CLASSES
from omegabuffer.estimators.supervised.schedule import Schedule
from omegabuffer.estimators.supervised.selection import MIN_Z_SCORE, is_harmless, select_mixture

# A change is abrupt if the rows on its two sides, up to this many, differ by this many standard errors.
_CHANGE_TEST_ROWS, _MIN_CHANGE_Z_SCORE = 256, 6.0
# The current regime keeps equal weights unless they raise the loss by this many standard errors.
_MAX_FLATTENING_Z_SCORE = 2.0


class Weighting(NamedTuple):
    """The corrections that passed validation. Each optional field is None if its correction did not.

    Attributes:
        blocks: The blocks, with a boundary moved to the start of the current regime if one was found.
        block_weights: The weight of each block.
        distances: [blocks, blocks] between their regressions.
        priors: The forecast class priors.
        input_ratio: The density ratio of the inputs.
        evidence: The gain in Gaussian log likelihood, in nats per row.
    """

    blocks: Blocks
    block_weights: Tensor
    distances: Tensor | None
    priors: Tensor | None
    input_ratio: InputRatio | None
    evidence: float


def select_weighting(
    x: Tensor,
    targets: Tensor,
    labels: Tensor,
    priors: Tensor | None,
    blocks: Blocks,
    schedule: Schedule,
    min_rows: float,
    rng: np.random.Generator,
) -> Weighting:
    """Validates the corrections for predicting `targets` from `x`. A regime has at least `min_rows` rows."""
    forward = ForwardValidation(x, targets, blocks.half, schedule, rng)
    rules = forward.one_hot_mixtures
    block_result = forward.evaluate_mixtures(rules)
    mixture, losses, undiluted = unbalanced = select_mixture(
        block_result, forward.evaluate_mixtures, forward.evaluate_harm
    )
    label_shift = None
    if priors is not None:
        groups = min(priors.shape[1], MAX_ONE_HOT_CLASSES)
        group_by_class = torch.arange(priors.shape[1]) * groups // priors.shape[1]
        candidate = forward.build_label_shift(
            group_by_class[labels], sum_by_group(group_by_class, priors.T).T
        )
        evaluate = partial(forward.evaluate_mixtures, label_shift=candidate)
        balanced = select_mixture(
            evaluate(rules), evaluate, partial(forward.evaluate_harm, label_shift=candidate)
        )
        # With uniform block weights the label factor discards no period, so it needs less evidence,
        # unless the priors are cyclic.
        min_z_score = -1 if balanced.mixture[0] == 1 and not schedule.cycle else MIN_Z_SCORE
        if block_result.compute_robust_z_score(losses - balanced.losses) > min_z_score:
            (mixture, losses, undiluted), label_shift = balanced, candidate

    input_ratio = None
    # This factor is validated on the newest origins only, which do not cover a cycle.
    if not schedule.is_cyclic and (fitted := fit_input_ratio(x, blocks.half, rng)):
        mixtures = torch.stack([rules[0], unbalanced.mixture])
        result, evaluate_harm = forward.evaluate_with_input_ratio(
            mixtures, partial(fitted[0].compute_ratios, x)
        )
        newest = slice(-len(result.importance), None)
        baseline_losses = (losses[newest], forward.evaluate_newest_origins(mixture).losses[0])
        best = result.losses[result.best]
        z_score = min(result.compute_robust_z_score(baseline - best) for baseline in baseline_losses)
        if z_score > MIN_Z_SCORE and is_harmless(evaluate_harm(result.best), 1):
            input_ratio, mixture, label_shift = fitted[0], mixtures[result.best], None
            losses = torch.cat([losses[: newest.start], best])

    gain = (block_result.means[0] + 1e-9) / (losses @ block_result.importance + 1e-9)
    evidence = max(float(gain.log()) / 2, 0.0) if mixture[0] < 1 or input_ratio else 0.0
    weights, distances = forward.compute_block_weights(mixture, forward.halves), None
    if mixture[0] < 1:
        distances = forward.embeddings.compute_distances(forward.halves)
        start = None if input_ratio else _find_regime_start(forward, undiluted, label_shift, blocks, min_rows)
        if start is not None:
            # Dilution guards against the variance of a short window, which flattening removes.
            weights = forward.compute_block_weights(undiluted, forward.halves)
            weights = flatten_weights(weights, int(blocks.half[start]) // 2)
            blocks = blocks.move_boundary(start)
    return Weighting(blocks, weights, distances, priors if label_shift else None, input_ratio, evidence)


def _find_regime_start(
    forward: ForwardValidation,
    mixture: Tensor,
    label_shift: LabelShift | None,
    blocks: Blocks,
    min_rows: float,
) -> int | None:
    """Returns the first row after the last abrupt change, if the rows since then are stationary.

    Forward validation favours short windows after an abrupt change, because they adapted to it sooner. That
    advantage is over, so all rows since the change should count equally. The change point is the CUSUM
    estimate: the start of the suffix on which the weighted model beats the unweighted one by most.
    """
    gains = forward.compute_row_gains(mixture).double()
    suffix_gains = gains.flip(0).cumsum(0).flip(0)
    is_candidate = blocks.row_ticks.diff(prepend=blocks.row_ticks[:1] - 1) > 0
    is_candidate[len(is_candidate) - int(min_rows) + 1 :] = False
    start = int(suffix_gains.masked_fill(~is_candidate, -torch.inf).argmax())
    before, after = gains[:start][-_CHANGE_TEST_ROWS:], gains[start:][:_CHANGE_TEST_ROWS]
    if min(len(before), len(after)) < 2:
        return None
    standard_error = (before.var() / len(before) + after.var() / len(after)).sqrt()
    if after.mean() - before.mean() <= _MIN_CHANGE_Z_SCORE * standard_error:
        return None
    first_whole_block = int(blocks.half[start - 1]) // 2 + 1
    result = forward.evaluate_flattened(mixture, first_whole_block, label_shift)
    if result and result.compute_z_scores(result.losses[1] - result.losses[0]) > _MAX_FLATTENING_Z_SCORE:
        return None
    return start
