"""Reads CSV, Excel and Parquet files without changing a cell."""

import csv
import datetime
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import fastexcel
import polars as pl

# In order of preference: a file with semicolons may have as many commas, in its numbers.
_SEPARATORS = ";\t|,"
_HEADER_SEARCH_LINES = 200
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
# Marks a Parquet file whose columns are all text because they came from CSV.
UNTYPED_METADATA = {"omegabuffer.cells": "text"}
_NUMBER = r"^[+-]?[\d.,]+([eE][+-]?\d+)?$"
_EXCEL_EPOCH = datetime.date(1899, 12, 31)  # The date of a cell that holds only a time of day.
_UNSUPPORTED = {".zip", ".bz2", ".xz", ".json", ".feather"}

# Without a handler, Python prints fastexcel's warning about each empty column.
logging.getLogger("fastexcel").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class TableFile:
    """The cells of a file. They are all text unless it is `typed`, and `separator` is None except for CSV.

    `header` has the names as written, which may be empty; the columns of `cells` have usable ones.
    """

    path: Path
    header: list[str]
    cells: pl.DataFrame
    separator: str | None
    typed: bool = False


def read_file(path: Path) -> TableFile:
    """Reads a table, leaving out empty rows and any title above the header."""
    validate_format(path)
    if not path.is_file() and not path.is_dir():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        if path.is_dir() or is_parquet(path):
            file = _read_parquet(path)
        elif path.suffix.lower() in WORKBOOK_SUFFIXES:
            file = _read_workbook(path)
        else:
            with _lift_csv_field_limit():
                file = _read_csv(path)
    except (pl.exceptions.PolarsError, csv.Error, fastexcel.FastExcelError) as error:
        cause = str(error).splitlines()[0]
        if "utf" in cause.lower():
            cause = "it is not UTF-8 text; save it as CSV UTF-8"
        elif "type combination" in cause:
            cause = "a column mixes durations with other cells; empty those, or save it as CSV UTF-8"
        elif "new-line" in cause:
            cause = "its lines end in a bare carriage return; save it as CSV UTF-8"
        raise ValueError(f"cannot read {path}: {cause}") from error
    if file.cells.is_empty():
        raise ValueError(f"{path} has no rows")
    return file


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def validate_format(path: Path) -> None:
    if path.suffix.lower() in _UNSUPPORTED:
        raise ValueError(
            f"{path}: {path.suffix} is not supported; use .csv, .csv.gz, .csv.zst, .xlsx or .parquet"
        )


def _read_parquet(path: Path) -> TableFile:
    parts = _list_parquet_parts(path) if path.is_dir() else [path]
    cells = pl.read_parquet(parts, glob=False, hive_partitioning=False)
    if any("=" in str(part.parent.relative_to(path)) for part in parts if part != path):
        cells = cells.with_columns(_read_partition_keys(path, parts).drop(cells.columns, strict=False))
    typed = not UNTYPED_METADATA.items() <= pl.read_parquet_metadata(parts[0]).items()
    return TableFile(path, cells.columns, cells, None, typed)


def _list_parquet_parts(directory: Path) -> list[Path]:
    """Lists the parts in natural order: 1, 2, 10. Names that start with _ or a dot are writers' metadata."""
    parts = [
        part
        for part in directory.rglob("*")
        if is_parquet(part)
        and part.is_file()
        and not any(name.startswith(("_", ".")) for name in part.relative_to(directory).parts)
    ]
    if not parts:
        raise ValueError(f"{directory} is a directory with no .parquet file in it")
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(32), str(part)))


def _read_partition_keys(directory: Path, parts: list[Path]) -> pl.DataFrame:
    """Returns the Hive keys of each row. polars also parses those above `directory`, which are dropped."""
    names = [name.partition("=")[0] for name in parts[0].parent.relative_to(directory).parts if "=" in name]
    return pl.scan_parquet(parts, glob=False, hive_partitioning=True).select(names).collect()


def _read_workbook(path: Path) -> TableFile:
    workbook = fastexcel.read_excel(path.read_bytes())
    load_sheet = partial(workbook.load_sheet, 0, header_row=None)
    grid = load_sheet(skip_rows=0, n_rows=_HEADER_SEARCH_LINES, dtypes="string").to_polars()
    if grid.is_empty():
        raise ValueError(f"the first sheet of {path} is empty")
    rows = [[cell or "" for cell in row] for row in grid.rows()]
    width = sum(column.count() > 0 for column in grid)
    start = next((index for index, row in enumerate(rows) if _is_header_candidate(row, width)), 0)
    if start + 1 == len(rows) < _HEADER_SEARCH_LINES:
        raise ValueError(f"{path} has no rows")
    cells = load_sheet(skip_rows=start + 1, schema_sample_rows=None).to_polars()
    numbers = load_sheet(skip_rows=start + 1, dtypes="float").to_polars()
    columns = zip(_build_column_names(path, rows[start]), rows[start], cells, numbers, strict=True)
    used = [
        (header, _refine_excel_column(column, values).alias(name))
        for name, header, column, values in columns
        if header or column.count()
    ]
    cells = _drop_empty_rows(pl.DataFrame([column for _, column in used]))
    return TableFile(path, [header for header, _ in used], cells, None, typed=True)


