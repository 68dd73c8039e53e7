"""Compares uniform replay with ω on HalfCheetah, with a motor fault at half of the training steps."""

import os
from pathlib import Path

from tqdm import tqdm

from omegabuffer.agents.settings import Settings
from omegabuffer.agents.training import train
from omegabuffer.agents.workers import open_worker_pool
from omegabuffer.report import write_report
from omegabuffer.report.figures import draw_curves, save_figure
from omegabuffer.runs.statistics import Curve, compute_confidence_interval, compute_score, get_return_curve

METHODS = {"omega": "ω (TimeWeightedReplayBuffer)", "uniform": "uniform replay"}
_MAX_WORKERS = 4
_TITLE = "SAC on HalfCheetah-v5, whose thigh motors are reversed"


def demo(out: Path, *, seeds: int = 5, steps: int = 20_000) -> list[Path]:
    """Trains both methods, prints their scores, and writes `demo.png` and `report.html`.

    Returns:
        The run directories.
    """
    fault_step = steps // 2
    runs = [
        Settings(
            env="HalfCheetah-v5",
            episode_steps=100,
            fault_step=fault_step,
            fault_gains="0:-1,3:-1",
            replay=replay,
            seed=seed,
            steps=steps,
            out=out / f"cheetah-{replay}-{seed}",
            plot=False,
            progress=False,
        )
        for seed in range(seeds)
        for replay in METHODS
    ]
    print(f"Training SAC on HalfCheetah-v5. After {fault_step:,} steps two of its motors are reversed.")
    curves: dict[str, list[Curve]] = {label: [] for label in METHODS.values()}
    with open_worker_pool(min(os.cpu_count() or 1, _MAX_WORKERS)) as pool:
        for settings, episodes in zip(tqdm(runs, unit="run"), pool.imap(train, runs), strict=True):
            curves[METHODS[settings.replay]].append(get_return_curve(episodes))

    print(f"Mean return after the fault, with its 95% interval over {seeds} seeds:")
    for label, method_curves in curves.items():
        mean, half_width = compute_confidence_interval(
            [compute_score(curve, fault_step) for curve in method_curves]
        )
        print(f"  {label:<30}{mean:7.2f} ± {half_width:.2f}")
    figure = draw_curves({_TITLE: curves})
    figure.axes[0].axvline(fault_step, color="0.4", linestyle="--", linewidth=1)
    save_figure(figure, out / "demo.png", dpi=150)
    print(f"Plot: {out / 'demo.png'}")
    directories = [settings.out for settings in runs]
    print(f"Report: {write_report(directories, out / 'report.html', title=_TITLE)}")
    return directories
