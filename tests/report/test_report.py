import base64
import json
import re
import subprocess
import sys
from collections import defaultdict
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from omegabuffer import TimeWeightedReplayBuffer
from omegabuffer.agents.demo import demo
from omegabuffer.agents.settings import Settings
from omegabuffer.cli import main
from omegabuffer.report import charts as report_charts
from omegabuffer.report import runs as report_runs
from omegabuffer.report import write_report
from omegabuffer.report.runs import build_run_sections
from omegabuffer.runs.reader import read_run_directory
from omegabuffer.runs.settings import serialize_settings

MARKUP = r'_<b id="x">$\oops$ & 数'


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.texts, self.tags, self.links, self.rows, self.charts = defaultdict(list), set(), [], [], {}
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = " ".join(text for texts in self.texts.values() for text in texts)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.tags.add(tag)
        self.links += [attrs[name] for name in ("src", "href") if name in attrs]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
        elif tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attrs["src"].partition(",")[2]))
            self.charts[attrs["alt"].removeprefix("Chart: ")] = svg

    def handle_data(self, data):
        if data.strip():
            self.texts[self.lasttag].append(data)
            if self.lasttag in ("td", "th"):
                self.rows[-1][-1] = " ".join(data.split())


class FakeLiveSource:
    def __init__(self, period_count=5, changes=()):
        self.times, self.changes = np.arange(float(period_count)), list(changes)

    def diagnostics(self):
        size = {"effective_rows": 25.0, "effective_share": 0.25, "drift_evidence": 1.5}
        weights = {"times": self.times.tolist(), "weight_by_time": [1.0] * len(self.times)}
        return size | weights | {"changes": self.changes}

    def resemblance(self, size=200):
        return self.times, np.eye(len(self.times))


def write_run(directory, score=0.0, *, episodes=4, **settings):
    """Writes a run directory whose first two episodes have return -100, and the rest `score`."""
    directory.mkdir(parents=True)
    saved_settings = serialize_settings(Settings(**{"env": "rotate", "steps": 40} | settings).filled())
    (directory / "settings.json").write_text(json.dumps(saved_settings))
    rows = [f"{index},{10 * index + 10},{score if index > 1 else -100}\n" for index in range(episodes)]
    (directory / "episodes.csv").write_text("episode,step,return\n" + "".join(rows))
    return directory


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_report(tmp_path):
    def run_command(*arguments):
        assert main(["report", *map(str, arguments)]) == 0
        return ParsedPage(tmp_path / "report.html")

    return run_command


