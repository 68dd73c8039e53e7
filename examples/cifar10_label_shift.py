"""CIFAR-10 under label shift: one PyTorch loop, fed by uniform batches and by `StreamLoader`.

    python examples/cifar10_label_shift.py [--data DIRECTORY] [--weights FILE]

With no arguments it downloads CIFAR-10 and ResNet-18. The first run computes the features and keeps them.
`omegabuffer stream label-shift` compares all of the paper's methods over seeds.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from omegabuffer.supervised import StreamLoader
from omegabuffer.supervised.benchmark.backbone import Backbone
from omegabuffer.supervised.benchmark.datasets import load_images
from omegabuffer.supervised.benchmark.runner import get_default_cache_directory
from omegabuffer.supervised.benchmark.streams import Examples, build_label_shift_stream

EPOCHS = 10


def train_head(batches: Iterable[tuple[Tensor, Tensor, Tensor]], classes: int) -> nn.Module:
    head = nn.Linear(512, classes)
    optimizer = torch.optim.Adam(head.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for x, y, weight in batches:
            loss = (weight * nn.functional.cross_entropy(head(x), y, reduction="none")).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
    return head


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="cifar10", help="as in `omegabuffer stream`")
    parser.add_argument("--weights", type=Path, help="ResNet-18's (default: torchvision's)")
    parser.add_argument(
        "--cache", type=Path, default=get_default_cache_directory(), help="for downloads and features"
    )
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    backbone = Backbone(arguments.weights, cache=arguments.cache)
    train_set, test_set = (
        Examples(backbone.compute_features(images.pixels), images.labels)
        for images in load_images(arguments.data, download_to=arguments.cache)
    )
    classes = int(train_set.labels.max()) + 1
    stream = build_label_shift_stream(train_set, test_set, steps_per_pair=6, steps=arguments.steps + 1)

    loader = StreamLoader(capacity=100_000, batch_size=128)
    for t in range(arguments.steps):
        new_examples = stream.examples[stream.times == t]
        loader.add(new_examples.features, new_examples.labels, t)
        if t % 10 != 9:
            continue

        past, _ = stream.get_examples_until(t)
        uniform = DataLoader(
            TensorDataset(past.features, past.labels, torch.ones(len(past))), 128, shuffle=True
        )
        test, test_weights = stream.get_test_set(t + 1)
        for name, batches in (("everything", uniform), ("omega", loader)):
            correct = train_head(batches, classes)(test.features).argmax(1) == test.labels
            print(f"time {t + 1}, {name}: {test_weights[correct].sum():.1%} correct")


if __name__ == "__main__":
    main()
