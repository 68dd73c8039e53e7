import datetime

import pandas as pd
import polars as pl
import pytest

from omegabuffer.supervised.columns.parsing import parse_column, parse_times
from omegabuffer.supervised.columns.text import Notation

DAYS = pd.date_range("2022-01-01", periods=800)
MONTHS = pd.date_range("2022-01-01", periods=24, freq="MS")


def parse_days(cells, dates=None):
    return parse_times(pl.Series("t", list(cells)), Notation(dates=dates)).cast(pl.Date).to_list()


@pytest.mark.parametrize(
    ("date_format", "order"),
    [
        ("%y-%m-%d", "year-first"),
        ("%y.%m.%d", "year-first"),
        ("%y%m%d", "year-first"),
        ("%y-%b-%d", "year-first"),
        ("%d/%m/%y", "day-first"),
        ("%d%m%y", "day-first"),
    ],
)
def test_two_digit_years_need_an_order_or_a_format(date_format, order):
    cells = DAYS[DAYS.month != 2].strftime(date_format)
    with pytest.raises(ValueError, match=f"ambiguous.*--dates {order} \\(2022-01-01\\)"):
        parse_days(cells)
    assert parse_days(cells, order) == parse_days(cells, date_format) == list(DAYS[DAYS.month != 2].date)


@pytest.mark.parametrize(("first", "last"), [(1960, 2019), (1941, 2005), (1961, 1967), (2020, 2035)])
@pytest.mark.parametrize("dates", [None, "%m/%d/%y"])
def test_two_digit_years_get_the_century_of_shortest_span(first, last, dates):
    days = pd.date_range(f"{first}-01-01", f"{last}-12-31", freq="ME")
    assert parse_days(days.strftime("%m/%d/%y"), dates) == list(days.date)


def test_a_century_of_two_digit_years_is_rejected():
    with pytest.raises(ValueError, match="unknown century"):
        parse_days(f"12/31/{year:02}" for year in range(100))


@pytest.mark.parametrize("template", ["{0}.{1}", "{0}.{1:02}", "{0}{1}", "{1}.{0}", "{1:02}{0}"])
def test_numeric_months_parse_as_dates(template):
    assert parse_days(template.format(month.year, month.month) for month in MONTHS) == list(MONTHS.date)


def test_float_months_parse_only_if_october_is_distinguishable():
    assert parse_days(float(f"{month.year}.{month.month:02}") for month in MONTHS) == list(MONTHS.date)
    with pytest.raises(ValueError, match="January, or October"):
        parse_days(float(f"{month.year}.{month.month}") for month in MONTHS)


@pytest.mark.parametrize("date_format", ["%d%m%Y", "%m%d%Y"])
def test_integers_that_end_in_a_year_parse_as_dates(date_format):
    assert parse_days(map(int, DAYS.strftime(date_format))) == list(DAYS.date)


def test_integer_dates_may_contain_a_sentinel():
    assert parse_days([20240131, 99991231]) == [datetime.date(2024, 1, 31), datetime.date(9999, 12, 31)]


def test_format_may_end_at_the_hour():
    assert parse_times(pl.Series([2024010213]), Notation(dates="%Y%m%d%H"))[0] == datetime.datetime(
        2024, 1, 2, 13
    )


def test_year_dot_week_needs_a_format():
    cells = [f"2024.{week}" for week in range(1, 30)]
    with pytest.raises(ValueError, match=r"--dates %G\.%V"):
        parse_days(cells)
    assert parse_days(cells, "%G.%V") == [datetime.date.fromisocalendar(2024, n, 1) for n in range(1, 30)]


@pytest.mark.parametrize(
    "values",
    [[2023.0, 2023.25, 2023.5], [2023.1, 2023.2, 2023.9], [12000, 22000, 32000], range(100_000, 100_500)],
)
def test_other_numbers_stay_numbers(values):
    assert parse_times(pl.Series(values), Notation()).to_list() == list(values)


def test_dates_numbers_disables_date_parsing():
    assert parse_times(pl.Series(["2023.10", "2023.9"]), Notation(dates="numbers")).to_list() == [
        2023.1,
        2023.9,
    ]


def test_format_is_strict_for_the_time_and_optional_for_inputs():
    assert parse_days(["Jan-22", "NA"], "%b-%y") == [datetime.date(2022, 1, 1), None]
    with pytest.raises(ValueError, match="row 2: '2024-01-31' does not match"):
        parse_days(["Jan-22", "2024-01-31"], "%b-%y")
    assert parse_column(pl.Series(["2024-01-31"]), Notation(dates="%b-%y"))[0] == datetime.datetime(
        2024, 1, 31
    )
    with pytest.raises(ValueError, match="--dates takes"):
        Notation(dates="DD/MM/YY")
