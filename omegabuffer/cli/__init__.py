"""The `omegabuffer` command. The only package that imports the core, `agents` and `supervised` together.

Each subcommand is a module with `add_parser` and `run`. It defers slow imports to `run`, so that `--help`
returns quickly.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from omegabuffer.cli import changes, demo, eval, report, stream, train, weigh

_COMMANDS = (train, eval, demo, weigh, stream, changes, report)


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the subcommand in `argv` and returns the exit status."""
    parser = _OneLineParser(prog="omegabuffer", description="Learn while the world drifts.")
    parser.add_argument("--version", action="version", version=version("omegabuffer"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(subparsers).set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"omegabuffer {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"omegabuffer {arguments.command}: interrupted", file=sys.stderr)
        return 130
    return 0
