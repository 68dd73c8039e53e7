import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK_SCRIPT = Path(__file__).parents[2] / "benchmarks" / "changes_linear.py"


@pytest.mark.parametrize(
    ("dataset", "expected_scores"),
    [
        ("elec2", {"vbs1": 7.27, "vcl": 16.59, "independent": 12.48}),
        ("nba", {"vbs1": 29.25, "vbs3": 29.22, "vbs6": 29.49, "vcl": 3.48, "bocd6": 22.96}),
    ],
)
def test_benchmark_reproduces_published_scores(shared, dataset, expected_scores):
    arguments = [shared / "data", "--sets", dataset, "--methods", *expected_scores]
    stdout = subprocess.check_output([sys.executable, BENCHMARK_SCRIPT, *arguments], text=True)
    scores = {method: float(score) for _, method, score, *_ in map(str.split, stdout.splitlines())}
    assert scores == pytest.approx(expected_scores, abs=0.05)
