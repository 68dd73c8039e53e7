"""Finds and reads the run directories that `train` and `stream` write."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from omegabuffer.runs.directory import EPISODES_FILE, SCORES_FILE, SETTINGS_FILE, read_bytes, read_settings
from omegabuffer.runs.settings import RUNTIME_SETTINGS, get_first_fault_step
from omegabuffer.runs.statistics import Curve, compute_score

# Scores can be compared only between runs that agree on these, and on every `fault_*` setting.
_TASK_SETTINGS = ("env", "drift", "drift_speed", "size", "steps", "episode_steps")
_NON_TRAINING_SETTINGS = (*RUNTIME_SETTINGS, "eval_episodes", "eval_every")
_IMAGE_SETTINGS = ("data", "weights", "resolution", "steps_per_pair", "train", "epochs", "paper_input")
_REPLAY_BY_SETTING = {"window": "window", "oracle_width": "oracle"}

SettingsDescription = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class RunResult:
    """One seed of one method on one task.

    Attributes:
        measure: The curve that is scored: "return" for an agent, "accuracy" for a stream.
        task: Settings as text. The first names the task.
        method: Settings as text. The first names the method.
        score: None if the run is unfinished.
        curves: By the name of their column.
        fault_step: Where an agent's task has a fault, the step from which the run is scored.
        steps: An agent's planned length.
        is_cut: Whether this is a truncated copy of a longer run.
    """

    directory: Path
    measure: str
    task: SettingsDescription
    method: SettingsDescription
    seed: int
    score: float | None
    curves: dict[str, Curve]
    fault_step: int | None = None
    steps: int | None = None
    is_truncated: bool = False

    def truncate(self, steps: int) -> "RunResult":
        """Returns this agent run's result, truncated to the episode that reaches `steps`."""
        episode_count = np.searchsorted(self.curves["return"].steps, steps) + 1
        curves = {
            name: Curve(curve.steps[:episode_count], curve.values[:episode_count])
            for name, curve in self.curves.items()
        }
        task = tuple((name, str(steps) if name == "steps" else value) for name, value in self.task)
        score = compute_score(curves["return"], self.fault_step)
        return replace(self, task=task, score=score, curves=curves, steps=steps, is_truncated=True)


def find_run_directories(root: Path) -> Iterator[Path]:
    """Yields the run directories at or below `root`. Follows symlinks, and skips hidden directories."""
    visited = set()
    for directory, children, files in os.walk(root, followlinks=True):
        is_new = os.path.realpath(directory) not in visited
        visited.add(os.path.realpath(directory))
        children[:] = sorted(name for name in children if is_new and not name.startswith("."))
        if is_new and (EPISODES_FILE in files or SCORES_FILE in files):
            yield Path(directory)


def read_run_directory(directory: Path) -> list[RunResult]:
    """Returns the results in `directory`. Raises ValueError that names any missing or corrupt file."""
    settings = read_settings(directory)
    try:
        return (
            [_read_agent_run(directory, settings)]
            if (directory / EPISODES_FILE).exists()
            else _read_stream_runs(directory, settings)
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"{directory / SETTINGS_FILE} does not hold a run's settings") from error


def _read_agent_run(directory: Path, settings: dict[str, Any]) -> RunResult:
    optional = ("effective_rows", "drift_evidence")
    rows = read_rows(directory / EPISODES_FILE, {"step": pl.Float64, "return": pl.Float64}, optional)
    steps = rows["step"].to_numpy()
    if not (np.diff(steps, prepend=0) > 0).all():
        raise ValueError(f"{directory / EPISODES_FILE} is damaged: its steps do not increase")
    curves = {
        name: Curve(steps, _replace_infinite_with_nan(rows[name]))
        for name in ("return", *optional)
        if name in rows
    }
    fault_step = get_first_fault_step(settings)
    task_names = [*_TASK_SETTINGS, *(name for name in settings if name.startswith("fault_"))]
    replay, seed = settings["replay"], settings["seed"] + 0
    method = {"replay": replay} | {
        name: value
        for name, value in settings.items()
        if name not in (*task_names, *_NON_TRAINING_SETTINGS, "seed")
        and _REPLAY_BY_SETTING.get(name, replay) == replay
    }
    if method.get("init"):
        method["init"] = "yes"  # Each seed starts from a run of its own.
    task = {"env": settings["env"]} | {name: settings.get(name) for name in task_names}
    score = compute_score(curves["return"], fault_step) if steps[-1] >= settings["steps"] else None
    return RunResult(
        directory,
        "return",
        _describe_settings(task),
        _describe_settings(method),
        seed,
        score,
        curves,
        fault_step,
        int(settings["steps"]),
    )


def _read_stream_runs(directory: Path, settings: dict[str, Any]) -> list[RunResult]:
    columns = {"method": pl.String, "seed": pl.Int64, "time": pl.Float64, "accuracy": pl.Float64}
    rows = read_rows(directory / SCORES_FILE, columns, ("effective_share",)).sort("time", maintain_order=True)
    ignored_names = ("methods", "seeds", *(_IMAGE_SETTINGS if settings["scenario"] == "gaussians" else ()))
    task = {"scenario": settings["scenario"]} | {
        name: settings[name] for name in settings if name not in ignored_names
    }
    by_run = rows.partition_by("method", "seed", as_dict=True)
    test_times = rows["time"].unique().sort()
    # A stream with fewer time steps than `test_times` is tested at every step.
    is_short = len(test_times) > 1 and (test_times.diff() == 1).all()
    test_count = min(settings["test_times"], len(test_times)) if is_short else settings["test_times"]
    runs = []
    for (method, seed), run_rows in by_run.items():
        curves = {
            name: Curve(run_rows["time"].to_numpy(), 100 * _replace_infinite_with_nan(run_rows[name]))
            for name in ("accuracy", "effective_share")
            if name in run_rows and run_rows[name].count()
        }
        score = float(curves["accuracy"].values.mean()) if len(run_rows) == test_count else None
        runs.append(
            RunResult(
                directory, "accuracy", _describe_settings(task), (("method", method),), seed, score, curves
            )
        )
    return runs


def read_rows(path: Path, required: dict[str, Any], optional: tuple[str, ...]) -> pl.DataFrame:
    """Reads the `required` columns in their dtypes, and any of the `optional` columns as floats."""
    content = read_bytes(path)
    if not content.endswith(b"\n"):
        raise ValueError(f"{path} is cut off in the middle of a line")
    try:
        rows = pl.read_csv(content, infer_schema=False).filter(pl.any_horizontal(pl.all().is_not_null()))
        if missing := [name for name in required if name not in rows]:
            raise ValueError(f"{path} has no column {missing[0]!r}")
        dtypes = required | {name: pl.Float64 for name in optional if name in rows}
        rows = rows.select(pl.col(name).cast(dtype) for name, dtype in dtypes.items())
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"{path} is damaged: {str(error).splitlines()[0]}") from error
    if rows.is_empty():
        raise ValueError(f"{path} has no rows")
    if null_columns := [name for name in required if rows[name].has_nulls()]:
        raise ValueError(f"{path} is damaged: column {null_columns[0]!r} has an empty cell")
    return rows


def _replace_infinite_with_nan(column: pl.Series) -> np.ndarray:
    values = column.to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def _describe_settings(settings: dict[str, Any]) -> SettingsDescription:
    """Returns (name, text) pairs in a canonical order. The values 1.0 and 1 give the same text."""
    first, *others = (
        (name, f"{value:.12g}" if isinstance(value, float) else str(value))
        for name, value in settings.items()
        if value is not None
    )
    return (first, *sorted(others))
