"""Runs a stream benchmark: train from scratch on the times up to t, and test at t + 1."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from tqdm import tqdm

from omegabuffer.runs.directory import SCORES_FILE, RunDirectory
from omegabuffer.runs.reader import read_rows
from omegabuffer.runs.statistics import compute_confidence_interval, format_markdown_table
from omegabuffer.supervised.benchmark import streams
from omegabuffer.supervised.benchmark.backbone import Backbone
from omegabuffer.supervised.benchmark.datasets import Images, load_images
from omegabuffer.supervised.benchmark.learners import LastBlock, Learner, LinearHead
from omegabuffer.supervised.benchmark.methods import compute_mmd, compute_row_weights
from omegabuffer.supervised.benchmark.settings import StreamSettings
from omegabuffer.supervised.benchmark.streams import Examples, Stream
from omegabuffer.weights import effective_rows

_REQUIRED = {"method": pl.String, "seed": pl.Int64, "time": pl.Int64, "accuracy": pl.Float64}
_OPTIONAL = ("effective_share", "mmd")


def get_default_cache_directory() -> Path:
    """Returns a subdirectory of torch's hub directory."""
    return Path(torch.hub.get_dir()) / "omegabuffer"


def run_benchmark(
    settings: StreamSettings, out: Path | None = None, *, cache: Path | None = None
) -> pl.DataFrame:
    """Returns the scores, and keeps them in `out` as they come. A run that was stopped resumes from there."""
    directory = RunDirectory(out, settings) if out else None
    with directory.locked() if directory else nullcontext():
        return _run_seeds(settings, directory, cache)


def _run_seeds(settings: StreamSettings, directory: RunDirectory | None, cache: Path | None) -> pl.DataFrame:
    scores = pl.DataFrame(schema=_REQUIRED | dict.fromkeys(_OPTIONAL, pl.Float64))
    if directory and (directory.path / SCORES_FILE).exists():
        scores = read_rows(directory.path / SCORES_FILE, _REQUIRED, _OPTIONAL)
    make_stream, learner = _build_stream_factory(settings, cache or get_default_cache_directory())
    for seed in tqdm(dict.fromkeys(settings.seeds), "seeds", disable=None, leave=False):
        stream = make_stream(seed=seed)
        for origin in sample_origins(stream.steps, settings.test_times, seed):
            if scores.filter(seed=seed, time=origin + 1).is_empty():
                rows = list(_score_methods(stream, origin, learner, settings, seed))
                scores = scores.vstack(pl.DataFrame(rows, schema=scores.schema))
                if directory:
                    directory.write_settings()
                    directory.write_rows(SCORES_FILE, scores.to_dicts())
    return scores


def sample_origins(steps: int, count: int, seed: int) -> list[int]:
    """`count` times, spread at random over the last three quarters, each with a time after it to test."""
    times = np.arange(max(steps // 4, 1), steps - 1)
    if not len(times):
        raise ValueError(f"a stream needs at least 3 times, and this one has {steps}")
    rng = np.random.default_rng(seed)
    return [int(rng.choice(part)) for part in np.array_split(times, min(count, len(times)))]


def format_summary(scores: pl.DataFrame) -> str:
    """A Markdown table of means, with 95% intervals over seeds for the differences."""
    by_seed = scores.group_by("method", "seed", maintain_order=True).mean()
    methods = {name: rows for (name,), rows in by_seed.partition_by("method", as_dict=True).items()}
    references = [name for name in ("everything", "omega") if name in methods]
    header = ["method", "accuracy, %", *(f"less {name}" for name in references), "effective share", "MMD"]
    lines = [header]
    for name, rows in methods.items():
        accuracy = 100 * rows["accuracy"].to_numpy()
        differences = [
            compute_confidence_interval(accuracy - 100 * methods[other]["accuracy"].to_numpy())
            for other in references
        ]
        means = [rows[column].mean() for column in ("effective_share", "mmd")]
        lines.append(
            [name, f"{accuracy.mean():.2f}"]
            + [
                f"{difference:+.2f}" + (f" ± {error:.2f}" if error > 0 else "")
                for difference, error in differences
            ]
            + ["" if mean is None else format(mean, ".3f") for mean in means]
        )
    return format_markdown_table(lines)


def _build_stream_factory(settings: StreamSettings, cache: Path) -> tuple[Callable[..., Stream], Learner]:
    size = {name: value for name in ("steps", "rows") if (value := getattr(settings, name))}
    if settings.scenario == "gaussians":
        # The classes of one time are separable, so the coefficient must be free to grow.
        return partial(streams.build_gaussian_stream, **size), LinearHead(2, penalty=1e-3, fine_tune_rate=0.1)

    train, test = load_images(settings.data, download_to=cache, resolution=settings.resolution)
    if settings.scenario == "recorded" and train.times is None:
        raise ValueError(
            f"{settings.data} has no times; `build_recorded_stream` needs labeled_images/<time>/<class>/"
        )
    weights = Path(settings.weights) if settings.weights else None
    backbone = Backbone(weights, resolution=settings.resolution, cache=cache)
    classes = int(train.labels.max()) + 1
    learner: Learner = LinearHead(classes)
    if settings.train == "last-block":
        learner = LastBlock(classes, backbone.copy_last_block, epochs=settings.epochs)

    def embed_images(images: Images) -> Examples:
        maps = backbone.compute_feature_maps(images.pixels) if settings.train == "last-block" else None
        return Examples(backbone.compute_features(images.pixels), images.labels, images.pixels, maps)

    if settings.scenario == "recorded" and train.times is not None and test.times is not None:
        stream = streams.build_recorded_stream(
            embed_images(train), train.times, embed_images(test), test.times
        )
        return lambda seed: stream, learner
    steps_per_pair = settings.steps_per_pair if settings.scenario == "label-shift" else 0
    return partial(
        streams.build_label_shift_stream,
        embed_images(train),
        embed_images(test),
        steps_per_pair=steps_per_pair,
        **size,
    ), learner


def _score_methods(
    stream: Stream, origin: int, learner: Learner, settings: StreamSettings, seed: int
) -> Iterator[dict[str, Any]]:
    examples, times = stream.get_examples_until(origin)
    test, test_weights = stream.get_test_set(origin + 1)
    present, present_weights = stream.get_test_set(origin)
    by_method = {
        method: compute_row_weights(method, stream, origin, settings, seed) for method in settings.methods
    }
    distances = compute_mmd(
        examples.features, torch.stack([*by_method.values()]), present.features, present_weights
    )
    for (method, weights), distance in zip(by_method.items(), distances, strict=True):
        generator = torch.Generator().manual_seed(seed)
        used = weights > 1e-6 * weights.mean()
        model = learner.fit(examples[used], weights[used] / weights[used].mean(), generator)
        row = {"method": method, "seed": seed, "time": origin + 1}
        if method == "fine-tune":
            model = learner.fine_tune(model, examples[times == origin], generator)
        else:
            row |= {
                "effective_share": effective_rows(weights.log().numpy()) / len(weights),
                "mmd": float(distance),
            }
        yield row | {
            "accuracy": float(
                test_weights[learner.predict(model, test) == test.labels].sum() / test_weights.sum()
            )
        }