@pytest.fixture
def run_failing_report(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        assert main(["report", *map(str, arguments)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run_command


def test_scores_have_t_intervals_and_gains_are_paired_by_seed(tmp_path, run_report):
    for seed in range(3):
        write_run(tmp_path / f"runs/u{seed}", 1 + seed, replay="uniform", seed=seed)
        write_run(
            tmp_path / f"runs/deep/o{2 - seed}", 11 + seed, seed=seed, threads=1 + seed, window=1 + seed
        )
    # t(0.975, 2) / sqrt(3) is 2.484. A run reached by two paths is counted once.
    assert run_report("runs", tmp_path / "runs/u0").rows == [
        ["method", "return", "gain over uniform", "seeds"],
        ["omega", "12.00 ± 2.48", "+10.00 ± 0.00", "3"],
        ["uniform", "2.00 ± 2.48", "", "3"],
    ]


def test_runs_are_grouped_only_when_they_differ_in_seed(tmp_path, run_report):
    write_run(tmp_path / "a", 5, replay="window", window=50)
    write_run(tmp_path / "b", 4, replay="window", window=500, seed=1)
    write_run(tmp_path / "c", 3, replay="window", window=500, seed=2, episodes=3)
    write_run(tmp_path / "d", float("nan"))
    write_run(tmp_path / "e", 0.001234, drift_speed=0)
    page = run_report(".")
    assert page.texts["h2"] == ["rotate (drift_speed=1)", "rotate (drift_speed=0)"]
    assert [row[:2] for row in page.rows if row[0] != "method"] == [
        ["window (50)", "5.00"],
        ["window (500)", "4.00"],
        ["window (500), unfinished", ""],
        ["omega", "not finite"],
        ["omega", "0.00123"],
    ]


def test_duplicate_seeds_are_grouped_by_parent_directory(tmp_path, run_report):
    for parent, score in (("old", 1), ("new", 2)):
        for seed in range(2):
            write_run(tmp_path / parent / str(seed), score, seed=seed)
    assert [(row[0], row[-1]) for row in run_report(".").rows[1:]] == [
        ("omega in new", "2"),
        ("omega in old", "2"),
    ]


def test_user_text_is_escaped_and_page_has_no_external_resources(tmp_path, run_report):
    directory = write_run(tmp_path / "run")
    saved_settings = json.loads((directory / "settings.json").read_text())
    (directory / "settings.json").write_text(json.dumps(saved_settings | {"env": MARKUP, "replay": MARKUP}))
    pl.DataFrame({"prediction": [1, 2], "p_change": [0, 1], MARKUP: [1, 3]}).write_csv("table.csv")
    page = run_report("run", "table.csv", "--title", MARKUP, "--target", MARKUP, "--time", MARKUP)
    assert page.texts["h1"] == page.texts["title"] == [page.texts["h2"][0]] == [page.rows[1][0]] == [MARKUP]
    assert {MARKUP, f"target, {MARKUP}"} <= set(page.texts["i"])
    assert not page.tags & {"b", "script"}
    assert all(link.startswith(("data:", "#")) for link in page.links)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("settings.json", None, "is missing"),
        ("settings.json", '{"env": "rot', "is cut off"),
        ("settings.json", '{"editor": 1}', "does not hold a run's settings"),
        ("episodes.csv", "", "is empty"),
        ("episodes.csv", "episode,step,return\n", "has no rows"),
        ("episodes.csv", "episode,step,return\n0,10,-1", "is cut off"),
        ("episodes.csv", "episode,step,return\n0,10\n", "is damaged"),
        ("episodes.csv", "episode,step,return\n0,10,high\n", "is damaged"),
        ("episodes.csv", "episode,step,return\n0,10,1\n1,5,1\n", "is damaged"),
        ("episodes.csv", "a,b\n1,2\n", "has no column 'step'"),
    ],
)
def test_corrupt_run_gives_one_line_error(tmp_path, run_failing_report, name, content, expected_message):
    path = write_run(tmp_path / "run") / name
    path.unlink() if content is None else path.write_text(content)
    assert f"{name} {expected_message}" in run_failing_report("run")
    assert not (tmp_path / "report.html").exists()


def test_corrupt_run_among_valid_runs_is_skipped_with_warning(tmp_path, run_report, caplog):
    (write_run(tmp_path / "runs/0", 7) / "buffer.json").write_text('{"times": [1,')
    (write_run(tmp_path / "runs/1", seed=1) / "episodes.csv").write_text("")
    (tmp_path / "runs/loop").symlink_to(tmp_path / "runs")
    page = run_report("runs")
    assert page.rows[1] == ["omega", "7.00", "1"]
    for text in (page.text, caplog.text):
        assert "episodes.csv is empty" in text
        assert "buffer.json is truncated" in text


def test_output_never_overwrites_input(tmp_path, run_failing_report):
    write_run(tmp_path / "run")
    (tmp_path / "table.html").write_text("omega,x\n1,2\n")
    (tmp_path / "link.html").symlink_to(tmp_path / "run/episodes.csv")
    original_content = (tmp_path / "run/episodes.csv").read_text()
    assert "is an input" in run_failing_report("table.html", "--out", tmp_path / "table.html")
    assert "ends in .html" in run_failing_report("run", "--out", "run/episodes.csv")
    assert "output directory nowhere" in run_failing_report("run", "--out", "nowhere/page.html")
    write_report("run", "link.html")
    assert (tmp_path / "run/episodes.csv").read_text() == original_content
    assert (tmp_path / "table.html").read_text() == "omega,x\n1,2\n"


def test_invalid_source_gives_one_line_error(tmp_path, run_failing_report):
    assert "input path missing does not exist" in run_failing_report("missing")
    assert "contains no run" in run_failing_report(".")
    for content, expected_message in [
        ("", "is empty"),
        ("a,b\n1,2\n", "no column omega"),
        ("a,omega\n1,-2\n", "negative"),
    ]:
        (tmp_path / "table.csv").write_text(content)
        assert expected_message in run_failing_report("table.csv")


def test_charts_are_bounded_but_every_score_is_listed(tmp_path, run_report, monkeypatch):
    monkeypatch.setattr(report_runs, "MAX_PLOTTED_TASKS", 1)
    for window in range(1, 21):
        write_run(tmp_path / f"a{window}", window, replay="window", window=window)
    write_run(tmp_path / "a0", -50)
    write_run(tmp_path / "b", env="goal")
    page = run_report(".")
    assert len(page.rows) == 2 + 22
    assert page.source.count("<img") == 1
    assert page.texts["i"] == ["omega", *(f"window ({window})" for window in range(20, 13, -1))]


def test_demo_writes_a_report_of_its_runs(tmp_path, capsys):
    demo(tmp_path, seeds=2, steps=300)
    printed, page = capsys.readouterr().out, ParsedPage(tmp_path / "report.html")
    assert str(tmp_path / "report.html") in printed
    assert {row[1] for row in page.rows[1:]} == set(re.findall(r"\S+ ± \S+", printed))
    assert list(page.charts) == [
        "Learning curve",
        "Effective sample size",
        "Evidence of drift",
        "Which episodes resemble which: omega, seed 0",
        "Weight by episode: omega, seed 0",
    ]


def test_stream_is_scored_by_seed_and_unfinished_seed_is_listed_separately(tmp_path, run_report):
    options = (
        "gaussians --steps 40 --rows 20 --seeds 0 1 2 --test-times 2 --methods everything recent --out run"
    )
    assert main(["stream", *options.split()]) == 0
    scores = pl.read_csv("run/scores.csv")
    scores.head(-2).write_csv("run/scores.csv")
    page = run_report("run")
    rows = {row[0]: row for row in page.rows}
    expected = 100 * scores.filter(pl.col("seed") < 2, method="recent")["accuracy"].mean()
    assert float(rows["recent"][1].split()[0]) == pytest.approx(expected, abs=0.006)
    assert (rows["recent"][-1], rows["recent, unfinished"][-1]) == ("2", "1")
    assert list(page.charts) == ["Accuracy", "Effective sample size"]


def test_live_buffer_report_plots_log_and_preserves_rng_state(tmp_path):
    torch.manual_seed(0)
    buffer, log = TimeWeightedReplayBuffer(storage=LazyTensorStorage(1000)), []
    with pytest.raises(ValueError, match="contains no rows"):
        write_report(buffer)
    for episode in range(4):
        outcome = {"observation": torch.randn(25, 2), "reward": torch.randn(25, 1)}
        outcome["done"] = torch.arange(25)[:, None] == 24
        buffer.extend(TensorDict(observation=torch.randn(25, 2), next=outcome, batch_size=25))
        log.append({"step": 25 * episode, "return": torch.tensor(1.0), **buffer.diagnostics()})
    random_state = torch.get_rng_state()
    page = ParsedPage(write_report(buffer, log=log))
    assert len(page.charts) == 5
    assert {"Which episodes resemble which", "Effective sample size"} <= page.charts.keys()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_changes_are_listed_and_marked():
    page = ParsedPage(
        write_report({"arm": FakeLiveSource(changes=[1, 3.5]), "leg": FakeLiveSource(period_count=1)})
    )
    assert page.texts["h2"] == ["arm", "leg"]
    assert "2 abrupt changes, at time 1, 3.5." in page.text
    assert page.texts["i"] == ["abrupt change"]
    assert "needs at least two" in page.text
    assert "worth 25 equally weighted rows, 25% of all" in page.text


def test_write_report_rejects_invalid_sources():
    with pytest.raises(TypeError, match="not TensorDictReplayBuffer"):
        write_report(TensorDictReplayBuffer(storage=LazyTensorStorage(10)))
    with pytest.raises(ValueError, match="exactly one"):
        write_report([FakeLiveSource(), FakeLiveSource()], log=[{"return": 1}])
    with pytest.raises(ValueError, match="nothing to report"):
        write_report([])


def test_table_with_title_semicolons_and_decimal_commas_is_parsed(tmp_path, run_report):
    rows = ["03.01.2024;1,5;2;0,9", "01.01.2024;0,5;1;0", "02.01.2024;;1;0,1"]
    (tmp_path / "sales.csv").write_text("\n".join(["Sales", "Order Date;omega;prediction;p_change", *rows]))
    page = run_report("sales.csv")
    assert "along column 'Order Date'" in page.text
    assert "80% of all" in page.text
    assert "1 abrupt change, at 2024-01-03." in page.text


def test_map_requires_options_that_reproduce_table_weights(run_report, run_failing_report):
    rng, when = np.random.default_rng(0), np.arange(900) // 100
    x = rng.normal(size=900)
    pl.DataFrame({"when": when, "x": x, "y": x * (-1) ** when + rng.normal(0, 0.1, 900)}).write_csv("in.csv")
    assert main(["weigh", "in.csv", "--time", "when", "--target", "y", "--out", "w.csv"]) == 0
    assert (
        "Which times resemble which" in run_report("w.csv", "--map", "--time", "when", "--target", "y").charts
    )
    assert "other weights" in run_failing_report("w.csv", "--map", "--time", "when")
    assert "needs --time" in run_failing_report("w.csv", "--map")


def test_large_table_is_downsampled_and_keeps_isolated_change(run_report):
    rng = np.random.default_rng(0)
    columns = {name: rng.random(200_000) for name in ("omega", "prediction")}
    pl.DataFrame(columns | {"p_change": 1.0 * (np.arange(200_000) == 123_456)}).write_parquet("long.parquet")
    page = run_report("long.parquet")
    assert len(page.source) < 150_000
    assert "1 abrupt change, at row 123457." in page.text


@given(st.integers(0, 2000), st.integers(1, 1000))
def test_downsample_curve_preserves_linear_function_and_maximum(row_count, distinct_time_count):
    times = np.random.default_rng(row_count).integers(distinct_time_count, size=row_count).astype(float)
    steps, values = report_charts.downsample_curve(times, 3 * times - 1)
    assert len(steps) <= report_charts.MAX_POINT_COUNT
    assert (np.diff(steps) > 0).all()
    np.testing.assert_allclose(values, 3 * steps - 1)
    assert report_charts.downsample_curve(times, times, peaks=True).values.max(initial=0) == times.max(
        initial=0
    )


def test_run_report_does_not_import_torch_agents_or_supervised(tmp_path):
    write_run(tmp_path / "run")
    code = (
        "import sys, omegabuffer.report; print(*sys.modules); "
        "from omegabuffer.cli import main; main(['report', 'run']); print('torch' in sys.modules)"
    )
    stdout = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"omegabuffer.agents", "omegabuffer.supervised"} & set(stdout.split())
    assert stdout.endswith("Wrote report.html.\nFalse\n")


def test_extended_run_is_compared_with_baseline_at_baseline_length(tmp_path):
    write_run(tmp_path / "uniform", 1.0, replay="uniform")
    longer_run = write_run(tmp_path / "omega", 3.0, episodes=8, steps=80)
    path = longer_run / "episodes.csv"
    path.write_text(path.read_text().replace("80,3.0", "80,43.0"))
    runs = [run for name in ("uniform", "omega") for run in read_run_directory(tmp_path / name)]
    short_tables, long_tables = (
        [panel.rows for panel in section.panels if panel.rows] for section in build_run_sections(runs)
    )
    assert short_tables[0][1:] == [["omega", "3.00", "+2.00", "1"], ["uniform", "1.00", "", "1"]]
    assert long_tables[0][1:] == [["omega", "13.00", "1"]]
