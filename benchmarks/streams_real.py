"""The default `time_weights` against no weights, and against a tuned window or decay, on eight real tables.

    python benchmarks/streams_real.py DATA_DIRECTORY

The directory holds occupancy, beijing_pm25, chicago_transit, store_sales, elec2, weather, gas_drift and
malware_risk, each as .csv.gz. At each origin a linear model and boosting are trained on all earlier rows, and
tested on the next block. The tuned baseline is whichever weighting did best on the block before.
"""

import argparse
import itertools
import json
import warnings
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.exceptions import ConvergenceWarning

from omegabuffer import time_weights
from omegabuffer.files import write_text
from omegabuffer.runs.statistics import compute_confidence_interval, format_markdown_table
from omegabuffer.supervised.backtesting import compute_test_error
from omegabuffer.supervised.columns import is_label, to_float_array
from omegabuffer.supervised.columns.frames import read_inputs
from omegabuffer.supervised.table_backtest import build_reference_models

LENGTHS = (0.3, 1, 3, 10, 30)  # of windows and half-lives, in blocks
HARM_RATIO = 1.1
BINS = 32


class RealTable(NamedTuple):
    """Rows in order of time. Each origin is (start of the block before, origin, end of the tested block)."""

    x: pl.DataFrame
    t: pl.Series
    y: pl.Series
    origins: list[tuple[float, float, float]]


def read_table(directory: Path, name: str) -> pl.DataFrame:
    return pl.read_csv(directory / f"{name}.csv.gz", infer_schema_length=None)


def build_calendar_origins(block: str, first: str, last: str) -> list[tuple[float, float, float]]:
    """Consecutive calendar blocks. The first only tunes the baseline."""
    edges = to_float_array(pl.datetime_range(*map(datetime.fromisoformat, (first, last)), block, eager=True))
    return list(zip(edges, edges[1:], edges[2:], strict=False))


def build_numeric_origins(length: int, blocks: range) -> list[tuple[float, float, float]]:
    return [(length * (block - 1), length * block, length * (block + 1)) for block in blocks]


def load_occupancy(directory: Path) -> RealTable:
    table = read_table(directory, "occupancy")
    days = build_calendar_origins("1d", "2015-02-04", "2015-02-19")
    return RealTable(
        table.drop("date", "Occupancy"), table["date"].str.to_datetime(), table["Occupancy"], days
    )


def load_pm25(directory: Path) -> RealTable:
    table = read_table(directory, "beijing_pm25").drop_nulls()
    t = table.select(pl.datetime("year", "month", "day", "hour")).to_series()
    x = table.drop("year", "day", "pm2.5").cast({"month": pl.String})
    return RealTable(x, t, table["pm2.5"], build_calendar_origins("1mo", "2013-12-01", "2015-01-01"))


def load_transit(directory: Path) -> RealTable:
    table = read_table(directory, "chicago_transit").unique(maintain_order=True)
    table = table.with_columns(pl.col("service_date").str.to_date("%m/%d/%Y")).sort("service_date")
    t = table["service_date"]
    x = table.select("day_type", month=t.dt.strftime("%b"), weekday=t.dt.strftime("%a"))
    return RealTable(x, t, table["total_rides"], build_calendar_origins("3mo", "2018-10-01", "2023-01-01"))


def load_stores(directory: Path) -> RealTable:
    table = (
        read_table(directory, "store_sales")
        .with_columns(pl.col("Date").str.to_date("%d-%m-%Y"))
        .sort("Date", "Store")
    )
    x = table.drop("Date", "Weekly_Sales", "Quarter").cast({"Store": pl.String})
    return RealTable(
        x, table["Date"], table["Weekly_Sales"], build_calendar_origins("1mo", "2011-10-01", "2012-11-01")
    )


def load_elec2(directory: Path) -> RealTable:
    table = read_table(directory, "elec2")
    t = pl.Series(np.arange(len(table)))
    return RealTable(
        table.drop("date", "class"),
        t,
        table["class"] == "UP",
        build_numeric_origins(7 * 48, range(39, 134, 9)),
    )


def load_weather(directory: Path) -> RealTable:
    table = read_table(directory, "weather")
    t = pl.Series(np.arange(len(table)))
    return RealTable(table.drop("target"), t, table["target"], build_numeric_origins(91, range(57, 198, 13)))


def load_gas(directory: Path) -> RealTable:
    table = read_table(directory, "gas_drift")
    steady_state = [f"f{8 * sensor + feature}" for sensor in range(16) for feature in (1, 2)]
    x = table.select(pl.col(steady_state).arcsinh())
    return RealTable(x, table["batch"].rank("dense") - 1, table["gas"], build_numeric_origins(1, range(2, 8)))


def load_malware(directory: Path) -> RealTable:
    table = pl.read_csv(
        directory / "malware_risk.csv.gz", schema_overrides={"risk": pl.Float64}
    ).gather_every(7)
    counts = table.drop("month", "risk")
    top_columns = np.argsort(counts.select((pl.all() > 0).sum()).row(0), kind="stable")[-48:]
    x = counts[:, top_columns].select(pl.all().log1p())
    return RealTable(
        x, table["month"].rank("dense") - 1, table["risk"] > 0.5, build_numeric_origins(1, range(13, 45, 3))
    )


