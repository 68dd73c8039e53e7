import json
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torchvision.models import resnet18

from omegabuffer.cli import main
from omegabuffer.supervised.benchmark import datasets, streams
from omegabuffer.supervised.benchmark.backbone import Backbone
from omegabuffer.supervised.benchmark.learners import LastBlock, fit_logistic_regression
from omegabuffer.supervised.benchmark.methods import compute_mmd, compute_row_weights
from omegabuffer.supervised.benchmark.runner import run_benchmark
from omegabuffer.supervised.benchmark.settings import METHODS, StreamSettings
from omegabuffer.supervised.benchmark.streams import Examples


def make_coloured_images(labels, side=8):
    """Class 0 is red, 1 is green and 2 is blue."""
    noise = np.random.default_rng(0).integers(50, size=(len(labels), side, side, 3))
    return (noise + 200 * np.eye(3)[labels][:, None, None]).astype(np.uint8)


def save_images(directory, count):
    for label, name in enumerate(["a", "b"]):
        (directory / name).mkdir(parents=True)
        for number, pixels in enumerate(make_coloured_images([label] * count)):
            Image.fromarray(pixels).save(directory / name / f"{number}.PNG")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    labels = np.arange(48) % 3
    np.savez(directory / "images.npz", images=make_coloured_images(labels), labels=labels + 5)
    torch.manual_seed(0)
    torch.save(resnet18().state_dict(), directory / "resnet.pth")
    return directory


def test_class_priors_match_paper_listing():
    priors = streams.compute_class_priors(61, 10, 6)
    torch.testing.assert_close(priors[:6, 0], torch.tensor([0.55, 0.45, 0.35, 0.25, 0.15, 0.05]))
    torch.testing.assert_close(priors[:6, 1], priors[:6, 0].flip(0))
    torch.testing.assert_close(priors[:6, 2:], torch.full((6, 8), 0.05))
    torch.testing.assert_close(priors[60], priors[0])


def test_gaussian_mean_reverses_every_50_steps():
    assert streams.compute_gaussian_means(160)[[0, 1, 50, 51, 100, 159]].tolist() == pytest.approx(
        [0.5, 0.6, 5.5, 5.4, 0.5, 4.6]
    )
    stream = streams.build_gaussian_stream(steps=5, rows=50)
    for examples in (stream.examples[stream.times == 4], stream.get_test_set(4)[0]):
        assert torch.equal(examples.labels.bool(), examples.features[:, 0] > 0.9)


def test_label_shift_samples_without_replacement_and_weights_test_set():
    pool = Examples(torch.arange(5000.0)[:, None], torch.arange(5000) % 10)
    stream = streams.build_label_shift_stream(pool, pool, steps_per_pair=6, steps=4)
    assert len(stream.examples.features.unique()) == 800
    test, test_weights = stream.get_test_set(2)
    torch.testing.assert_close(test.labels.bincount(test_weights), stream.class_priors[2], atol=1e-4, rtol=0)
    for method in ("omega-oracle", "propensity"):
        weights = compute_row_weights(method, stream, 3, StreamSettings())
        assert weights[stream.examples.labels == 1].mean() > 1.5 * weights[stream.examples.labels == 0].mean()


def test_logistic_regression_matches_scikit_learn():
    torch.manual_seed(0)
    x, weights = torch.randn(300, 3), torch.rand(300)
    y = (x + torch.randn(300, 3)).argmax(1)
    actual = (
        fit_logistic_regression(5 * x + 2, y, weights, classes=3, penalty=0)(5 * x + 2).softmax(1).detach()
    )
    expected = LogisticRegression(alpha=1e-9, tol=1e-8).fit(x, y, sample_weight=weights).predict_proba(x)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_mmd_matches_closed_form_and_vanishes_under_exact_ratio():
    torch.manual_seed(0)
    past, present = torch.randn(20_000, 1), torch.randn(20_000, 1) + 1
    unweighted, weighted = compute_mmd(
        past, torch.stack([torch.ones(20_000), past[:, 0].exp()]), present, torch.ones(20_000)
    )
    variance = 2 + 2 * 0.6745**2
    assert unweighted == pytest.approx(
        math.sqrt(2 * math.sqrt(1 - 2 / variance) * (1 - math.exp(-0.5 / variance))), rel=0.1
    )
    assert weighted < 0.03


def test_omega_matches_recent_on_gaussians():
    methods = ("everything", "recent", "omega")
    scores = run_benchmark(
        StreamSettings("gaussians", steps=30, test_times=2, methods=methods, seeds=tuple(range(5)))
    )
    everything, recent, omega = (scores.filter(method=method).mean() for method in methods)
    assert omega["accuracy"][0] > recent["accuracy"][0] - 0.015 > everything["accuracy"][0] + 0.1
    assert omega["mmd"][0] < everything["mmd"][0] / 4


