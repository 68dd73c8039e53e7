"""Parses dates in common notations, and rejects text that has more than one reading."""

import datetime
import re

import polars as pl

from omegabuffer.supervised.columns.text import (
    DATE_ORDERS,
    Notation,
    build_cell_error,
    normalize_text,
    sample_cells,
)

_DATETIME_PATTERN = (
    r"^(?<date>.+?)(?:[t ,]+(?<hour>\d{1,2}):(?<minute>[0-5]\d)(?::(?<second>[0-6]\d(?:\.\d+)?))?"
    r" ?(?<half>[ap]m)? ?(?:z|utc|gmt|(?<sign>[+-])(?<zone_hour>\d\d):?(?<zone_minute>\d\d)?)?)?$"
)
# Formats apply once separators are spaces. Those of one order never read the same text in two ways.
_UNAMBIGUOUS_FORMATS = [
    "%Y %m %d",
    "%d %B %Y",
    "%B %d %Y",
    "%Y %B %d",
    "%B %d %y",
    "%Y %m",
    "%m %Y",
    "%B %Y",
    "%Y%m%d",
    "%G w%V %u",
]
_FORMATS_BY_ORDER = {
    "day-first": ["%d %m %Y", "%d %m %y", "%d %B %y"],
    "month-first": ["%m %d %Y", "%m %d %y", "%d %B %y"],
    "year-first": ["%y %m %d", "%y %B %d"],
}
# The width of each field is checked first, because %Y alone would read 24 as a year of the first century.
_FIELD_PATTERNS = {"%m%d": r"\d{4}", "%Y": r"\d{4}", "%G": r"\d{4}", "%y": r"\d\d", "%B": "[a-z]+"}
_FIRST_MONTHS = {"q1": "1", "q2": "4", "q3": "7", "q4": "10", "h1": "1", "h2": "7"}
_MAX_YEARS_AHEAD = 20

# Dates that are also numbers, and the replacement that separates their fields.
_YEAR = r"((?:19|20)\d\d)"
_NUMERIC_DATE_PATTERNS = {
    rf"^{_YEAR}[.,]?(\d\d?)$": "$1-$2",
    rf"^(\d\d?)[.,]?{_YEAR}$": "$2-$1",
    rf"^(\d\d?)(\d\d){_YEAR}$": "$1-$2-$3",
    r"^(\d\d?)(\d\d)(\d\d)$": "$1-$2-$3",
}


def has_dates(sample: pl.Series) -> bool:
    """Returns whether most of the normalised cells in `sample` are dates in some order."""
    formats = _UNAMBIGUOUS_FORMATS + [name for names in _FORMATS_BY_ORDER.values() for name in names]
    return _parse_days(_split_dates(sample)["date"], formats).null_count() < 0.2 * len(sample)


def parse_dates(column: pl.Series, notation: Notation) -> pl.Series:
    """Parses dates, with or without a time of day. Those with an offset are converted to UTC."""
    text = normalize_text(column, notation.null_tokens)
    distinct = text.drop_nulls().unique(maintain_order=True)
    parts = _split_dates(distinct)
    candidates = {
        order: _parse_days(parts["date"], _UNAMBIGUOUS_FORMATS + _FORMATS_BY_ORDER[order])
        for order in DATE_ORDERS
    }
    complete = {order: days for order, days in candidates.items() if not days.has_nulls()}
    if (order := _get_date_order(notation)) in complete:
        complete = {order: complete[order]}
    elif notation.dates in ("day-first", "month-first"):
        candidates, complete = {notation.dates: candidates[notation.dates]}, {}
    elif "day-first" in complete and distinct.str.contains(r"^\d+\.\d+\.").all():
        complete.pop("month-first", None)  # No locale writes the month first with dots.
    if not complete:
        is_invalid = min(candidates.values(), key=pl.Series.null_count).is_null()
        message = "is not a date like the others; --missing marks it as empty, and --dates takes a format"
        raise build_cell_error(column, text == distinct.filter(is_invalid)[0], message)
    days = next(iter(complete.values()))
    for other in complete.values():
        if (days != other).any():
            index = (days != other).arg_true()[0]
            options = " or ".join(f"--dates {order} ({dates[index]})" for order, dates in complete.items())
            message = f"is ambiguous, like all its dates; pass {options}"
            raise build_cell_error(column, text == distinct[index], message)
    has_short_year = parts["date"].str.contains(r"\d{4}").not_()
    timestamps = _assign_centuries(days, has_short_year, column.name).cast(pl.Datetime("us"))
    return text.replace_strict(distinct, timestamps + _parse_time_of_day(parts), default=None)


