"""Runs tasks × methods × seeds on every core, and writes `results.md` and `curves.png`.

    python benchmarks/rl.py                                  # everything, at size small
    python benchmarks/rl.py --tasks rotate switch --methods omega window-50 oracle-0.2 --seeds 0-4
    python benchmarks/rl.py --size paper --steps 150000 --tasks dclaw

Finished runs are skipped, so the same command resumes. A score is the mean return over the second half of
training. On a task with a fault, it is the mean after the fault, weighted by episode length.
"""

import argparse
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_report import CORE_METHODS, read_finished_run, write_results

from omegabuffer.agents.defaults import POINT_MASS
from omegabuffer.agents.settings import REPLAYS, SIZES, Settings
from omegabuffer.agents.workers import open_worker_pool
from omegabuffer.runs.directory import RunDirectory
from omegabuffer.runs.settings import get_first_fault_step
from omegabuffer.runs.statistics import compute_score, get_return_curve

BASELINE_METHODS = ("geometric", "ere", "prioritized", "two-sample")
# The windows hold 2, 5 and 20 episodes on the point mass, and 5, 20 and 80 on WindVel.
POINT_MASS_METHODS = (
    *CORE_METHODS,
    *BASELINE_METHODS,
    "window-50",
    "window-125",
    "window-500",
    "oracle-0.1",
    "oracle-0.3",
)
WINDVEL_METHODS = (
    *CORE_METHODS,
    *BASELINE_METHODS,
    "window-250",
    "window-1000",
    "window-4000",
    "oracle-0.2",
    "oracle-0.4",
)
# An oracle of this width samples only rows from after the fault, once there are any.
FAULT_METHODS = ("omega", "uniform", "window-4000", "oracle-0.01")
SUITE_METHODS = ("omega", "uniform", "recency", "window-2000", "window-4000", "window-8000", "oracle-0.01")
SHORT_EPISODES = {"episode_steps": 200, "gamma": 0.98}


@dataclass(frozen=True)
class Task:
    settings: dict[str, Any]
    methods: tuple[str, ...] = CORE_METHODS
    seeds: range = range(5)
    regimes: tuple[str, ...] = ()

    def get_settings(self, steps: int | None) -> dict[str, Any]:
        """Returns the settings for a run of `steps` steps, with any faults at the same fractions of it."""
        settings = self.settings | {"steps": steps or self.settings.get("steps")}
        if steps is not None and "fault_step" in settings:
            settings["fault_step"] = steps // 2
        if steps is not None and self.regimes:
            settings["fault_schedule"] = format_schedule(self.regimes, steps)
        return settings


def format_schedule(regimes: tuple[str, ...], steps: int) -> str:
    """Returns a `fault_schedule` that divides `steps` equally among `regimes`."""
    return "; ".join(f"{index * steps // len(regimes)} {regime}" for index, regime in enumerate(regimes))


def make_mbcd_task() -> Task:
    """MBCD's recurring schedule (Alegre et al. 2021), scaled from 40,000 steps per regime to 5,000."""
    parameters = {
        "N": "target_speed=1.5",
        "J": "target_speed=1.5 gains=0:-1,1:-1",
        "W": "target_speed=1.5 wind=-4",
        "V": "target_speed=2",
    }
    regimes = tuple(parameters[name] for name in "NJWVNJWVWNVJ")
    steps = 5000 * len(regimes)
    settings = {"env": "HalfCheetah-v5", "steps": steps, "fault_schedule": format_schedule(regimes, steps)}
    return Task(settings | SHORT_EPISODES, SUITE_METHODS, regimes=regimes)


def make_odrl_task(env: str, parameter: str, factor: float) -> Task:
    """One of ODRL's shifts (Lyu et al. 2024), scaled to 20,000 steps before it and 20,000 after."""
    return Task(
        {"env": env, "fault_step": 20_000, f"fault_{parameter}": factor} | SHORT_EPISODES, SUITE_METHODS
    )


def make_fault_task(env: str, **settings: Any) -> Task:
    return Task({"env": env, "fault_step": 20_000} | SHORT_EPISODES | settings, FAULT_METHODS, range(8))


def make_stationary_task(env: str) -> Task:
    return Task({"env": env} | SHORT_EPISODES, ("omega", "uniform"), range(10))


TASKS = {
    **{name: Task({"env": name}, POINT_MASS_METHODS) for name in POINT_MASS},
    "point-still": Task({"env": "rotate", "drift_speed": 0.0}, seeds=range(10)),
    "windvel-slow": Task({"env": "windvel", "drift_speed": 0.1}, WINDVEL_METHODS),
    "windvel-still": Task({"env": "windvel", "drift_speed": 0.0}, seeds=range(10)),
    "windvel": Task({"env": "windvel"}),
    "dclaw": Task({"env": "dclaw"}),
    "dclaw-slow": Task({"env": "dclaw-slow"}),
    "windvel-context": Task({"env": "windvel", "agent": "sac-context"}),
    "dclaw-context": Task({"env": "dclaw", "agent": "sac-context"}),
    "dclaw-slow-context": Task({"env": "dclaw-slow", "agent": "sac-context"}),
    "windvel-paper-context": Task({"env": "windvel", "agent": "sac-context", "context": "paper"}),
    "dclaw-paper-context": Task({"env": "dclaw", "agent": "sac-context", "context": "paper"}),
    "cheetah-gain": Task({"env": "HalfCheetah-v5", "drift": "gain"}),
    "reacher-gain": Task({"env": "Reacher-v5", "drift": "gain"}, (*CORE_METHODS, "oracle-0.3")),
    "cheetah-turn": make_fault_task("HalfCheetah-v5", fault_reward="reward_forward"),
    "cheetah-miswired": make_fault_task("HalfCheetah-v5", fault_gains="0:-1,3:-1"),
    "hopper-miswired": make_fault_task("Hopper-v5", fault_gains="2:-1"),
    "reacher-miswired": make_fault_task("Reacher-v5", fault_gains="0:-1", episode_steps=50),
    "pendulum-miswired": make_fault_task("Pendulum-v1", fault_gains="0:-1"),
    "pusher-miswired": make_fault_task("Pusher-v5", fault_gains="0:-1,3:-1", episode_steps=100),
    "double-pendulum-miswired": make_fault_task("InvertedDoublePendulum-v5", fault_gains="0:-1"),
    "mbcd-scaled": make_mbcd_task(),
    **{
        f"odrl-scaled-{robot}-{parameter}-{factor}": make_odrl_task(env, parameter, factor)
        for robot, env in (("cheetah", "HalfCheetah-v5"), ("hopper", "Hopper-v5"))
        for parameter in ("friction", "gravity")
        for factor in (0.1, 0.5, 2, 5)
    },
    "hopper-still": make_stationary_task("Hopper-v5"),
    "walker-still": make_stationary_task("Walker2d-v5"),
    "cheetah-still": make_stationary_task("HalfCheetah-v5"),
}