TABLES: dict[str, Callable[[Path], RealTable]] = {
    load.__name__.removeprefix("load_"): load
    for load in (
        load_occupancy,
        load_pm25,
        load_transit,
        load_stores,
        load_elec2,
        load_weather,
        load_gas,
        load_malware,
    )
}


class Scorer:
    """The errors of both models on one table, memoised in `cache`."""

    def __init__(self, table: RealTable, cache: dict[str, list[float]]) -> None:
        self.table, self.cache, self.times = table, cache, to_float_array(table.t)
        self.models = build_reference_models(is_classification=is_label(table.y))
        x = read_inputs(table.x, self.times)[:]
        # Binning beforehand avoids weighted quantiles in every boosting fit.
        edges = np.quantile(x, np.arange(1, BINS) / BINS, axis=0).T
        binned = [
            edge.searchsorted(column) if len(np.unique(column)) > BINS else column
            for edge, column in zip(edges, x.T, strict=True)
        ]
        self.inputs = {"linear": x, "boosting": np.column_stack(binned)}
        self.origins = [
            block
            for block in table.origins
            if all(map(len, self.split_rows(*block[1:]) + self.split_rows(*block[:2])))
        ]

    def split_rows(self, origin: float, end: float) -> tuple[np.ndarray, np.ndarray]:
        return np.flatnonzero(self.times < origin), np.flatnonzero(
            (self.times >= origin) & (self.times < end)
        )

    def compute_errors(self, method: str, origin: float, end: float) -> list[float]:
        key = f"{method} {origin}"
        if key not in self.cache:
            train, test = self.split_rows(origin, end)
            weights = self.compute_weights(method, train, end - origin)
            if method != "none 0" and not np.ptp(weights):
                return self.cache.setdefault(key, self.compute_errors("none 0", origin, end))
            y = self.table.y.to_numpy()
            self.cache[key] = [
                compute_test_error(model, self.inputs[name], y, train, test, weights)
                for name, model in self.models.items()
            ]
        return self.cache[key]

    def compute_weights(self, method: str, train: np.ndarray, block: float) -> np.ndarray:
        kind, number = method.split()
        age = (self.times[train].max() - self.times[train]) / block
        if kind == "omega":
            return time_weights(
                self.table.x[train], self.table.t[train], self.table.y[train], seed=int(number)
            )
        if kind == "window":
            return 1.0 * (age < float(number))
        return 0.5 ** (age / float(number)) if kind == "half-life" else np.ones(len(train))


def build_result_rows(name: str, scorer: Scorer, seeds: list[int]) -> list[list[str]]:
    baselines = [
        "none 0",
        *(f"{kind} {n}" for kind, n in itertools.product(("window", "half-life"), LENGTHS)),
    ]
    # Each array is [methods, origins, models].
    before = np.array(
        [[scorer.compute_errors(method, *block[:2]) for block in scorer.origins] for method in baselines]
    )
    after, omega = (
        np.array(
            [[scorer.compute_errors(method, *block[1:]) for block in scorer.origins] for method in methods]
        )
        for methods in (baselines, [f"omega {seed}" for seed in seeds])
    )
    unweighted_errors, tuned = after[0], np.take_along_axis(after, before.argmin(0)[None], 0)

    def compute_gain(errors: np.ndarray) -> np.ndarray:
        return 100 * (1 - errors.mean(1) / unweighted_errors.mean(0))

    def format_worst_ratio(errors: np.ndarray, model: int) -> str:
        method_errors, unweighted = errors[..., model], unweighted_errors[:, model]
        worst = np.divide(
            method_errors, unweighted, out=np.where(method_errors > 0, np.inf, 1.0), where=unweighted > 0
        ).max()
        return f"{worst:.2f} ({(method_errors > HARM_RATIO * unweighted).sum() / len(method_errors):.3g})"

    means, half_widths = compute_confidence_interval(compute_gain(omega))
    return [
        [
            *(
                name,
                model,
                str(len(unweighted_errors)),
                f"{unweighted_errors[:, index].mean():,.{0 if unweighted_errors.max() > 1e3 else 3}f}",
            ),
            *(
                f"{means[index]:.1f} ± {half_widths[index]:.1f}",
                f"{compute_gain(tuned)[0, index]:.1f}",
                format_worst_ratio(omega, index),
                format_worst_ratio(tuned, index),
            ),
        ]
        for index, model in enumerate(scorer.models)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--shift", type=int, default=0, help="moves every origin later by this many blocks")
    parser.add_argument("--cache", type=Path, help="a JSON file of finished errors, to resume from")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    cache = json.loads(arguments.cache.read_text()) if arguments.cache and arguments.cache.exists() else {}

    rows = [
        [
            "table",
            "model",
            "origins",
            "unweighted error",
            "ω's gain, %",
            "tuned gain, %",
            "ω's worst",
            "tuned worst",
        ]
    ]
    for name in arguments.tables:
        table = TABLES[name](arguments.data)
        origins = [
            tuple(edge + arguments.shift * (block[2] - block[1]) for edge in block) for block in table.origins
        ]
        scorer = Scorer(table._replace(origins=origins), cache.setdefault(name, {}))
        rows += build_result_rows(name, scorer, arguments.seeds)
        if arguments.cache:
            write_text(arguments.cache, json.dumps(cache))
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
