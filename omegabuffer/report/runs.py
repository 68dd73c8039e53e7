"""Groups runs into tasks, methods and seeds, and compares each task's methods."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from omegabuffer.report import charts
from omegabuffer.report.page import Panel, Section, format_count
from omegabuffer.report.weights import LOGGED_COLUMNS, build_diagnostic_panels
from omegabuffer.runs.directory import read_json
from omegabuffer.runs.reader import RunResult, SettingsDescription
from omegabuffer.runs.statistics import Curve, compute_confidence_interval, compute_paired_differences

RunsByMethod = dict[str, list[RunResult]]

# These limit the page size and the rendering time.
MAX_PLOTTED_TASKS = 16
MAX_MAPS = 16
MAX_MAPS_PER_TASK = 4
MAX_LINES_PER_CHART = 8

_BASELINE_KINDS = ("uniform", "everything")
_RESERVED_COLORS = {
    "omega": charts.BLUE,
    **dict.fromkeys(_BASELINE_KINDS, charts.ORANGE),
    "paper": charts.GREEN,
}
_PALETTE = (charts.RED, "#9467bd", "#8c564b", "#e377c2", "#17becf", "#bcbd22", "#57606a", "#000000")
_SCORE_CAPTIONS = {
    "return": "A run's score is its mean return over the second half of training.",
    "fault": "A run's score is its mean return after the fault, each episode counting by its steps.",
    "accuracy": "A seed's score is its mean accuracy over the test times, in percent.",
}


def build_run_sections(runs: Sequence[RunResult]) -> Iterator[Section]:
    """Yields one section per task."""
    tasks = _group_by([*runs, *_truncate_longer_runs(runs)], lambda run: run.task)
    tasks_by_kind = _group_by(tasks, lambda task: task[0])
    maps_per_task = min(max(MAX_MAPS // max(len(tasks), 1), 1), MAX_MAPS_PER_TASK)
    for task_index, (task, task_runs) in enumerate(tasks.items()):
        methods = _group_by_method(task_runs)
        panels = [_build_score_panel(methods)]
        if task_index < MAX_PLOTTED_TASKS:
            learning_panel, *other_panels = _build_curve_panels(methods)
            map_panels, notes = _build_map_panels(methods, maps_per_task)
            panels = [learning_panel, *panels, *other_panels, *map_panels]
        else:
            notes = [
                f"Only the first {MAX_PLOTTED_TASKS} tasks have charts. Report this one alone to see it."
            ]
        description = f"{format_count(len(task_runs), 'run')} of {format_count(len(methods), 'method')}."
        description += f" {_format_settings(task[1:])}"
        title = _format_label(task, _find_varying_settings(tasks_by_kind[task[0]]))
        yield Section(title, description, panels, notes)


def _truncate_longer_runs(runs: Sequence[RunResult]) -> Iterator[RunResult]:
    """Yields each run truncated to the length of every shorter run of its task, for comparison with it."""
    training_runs = [run for run in runs if run.steps is not None]
    runs_by_task = _group_by(
        training_runs, lambda run: tuple(pair for pair in run.task if pair[0] != "steps")
    )
    for task_runs in runs_by_task.values():
        for step_count, same_length_runs in _group_by(task_runs, lambda run: run.steps).items():
            existing_keys = {(run.method, run.seed) for run in same_length_runs}
            for run in task_runs:
                is_longer = run.steps > step_count and run.curves["return"].steps[-1] >= step_count
                if is_longer and (run.method, run.seed) not in existing_keys:
                    yield run.truncate(step_count)


def _group_by(items: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _find_varying_settings(descriptions: Sequence[SettingsDescription]) -> set[str]:
    """Returns the names of the settings that are missing from, or differ between, `descriptions`."""
    pairs = [set(settings) for settings in descriptions]
    return {name for name, _ in set.union(*pairs) - set.intersection(*pairs)}


def _format_settings(settings: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings)


def _format_label(settings: SettingsDescription, included_names: set[str]) -> str:
    kind = settings[0][1]
    details = _format_settings(pair for pair in settings[1:] if pair[0] in included_names)
    details = details.removeprefix(f"{kind}=").removeprefix(f"{kind}_")
    return f"{kind} ({details})" if details else kind


def _group_by_method(runs: Sequence[RunResult]) -> RunsByMethod:
    """Groups `runs` that differ only in their seed, in descending order of mean score."""
    groups = _group_by(runs, lambda run: (run.method, run.score is None))
    varying_names = _find_varying_settings([method for method, _ in groups])
    methods: RunsByMethod = {}
    for (method, is_unfinished), group in groups.items():
        name = _format_label(method, varying_names) + ", unfinished" * is_unfinished
        # A duplicate seed is a copy, or differs in an unrecorded setting such as the estimator.
        for get_suffix in (
            lambda run: "",
            lambda run: f" in {run.directory.parent}",
            lambda run: f" in {run.directory}",
        ):
            subgroups = _group_by(group, get_suffix)
            if all(len({run.seed for run in subgroup}) == len(subgroup) for subgroup in subgroups.values()):
                break
        for suffix, subgroup in subgroups.items():
            methods[name + suffix] = sorted(subgroup, key=lambda run: run.seed)
    return dict(sorted(methods.items(), key=lambda item: _compute_sort_key(item[1])))


def _compute_sort_key(runs: Sequence[RunResult]) -> float:
    """Returns the negated mean score of `runs`, or infinity if it is NaN."""
    mean_score = float(_get_scores(runs).mean())
    return math.inf if math.isnan(mean_score) else -mean_score


def _get_scores(runs: Iterable[RunResult]) -> np.ndarray:
    return np.array([run.score for run in runs], float)


def _get_method_kind(runs: Sequence[RunResult]) -> str:
    return runs[0].method[0][1]


def _build_score_panel(methods: RunsByMethod) -> Panel:
    first_run = next(iter(methods.values()))[0]
    measure = first_run.measure
    score_caption = _SCORE_CAPTIONS[measure if first_run.fault_step is None else "fault"]
    finished = {name: runs for name, runs in methods.items() if runs[0].score is not None}
    reference = next(
        (name for name, runs in finished.items() if _get_method_kind(runs) in _BASELINE_KINDS), None
    )
    baseline = {run.seed: run.score for run in finished[reference]} if reference and len(finished) > 1 else {}
    max_abs_score = max((abs(run.score or 0) for runs in finished.values() for run in runs), default=1)
    decimals = 2 - math.floor(math.log10(max_abs_score)) if 0 < max_abs_score < 1 else 2

    def format_interval(samples: Sequence[Any] | np.ndarray, sign: str = "") -> str:
        mean, half_width = compute_confidence_interval(samples)
        if math.isnan(mean):
            return "not finite"
        error = f" ±\N{NO-BREAK SPACE}{half_width:,.{decimals}f}" if len(samples) > 1 else ""
        return f"{mean:{sign},.{decimals}f}{error}"

    rows = [["method", measure, *[f"gain over {reference}"] * bool(baseline), "seeds"]]
    for name, runs in methods.items():
        gains = compute_paired_differences({run.seed: run.score for run in finished.get(name, [])}, baseline)
        gain = [format_interval(gains, "+") if len(gains) and name != reference else ""] * bool(baseline)
        rows.append(
            [name, format_interval(_get_scores(runs)) if name in finished else "", *gain, str(len(runs))]
        )
    caption = f"{score_caption} ± is the 95% t interval over seeds, and one seed has none."
    if baseline:
        caption += " Gains are paired by seed; one whose interval spans 0 may be chance."
    if len(finished) < len(methods):
        caption += " Unfinished runs have no score."
    if any(run.is_truncated for runs in methods.values() for run in runs):
        caption += " Runs that went on for longer are scored here as they stood at this length."
    return Panel("Scores", caption, rows=rows)


def _assign_colors(methods: RunsByMethod) -> dict[str, str]:
    """Selects the methods to plot: the best of each kind in `_RESERVED_COLORS`, then the best others."""
    colors: dict[str, str] = {}
    for kind, color in _RESERVED_COLORS.items():
        if best := next((name for name, runs in methods.items() if _get_method_kind(runs) == kind), None):
            colors[best] = color
    others = [name for name in methods if name not in colors][: MAX_LINES_PER_CHART - len(colors)]
    return colors | dict(zip(others, _PALETTE, strict=False))


def _build_curve_panels(methods: RunsByMethod) -> Iterator[Panel]:
    colors = _assign_colors(methods)
    for column, (title, y_label, caption) in LOGGED_COLUMNS.items():
        curves_by_method = {name: curves for name in colors if (curves := _get_curves(methods[name], column))}
        if not curves_by_method:
            continue
        measure = methods[next(iter(curves_by_method))][0].measure
        if column == measure:
            caption += " A line is the mean over seeds, and its band the 95% interval."
            if len(curves_by_method) < len(methods):
                caption += f" {len(curves_by_method)} of the {len(methods)} methods are drawn."
        x_label = "step" if measure == "return" else "test time"
        colored_curves = [(curves, colors[name]) for name, curves in curves_by_method.items()]
        svg = charts.plot_bands(colored_curves, x_label, y_label, from_zero=column.startswith("effective"))
        yield Panel(title, caption, svg, {name: colors[name] for name in curves_by_method})


def _get_curves(runs: Sequence[RunResult], column: str) -> list[Curve]:
    curves = [run.curves[column] for run in runs if column in run.curves]
    if curves and runs[0].measure == "accuracy":
        # Each seed samples its own test times, one per interval of the stream.
        test_count = min(len(curve.steps) for curve in curves)
        times_by_seed: list[np.ndarray] = [curve.steps[:test_count] for curve in curves]
        times = np.mean(times_by_seed, 0)
        return [Curve(times, curve.values[:test_count]) for curve in curves]
    return curves


def _build_map_panels(methods: RunsByMethod, max_count: int) -> tuple[list[Panel], list[str]]:
    """Returns panels of the final weights of one seed for up to `max_count` methods, and any warnings."""
    selected_runs: list[tuple[str, RunResult]] = []
    for name in {**_assign_colors(methods), **methods}:
        candidates = [
            run for run in methods[name] if not run.is_truncated and (run.directory / "buffer.json").exists()
        ]
        if candidates:
            selected_runs.append((name, candidates[0]))
    panels, notes = [], []
    for name, run in selected_runs[:max_count]:
        path = run.directory / "buffer.json"
        try:
            diagnostics = read_json(path)
            times, matrix = diagnostics["resemblance_times"], diagnostics["resemblance"]
            panels += build_diagnostic_panels(
                diagnostics, times, matrix, charts.TimeAxis("episode"), f": {name}, seed {run.seed}"
            )
        except (ValueError, KeyError, TypeError):
            notes.append(f"{path} is truncated or corrupt, so its weights are not shown.")
            logging.getLogger(__name__).warning(notes[-1])
    if len(selected_runs) > max_count:
        notes.append(
            f"Weights are shown for {max_count} of {len(selected_runs)} methods. "
            "Report a run alone to see its own."
        )
    return panels, notes
