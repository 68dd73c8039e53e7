"""Beam search and its baselines on CIFAR-10 under a transform that changes every third task.

    python benchmarks/changes_images.py DATA

DATA contains cifar10_train_*.npz and cifar10_test.npz, with `images` (N, 32, 32, 3) and `labels`.
The defaults suit one core. The paper's scale is
--tasks 100 --images 20000 --pixels 32 --channels 32 --train-all, with many more --steps.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from omegabuffer.changes import BayesianNetwork, Fit, Method
from omegabuffer.runs.statistics import compute_confidence_interval

TASKS_PER_TRANSFORM = 3
METHODS = {
    "vbs6": Method.beam_search(beta=2 / 3, width=6),
    "vbs3": Method.beam_search(beta=2 / 3, width=3),
    "vbs1": Method.beam_search(beta=2 / 3),
    "bocd6": Method.bocd(hazard=1 / TASKS_PER_TRANSFORM, width=6),
    "bocd3": Method.bocd(hazard=1 / TASKS_PER_TRANSFORM, width=3),
    "forgetting": Method.forgetting(beta=0.9),
    "laplace": Method.laplace(),
    "independent": Method.independent(),
    "vcl": Method.vcl(),
}

Images = tuple[Tensor, Tensor]


def load_images(directory: Path, pattern: str) -> Images:
    files = [np.load(path) for path in sorted(directory.glob(pattern))]
    if not files:
        raise SystemExit(f"no file in {directory} matches {pattern}")
    images, labels = (
        torch.from_numpy(np.concatenate([file[key] for file in files])) for key in ("images", "labels")
    )
    return images.permute(0, 3, 1, 2), labels.long()


def preprocess_images(images: Tensor, pixels: int, affine: Tensor | None = None) -> Tensor:
    images = images / 64.0 - 2
    if affine is not None:
        grid = functional.affine_grid(
            affine.expand(len(images), 2, 3), list(images.shape), align_corners=False
        )
        images = functional.grid_sample(images, grid, align_corners=False)
    return functional.adaptive_avg_pool2d(images, pixels).contiguous(memory_format=torch.channels_last)


def pretrain_network(train: Images, settings: argparse.Namespace) -> nn.Sequential:
    def build_block(in_channels: int, out_channels: int) -> nn.Module:
        first_conv, second_conv = (
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
        )
        return nn.Sequential(first_conv, nn.ReLU(), second_conv, nn.MaxPool2d(2), nn.ReLU())

    torch.manual_seed(0)
    width, side = settings.channels, settings.pixels // 4
    net = nn.Sequential(
        build_block(3, width), build_block(width, 2 * width), nn.Flatten(), nn.Linear(2 * width * side**2, 10)
    )
    path = settings.cache / f"pretrained-{settings.pixels}-{width}-{settings.epochs}.pt"
    if not path.exists():
        x, y = preprocess_images(train[0], settings.pixels), train[1]
        batches = [indices for _ in range(settings.epochs) for indices in torch.randperm(len(x)).split(100)]
        optimizer = torch.optim.Adam(net.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=len(batches))
        for indices in batches:
            optimizer.zero_grad()
            functional.cross_entropy(net(x[indices]), y[indices]).backward()
            optimizer.step()
            schedule.step()
        torch.save(net.state_dict(), path)
    net.load_state_dict(torch.load(path, weights_only=True))
    return net


def sample_affine(rng: np.random.Generator) -> Tensor:
    angle, scale = np.radians(rng.normal(0, 10)), max(1 + rng.normal(0, 0.3), 0.1)
    linear_map = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) / scale
    # The grid spans 2, and the shift is a fraction of the image size.
    shift = 2 * rng.choice([-1, 1], 2) * rng.beta(1, 10, 2)
    return torch.from_numpy(np.column_stack([linear_map, shift])).float()


def generate_tasks(
    train: Images, test: Images, seed: int, settings: argparse.Namespace
) -> Iterator[list[Images]]:
    rng = np.random.default_rng(seed)
    for task in range(settings.tasks):
        if task % TASKS_PER_TRANSFORM == 0:
            affine = sample_affine(rng)
        splits = []
        for (images, labels), size in ((train, settings.images), (test, settings.test_images)):
            indices = rng.choice(len(images), size, replace=False)
            splits.append((preprocess_images(images[indices], settings.pixels, affine), labels[indices]))
        yield splits


def run_seed(
    net: nn.Sequential, train: Images, test: Images, seed: int, settings: argparse.Namespace
) -> dict:
    """Returns each method's accuracy, and its counts of true positive and false positive change points."""
    frozen, head = (nn.Identity(), net) if settings.train_all else (net[:1], net[1:])
    fit = Fit(steps=settings.steps, batch_size=100, lr=settings.lr, samples=2, per_row=True)
    models = {
        name: BayesianNetwork(head, method=METHODS[name], prior_std=settings.prior_std, fit=fit, seed=seed)
        for name in settings.methods
    }
    accuracies = dict.fromkeys(["pretrained", *models], 0.0)
    for (x, y), (test_x, test_y) in generate_tasks(train, test, seed, settings):
        with torch.no_grad():
            x, test_x = frozen(x), frozen(test_x)
            outputs = {"pretrained": head(test_x)}
        for name, model in models.items():
            model.update(x, y)
            outputs[name] = model.predict(test_x)
        for name, output in outputs.items():
            accuracies[name] += 100 * (output.argmax(1) == test_y).float().mean().item() / settings.tasks
    results = {}
    for name, accuracy in accuracies.items():
        changes = models[name].changes if name in models else []
        true_positive_count = sum(step % TASKS_PER_TRANSFORM == 0 for step in changes)
        results[name] = (accuracy, true_positive_count, len(changes) - true_positive_count)
    return results


def format_confidence_interval(values: np.ndarray) -> str:
    mean, half_width = compute_confidence_interval(values)
    return f"{mean:.2f} ± {half_width:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--cache", type=Path, default=Path("runs/changes"), help="directory for the pretrained network"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=[name for name in METHODS if "6" not in name]
    )
    parser.add_argument("--tasks", type=int, default=18)
    parser.add_argument("--images", type=int, default=2000, help="training images per task")
    parser.add_argument("--test-images", type=int, default=1000)
    parser.add_argument("--pixels", type=int, default=16)
    parser.add_argument("--channels", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=6, help="pretraining epochs")
    parser.add_argument("--steps", type=int, default=40, help="Adam steps in each fit")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--prior-std", type=float, default=0.01)
    parser.add_argument("--train-all", action="store_true", help="adapt the first two convolutions too")
    settings = parser.parse_args()

    settings.cache.mkdir(parents=True, exist_ok=True)
    train, test = (
        load_images(settings.data, "cifar10_train_*.npz"),
        load_images(settings.data, "cifar10_test.npz"),
    )
    net = pretrain_network(train, settings)
    runs = []
    for seed in settings.seeds:
        runs.append(run_seed(net, train, test, seed, settings))
        print(f"seed {seed} after {time.process_time():.0f} CPU s: {runs[-1]}", flush=True)
    table = {name: np.array([run[name] for run in runs]) for name in runs[0]}
    reference = settings.methods[-1]
    print(f"| method | accuracy % | gain over {reference} | changes at true boundaries | at others |")
    for name, results in table.items():
        gain = format_confidence_interval(results[:, 0] - table[reference][:, 0])
        print(
            f"| {name} | {format_confidence_interval(results[:, 0])} | {gain} "
            f"| {results[:, 1].sum():.0f} | {results[:, 2].sum():.0f} |"
        )


if __name__ == "__main__":
    main()
