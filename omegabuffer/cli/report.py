"""`omegabuffer report`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from omegabuffer.cli.options import add_reading_options

if TYPE_CHECKING:
    from omegabuffer.report.page import Section


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "report",
        help="show runs, streams and weighted tables on one HTML page",
        description="Writes one self-contained page: scores and learning curves with intervals over seeds, "
        "which episodes resemble which, the weights, the effective sample size and the changes found.",
    )
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a directory from train or stream, a parent of many, or a table from weigh or changes",
    )
    add("--out", type=Path, default="report.html", metavar="FILE", help="the page (default: %(default)s)")
    add("--title", default="omegabuffer report", metavar="TEXT", help="the page's heading")

    tables = parser.add_argument_group("tables", "Give these as you gave them to weigh or changes.")
    add = tables.add_argument
    add(
        "--time",
        metavar="COL",
        help="the time axis (default: a column named like a date or time, or the row)",
    )
    add("--target", metavar="COL", help="the column that is predicted")
    add("--horizon", metavar="SPAN", help="for --map: how long the model will serve")
    add("--map", action="store_true", help="weigh the table again, to show which times resemble which")
    add_reading_options(tables)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from omegabuffer.report import validate_output, write_report

    validate_output(arguments.out, arguments.runs)
    sources = [
        path if path.is_dir() else _build_table_section(path, arguments)
        for path in dict.fromkeys(arguments.runs)
    ]
    print(f"Wrote {write_report(sources, arguments.out, title=arguments.title)}.")


def _build_table_section(path: Path, arguments: argparse.Namespace) -> "Section":
    from omegabuffer.supervised.report_tables import table_section

    options = {
        name: getattr(arguments, name)
        for name in ("time", "target", "horizon", "ignore", "categorical", "decimal", "dates", "missing")
    }
    return table_section(path, with_map=arguments.map, **options)
