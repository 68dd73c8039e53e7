"""Turns the finished runs of benchmarks/rl.py into tables and learning curves."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from omegabuffer.files import write_text
from omegabuffer.report.figures import draw_curves, save_figure
from omegabuffer.runs.directory import EPISODES_FILE
from omegabuffer.runs.reader import RunResult, read_run_directory
from omegabuffer.runs.statistics import (
    Curve,
    compute_band,
    compute_confidence_interval,
    compute_paired_differences,
    compute_score,
    format_markdown_table,
)

# Method → seed → curve.
Runs = dict[str, dict[str, Curve]]

CORE_METHODS = ("omega", "uniform", "paper")


def read_finished_run(directory: Path) -> RunResult | None:
    """Returns the run in `directory`, or None if it has not reached its last step."""
    if not (directory / EPISODES_FILE).exists():
        return None
    (run,) = read_run_directory(directory)
    return None if run.score is None else run


def collect_runs(out: Path, task_order: list[str]) -> dict[str, tuple[Runs, int | None]]:
    """Returns each task's finished runs under `out` and its fault step, with `task_order` first."""
    results = {}
    for task in sorted(
        out.glob("*/"), key=lambda path: ([*task_order, path.name].index(path.name), path.name)
    ):
        methods: Runs = defaultdict(dict)
        lengths = set()
        for directory in sorted(task.glob("*/*/")):
            if (run := read_finished_run(directory)) is not None:
                methods[directory.parent.name][directory.name] = run.curves["return"]
                fault_step = run.fault_step
                lengths.add((dict(run.task)["size"], dict(run.task)["steps"]))
        if len(lengths) > 1:
            raise ValueError(f"{task} mixes runs of different sizes or lengths: {sorted(lengths)}")
        if methods:
            results[task.name] = dict(methods), fault_step
    return results


def compute_scores(methods: Runs, fault_step: int | None) -> dict[str, tuple[float, float]]:
    """Returns each method's mean score and confidence half-width, best first."""
    scores = {
        name: compute_confidence_interval([compute_score(curve, fault_step) for curve in runs.values()])
        for name, runs in methods.items()
    }
    return dict(sorted(scores.items(), key=lambda item: -item[1][0]))


def format_paired_difference(
    runs: dict[str, Curve], uniform: dict[str, Curve], fault_step: int | None = None
) -> str:
    """Returns the mean score difference from `uniform`, paired by seed."""
    differences = compute_paired_differences(
        *(
            {seed: compute_score(curve, fault_step) for seed, curve in curves_by_seed.items()}
            for curves_by_seed in (runs, uniform)
        )
    )
    if len(differences) < 2:
        return ""
    mean, half_width = compute_confidence_interval(differences)
    return f"{mean:+.2f} ± {half_width:.2f}"


def format_time_to_threshold(
    runs: dict[str, Curve], uniform: dict[str, Curve], fault_step: int | None = None
) -> str:
    """Returns the first tenth of training, after any fault, whose mean return reaches `uniform`'s last."""
    (steps, bin_means, _), threshold = (
        compute_band(list(runs.values()), 10),
        compute_band(list(uniform.values()), 10).mean[-1],
    )
    reached = np.flatnonzero((bin_means >= threshold) & (steps > (fault_step or 0)))
    return f"{(reached[0] + 1) / len(bin_means):.0%}" if len(reached) else "never"


def format_task_table(methods: Runs, fault_step: int | None = None) -> str:
    """Returns one task's Markdown table. Lost return is the difference from the best oracle."""
    scores = compute_scores(methods, fault_step)
    oracle = next((name for name in scores if name.startswith("oracle")), None)
    baseline = next((name for name in scores if not name.startswith(("oracle", "omega"))), None)
    regrets = {name: scores[oracle][0] - mean for name, (mean, _) in scores.items()} if oracle else {}
    header = ["method", "return", "95% interval", "seeds"]
    header += ["lost return"] * bool(regrets)
    has_regret_ratio = baseline is not None and bool(regrets.get(baseline, 0) > 0)
    header += [f"against {baseline}'s"] * has_regret_ratio
    header += ["less uniform", "reaches uniform's end at"] * ("uniform" in methods)
    rows = [header]
    for name, (mean, half_width) in scores.items():
        seeds = len(methods[name])
        rows.append([name, f"{mean:.2f}", f"± {half_width:.2f}" if seeds > 1 else "", str(seeds)])
        if regrets:
            rows[-1].append(f"{regrets[name]:.2f}")
        if has_regret_ratio:
            rows[-1].append(f"{regrets[name] / regrets[baseline]:.2f}")
        if uniform := methods.get("uniform"):
            rows[-1] += [
                compare(methods[name], uniform, fault_step)
                for compare in (format_paired_difference, format_time_to_threshold)
            ]
    return format_markdown_table(rows)


def select_best_variants(methods: Runs, fault_step: int | None) -> dict[str, list[Curve]]:
    """Keeps only the best window and the best oracle, so that the plot stays readable."""
    selected: dict[str, list[Curve]] = {}
    for name in compute_scores(methods, fault_step):
        family = name.partition("-")[0]
        selected.setdefault(
            f"best {family}" if family in ("window", "oracle") else name, list(methods[name].values())
        )
    return dict(sorted(selected.items(), key=lambda item: ([*CORE_METHODS, item[0]].index(item[0]), item[0])))


def write_results(out: Path, task_order: list[str]) -> None:
    results = collect_runs(out, task_order)
    if not results:
        raise ValueError(f"{out} contains no finished run")
    text = "\n\n".join(f"### {task}\n\n{format_task_table(*result)}" for task, result in results.items())
    write_text(out / "results.md", text + "\n")
    panels = {task: select_best_variants(*result) for task, result in results.items()}
    save_figure(draw_curves(panels), out / "curves.png")
    print(f"{text}\n\nWrote {out / 'results.md'} and {out / 'curves.png'}")
