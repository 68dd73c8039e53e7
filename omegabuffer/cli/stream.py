"""`omegabuffer stream`."""

import argparse
import logging
from pathlib import Path

from omegabuffer.cli.options import add_settings, parse_settings
from omegabuffer.supervised.benchmark.settings import StreamSettings


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "stream",
        help="compare ways to train a classifier on a drifting stream",
        description="Trains from scratch on the times up to t and tests at t + 1, for each method.",
    )
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="for settings.json and scores.csv; a stopped run resumes")
    add_settings(parser, StreamSettings, positional=["scenario"])
    add("--cache", type=Path, metavar="DIR", help="for downloads and features (default: in torch's cache)")
    return parser


def run(arguments: argparse.Namespace) -> None:
    settings = parse_settings(arguments, StreamSettings)
    from omegabuffer.supervised.benchmark import runner

    logging.getLogger("torchrl").setLevel(logging.WARNING)
    print(runner.format_summary(runner.run_benchmark(settings, arguments.out, cache=arguments.cache)))
