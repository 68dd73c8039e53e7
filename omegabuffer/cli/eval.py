"""`omegabuffer eval`."""

import argparse
from pathlib import Path


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "eval",
        help="evaluate a trained policy",
        description="Run a saved policy deterministically, on the task of its last training episode.",
    )
    add = parser.add_argument
    add("run_directory", type=Path, metavar="RUN", help="the output directory of train")
    add("--episodes", type=int, default=10, metavar="N", help="evaluation episodes (default: 10)")
    add("--video", action="store_true", help="record the first episode as episode.gif, in RUN")
    add("--seed", type=int, default=0, metavar="N", help="seeds the environment (default: 0)")
    add("--env", help="overrides the run's environment; required if its id names a module")
    return parser


def run(arguments: argparse.Namespace) -> None:
    from omegabuffer.agents.evaluation import VIDEO_FILE, evaluate
    from omegabuffer.runs.statistics import compute_confidence_interval

    returns = evaluate(
        arguments.run_directory,
        arguments.episodes,
        video=arguments.video,
        seed=arguments.seed,
        env=arguments.env,
    )
    mean, half_width = compute_confidence_interval(returns)
    if len(returns) == 1:
        print(f"Return: {mean:.2f}")
    else:
        print(f"Mean return of {len(returns)} episodes: {mean:.2f} ± {half_width:.2f} (95% interval)")
    if arguments.video:
        print(f"Video: {arguments.run_directory / VIDEO_FILE}")