def _refine_excel_column(column: pl.Series, numbers: pl.Series) -> pl.Series:
    """Restores the types that Excel stores as floats or datetimes. `numbers` is `column` read as floats."""
    if column.dtype == pl.String:
        # In a column that also holds text, fastexcel rounds numbers to nine decimals.
        is_rounded = (column.cast(pl.Float64, strict=False) != numbers).fill_null(False)
        return numbers.cast(pl.String).zip_with(is_rounded, column)
    if column.dtype.is_float() and ((column % 1 == 0) & (column.abs() < 2**53)).all():
        return column.cast(pl.Int64)
    if column.dtype == pl.Datetime and (column.dt.date() == _EXCEL_EPOCH).all():
        return column.dt.time()
    if column.dtype == pl.Datetime and (column.dt.truncate("1d") == column).all():
        return column.dt.date()
    return column


def _read_csv(path: Path) -> TableFile:
    lines = pl.scan_lines(path, glob=False)
    first_lines = lines.head(_HEADER_SEARCH_LINES).collect().to_series()
    separator, title_lines, header = _find_header(path, [line.lstrip("\ufeff") for line in first_lines])
    read_cells = partial(
        pl.read_csv,
        separator=separator,
        has_header=False,
        schema=dict.fromkeys(_build_column_names(path, header), pl.String),
        missing_columns="insert",
        glob=False,
    )
    try:
        cells = read_cells(path, skip_lines=title_lines)
    except pl.exceptions.ComputeError:
        # polars rejects a quote inside an unquoted cell, such as 12" pipe. The csv module requotes it.
        text = (line.lstrip("\ufeff") + "\n" for line in lines.slice(title_lines).collect().to_series())
        requoted = io.StringIO()
        csv.writer(requoted, delimiter=separator).writerows(
            csv.reader(text, delimiter=separator, strict=True)
        )
        cells = read_cells(requoted.getvalue().encode())
    return TableFile(path, header, _drop_empty_rows(cells[1:]), separator)


@contextmanager
def _lift_csv_field_limit() -> Iterator[None]:
    previous_limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _build_column_names(path: Path, header: list[str]) -> list[str]:
    names = [name.strip() or f"column {position}" for position, name in enumerate(header, start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} has more than one column named {repeated[0]!r}")
    return names


def _drop_empty_rows(cells: pl.DataFrame) -> pl.DataFrame:
    indices = pl.int_range(len(cells), eager=True)
    for column in cells:  # Each column checks only the rows that are empty so far.
        values = column.gather(indices)
        is_empty = (
            values.str.strip_chars().fill_null("") == "" if values.dtype == pl.String else values.is_null()
        )
        indices = indices.filter(is_empty)
    return cells.filter(~pl.int_range(pl.len()).is_in(indices.implode())) if len(indices) else cells


def _is_header_candidate(row: list[str], width: int) -> bool:
    """A title fills few of its row's cells. A header may be wider than rows that end early."""
    return len(row) >= width and 2 * sum(bool(cell.strip()) for cell in row) > width


def _find_header(path: Path, lines: list[str]) -> tuple[str, int, list[str]]:
    """The separator that splits most lines alike, the number of lines above the header, and the header."""
    best_match_count, best = 0, None
    for separator in _SEPARATORS:
        reader = csv.reader((line + "\n" for line in lines), delimiter=separator)
        rows, start = [], 0
        for row in reader:
            if sum(bool(cell.strip()) for cell in row) > 1:
                rows.append((start, row))
            start = reader.line_num
        for width, match_count in Counter(len(row) for _, row in rows).most_common(1):
            first = next(
                (index for index, (_, row) in enumerate(rows) if _is_header_candidate(row, width)), None
            )
            if first is not None and match_count > best_match_count:
                best_match_count, best = match_count, (separator, *_complete_header(rows, first))
    if best is None:
        filled = [number for number, line in enumerate(lines) if line.strip()]
        if not filled:
            raise ValueError(f"{path} is empty")
        return ",", filled[0], next(csv.reader([lines[filled[0]]]))
    return best


def _complete_header(rows: list[tuple[int, list[str]]], first: int) -> tuple[int, list[str]]:
    """The first row of full width, unless that is data under a header that is one name short.

    R and pandas write no name for a column of row names, and some programs end each row with a separator.
    """
    start, row = rows[first]
    if first and len(rows[first - 1][1]) == len(row) - 1 and any(re.match(_NUMBER, cell) for cell in row):
        start, names = rows[first - 1]
        trailing = not any(cells[-1].strip() for _, cells in rows[first:])
        return start, [*names, ""] if trailing else ["", *names]
    return start, row
