"""A user's table: find its columns, read them as numbers, and write it back with results added."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from omegabuffer.supervised.columns import (
    FeatureMatrix,
    encode_features,
    is_category,
    parsing,
    to_float_array,
)
from omegabuffer.supervised.columns.encoding import flatten_column
from omegabuffer.supervised.columns.text import NULL_TOKENS, Notation, normalize_text
from omegabuffer.supervised.tables.reader import read_file
from omegabuffer.supervised.tables.writer import validate_output, write_file

_MARKS = {"point": ".", "comma": ","}


class Table:
    """A CSV, Excel or Parquet table.

    Column names may be given in any letter case. `action[0]` names an element of the array column `action`.

    Args:
        path: The file, or a directory of Parquet files. CSV may be compressed (.gz, .zst) and separated by
            commas, semicolons, tabs or bars. Of an Excel workbook, the first sheet is read.
        decimal: "point" or "comma", for a table whose numbers can be read both ways.
        dates: "day-first", "month-first", "year-first", a `strftime` format, or "numbers".
        missing: The texts that are missing values in every column. By default, `NULL_TOKENS` are missing
            among numbers and dates. A blank cell is always missing.
        categorical: Columns whose numbers name categories.

    Raises:
        ValueError: From any method, with the column and the row at fault.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        decimal: str | None = None,
        dates: str | None = None,
        missing: Iterable[str] | None = None,
        categorical: Iterable[str] = (),
    ) -> None:
        self._file = read_file(Path(path))
        self._missing = normalize_text(pl.Series(list(missing or ()), dtype=pl.String)).drop_nulls().to_list()
        text = self._file.cells.select(pl.col(pl.String))
        mark = _MARKS[decimal] if decimal else parsing.detect_decimal_mark(text, self._missing)
        if mark is None and self._file.separator in (",", None):
            mark = "."
        self._notation = Notation(mark, dates, NULL_TOKENS if missing is None else ())
        self._numeric_names: set[str] = set()  # The text columns that have parsed as numbers so far.
        self._categorical = {self.resolve_name(name) for name in categorical}

    def __len__(self) -> int:
        return len(self._file.cells)

    @property
    def names(self) -> list[str]:
        return self._file.cells.columns

    def resolve_name(self, name: str) -> str:
        """Returns the column name that matches `name`, ignoring letter case and underscores."""
        if name in self.names:
            return name
        names = [*self.names, *self._find_elements(name)]
        matches = [candidate for candidate in names if _normalize_name(candidate) == _normalize_name(name)]
        if len(matches) == 1:
            return matches[0]
        by_normalized_name = {_normalize_name(candidate): candidate for candidate in names}
        if close := difflib.get_close_matches(_normalize_name(name), by_normalized_name, n=1):
            hint = f"did you mean {by_normalized_name[close[0]]!r}?"
        else:
            hint = f"it has {', '.join(map(repr, self.names[:12]))}{', ...' * (len(self.names) > 12)}"
        raise ValueError(f"{self._file.path} has no column {name!r}; {hint}")

    def read_column(self, name: str) -> pl.Series:
        """Returns a column as numbers, dates or categories, with null in its empty cells."""
        return self._parse(self._get_cells(name))

    def numbers(self, name: str) -> np.ndarray:
        """Returns a numeric column as float64, with NaN in its empty cells."""
        return to_float_array(self._reject_text(self.read_column(name), "numbers"))

    def read_times(self, name: str) -> pl.Series:
        """Returns a column of numbers or dates. Numbers such as 20240131 are dates."""
        times = parsing.parse_times(self._mask_missing(self._get_cells(name)), self._notation)
        return self._reject_text(times, "numbers or dates")

    def iterate_inputs(self, exclude: Iterable[str] = ()) -> Iterator[pl.Series]:
        """Yields the other columns, and the elements of arrays, parsed as those of a data frame would be."""
        excluded = {self.resolve_name(name) for name in exclude}
        for column in self._file.cells.drop(excluded & set(self.names)):
            for element in flatten_column(column):
                if element.name not in excluded:
                    yield self._parse(element, is_input=True)

    def encode_inputs(self, exclude: Iterable[str] = ()) -> FeatureMatrix:
        """Every other column as numbers without missing values; see `encode_features`."""
        return encode_features(self.iterate_inputs(exclude), len(self))

    def validate_output(self, out: str | Path, added: Iterable[str]) -> None:
        """Raises the errors that `write` would raise, before any computation."""
        validate_output(self._file.path, Path(out))
        for name in added:
            if name in self.names:
                raise ValueError(f"{self._file.path} already has a column {name!r}; rename or remove it")

    def write(self, out: str | Path, added: Mapping[str, np.ndarray | pl.Series]) -> None:
        """Writes the same rows in the same order, with columns added. NaN becomes an empty cell."""
        self.validate_output(out, added)
        columns = pl.DataFrame(dict(added), nan_to_null=True)
        write_file(
            self._file,
            columns,
            Path(out),
            decimal_comma=self._notation.decimal == ",",
            numeric_names=self._numeric_names,
        )

    def _find_elements(self, name: str) -> dict[str, pl.Series]:
        """Returns the elements of each array column whose name is a prefix of `name`."""
        return {
            element.name: element
            for column in self._file.cells
            if column.dtype.is_nested() and _normalize_name(name).startswith(_normalize_name(column.name))
            for element in flatten_column(column)
        }

    def _get_cells(self, name: str) -> pl.Series:
        name = self.resolve_name(name)
        return self._file.cells[name] if name in self.names else self._find_elements(name)[name]

    def _mask_missing(self, column: pl.Series) -> pl.Series:
        return parsing.mask_missing(column, self._missing) if self._missing else column

    def _parse(self, column: pl.Series, *, is_input: bool = False) -> pl.Series:
        column = self._mask_missing(column)
        if column.name in self._categorical:
            return parsing.to_categorical(column, self._notation)
        if column.dtype == pl.String:
            parse = parsing.parse_input if is_input and self._file.typed else parsing.parse_column
            column = parse(column, self._notation)
            if column.dtype.is_float() and not self._missing:
                self._numeric_names.add(column.name)
        return column.fill_nan(None) if column.dtype.is_float() else column

    def _reject_text(self, column: pl.Series, expected: str) -> pl.Series:
        column = column.fill_nan(None) if column.dtype.is_float() else column
        if column.null_count() == len(column):
            raise ValueError(f"column {column.name!r} is empty")
        if column.dtype.is_nested():
            element = next(flatten_column(column), column).name
            raise ValueError(f"column {column.name!r} holds arrays; name one element, such as {element!r}")
        if is_category(column):
            text = self._get_cells(column.name).filter(column.is_not_null()).cast(pl.String, strict=False)
            example = text[text.cast(pl.Float64, strict=False).is_null().arg_max() or 0]
            raise ValueError(f"column {column.name!r} must hold {expected}, but has {example!r}")
        return column


def _normalize_name(name: str) -> str:
    return " ".join(name.removeprefix("'").replace("_", " ").casefold().split())
