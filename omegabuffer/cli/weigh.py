"""`omegabuffer weigh`."""

import argparse

from omegabuffer.cli.options import add_table_arguments, open_table


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "weigh",
        help="weight a table's rows by how much they resemble the time to come",
        description="Writes the table with a column omega, of mean 1, to use as sample weights.",
    )
    parser.add_argument("--time", required=True, metavar="COL", help="the column of dates or numbers")
    parser.add_argument(
        "--target",
        metavar="COL",
        help="the column that you will predict; without it, the inputs' drift counts",
    )
    parser.add_argument(
        "--horizon",
        metavar="SPAN",
        help="how long the model will serve, such as 12h, '30 days' or '3 months', or a number in the "
        "units of --time (default: a span that covers the cycles in the data)",
    )
    parser.add_argument(
        "--backtest",
        action="store_true",
        help="compare omega with no weights and with windows, as of past dates",
    )
    add_table_arguments(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    if arguments.backtest and not arguments.target:
        raise ValueError("--backtest needs --target")
    table = open_table(arguments)
    for name in filter(None, [arguments.time, arguments.target, *arguments.ignore]):
        table.resolve_name(name)
    table.validate_output(arguments.out, ["omega"])

    # Imported after validation, because loading torch takes seconds.
    from omegabuffer.supervised.weigh import OMEGA, weigh

    result = weigh(
        table, arguments.time, arguments.target, horizon=arguments.horizon, ignore=arguments.ignore
    )
    table.write(arguments.out, {OMEGA: result.omega.astype("float32")})
    print(f"{result.summary}\nWrote {len(table):,} rows to {arguments.out}.")
    if arguments.backtest:
        from omegabuffer.supervised.table_backtest import backtest_table
        from omegabuffer.supervised.tables.examples import read_examples

        examples = read_examples(table, arguments.time, arguments.target, arguments.ignore)
        for text in backtest_table(examples, result.fit.horizon):
            print(f"\n{text}")
