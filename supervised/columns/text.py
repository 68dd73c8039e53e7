"""Normalises text cells, and holds the options that say how to parse them."""

from dataclasses import dataclass
from typing import cast

import polars as pl

# Missing-value markers among numbers and dates. Among categories they are names: NA may be North America.
NULL_TOKENS = ("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "-", "–", "—", "?", ".", "\\n")
DATE_ORDERS = ("day-first", "month-first", "year-first")
_SAMPLE_CELL_COUNT = 1000


@dataclass(frozen=True)
class Notation:
    """How a table's cells are written.

    Attributes:
        decimal: The decimal mark to assume where a column's own numbers do not determine it.
        dates: One of `DATE_ORDERS`, a `strftime` format, or "numbers" for times that are not dates.
        null_tokens: Normalised texts that are missing values in a column of numbers or dates.
    """

    decimal: str | None = "."
    dates: str | None = None
    null_tokens: tuple[str, ...] = NULL_TOKENS

    def __post_init__(self) -> None:
        if self.dates not in (None, "numbers", *DATE_ORDERS) and not self.date_format:
            raise ValueError(
                f"--dates takes {', '.join(DATE_ORDERS)}, numbers or a format such as %d/%m/%Y, "
                f"not {self.dates!r}"
            )

    @property
    def date_format(self) -> str | None:
        return self.dates if self.dates and "%" in self.dates else None


def normalize_text(column: pl.Series, null_tokens: tuple[str, ...] = ()) -> pl.Series:
    """Returns `column` in lower case and stripped, with null for blank cells and for `null_tokens`."""

    def normalize(cells: pl.Series) -> pl.Series:
        text = cells.str.normalize("NFKC").str.strip_chars().str.to_lowercase()
        return text.set(text.is_in(["", *null_tokens]).fill_null(True), None)

    if len(column) <= _SAMPLE_CELL_COUNT or cast(int, column.approx_n_unique()) > len(column) / 10:
        return normalize(column)
    distinct = column.unique()  # Dates and categories repeat, and a lookup is several times faster.
    return column.replace_strict(distinct, normalize(distinct), return_dtype=pl.String)


def sample_cells(column: pl.Series) -> pl.Series:
    """Returns a bounded number of evenly spaced non-null cells."""
    cells = column.drop_nulls()
    return cells.gather_every(1 + len(cells) // _SAMPLE_CELL_COUNT)


def build_cell_error(column: pl.Series, is_invalid: pl.Series, message: str) -> ValueError:
    """Returns an error that names the column, and the row and text of the first invalid cell."""
    row = is_invalid.arg_true()[0]
    return ValueError(f"column {column.name!r}, data row {row + 1}: {column[row]!r} {message}")
