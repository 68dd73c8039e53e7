import numpy as np
import pytest
import torch

from omegabuffer.estimators.supervised.forest import Forest
from omegabuffer.estimators.supervised.selection import ValidationResult, select_mixture

ROW_COUNT = 400


def build_evaluator(uniform_loss, rule_loss):
    """Returns an evaluator in which a mixture's loss interpolates those of rule 0 and rule 1."""
    noise = 0.05 * torch.randn(2, ROW_COUNT, generator=torch.Generator().manual_seed(0))

    def evaluate(mixtures):
        losses = mixtures @ (torch.tensor([[uniform_loss], [rule_loss]]) + noise)
        return ValidationResult(losses, torch.full((ROW_COUNT,), 1 / ROW_COUNT), losses.mean(1), None)

    return evaluate


@pytest.mark.parametrize(("forest_loss", "expected"), [(0.8, [0, 1]), (1.1, [1, 0])])
def test_mixture_is_selected_only_if_harmless_for_the_other_models(forest_loss, expected):
    ridge, forest = build_evaluator(1.0, 0.2), build_evaluator(1.0, forest_loss)
    selection = select_mixture(ridge(torch.eye(2)), ridge, lambda mixtures: [forest(mixtures)])
    assert selection.mixture.tolist() == pytest.approx(expected)


def test_forest_predicts_the_relation_of_the_weighted_rows():
    x = torch.randn(2000, 3, generator=torch.Generator().manual_seed(0))
    is_new, test_indices = torch.arange(2000) >= 1000, torch.arange(1900, 2000)
    y = (torch.where(is_new, 1, -1) * x[:, 0].sign())[:, None]
    forest = Forest(x, y, is_new.float(), test_indices, np.random.default_rng(0))
    new, old = forest.predict(torch.stack([is_new, ~is_new])[:, :1900].float(), test_indices)
    assert (new[0].sign() == y[1900:, 0]).float().mean() > 0.9
    assert (old[0].sign() == y[1900:, 0]).float().mean() < 0.1
