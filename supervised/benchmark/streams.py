"""Drifting classification streams, as in the paper's section 4.1."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

PEAK_PRIOR_RATIO = 11  # 0.55 against 0.05 with ten classes


@dataclass(frozen=True)
class Examples:
    """Labelled rows. Images also have `pixels`, and `feature_maps` when ResNet's last block is trained."""

    features: Tensor
    labels: Tensor
    pixels: Tensor | None = None
    feature_maps: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        return Examples(**{name: values[rows] for name, values in vars(self).items() if values is not None})


@dataclass(frozen=True)
class Stream:
    """Examples in order of time, counted from 0, and a test for each time.

    Attributes:
        get_test_set: Returns the test examples of a time step, and their weights.
        class_priors: The true distribution of labels at each time, where nothing else drifts.
    """

    examples: Examples
    times: Tensor
    get_test_set: Callable[[int], tuple[Examples, Tensor]]
    class_priors: Tensor | None = None

    @property
    def steps(self) -> int:
        return int(self.times[-1]) + 1

    def get_examples_until(self, time: int) -> tuple[Examples, Tensor]:
        """The examples up to and including `time`, and their times."""
        rows = slice(int((self.times <= time).sum()))
        return self.examples[rows], self.times[rows]


def compute_gaussian_means(steps: int) -> Tensor:
    """Starts at 0.5, moves by 0.1 a step and reverses every 50 steps."""
    return 0.5 + (50 - (torch.arange(steps) % 100 - 50).abs()) / 10


def build_gaussian_stream(*, steps: int = 160, rows: int = 2000, seed: int = 0) -> Stream:
    """x is normal around a moving mean, and the label says whether x lies above it."""
    generator = torch.Generator().manual_seed(seed)
    times = torch.arange(steps).repeat_interleave(rows)

    def sample_examples() -> Examples:
        noise = torch.randn(len(times), generator=generator)
        return Examples((compute_gaussian_means(steps)[times] + noise)[:, None], (noise > 0).long())

    return build_recorded_stream(sample_examples(), times, sample_examples(), times)


def compute_class_priors(steps: int, classes: int, steps_per_pair: int) -> Tensor:
    """The paper's Listing 1: the peak moves from each class to the next. 0 steps per pair means no peak."""
    if steps_per_pair == 0:
        return torch.full((steps, classes), 1 / classes)
    if steps_per_pair < 2:
        raise ValueError(f"a pair of classes needs at least 2 steps, or 0 for no shift, not {steps_per_pair}")
    peaks = 1 + (PEAK_PRIOR_RATIO - 1) * torch.eye(classes)
    peaks /= peaks.sum(1, keepdim=True)
    pair, step = torch.arange(steps) // steps_per_pair, torch.arange(steps) % steps_per_pair
    return torch.lerp(
        peaks[pair % classes], peaks[(pair + 1) % classes], step[:, None] / (steps_per_pair - 1)
    )


def build_label_shift_stream(
    train: Examples, test: Examples, *, steps_per_pair: int, steps: int = 60, rows: int = 200, seed: int = 0
) -> Stream:
    """Draws each step's labels from `compute_class_priors`. No example repeats until its class has run out.

    Every test example counts at every time, weighted so that the classes have that time's priors.
    """
    generator = torch.Generator().manual_seed(seed)
    priors = compute_class_priors(steps, int(train.labels.max()) + 1, steps_per_pair)
    labels = torch.multinomial(priors, rows, replacement=True, generator=generator).flatten()
    sampled_indices = torch.empty_like(labels)
    for label in labels.unique():
        pool = (train.labels == label).nonzero().flatten()
        is_label = labels == label
        order = torch.randperm(len(pool), generator=generator)
        sampled_indices[is_label] = pool[order[torch.arange(int(is_label.sum())) % len(pool)]]
    test_counts = test.labels.bincount()
    return Stream(
        train[sampled_indices],
        torch.arange(steps).repeat_interleave(rows),
        lambda time: (test, (priors[time] / test_counts)[test.labels]),
        priors,
    )


def build_recorded_stream(train: Examples, train_times: Tensor, test: Examples, test_times: Tensor) -> Stream:
    """A stream of examples that carry their own times. Each distinct time is a step."""
    distinct, steps = train_times.unique(return_inverse=True)
    order = steps.argsort(stable=True)

    def get_test_examples(step: int) -> tuple[Examples, Tensor]:
        examples = test[test_times == distinct[step]]
        if not len(examples):
            raise ValueError(f"there are no test examples for time {distinct[step].item()}")
        return examples, torch.ones(len(examples))

    return Stream(train[order], steps[order], get_test_examples)
