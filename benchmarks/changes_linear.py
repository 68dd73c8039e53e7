"""The linear columns of the table of Li et al. (2021), plus `AdaptiveRegression` ("untuned").

    python benchmarks/changes_linear.py DATA [--sets elec2 nba sensor malware] [--methods ...]

DATA contains elec2.csv.gz, nba_player.csv.gz, gas_drift.csv.gz and malware_risk.csv.gz. Scores are × 100:
the mean over time of the running mean absolute error (MCAE), or for NBA the mean log density of a track.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, logit

from omegabuffer.changes import AdaptiveRegression, BayesianRegression, Method

Regression = AdaptiveRegression | BayesianRegression


@dataclass
class Stream:
    """Rows in time order. `y` is the regression target, and `compute_score` evaluates predictions of it."""

    x: np.ndarray
    y: np.ndarray
    compute_score: Callable[[np.ndarray], float]


@dataclass
class Settings:
    """The paper's tuned settings. `beams` maps K to (β, p). "vbs1-evidence" ignores `count_twice`."""

    noise: float
    beams: dict[int, tuple[float, float]]
    forgetting: float
    hazard: float
    to_prior: bool = False
    count_twice: bool = False

    def build_methods(self) -> dict[str, Method]:
        beams = {
            f"vbs{k}": Method.beam_search(beta=beta, p=p, width=k, to_prior=self.to_prior)
            for k, (beta, p) in self.beams.items()
        }
        return beams | {
            "vbs1-evidence": beams["vbs1"],
            "bocd6": Method.bocd(hazard=self.hazard, width=6),
            "forgetting": Method.forgetting(beta=self.forgetting),
            "vcl": Method.vcl(),
            "independent": Method.independent(),
        }


SETTINGS = {
    "elec2": Settings(0.01, dict.fromkeys((1, 3, 6), (1 / 1.2, 0.5)), 0.98, 0.9, count_twice=True),
    "nba": Settings(0.1, {1: (0.5, 0.513), 3: (0.6, 0.507), 6: (0.7, 0.505)}, 0.9, 0.99),
    "sensor": Settings(1.0, dict.fromkeys((1, 3, 6), (0.7, 0.507)), 0.9, 0.2, to_prior=True),
    "malware": Settings(
        40.0, {1: (1 / 1.2, 0.5), 3: (1 / 1.07, 0.5), 6: (1 / 1.05, 0.5)}, 0.999, 0.3, count_twice=True
    ),
}


def compute_mcae(predictions: np.ndarray, targets: np.ndarray) -> float:
    errors = np.abs(predictions - targets)[1:]
    return 100 * float(np.mean(errors.cumsum() / np.arange(1, len(errors) + 1)))


def make_logit_stream(x: np.ndarray, fractions: np.ndarray, min_logit: float, max_logit: float) -> Stream:
    y = np.nan_to_num(logit(fractions), neginf=min_logit, posinf=max_logit)
    return Stream(
        np.column_stack([x, np.ones(len(x))]),
        y,
        lambda predictions: compute_mcae(expit(predictions), fractions),
    )


def load_elec2(directory: Path, rows: slice = slice(4049, None)) -> Stream:
    table = pl.read_csv(directory / "elec2.csv.gz", infer_schema_length=None)
    price = table["nswprice"].to_numpy()
    fractions = np.r_[np.zeros(48), (sliding_window_view(price[:-1], 48) < price[48:, None]).mean(1)]
    return make_logit_stream(table.drop("class").to_dummies("day").to_numpy()[rows], fractions[rows], -4, 4)


def load_malware(directory: Path) -> Stream:
    table = pl.read_csv(directory / "malware_risk.csv.gz").filter(pl.col("month") != "2010-11")
    return make_logit_stream(table.drop("month", "risk").to_numpy(), table["risk"].to_numpy(), -5, 4)


def load_sensor(directory: Path) -> Stream:
    table = pl.read_csv(directory / "gas_drift.csv.gz").filter(pl.col("gas") == 2)
    values, is_first_batch = table.drop("batch", "gas").to_numpy(), (table["batch"] == 1).to_numpy()
    values = (values[~is_first_batch] - values[is_first_batch].mean(0)) / values[is_first_batch].std(0)
    y = values[:, 0]
    return Stream(
        np.column_stack([values[:, 1:], np.ones(len(y))]), y, lambda predictions: compute_mcae(predictions, y)
    )


def load_nba_tracks(directory: Path, split: str = "test") -> list[np.ndarray]:
    table = pl.read_csv(directory / "nba_player.csv.gz").filter(pl.col("split") == split)
    return [track.select("x", "y").to_numpy() for track in table.partition_by("track")]


def score_track(model: Regression, track: np.ndarray) -> float:
    model.update(track[0], track[1])
    densities = []
    for position, next_position in pairwise(track[1:]):
        densities.append(model.log_density(position, next_position))
        model.update(position, next_position)
    return 100 * float(np.mean(densities))


def score_constant_velocity(track: np.ndarray, noise: float) -> float:
    squared_errors = np.square(np.diff(track, 2, axis=0)).sum(1)
    return 100 * float(np.mean(-np.log(2 * np.pi * noise) - squared_errors / (2 * noise)))


def build_model(name: str, settings: Settings, input_count: int, target_count: int) -> Regression:
    if name == "untuned":
        return AdaptiveRegression(input_count, target_count)
    method = settings.build_methods()[name]
    count_twice = settings.count_twice and name in ("vbs1", "vbs3", "vbs6")
    return BayesianRegression(
        input_count, target_count, method=method, noise=settings.noise, count_twice=count_twice
    )


def evaluate_method(name: str, data: Stream | list[np.ndarray], settings: Settings) -> float:
    if isinstance(data, Stream):
        if name == "trivial":
            return data.compute_score(np.roll(data.y, 1))
        return data.compute_score(build_model(name, settings, data.x.shape[1], 1).run(data.x, data.y)[0])
    if name == "trivial":
        return float(np.mean([score_constant_velocity(track, settings.noise) for track in data]))
    return float(np.mean([score_track(build_model(name, settings, 2, 2), track) for track in data]))


def main() -> None:
    loaders: dict[str, Callable] = {
        "elec2": load_elec2,
        "nba": load_nba_tracks,
        "sensor": load_sensor,
        "malware": load_malware,
    }
    method_names = ["untuned", *SETTINGS["elec2"].build_methods(), "trivial"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=loaders, default=["elec2", "nba", "sensor"])
    parser.add_argument("--methods", nargs="+", choices=method_names, default=method_names)
    arguments = parser.parse_args()
    for dataset in arguments.sets:
        data = loaders[dataset](arguments.data)
        for name in arguments.methods:
            start = time.process_time()
            score = evaluate_method(name, data, SETTINGS[dataset])
            print(
                f"{dataset:8} {name:12} {score:8.3f}  ({time.process_time() - start:.1f} CPU s)", flush=True
            )


if __name__ == "__main__":
    main()