def parse_formatted_dates(column: pl.Series, notation: Notation, *, strict: bool) -> pl.Series | None:
    """Parses text by `notation.date_format`. A mismatch raises an error if `strict`, or else returns None."""
    if not (date_format := notation.date_format):
        return None
    is_missing = normalize_text(column, notation.null_tokens).is_null()
    text = column.str.strip_chars().set(is_missing, None)
    # polars needs every field, so an hour, week, month or year is completed to its start.
    if re.search("%[VWU]", date_format):
        defaults = {} if re.search("%[uwaA]", date_format) else {" %u": " 1"}
    elif re.search("%[deFDjsx+c]", date_format):
        defaults = {}
    else:
        defaults = {" %d": " 1"} if re.search("%[mbB]", date_format) else {" %m %d": " 1 1"}
    if re.search("%[HI]", date_format) and "%M" not in date_format:
        defaults[" %M"] = " 00"
    try:
        timestamps = (text + "".join(defaults.values())).str.to_datetime(
            date_format + "".join(defaults), time_unit="us", strict=False
        )
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"--dates {date_format!r}: {str(error).splitlines()[0]}") from error
    is_invalid = timestamps.is_null() & ~is_missing
    if "%Y" in date_format:
        is_invalid |= ~text.str.contains(r"\d{4}").fill_null(True)
    if not is_invalid.any():
        has_short_year = timestamps.is_not_null() & bool(re.search("%[yD]", date_format))
        return _assign_centuries(timestamps.dt.replace_time_zone(None), has_short_year, column.name)
    if strict:
        raise build_cell_error(column, is_invalid, f"does not match --dates {date_format!r}")
    return None


