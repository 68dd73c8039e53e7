"""Runs the manual's snippets and the examples that need no data."""

import re
import runpy
from pathlib import Path

import pytest

from omegabuffer import TimeWeightedReplayBuffer

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def extract_snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(extract_snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippet"}
    for snippet in extract_snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)
    assert len(namespace) > 2


def test_relative_link_targets_exist():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8"))
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_link_anchors_match_headings():
    def extract_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text("utf-8")):
            assert anchor in extract_anchors(page.parent / path if path else page), (page.name, path)


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("name", ["stock_td3", "stock_dqn"])
def test_torchrl_example_agents_train_with_buffer(name):
    returns = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["train"](TimeWeightedReplayBuffer, 12, 0)
    assert len(returns) == 12
    assert all(-36 < value < 0 for value in returns)
