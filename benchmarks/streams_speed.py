"""The CPU time of `time_weights` and `omegabuffer weigh`, and the command's peak memory.

    python benchmarks/streams_speed.py

The peer is the usual recipe: scikit-learn's gradient boosting tells the newest rows from the others, and its
odds are the weights.
"""

import datetime
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier

from omegabuffer import time_weights

DAYS = 730


def make_drifting_rows(row_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """18 inputs, a day and a label. The inputs, the labels and their relation all drift."""
    rng = np.random.default_rng(0)
    day = rng.integers(DAYS, size=row_count)
    season = np.sin(2 * np.pi * day / 365)
    x = rng.normal(size=(row_count, 18))
    x[:, 1] += season
    return x, day, season * x[:, 0] + x[:, 1] + rng.normal(size=row_count) > 0


def compute_boosted_odds(x: np.ndarray, day: np.ndarray, y: np.ndarray) -> np.ndarray:
    features = np.column_stack([x, y])
    classifier = HistGradientBoostingClassifier(random_state=0).fit(features, day >= DAYS - 30)
    return np.exp(classifier.decision_function(features))


def write_table(path: Path, row_count: int) -> None:
    x, day, y = make_drifting_rows(row_count)
    pl.DataFrame(x[:, :16]).with_columns(
        date=pl.lit(datetime.date(2023, 1, 1)) + pl.duration(days=pl.Series(day)),
        region=pl.Series(np.array(["north", "south", "east", "west"])[(4 * x[:, 16]).astype(int) % 4]),
        incomplete=pl.Series(np.where(x[:, 17] > 1, np.nan, x[:, 17]), nan_to_null=True),
        label=pl.Series(y),
    ).write_csv(path)


def time_command(row_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        table = Path(directory) / "table.csv"
        write_table(table, row_count)
        command = [Path(sys.executable).with_name("omegabuffer"), "weigh", table, "--time", "date"]
        subprocess.run([*command, "--target", "label", "--out", Path(directory) / "out.csv"], check=True)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(
            f"weigh, {row_count:,} rows of 20 columns ({table.stat().st_size / 1e6:.0f} MB of CSV): "
            f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
        )


def main() -> None:
    time_command(1_000_000)
    time_weights(*make_drifting_rows(1000))  # Loads torch's optimisers.
    for row_count in (1000, 30_000, 1_000_000):
        x, day, y = make_drifting_rows(row_count)
        for weigh in (time_weights, compute_boosted_odds):
            start = time.process_time()
            weigh(x, day, y)
            print(f"{weigh.__name__}, {row_count:,} rows: {time.process_time() - start:.2f} s")


if __name__ == "__main__":
    main()
