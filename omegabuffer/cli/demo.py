"""`omegabuffer demo`."""

import argparse
from pathlib import Path


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "demo",
        help="compare ω with uniform replay, in a few minutes",
        description="Train SAC with ω and with uniform replay on HalfCheetah, with a motor fault half-way. "
        "Writes the runs, a plot and an HTML report.",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/demo"), help="output directory (default: runs/demo)"
    )
    return parser


def run(arguments: argparse.Namespace) -> None:
    from omegabuffer.agents.demo import demo

    demo(arguments.out)
