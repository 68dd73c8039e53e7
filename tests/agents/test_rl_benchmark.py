"""The command line of benchmarks/rl.py, run as a subprocess."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "rl.py"
STEPS = np.arange(1, 101)


def run_benchmark(options, out):
    command = [sys.executable, SCRIPT, *options.split(), "--out", out]
    return subprocess.run(command, capture_output=True, text=True, cwd=out)


def write_run(out, task, method, seed, returns, **settings):
    directory = out / task / method / str(seed)
    directory.mkdir(parents=True)
    settings |= {"env": task, "replay": method, "seed": seed, "size": "small", "steps": len(returns)}
    (directory / "settings.json").write_text(json.dumps(settings))
    rows = "".join(f"{step},{value}\n" for step, value in enumerate(returns, start=1))
    (directory / "episodes.csv").write_text(f"step,return\n{rows}")


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """The report on synthetic runs, as task → method → cells."""
    out = tmp_path_factory.mktemp("runs")
    scores = {"oracle-0.1": -2, "oracle-0.4": -3, "omega": -3, "window-50": -6, "uniform": -10}
    for seed in range(3):
        for method, score in scores.items():
            write_run(out, "constant", method, seed, [score + seed - 1])
        write_run(out, "faster", "uniform", seed, STEPS + seed)
        write_run(out, "faster", "omega", seed + 1, 2 * (STEPS + seed + 1))
        write_run(out, "faster", "paper", seed, STEPS / 2)
    for method, slope in (("uniform", 1), ("omega", 2)):
        write_run(out, "fault", method, 0, np.where(STEPS <= 50, 100, slope * (STEPS - 50)), fault_step=50)
    result = run_benchmark("--report-only", out)
    assert result.returncode == 0, result.stderr
    tables = {}
    for section in (out / "results.md").read_text(encoding="utf-8").split("### ")[1:]:
        task, *lines = filter(None, section.splitlines())
        rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
        tables[task] = {method: cells for method, *cells in rows}
    return tables


def test_lost_return_is_relative_to_best_oracle_and_best_baseline(tables):
    assert "against window-50's" in tables["constant"]["method"]
    assert tables["constant"]["omega"] == ["-3.00", "± 2.48", "3", "1.00", "0.25", "+7.00 ± 0.00", "100%"]


def test_methods_are_compared_with_uniform_by_seed_and_by_steps(tables):
    assert tables["faster"]["omega"][-2:] == ["+77.00 ± 6.35", "60%"]
    assert tables["faster"]["paper"][-1] == "never"


def test_time_to_threshold_ignores_returns_before_fault(tables):
    assert tables["fault"]["omega"][-1] == "80%"


def test_published_suites_run_and_scale_with_steps(tmp_path):
    tasks = "mbcd-scaled odrl-scaled-hopper-gravity-2"
    result = run_benchmark(f"--tasks {tasks} --methods oracle-0.01 --seeds 0 --steps 120 --jobs 1", tmp_path)
    assert result.returncode == 0, result.stderr
    mbcd, odrl = (
        json.loads((tmp_path / x / "oracle-0.01/0/settings.json").read_text()) for x in tasks.split()
    )
    assert mbcd["fault_schedule"].startswith("0 target_speed=1.5; 10 target_speed=1.5 gains=0:-1,1:-1; 20 ")
    assert (odrl["fault_step"], odrl["fault_gravity"]) == (60, 2)


def test_runs_are_ordered_by_seed_and_finished_runs_are_skipped(tmp_path):
    options = "--tasks rotate --methods uniform window-50 --seeds 0-1 --steps 300 --jobs 1"
    first = run_benchmark(options, tmp_path)
    assert [line.split(":")[0][-1] for line in first.stdout.splitlines()[:4]] == list("0011")
    assert (tmp_path / "curves.png").exists()
    second = run_benchmark(options, tmp_path)
    assert second.stdout.startswith((tmp_path / "results.md").read_text(encoding="utf-8"))
    assert "size was small" in run_benchmark(f"{options} --size paper", tmp_path).stderr
