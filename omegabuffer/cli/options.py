"""Options that several commands share, and options made from a dataclass of settings."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, get_args, get_origin

if TYPE_CHECKING:
    from omegabuffer.supervised.tables import Table


def add_settings(
    parser: argparse.ArgumentParser, settings_type: Any, *, positional: Collection[str] = (), **defaults: Any
) -> None:
    """Gives the parser an option for each field that `omegabuffer.runs.settings.define_setting` made.

    Args:
        parser: The parser to add to.
        settings_type: The dataclass.
        positional: Fields to take as positional arguments.
        **defaults: Replace the dataclass's own.
    """
    for setting in fields(settings_type):
        default, help_text = defaults.get(setting.name, setting.default), setting.metadata["help"]
        if setting.name in positional:
            parser.add_argument(setting.name, help=help_text, **_get_argparse_options(setting))
            continue
        if default is not None:
            help_text += (
                f" (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
            )
        option = f"--{setting.name.replace('_', '-')}"
        # An option that is left out is not passed on, so that a run that resumes can keep its own value.
        parser.add_argument(
            option,
            default=defaults.get(setting.name, argparse.SUPPRESS),
            help=help_text,
            **_get_argparse_options(setting),
        )


def parse_settings[SettingsType](
    arguments: argparse.Namespace, settings_type: type[SettingsType]
) -> SettingsType:
    """Builds `settings_type` from the `arguments` of a parser that `add_settings` configured."""
    names = {setting.name for setting in fields(settings_type)}  # type: ignore[arg-type]
    values = {name: value for name, value in vars(arguments).items() if name in names}
    return settings_type(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items()})


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `table`, `--out`, and the options that say how to read the table."""
    parser.add_argument(
        "table",
        type=Path,
        metavar="TABLE",
        help=".csv (also .gz, .zst), .xlsx, .parquet or a directory of Parquet",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the table to write")
    add_reading_options(parser)


def add_reading_options(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--ignore", action="append", default=[], metavar="COL", help="a column that is no input; repeatable")
    add(
        "--categorical",
        action="append",
        default=[],
        metavar="COL",
        help="a column whose numbers name categories; repeatable",
    )
    add("--decimal", choices=["point", "comma"], help="how to read 1,234 where it is ambiguous")
    add(
        "--dates",
        metavar="ORDER",
        help="how to read 01/02/24 where it is ambiguous: day-first, month-first, year-first, "
        "a format such as %%d/%%m/%%y, or numbers for times that are no dates",
    )
    add(
        "--missing",
        action="append",
        metavar="TEXT",
        help="a text that means an empty cell; repeatable (default: NA, null, - and the like, "
        "among numbers and dates)",
    )


def open_table(arguments: argparse.Namespace) -> "Table":
    """Opens the table in the `arguments` of a parser that `add_table_arguments` configured."""
    from omegabuffer.supervised.tables import Table

    return Table(
        arguments.table,
        decimal=arguments.decimal,
        dates=arguments.dates,
        missing=arguments.missing,
        categorical=arguments.categorical,
    )


def _get_argparse_options(setting: Any) -> dict[str, Any]:
    """Returns the `add_argument` options for a field of type `bool`, `T`, `T | None` or `tuple[T, ...]`."""
    if setting.type is bool:
        return {"action": argparse.BooleanOptionalAction}
    container = get_origin(setting.type)
    item = get_args(setting.type)[0] if container in (tuple, UnionType) else setting.type
    return {
        "type": item,
        "nargs": "+" if container is tuple else None,
        "choices": setting.metadata["choices"],
        "metavar": setting.metadata.get("metavar") or ("N" if item in (int, float) else None),
    }
