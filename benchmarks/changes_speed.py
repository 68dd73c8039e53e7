"""CPU time per row of the linear models and of River's, which needs `pip install river`.

    python benchmarks/changes_speed.py DATA

DATA contains elec2.csv.gz. Each model predicts a row and then updates on it. The models are interleaved on
blocks of rows, so that all run under the same system load. Input conversion is not timed.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from changes_linear import SETTINGS, build_model, load_elec2
from river.linear_model import BayesianLinearRegression

from omegabuffer.changes import JumpWatcher

BLOCK_SIZE = 500


def make_row_loop(predict: Callable, update: Callable, rows: list, y: np.ndarray) -> Callable[[slice], None]:
    targets = y.tolist()

    def run_block(block: slice) -> None:
        for row, target in zip(rows[block], targets[block], strict=True):
            predict(row)
            update(row, target)

    return run_block


def compare_speed(title: str, x: np.ndarray, y: np.ndarray, *, untuned: bool = False) -> None:
    settings = SETTINGS["elec2"]
    river = BayesianLinearRegression(beta=1 / settings.noise)
    row_model, block_model, adaptive_model = (
        build_model(name, settings, x.shape[1], 1) for name in ("vbs1-evidence", "vbs1-evidence", "untuned")
    )
    runners: dict[str, Callable] = {
        "River": make_row_loop(
            river.predict_one, river.learn_one, [dict(enumerate(row)) for row in x.tolist()], y
        ),
        "K = 1, run": lambda block: block_model.run(x[block], y[block]),
        "K = 1, predict and update": make_row_loop(row_model.predict, row_model.update, list(x), y),
    }
    if untuned:
        runners["untuned, run"] = lambda block: adaptive_model.run(x[block], y[block])
    seconds = dict.fromkeys(runners, 0.0)
    for start_index in range(0, len(x), BLOCK_SIZE):
        for name, runner in runners.items():
            start_time = time.process_time()
            runner(slice(start_index, start_index + BLOCK_SIZE))
            seconds[name] += time.process_time() - start_time
    for name, elapsed in seconds.items():
        speedup = seconds["River"] / elapsed
        print(f"{title:12} {name:26} {1e6 * elapsed / len(x):7.1f} µs, {speedup:.2f}× River")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--untuned", action="store_true", help="also time AdaptiveRegression and JumpWatcher")
    arguments = parser.parse_args()
    stream = load_elec2(arguments.data)
    compare_speed("Elec2", stream.x, stream.y, untuned=arguments.untuned)
    rng = np.random.default_rng(0)
    for input_count in (100, 400):
        compare_speed(f"{input_count} inputs", rng.normal(size=(1000, input_count)), rng.normal(size=1000))
    if arguments.untuned:
        watcher, vectors = JumpWatcher(), rng.normal(size=(5000, 8))
        start_time = time.process_time()
        for vector in vectors:
            watcher.update(vector)
        print(f"JumpWatcher: {1e6 * (time.process_time() - start_time) / len(vectors):.0f} µs per 8-vector")


if __name__ == "__main__":
    main()
