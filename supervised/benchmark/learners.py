"""The classifiers that the stream benchmarks train from scratch at each time."""

import copy
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from omegabuffer.supervised.benchmark.streams import Examples

# The paper's Table 3.
LEARNING_RATE = 9e-4
BATCH_SIZE = 128
EPOCHS = 20


class Learner(Protocol):
    def fit(self, examples: Examples, weights: Tensor, generator: Generator) -> nn.Module: ...

    def fine_tune(self, model: nn.Module, examples: Examples, generator: Generator) -> nn.Module: ...

    def predict(self, model: nn.Module, examples: Examples) -> Tensor: ...


def fit_logistic_regression(
    x: Tensor, y: Tensor, weights: Tensor, *, classes: int, penalty: float
) -> nn.Linear:
    """Minimises cross-entropy + penalty × ‖coefficients‖² / (2 √effective rows), x standardised."""
    normalised_weights = weights / weights.sum()
    mean = normalised_weights @ x
    scale = (normalised_weights @ (x - mean).square()).sqrt()
    scale = torch.where(scale > 1e-6, scale, 1)
    standardised = ((x - mean) / scale).T.contiguous()
    targets = functional.one_hot(y, classes).T
    coefficients, bias = torch.zeros(classes, x.shape[1]), torch.zeros(classes, 1)
    decay = penalty * float(normalised_weights.norm())
    optimizer = torch.optim.LBFGS(
        [coefficients, bias],
        max_iter=60,
        history_size=10,
        tolerance_change=1e-6,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> Tensor:
        log_p = (coefficients @ standardised + bias).log_softmax(0)
        errors = (log_p.exp() - targets) * normalised_weights
        coefficients.grad, bias.grad = (
            errors @ standardised.T + decay * coefficients,
            errors.sum(1, keepdim=True),
        )
        return decay * coefficients.square().sum() / 2 - log_p.gather(0, y[None])[0] @ normalised_weights

    optimizer.step(compute_loss)
    model = nn.Linear(x.shape[1], classes)
    model.load_state_dict(
        {"weight": coefficients / scale, "bias": bias[:, 0] - coefficients @ (mean / scale)}
    )
    return model


class LinearHead:
    """Logistic regression on the features, fitted by L-BFGS and fine-tuned by Adam.

    The defaults suit Everything and Fine-tune best on ResNet-18's features of CIFAR-10.
    """

    def __init__(self, classes: int, *, penalty: float = 2.0, fine_tune_rate: float = 3e-4) -> None:
        self.classes, self.penalty, self.fine_tune_rate = classes, penalty, fine_tune_rate

    def fit(self, examples: Examples, weights: Tensor, generator: Generator) -> nn.Module:
        return fit_logistic_regression(
            examples.features, examples.labels, weights, classes=self.classes, penalty=self.penalty
        )

    def fine_tune(self, model: nn.Module, examples: Examples, generator: Generator) -> nn.Module:
        return _train_model(
            copy.deepcopy(model),
            examples.features,
            examples.labels,
            None,
            generator,
            rate=self.fine_tune_rate,
        )

    @torch.no_grad()
    def predict(self, model: nn.Module, examples: Examples) -> Tensor:
        return model(examples.features).argmax(1)


class LastBlock:
    """Trains ResNet-18's last block and a head on the feature maps, as the paper does."""

    def __init__(
        self, classes: int, build_pretrained_block: Callable[[], nn.Module], *, epochs: int = EPOCHS
    ) -> None:
        self.classes, self.build_pretrained_block, self.epochs = classes, build_pretrained_block, epochs

    def fit(self, examples: Examples, weights: Tensor, generator: Generator) -> nn.Module:
        head = nn.Linear(examples.features.shape[1], self.classes)
        bound = head.in_features**-0.5
        for parameter in head.parameters():  # PyTorch's own initialisation, but from this generator.
            nn.init.uniform_(parameter, -bound, bound, generator)
        model = nn.Sequential(self.build_pretrained_block(), head)
        return _train_model(
            model, self._get_feature_maps(examples), examples.labels, weights, generator, epochs=self.epochs
        )

    def fine_tune(self, model: nn.Module, examples: Examples, generator: Generator) -> nn.Module:
        return _train_model(
            copy.deepcopy(model),
            self._get_feature_maps(examples),
            examples.labels,
            None,
            generator,
            epochs=self.epochs,
        )

    @torch.no_grad()
    def predict(self, model: nn.Module, examples: Examples) -> Tensor:
        return torch.cat(
            [model(batch).argmax(1) for batch in self._get_feature_maps(examples).split(BATCH_SIZE)]
        )

    @staticmethod
    def _get_feature_maps(examples: Examples) -> Tensor:
        if examples.feature_maps is None:
            raise ValueError("training the last block needs examples with feature maps")
        return examples.feature_maps


def _train_model(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    weights: Tensor | None,
    generator: Generator,
    *,
    rate: float = LEARNING_RATE,
    epochs: int = EPOCHS,
) -> nn.Module:
    # Batch norm keeps its pretrained statistics: a batch's own would ignore the weights.
    optimizer = torch.optim.Adam(model.eval().parameters(), rate, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(len(y), generator=generator).split(BATCH_SIZE):
            losses = functional.cross_entropy(model(x[rows]), y[rows], reduction="none")
            optimizer.zero_grad()
            (losses if weights is None else losses * weights[rows]).mean().backward()
            optimizer.step()
    return model
