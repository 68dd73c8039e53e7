"""`omegabuffer changes`: online regression with change detection on a user's table."""

import argparse
from pathlib import Path

from omegabuffer.cli.options import add_table_arguments, open_table

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "changes",
        help="find the rows at which a target's relation to the other columns jumped",
        description="Predicts each row's target from its other columns and the earlier rows, then learns it. "
        "Lists the changes, largest first, and writes the table with the columns prediction, p_change, "
        "change_rank, change_size and change_confidence.",
    )
    parser.add_argument("--target", required=True, metavar="COL", help="the column of numbers to predict")
    parser.add_argument(
        "--time", metavar="COL", help="dates or numbers that order the rows (default: the file's order)"
    )
    add_table_arguments(parser)
    parser.add_argument(
        "--sensitivity",
        type=float,
        default=0.5,
        metavar="S",
        help="from 0 to 1: lists the changes whose confidence is at least 1 - S (default: %(default)s)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the changes to a .png, .svg or .pdf")
    return parser


def run(arguments: argparse.Namespace) -> None:
    from omegabuffer.supervised.table_changes import ADDED_COLUMNS, find_table_changes

    table = open_table(arguments)
    table.validate_output(arguments.out, ADDED_COLUMNS)
    if arguments.plot:
        _validate_plot(arguments.plot, [arguments.table, arguments.out])
    result = find_table_changes(
        table, arguments.target, arguments.time, ignore=arguments.ignore, sensitivity=arguments.sensitivity
    )
    table.write(arguments.out, result.get_output_columns())
    print(f"{result.summary}\nWrote {len(table):,} rows to {arguments.out}.")
    if arguments.plot:
        from omegabuffer.report.figures import draw_changes, save_figure

        series = (result.times, result.y, result.columns["prediction"], result.columns["p_change"])
        change_times = result.times[result.columns["change_rank"] > 0]
        figure = draw_changes(*series, changes=change_times, target=table.resolve_name(arguments.target))
        save_figure(figure, arguments.plot)
        print(f"Drew {arguments.plot}.")


def _validate_plot(plot: Path, tables: list[Path]) -> None:
    if plot.suffix.lower() not in _PLOT_FORMATS or plot.is_dir():
        raise ValueError(f"--plot takes a file that ends in {', '.join(_PLOT_FORMATS)}, not {plot}")
    if not plot.parent.is_dir():
        raise ValueError(f"there is no directory {plot.parent} for {plot.name}")
    if plot.resolve() in [path.resolve() for path in tables]:
        raise ValueError(f"{plot} is the table; choose another --plot")