def parse_method(method: str) -> dict[str, Any]:
    """`window-125` is a window of 125 rows, and `oracle-0.2` an oracle of width 0.2."""
    replay, _, size = method.partition("-")
    if replay == "window" and size:
        return {"replay": replay, "window": int(size)}
    if replay == "oracle" and size:
        return {"replay": replay, "oracle_width": float(size)}
    if method not in REPLAYS:
        raise ValueError(f"{method!r} is none of {', '.join(REPLAYS)}, window-ROWS or oracle-WIDTH")
    return {"replay": method}


def plan_runs(arguments: argparse.Namespace) -> list[Settings]:
    """Returns the requested runs, ordered by seed so that an interrupted benchmark is balanced."""
    runs = []
    for name in arguments.tasks or TASKS:
        task, is_paper_size = TASKS[name], arguments.size == "paper"
        for seed in arguments.seeds or task.seeds:
            for method in arguments.methods or task.methods:
                settings = Settings(
                    **task.get_settings(arguments.steps),
                    **parse_method(method),
                    size=arguments.size,
                    seed=seed,
                    out=arguments.out / name / method / str(seed),
                    eval_episodes=(50 if name.startswith("windvel") else 5) if is_paper_size else 0,
                    # Repeating a small run is cheaper than checkpointing every run.
                    checkpoint_seconds=300 if is_paper_size else 0,
                    plot=False,
                    progress=False,
                )
                runs.append(settings.filled())
    return sorted(dict.fromkeys(runs), key=lambda settings: settings.seed)


def is_pending(settings: Settings) -> bool:
    if read_finished_run(settings.out) is None:
        return True
    return (
        RunDirectory(settings.out, settings, mutable_names=["steps"]).saved_settings["steps"] < settings.steps
    )


def train_run(settings: Settings, estimator: Any = None) -> tuple[str, bool]:
    """Trains in a worker. Returns a line to print, and whether the run succeeded."""
    from omegabuffer.agents.training import train

    start = time.process_time()
    try:
        curve = get_return_curve(train(settings, estimator=estimator))
        score = compute_score(curve, get_first_fault_step(vars(settings)))
    except (ValueError, OSError) as error:
        return f"{settings.out} failed: {error}", False
    return f"{settings.out}: {score:.2f} in {time.process_time() - start:.0f} CPU seconds", True


def train_runs(runs: list[Settings], jobs: int) -> int:
    """Returns the number of failed runs."""
    failure_count = 0
    with open_worker_pool(min(jobs, len(runs))) as pool:
        for count, (line, succeeded) in enumerate(pool.imap_unordered(train_run, runs), start=1):
            print(f"[{count}/{len(runs)}] {line}", flush=True)
            failure_count += not succeeded
    return failure_count


def parse_seed_range(text: str) -> range:
    first, _, last = text.partition("-")
    seeds = range(int(first), int(last or first) + 1)
    if not seeds:
        raise ValueError(text)
    return seeds


def main(argv: list[str] | None = None) -> None:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, metavar="TASK", help=f"of {', '.join(TASKS)}")
    parser.add_argument(
        "--methods", nargs="+", help="replays, window-ROWS or oracle-WIDTH (default: the task's)"
    )
    parser.add_argument(
        "--seeds",
        type=parse_seed_range,
        help="one, or FIRST-LAST (default: 0-4; 0-7 with reversals, 0-9 without drift)",
    )
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--steps", type=int, help="overrides each task's length; a fault starts half-way")
    parser.add_argument("--jobs", type=int, default=core_count, help="processes (default: one for each core)")
    parser.add_argument("--out", type=Path, help="output directory (default: runs/rl-SIZE)")
    parser.add_argument(
        "--report-only", action="store_true", help="tabulate the finished runs and train none"
    )
    arguments = parser.parse_args(argv)
    arguments.out = arguments.out or Path(f"runs/rl-{arguments.size}")
    try:
        pending = [] if arguments.report_only else list(filter(is_pending, plan_runs(arguments)))
        failure_count = train_runs(pending, arguments.jobs) if pending else 0
        write_results(arguments.out, list(TASKS))
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes, and --report-only tabulates the finished runs.")
    if failure_count:
        sys.exit(f"{failure_count} runs failed and are missing from the table.")


if __name__ == "__main__":
    main()