def test_npz_files_and_image_directories_load(files, tmp_path):
    train, test = datasets.load_images(files / "images.npz", download_to=tmp_path)
    assert (len(train.labels), len(test.labels)) == (36, 12)
    assert torch.equal(train.pixels.float().mean((2, 3)).argmax(1), train.labels)
    save_images(tmp_path / "train", 3)
    save_images(tmp_path / "test", 1)
    train, test = datasets.load_images(tmp_path, download_to=tmp_path, resolution=4)
    assert train.pixels.shape == (6, 3, 4, 4)
    assert test.pixels.float().mean((2, 3)).argmax(1).tolist() == test.labels.tolist() == [0, 1]


def test_shared_cifar_copy_loads(shared, tmp_path):
    train, test = datasets.load_images(shared / "data", download_to=tmp_path)
    assert train.pixels.shape == (30_000, 3, 32, 32)
    assert test.labels.bincount().tolist() == [1000] * 10


def test_invalid_image_source_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match=r"neither \.npz files nor"):
        datasets.load_images(tmp_path, download_to=tmp_path)
    np.savez(tmp_path / "other.npz", x=np.zeros(3))
    with pytest.raises(ValueError, match="`images` and `labels`"):
        datasets.load_images(tmp_path, download_to=tmp_path)


def test_clear_layout_separates_train_and_test_images(tmp_path):
    save_images(tmp_path / "test/labeled_images/1", 1)
    with pytest.raises(ValueError, match="no directory whose name starts with train"):
        datasets.load_images(tmp_path, download_to=tmp_path)
    save_images(tmp_path / "train_image_only/labeled_images/1", 3)
    train, test = datasets.load_images(tmp_path, download_to=tmp_path)
    assert (len(train.labels), len(test.labels)) == (6, 2)


def test_recorded_stream_reads_clear_layout(files, tmp_path):
    for part in ("train", "test"):
        for time in (1, 2, 10):
            save_images(tmp_path / part / "labeled_images" / str(time), 2)
    assert datasets.load_images(tmp_path, download_to=tmp_path)[0].times.unique().tolist() == [1, 2, 10]
    settings = StreamSettings("recorded", str(tmp_path), str(files / "resnet.pth"), 32, methods=("omega",))
    assert run_benchmark(settings, cache=tmp_path).select("time", "accuracy").rows() == [(2, 1.0)]


def test_last_block_training_updates_a_copy_and_applies_weights(files):
    torch.manual_seed(0)
    backbone = Backbone(files / "resnet.pth", resolution=32)
    pixels = torch.from_numpy(make_coloured_images([0, 1, 0, 1])).permute(0, 3, 1, 2)
    features = backbone.compute_features(pixels)
    examples = Examples(
        features, torch.tensor([0, 1, 1, 0]), feature_maps=backbone.compute_feature_maps(pixels)
    )
    learner = LastBlock(2, backbone.copy_last_block, epochs=10)
    model = learner.fit(examples, torch.tensor([0.0, 0, 2, 2]), torch.Generator().manual_seed(0))
    assert learner.predict(model, examples).tolist() == [1, 0, 1, 0]
    assert not torch.equal(next(model.parameters()), next(backbone.copy_last_block().parameters()))
    assert torch.equal(backbone.compute_features(pixels), features)


def test_command_scores_every_method_and_resumes(files, tmp_path, capsys):
    command = ["stream", "label-shift", "--data", files / "images.npz", "--weights", files / "resnet.pth"]
    command += ["--cache", tmp_path, "--out", tmp_path / "run", "--resolution", 32, "--paper-updates", 1]
    command = [*map(str, command), "--steps", "4", "--rows", "30", "--test-times", "2"]
    assert main(command) == 0
    assert "less everything" in capsys.readouterr().out
    assert json.loads((tmp_path / "run/settings.json").read_text())["version"] == 1
    scores = pl.read_csv(tmp_path / "run/scores.csv")
    assert scores.select("method", "time").rows() == [(method, time) for time in (2, 3) for method in METHODS]
    assert scores["accuracy"].min() > 0.9

    scores.head(len(METHODS)).write_csv(tmp_path / "run/scores.csv")
    assert main(command) == 0
    assert pl.read_csv(tmp_path / "run/scores.csv").equals(scores)
    assert main([*command, "--seeds", "1"]) == 1
    assert "other settings" in capsys.readouterr().err


def test_cifar_example_runs(files, tmp_path, monkeypatch, capsys):
    options = [
        "--data",
        files / "images.npz",
        "--weights",
        files / "resnet.pth",
        "--cache",
        tmp_path,
        "--steps",
        10,
    ]
    monkeypatch.setattr(sys, "argv", ["example", *map(str, options)])
    runpy.run_path(Path(__file__).parents[3] / "examples/cifar10_label_shift.py", run_name="__main__")
    assert "time 10, omega: 100.0% correct" in capsys.readouterr().out
