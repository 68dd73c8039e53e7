"""Mean-field Gaussian beliefs over the parameters of any `nn.Module`."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torch.func import functional_call, grad, vmap

from omegabuffer.changes.methods import Method, Shift
from omegabuffer.changes.search import Branch, Search, Segment

# The minimum precision, as a fraction of the initial prior's. It keeps unused parameters from overflowing.
_MIN_PRECISION_FRACTION = 1e-5

Likelihood = Callable[[Tensor], Distribution]


class MeanField(NamedTuple):
    """Independent Gaussians over the trainable parameters, flattened in the module's order."""

    mean: Tensor
    precision: Tensor


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The optimiser settings for each step's posterior.

    Attributes:
        steps: The number of Adam steps per branch.
        batch_size: The number of rows per Adam step.
        lr: The initial learning rate, in standard deviations of the prior. It decays linearly to 0.
        samples: The number of Monte Carlo parameter samples per evidence estimate and per prediction.
        per_row: Divide the log evidence by the number of rows, as the paper does for images. Change
            probabilities then stay near the prior probability.
    """

    steps: int = 200
    batch_size: int = 128
    lr: float = 0.1
    samples: int = 4
    per_row: bool = False

    def __post_init__(self) -> None:
        if not min(self.steps, self.batch_size, self.lr, self.samples) > 0:
            raise ValueError(f"steps, batch_size, lr and samples must be positive in {self}")


def categorical(logits: Tensor) -> Distribution:
    """The default likelihood: a categorical distribution over `logits`. Pickles refer to it by this name."""
    return Categorical(logits=logits, validate_args=False)


class NetworkModel:
    """The evidence is the maximised ELBO, or Laplace's approximation. Its data are (x, y, seed)."""

    def __init__(self, module: nn.Module, likelihood: Likelihood, prior_std: float, fit: Fit, map_fit: bool):
        self.module, self.likelihood, self.fit, self.map_fit = module, likelihood, fit, map_fit
        self._trainable = {
            name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad
        }
        if not self._trainable:
            raise ValueError("the module has no trainable parameters")
        self._sizes = [parameter.numel() for parameter in self._trainable.values()]
        mean = nn.utils.parameters_to_vector(self._trainable.values()).detach()
        self._prior = MeanField(mean, torch.full_like(mean, prior_std**-2))

    def prior(self) -> MeanField:
        return self._prior

    def branches(
        self, belief: MeanField, data: tuple[Tensor, Tensor, int], shifts: Sequence[Shift]
    ) -> list[Branch]:
        x, y, seed = data
        branches: list[Branch] = []
        for shift in shifts:
            # Common random numbers, so that the branches' evidences differ only through their priors.
            generator = torch.Generator(x.device).manual_seed(seed)
            log_evidence, posterior = self._fit_posterior(self._apply_shift(belief, shift), x, y, generator)
            branches.append((log_evidence / len(x) if self.fit.per_row else log_evidence, shift, posterior))
        return branches

    def posterior(self, pending_update: MeanField) -> MeanField:
        return pending_update

    def build_distribution(self, parameters: Tensor, x: Tensor) -> Distribution:
        """Returns the distribution of the targets under one flat vector of parameters."""
        parts = zip(self._trainable.items(), parameters.split(self._sizes), strict=True)
        named_parameters = {name: part.view(parameter.shape) for (name, parameter), part in parts}
        return self.likelihood(functional_call(self.module, named_parameters, (x,)))

    def sample_parameters(self, belief: MeanField, generator: torch.Generator) -> list[Tensor]:
        """Returns `fit.samples` parameter vectors from `belief`, or only its mean with `map_fit`."""
        if self.map_fit:
            return [belief.mean]
        std = belief.precision.rsqrt()
        return [belief.mean + std * _sample_normal(std, generator) for _ in range(self.fit.samples)]

    def _apply_shift(self, belief: MeanField, shift: Shift) -> MeanField:
        retained_precision = shift.beta * belief.precision
        if not shift.to_prior:
            return MeanField(
                belief.mean, retained_precision.maximum(_MIN_PRECISION_FRACTION * self._prior.precision)
            )
        precision = retained_precision + (1 - shift.beta) * self._prior.precision
        return MeanField(self._prior.mean.lerp(belief.mean, retained_precision / precision), precision)

    def _compute_log_likelihood(self, parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
        distribution = self.build_distribution(parameters, x)
        if (shape := distribution.batch_shape + distribution.event_shape) != y.shape:
            raise ValueError(f"y has shape {tuple(y.shape)} where the likelihood expects {tuple(shape)}")
        return distribution.log_prob(y).sum()

    def _fit_posterior(
        self, prior: MeanField, x: Tensor, y: Tensor, generator: torch.Generator
    ) -> tuple[float, MeanField]:
        # The posterior is parameterised relative to the prior, so one learning rate suits any prior scale.
        std = prior.precision.rsqrt()
        variational_parameters = std.new_zeros(2, len(std), requires_grad=True)
        optimizer = torch.optim.Adam([variational_parameters], fused=True)
        with torch.enable_grad():
            for step in range(self.fit.steps):
                optimizer.param_groups[0]["lr"] = self.fit.lr * (1 - step / self.fit.steps)
                indices = torch.randperm(len(x), generator=generator, device=x.device)[: self.fit.batch_size]
                offset, log_std_ratio = variational_parameters
                sampled_offset = offset
                if not self.map_fit:
                    sampled_offset = offset + log_std_ratio.exp() * _sample_normal(std, generator)
                parameters = prior.mean + std * sampled_offset
                batch_log_likelihood = self._compute_log_likelihood(parameters, x[indices], y[indices])
                log_likelihood = batch_log_likelihood * len(x) / len(indices)
                optimizer.zero_grad()
                (_compute_kl_divergence(offset, log_std_ratio) - log_likelihood).backward()
                optimizer.step()

        offset, log_std_ratio = variational_parameters.detach()
        mean = prior.mean + std * offset
        batches = list(zip(x.split(self.fit.batch_size), y.split(self.fit.batch_size), strict=True))
        if self.map_fit:
            fisher = sum(self._compute_fisher_diagonal(mean, *batch) for batch in batches)
            posterior = MeanField(mean, prior.precision + fisher)
            complexity = 0.5 * (offset.square() + (posterior.precision / prior.precision).log()).sum()
        else:
            posterior = MeanField(mean, prior.precision * (-2 * log_std_ratio).exp())
            complexity = _compute_kl_divergence(offset, log_std_ratio)
        expected_log_likelihood = 0.0
        with torch.no_grad():
            for batch in batches:
                samples = self.sample_parameters(posterior, generator)
                total = sum(self._compute_log_likelihood(sample, *batch).item() for sample in samples)
                expected_log_likelihood += total / len(samples)
        return expected_log_likelihood - complexity.item(), posterior

    def _compute_fisher_diagonal(self, parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
        compute_row_gradients = vmap(grad(self._compute_log_likelihood), in_dims=(None, 0, 0))
        return compute_row_gradients(parameters, x.unsqueeze(1), y.unsqueeze(1)).square().sum(0)


class BayesianNetwork:
    """Trains a copy of `module` on a stream of batches, and infers when the task changed.

    The copy runs in evaluation mode, and parameters with `requires_grad=False` stay fixed.

    Args:
        module: Its current parameters are the mean of the initial prior.
        method: Beam search or one of the baselines.
        likelihood: Maps the module's output to the distribution of y. By default the output is class
            logits; for regression pass `lambda mean: Normal(mean, noise_std)`.
        prior_std: The standard deviation of the initial prior.
        fit: The optimiser settings.
        seed: Seeds minibatches and parameter samples. The global generator is not used.
        hindsight: The maximum number of closed segments whose final posterior is stored.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        method: Method,
        likelihood: Likelihood = categorical,
        prior_std: float = 0.1,
        fit: Fit | None = None,
        seed: int = 0,
        hindsight: int = 10,
    ) -> None:
        if not 0 < prior_std < math.inf:
            raise ValueError(f"prior_std must be positive and finite, not {prior_std!r}")
        self._model = NetworkModel(
            copy.deepcopy(module).eval(), likelihood, prior_std, fit or Fit(), method.map_fit
        )
        self._seed = seed
        self.search = Search(self._model, method, hindsight=hindsight)

    def update(self, x: Tensor, y: Tensor) -> float:
        """Updates on the batch (`x`, `y`) and returns the probability of a change point at this step."""
        if not len(x) == len(y) > 0:
            raise ValueError(
                f"x and y must have the same, positive number of rows, not {len(x)} and {len(y)}"
            )
        if not (x.isfinite().all() and y.isfinite().all()):
            raise ValueError("x and y must be finite")
        return self.search.update((x.detach(), y.detach(), self._get_step_seed()))

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """Returns class probabilities, or else the predictive mean, averaged over the beam and samples."""
        generator = torch.Generator(x.device).manual_seed(self._get_step_seed())
        terms = []
        for probability, hypothesis in zip(self.search.probabilities, self.search.beam, strict=True):
            samples = self._model.sample_parameters(hypothesis.belief, generator)
            for sample in samples:
                target = self._model.build_distribution(sample, x)
                value = target.probs if isinstance(target, Categorical) else target.mean
                terms.append(probability / len(samples) * value)
        return torch.stack(terms).sum(0)

    @property
    def changes(self) -> list[int]:
        """The zero-based step indices of the best hypothesis' change points."""
        return self.search.changes

    def segments(self) -> list[Segment]:
        """Returns the latest segments, each with its final `MeanField`."""
        return self.search.segments()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state as built-in values and tensors."""
        return self.search.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the `state_dict` of a model built from the same module and settings."""
        self.search.load_state_dict(state)

    def _get_step_seed(self) -> int:
        return self._seed * 1_000_003 + self.search.steps


def _sample_normal(template: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(template).normal_(generator=generator)


def _compute_kl_divergence(offset: Tensor, log_std_ratio: Tensor) -> Tensor:
    """Returns KL(N(offset, exp(log_std_ratio)²) ‖ N(0, 1))."""
    return (0.5 * (offset.square() + torch.expm1(2 * log_std_ratio)) - log_std_ratio).sum()
