"""Measures the wall-clock time of start-up and of the table commands, as the median of three runs.

python benchmarks/command_speed.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

COLUMN_COUNT = 18


def time_command(label: str, *command: str | Path) -> None:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds.append(time.perf_counter() - start)
    print(f"{label:28}{statistics.median(seconds):6.2f} s", flush=True)


def write_table(path: Path, row_count: int) -> None:
    """Writes a regression data set whose coefficients change sign three times."""
    rng = np.random.default_rng(0)
    x, day = rng.normal(size=(row_count, COLUMN_COUNT)), np.arange(row_count) * 100 // row_count
    y = x @ rng.normal(size=COLUMN_COUNT) * (-1) ** (day // 25) + rng.normal(size=row_count)
    pl.DataFrame(x).with_columns(day=day, y=y).write_csv(path, float_precision=4)


def main(directory: Path) -> None:
    executable = Path(sys.executable).with_name("omegabuffer")
    time_command("--help", executable, "--help")
    time_command(
        "import our buffer", sys.executable, "-c", "from omegabuffer import TimeWeightedReplayBuffer"
    )
    time_command("import TorchRL's", sys.executable, "-c", "from torchrl.data import TensorDictReplayBuffer")
    table_path, output_path = directory / "table.csv", directory / "out.csv"
    for row_count in (10_000, 100_000):
        write_table(table_path, row_count)
        common_arguments = (table_path, "--target", "y", "--out", output_path)
        time_command(f"weigh, {row_count:,} rows", executable, "weigh", *common_arguments, "--time", "day")
        time_command(f"changes, {row_count:,} rows", executable, "changes", *common_arguments)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
