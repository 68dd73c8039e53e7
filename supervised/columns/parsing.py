"""Infers whether a column of text holds numbers, dates or categories, and parses it."""

from collections.abc import Iterable

import polars as pl

from omegabuffer.supervised.columns.dates import (
    has_dates,
    parse_dates,
    parse_formatted_dates,
    parse_numeric_dates,
)
from omegabuffer.supervised.columns.encoding import MAX_CATEGORIES, is_category
from omegabuffer.supervised.columns.text import (
    NULL_TOKENS,
    Notation,
    build_cell_error,
    normalize_text,
    sample_cells,
)

_BOOLEAN_TOKENS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

# With each decimal mark, the other one may group thousands.
_THOUSANDS = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"^[+-]?(([1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}}|\d+)(\{mark}\d*)?|\{mark}\d+|inf)"
    r"(e[+-]?\d+)?$"
    for mark, group in _THOUSANDS.items()
}


def detect_decimal_mark(columns: Iterable[pl.Series], missing: Iterable[str] = ()) -> str | None:
    """Returns the decimal mark that `columns` determine, or None: 1.5 determines it, and 1.500 does not."""
    detected = set()
    for column in columns:
        text = normalize_text(sample_cells(column), (*NULL_TOKENS, *missing)).drop_nulls()
        marks = _find_decimal_marks(_strip_number_symbols(text))
        if len(marks) == 1:
            detected.update(marks)
    return detected.pop() if len(detected) == 1 else None


def parse_column(column: pl.Series, notation: Notation) -> pl.Series:
    """Parses a column of text as numbers, as dates, or else as normalised categories."""
    if notation.decimal == ".":
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.null_count() == column.null_count():
            return numbers
    names = normalize_text(column)
    text = names.set(names.is_in(notation.null_tokens).fill_null(False), None)
    sample = sample_cells(text)
    if sample.is_in(list(_BOOLEAN_TOKENS)).all() and text.is_in(list(_BOOLEAN_TOKENS)).all():
        if text.count() and (names == "none").any():  # A third answer beside yes and no.
            return names
        return text.replace_strict(_BOOLEAN_TOKENS, default=None, return_dtype=pl.Float64)
    numeric = _strip_number_symbols(sample).str.contains("|".join(_NUMBER.values()))
    # A few codes such as 1, 2 and "3+" are categories. Many distinct numbers and one word are an error.
    if numeric.all() or (numeric.sum() > 0.8 * len(sample) and sample.n_unique() > 20):
        return _parse_numbers(column, _strip_number_symbols(text), notation.decimal)
    if (dates := parse_formatted_dates(column, notation, strict=False)) is not None:
        return dates
    return parse_dates(column, notation) if has_dates(sample) else names


def parse_input(column: pl.Series, notation: Notation) -> pl.Series:
    """`parse_column` for text from a typed source, where recurring integers are category names."""
    parsed = parse_column(column, notation)
    if parsed.dtype.is_float() and parsed.n_unique() <= min(MAX_CATEGORIES, len(parsed) / 10):
        text = normalize_text(column, notation.null_tokens)
        if text.str.contains(r"^\d+$").all():
            return text
    return parsed


def parse_times(column: pl.Series, notation: Notation) -> pl.Series:
    """Parses a column of any dtype as dates or numbers, if it holds either. 20240131 is a date."""
    if column.dtype.is_nested() or not (is_category(column) or column.dtype.is_numeric()):
        return column
    text = column.cast(pl.String)
    if (dates := parse_formatted_dates(text, notation, strict=True)) is not None:
        return dates
    parsed = parse_column(text, notation) if is_category(column) else column
    if not parsed.dtype.is_numeric() or not parsed.count() or notation.dates == "numbers":
        return parsed
    return parse_numeric_dates(text, parsed, notation)


def mask_missing(column: pl.Series, texts: list[str]) -> pl.Series:
    """Returns `column` with null in each cell that equals one of the normalised `texts`."""
    if column.dtype.is_numeric():
        numbers = pl.Series(texts, dtype=pl.String).cast(pl.Float64, strict=False)
        dtype = column.dtype if column.dtype.is_float() else pl.Float64
        is_missing = column.cast(dtype).is_in(numbers.cast(dtype).drop_nulls().implode())
    elif column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Date, pl.Datetime):
        text = normalize_text(column.cast(pl.String))
        is_missing = text.is_in(texts) | text.str.replace(r"\.0+$|[ t]00:00:00(\.0+)?$", "").is_in(texts)
    else:
        return column
    return pl.select(pl.when(~is_missing).then(column)).to_series().alias(column.name)


def to_categorical(column: pl.Series, notation: Notation) -> pl.Series:
    """Returns the column's values as category names, so that 7 and 7.0 are equal."""
    names = normalize_text(column.cast(pl.String))
    text = normalize_text(names, notation.null_tokens)
    is_numeric = text.cast(pl.Float64, strict=False).count() == text.count()
    return (text if is_numeric else names).str.replace(r"^(-?\d+)\.0$", "$1").cast(pl.Categorical)


def _strip_number_symbols(text: pl.Series) -> pl.Series:
    """Without currency, percent signs and the spaces or apostrophes that group digits; (5) and 5- are -5."""
    stripped = text.str.replace_all(r"[\s'’%\p{Sc})]", "")
    return stripped.str.replace(r"^[−(](.+)|^([\d.,]+)-$", "-${1}${2}")


def _find_decimal_marks(stripped: pl.Series) -> list[str]:
    return [mark for mark, pattern in _NUMBER.items() if stripped.str.contains(pattern).all()]


def _parse_numbers(column: pl.Series, stripped: pl.Series, decimal: str | None) -> pl.Series:
    marks = _find_decimal_marks(stripped)
    if not marks:
        is_invalid = min((~stripped.str.contains(pattern) for pattern in _NUMBER.values()), key=pl.Series.sum)
        raise build_cell_error(
            column, is_invalid, "is not a number like the others; correct it, or pass it to --missing"
        )
    if len(marks) > 1 and decimal is None and (marked := stripped.str.contains("[.,]")).any():
        raise build_cell_error(column, marked, "is ambiguous; pass --decimal point or --decimal comma")
    mark = decimal if decimal in marks else marks[0]
    plain = stripped.str.replace_all(_THOUSANDS[mark], "", literal=True).str.replace(",", ".", literal=True)
    numbers = plain.cast(pl.Float64)
    return numbers / (1 + 99 * column.str.contains("%", literal=True).cast(pl.Float64))
