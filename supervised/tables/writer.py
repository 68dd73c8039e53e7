"""Writes a table back as CSV or Parquet, with columns appended."""

from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO, Literal

import polars as pl

from omegabuffer.files import open_atomic
from omegabuffer.supervised.columns.encoding import flatten_column
from omegabuffer.supervised.tables.reader import (
    UNTYPED_METADATA,
    WORKBOOK_SUFFIXES,
    TableFile,
    is_parquet,
    validate_format,
)

_COMPRESSION: dict[str, Literal["gzip", "zstd"]] = {".gz": "gzip", ".zst": "zstd"}
_FORMULA_PREFIX = r"^(\s*[=+\-@]|[\t\r])"
# A signed number in any notation, or dashes for a missing value, has no operator, reference or function.
_SIGNED_NUMBER = r"^ *([+-][0-9.,'’% \u{a0}\u{202f}\p{Sc}]*([0-9][eE][+-]?[0-9]+)?|-+) *$"


def validate_output(source: Path, out: Path) -> None:
    """Rejects an output path that is the input or cannot be written."""
    validate_format(out)
    if out.exists() and source.exists() and out.samefile(source):
        raise ValueError(f"{out} is the input; choose another --out")
    if out.suffix.lower() in WORKBOOK_SUFFIXES:
        raise ValueError(f"{out}: workbooks can be read but not written; end --out in .csv or .parquet")
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{out} would become part of the input; choose an --out outside {source}")
    if out.is_dir():
        raise ValueError(f"{out} is a directory; --out takes a file name")
    if not out.parent.is_dir():
        raise ValueError(f"there is no directory {out.parent} for {out.name}")


def write_file(
    file: TableFile, added: pl.DataFrame, out: Path, *, decimal_comma: bool, numeric_names: Collection[str]
) -> None:
    """Writes the cells of `file` and the `added` columns, in the format of the suffix of `out`.

    The text columns in `numeric_names` are known to hold only numbers, and are not searched for formulas.
    """
    validate_output(file.path, out)
    table = file.cells.hstack(added)
    try:
        with open_atomic(out) as stream:
            if is_parquet(out):
                table.write_parquet(stream, metadata=None if file.typed else UNTYPED_METADATA)
            else:
                _write_csv(file, table, stream, out.suffix, decimal_comma, numeric_names)
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"cannot write {out}: {str(error).splitlines()[0]}") from error


def _escape_formulas(text: pl.Series) -> pl.Series:
    """Prefixes an apostrophe to each cell that a spreadsheet would evaluate as a formula."""
    has_prefix = text.str.contains(_FORMULA_PREFIX).fill_null(False)
    candidates = text.filter(has_prefix)
    is_formula = ~candidates.str.contains(_SIGNED_NUMBER)
    if not is_formula.any():
        return text
    return text.clone().scatter(has_prefix.arg_true().filter(is_formula), "'" + candidates.filter(is_formula))


def _to_csv_column(column: pl.Series) -> pl.Series:
    """Converts the dtypes that CSV lacks to text, and escapes all text."""
    if column.dtype == pl.Duration:
        column = column.dt.to_string("iso")
    elif column.dtype == pl.Binary:
        column = column.bin.encode("hex")
    is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum)
    return _escape_formulas(column.cast(pl.String)) if is_text else column


def _write_csv(
    file: TableFile,
    table: pl.DataFrame,
    out: BinaryIO,
    suffix: str,
    decimal_comma: bool,
    numeric_names: Collection[str],
) -> None:
    header = file.header + table.columns[len(file.header) :]
    is_numeric = [name in numeric_names for name in table.columns]
    if len(set(header)) == len(header):
        table.columns = header
    columns = [
        element if is_numeric[index] else _to_csv_column(element)
        for index, column in enumerate(table)
        for element in flatten_column(column)
    ]
    names = _escape_formulas(pl.Series([column.name for column in columns]))
    pl.DataFrame(dict(zip(names, columns, strict=True))).write_csv(
        out,
        separator=file.separator or ",",
        decimal_comma=decimal_comma,
        time_format="%H:%M:%S%.f",
        compression=_COMPRESSION.get(suffix.lower(), "uncompressed"),
        check_extension=False,
    )
