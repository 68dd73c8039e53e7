"""`omegabuffer train`."""

import argparse

from omegabuffer.agents.settings import Settings
from omegabuffer.cli.options import add_settings, parse_settings


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "train",
        help="train one agent on a drifting task",
        description="Train one agent, or resume the run in --out. Ctrl-C stops it and keeps the result. "
        "Omitted options are read from the run in --out or --init, if there is one. "
        "Otherwise those with no default take theirs from --size and --env.",
    )
    add_settings(parser, Settings)
    return parser


def run(arguments: argparse.Namespace) -> None:
    settings = parse_settings(arguments, Settings).filled()
    from omegabuffer.agents.training import train

    returns = [episode["return"] for episode in train(settings)[-100:]]
    mean_return = sum(returns) / len(returns)
    print(f"Mean return of the last {len(returns)} episodes: {mean_return:.1f}. Results: {settings.out}")