def parse_numeric_dates(column: pl.Series, numbers: pl.Series, notation: Notation) -> pl.Series:
    """Returns the dates that `numbers` encode, such as 20240131, 31012024 or 2023.10, or else `numbers`.

    Args:
        column: The cells as text, which keeps the trailing zero of 2023.10.
        numbers: The same cells as numbers.
        notation: Its `dates` selects among several readings.
    """
    values = numbers.cast(pl.Float64).fill_nan(None)
    for day in (values, 100 * values + 1):
        is_ordinary = day.is_between(19000101, 21001231)
        if is_ordinary.any() and (is_ordinary | (day // 10_000 == 9999)).all():
            days = day.cast(pl.String).str.to_date("%Y%m%d.0", strict=False)
            if days.null_count() == values.null_count():
                return days
    if not sample_cells(column.filter(values.is_not_null())).str.contains(r"^\s*\d[\d.,]{4,9}\s*$").all():
        return numbers
    text = column.str.strip_chars().set(values.is_null(), None).str.replace(r"^(\d{5,})\.0$", "$1")
    if text.str.contains(rf"^{_YEAR}[.,]\d\d?$").all():
        return _parse_year_fractions(text, numbers)
    for pattern, replacement in _NUMERIC_DATE_PATTERNS.items():
        if not text.str.contains(pattern).all():
            continue
        separated = text.str.replace(pattern, replacement).str.replace(r"^(\d)-", "0$1-")
        fields = separated.str.replace_all("-", " ")
        readings = [_parse_days(fields, _UNAMBIGUOUS_FORMATS + names) for names in _FORMATS_BY_ORDER.values()]
        # Numbers stay numbers unless a reading as dates would sort the rows differently.
        if any(
            days.null_count() == values.null_count()
            and (notation.dates or not days.rank("dense").equals(values.rank("dense")))
            for days in readings
        ):
            return parse_dates(separated, notation)
    return numbers


def _parse_year_fractions(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """Reads 2023.10 as a month where the other cells show that it is one, and 2023.25 as a number."""
    suffixes = set(text.str.slice(5).drop_nulls().unique())
    padded = {f"{month:02}" for month in range(1, 13)}
    if suffixes <= padded | {"1"} and any(suffix.startswith("0") for suffix in suffixes):
        text = text.str.replace(r"[.,]1$", ".10")  # Saved as a float, October loses its zero.
    elif suffixes <= {str(month) for month in range(1, 13)} and suffixes & {"10", "11", "12"}:
        if "1" in suffixes and "10" not in suffixes:
            message = (
                "is ambiguous: January, or October without its zero; write the months as 2023-10, "
                "or pass --dates %Y.%m or --dates numbers"
            )
            raise build_cell_error(text, text.str.slice(5) == "1", message)
    elif min(map(len, suffixes)) == 1 and (has_zero := text.str.contains(r"[.,][1-9]0$")).any():
        message = "is ambiguous; pass --dates %G.%V for a year and a week, or --dates numbers"
        raise build_cell_error(text, has_zero, message)
    else:
        return numbers
    return _parse_days(text.str.replace("[.,]", " "), ["%Y %m"])


def _get_date_order(notation: Notation) -> str | None:
    """Returns the order that `notation.dates` names, or that the first field of its format implies."""
    first_field = re.search("%([dmy])", notation.date_format or "")
    return DATE_ORDERS["dmy".index(first_field[1])] if first_field else notation.dates


def _assign_centuries(dates: pl.Series, has_short_year: pl.Series, name: str) -> pl.Series:
    """Moves two-digit years into the 100-year window, ending now or soon, in which they span least."""
    if not has_short_year.any():
        return dates
    years = dates.dt.year()
    distinct = years.filter(has_short_year).unique().to_list()
    this_year = datetime.date.today().year
    windows = [
        [last - (last - year) % 100 for year in distinct]
        for last in range(this_year, this_year + _MAX_YEARS_AHEAD + 1)
    ]
    min_span = min(max(window) - min(window) for window in windows)
    best = [window for window in windows if max(window) - min(window) == min_span]
    if len({min(window) % 100 for window in best}) > 1:
        raise ValueError(f"column {name!r} has two-digit years of unknown century; write four digits")
    full_years = years.replace(distinct, best[0]).zip_with(has_short_year, years)
    return dates.dt.offset_by((full_years - years).cast(pl.String) + "y")


def _parse_time_of_day(parts: pl.DataFrame) -> pl.Series:
    """Returns the duration from the start of each date in UTC."""

    def get_field(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Float64).fill_null(0)

    hour = pl.when(pl.col("half").is_null()).then(get_field("hour")).otherwise(get_field("hour") % 12)
    hour += 12 * pl.col("half").eq_missing("pm")
    sign = 1 - 2 * pl.col("sign").eq_missing("-")
    offset = sign * (60 * get_field("zone_hour") + get_field("zone_minute"))
    seconds = 60 * (60 * hour + get_field("minute") - offset) + get_field("second")
    return parts.select(pl.duration(microseconds=(1e6 * seconds).round().cast(pl.Int64))).to_series()


def _split_dates(text: pl.Series) -> pl.DataFrame:
    parts = text.str.extract_groups(_DATETIME_PATTERN).struct.unnest()
    date = pl.col("date").str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", "")
    date = date.str.replace(r"(\d)(st|nd|rd|th)\b", "$1").str.replace(r"\bsept\b", "sep")
    date = date.str.replace_all(r"[-/., ]+", " ").str.strip_chars()
    # A quarter, half year or ISO week stands for its first day.
    date = date.str.replace(r"^(q[1-4]|h[12]|(?:w|wk|week) ?\d\d?) ?(\d{4})$", "$2 $1")
    date = date.str.replace(r"^(\d{4}) ?(?:w|wk|week) ?(\d\d?)", "$1 w$2").str.replace(r"(w\d+)$", "$1 1")
    date = date.str.replace(r"^(\d{4}) ?(?:([qh]\d)|m(\d\d?))$", "$1 ${2}${3}")
    return parts.with_columns(date.str.replace_many(_FIRST_MONTHS))


def _parse_days(dates: pl.Series, formats: list[str]) -> pl.Series:
    """Parses each date by the first of `formats` that matches it, or to null."""
    distinct = dates.drop_nulls().unique()
    candidates = []
    for date_format in formats:
        pattern = re.sub("%m%d|%.", lambda field: _FIELD_PATTERNS.get(field[0], r"\d\d?"), date_format)
        matching: pl.Expr = pl.when(pl.lit(distinct).str.contains(f"^{pattern}$")).then(distinct)
        if "%d" not in date_format and "%u" not in date_format:
            matching, date_format = matching + " 1", date_format + " %d"
        candidates.append(matching.str.to_date(date_format, strict=False))
    days = pl.select(pl.coalesce(candidates)).to_series()
    return dates.replace_strict(distinct, days, default=None, return_dtype=pl.Date)
