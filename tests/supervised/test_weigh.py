import datetime
import html

import numpy as np
import polars as pl
import pytest

from omegabuffer import time_weights
from omegabuffer.cli import main
from omegabuffer.supervised.tables import Table
from omegabuffer.supervised.weigh import weigh


@pytest.fixture(scope="module")
def sales():
    """Price raises sales in January, February, May and June, and lowers them in the other four months."""
    rng = np.random.default_rng(0)
    month = rng.permutation(np.repeat(np.arange(1, 9), 150))
    price = rng.normal(size=len(month)).round(2)
    sold = (np.where((month - 1) // 2 % 2, -price, price) + 0.3 * rng.normal(size=len(month))).round(2)
    return pl.DataFrame(
        {
            "date": [datetime.date(2024, number, 15) for number in month],
            "shop": rng.choice(["north", "south", ""], len(month)),
            "price": price,
            "sold": sold,
        }
    )


def run_weigh(table, *options):
    out = table.with_name("out.csv")
    return main(["weigh", str(table), "--time", "date", "--out", str(out), *options]), out


def test_command_appends_omega_and_prints_similar_periods(sales, tmp_path, capsys):
    sales.write_csv(tmp_path / "in.csv")
    status, out = run_weigh(tmp_path / "in.csv", "--target", "sold")
    assert status == 0
    original_lines = [line.rpartition(",")[0] for line in out.read_text().splitlines()]
    assert original_lines == (tmp_path / "in.csv").read_text().splitlines()
    omega = pl.read_csv(out)["omega"]
    assert omega.mean() == pytest.approx(1)
    assert omega.filter(sales["date"].dt.month().is_in([1, 2, 5, 6])).mean() < 0.2
    printed = capsys.readouterr().out
    assert "how 'sold' follows" in printed
    assert "2024-03-15 to 2024-04-15, 2024-07-15 to 2024-08-15." in printed


def test_european_csv_and_parquet_give_equal_weights(sales, tmp_path):
    sales.write_csv(tmp_path / "clean.csv")
    sales.write_parquet(tmp_path / "typed.parquet")
    style = {"separator": ";", "decimal_comma": True, "line_terminator": "\r\n", "date_format": "%d/%m/%Y"}
    (tmp_path / "european.csv").write_bytes(f"\ufeff{sales.write_csv(**style)};;;\r\n\r\n".encode())
    clean = weigh(tmp_path / "clean.csv", "date", "sold").omega
    for name in ("european.csv", "typed.parquet"):
        np.testing.assert_array_equal(weigh(tmp_path / name, "date", "sold").omega, clean)


def test_file_and_data_frame_give_equal_weights(sales, tmp_path):
    frame = sales.sort("date").with_row_index("id").with_columns(aisle=pl.int_range(pl.len()) % 5)
    frame.write_csv(tmp_path / "in.csv")
    omega = weigh(Table(tmp_path / "in.csv", categorical=["aisle"]), "date", "sold", horizon="1 month").omega
    inputs = frame.drop("date", "sold").cast({"aisle": pl.String})
    np.testing.assert_array_equal(
        time_weights(inputs, frame["date"], frame["sold"], horizon="1 month"), omega
    )
    assert omega.std() > 0.5


def test_summary_and_report_include_explanation_and_backtest(sales, tmp_path, capsys):
    sales.with_columns(sold=pl.col("sold") > 0).write_csv(tmp_path / "in.csv")
    status, out = run_weigh(tmp_path / "in.csv", "--target", "sold", "--backtest")
    printed = capsys.readouterr().out
    assert status == main(["report", str(out), "--target", "sold", "--out", str(tmp_path / "page.html")]) == 0
    for text in (printed, html.unescape((tmp_path / "page.html").read_text(encoding="utf-8"))):
        assert "The effect on 'sold' changed for: price." in text
        assert "Shares of 'sold' before and after weighting: " in text
    assert printed.count("| mean ") == 2


def test_time_like_columns_are_excluded(sales, tmp_path):
    sales.sort("date").with_row_index("id").with_columns(paid=pl.col("date")).write_csv(tmp_path / "in.csv")
    result = weigh(tmp_path / "in.csv", "date", ignore=["sold"])
    assert (result.omega == 1).all()
    assert "No drift" in result.summary
    assert "'id', 'paid'" in result.summary


def test_rows_with_missing_time_or_target_get_nan(sales, tmp_path):
    incomplete = sales.clone()
    incomplete[0, "date"] = incomplete[5, "sold"] = None
    incomplete.write_csv(tmp_path / "in.csv")
    result = weigh(tmp_path / "in.csv", "date", "sold")
    assert np.flatnonzero(np.isnan(result.omega)).tolist() == [0, 5]
    assert "no omega: 2" in result.summary


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("date,sold\n1,2\n2,3\n", ["--target", "sodl"], "did you mean 'sold'"),
        ("date,sold\n2024-01-31,2\n2024-01-31,3\n", [], "single time value"),
        ("date,omega\n1,2\n2,3\n", [], "already has a column 'omega'"),
        ("date,sold\n1,2\n2,3\n", ["--target", "date"], "both the time and the target"),
        ("date,sold\n1,2\n2,3\n", ["--target", "sold", "--horizon", "3 days"], "plain numbers"),
        ("date,sold\n1,2\n2,3\n", ["--backtest"], "needs --target"),
        ("date\n1\n2\n", [], "no column but 'date'"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(tmp_path, capsys, text, options, message):
    (tmp_path / "in.csv").write_text(text)
    status, out = run_weigh(tmp_path / "in.csv", *options)
    assert status == 1
    assert not out.exists()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_sentinel_date_sets_neither_present_nor_horizon(sales, tmp_path):
    corrupted = sales.clone()
    corrupted[0, "date"] = datetime.date(9999, 12, 31)
    corrupted.write_csv(tmp_path / "in.csv")
    result = weigh(tmp_path / "in.csv", "date", "sold")
    assert result.fit.horizon == 31
    assert "2024-07-15 to 2024-08-15." in result.summary
    assert "such as 9999-12-31, count as the oldest: 1." in result.summary


def test_array_columns_equal_scalar_columns(sales, tmp_path):
    frame = sales.select("date", "sold", "price", noise=pl.col("price").reverse())
    packed = frame.select("date", y=pl.concat_list("sold"), x=pl.concat_arr("price", "noise"))
    packed.write_parquet(tmp_path / "in.parquet")
    expected = time_weights(frame.select("price", "noise"), frame["date"], frame["sold"])
    assert expected.std() > 0.5
    for target in ("y", "y[0]"):
        np.testing.assert_array_equal(weigh(tmp_path / "in.parquet", "date", target).omega, expected)
    np.testing.assert_array_equal(time_weights(packed.select("x"), frame["date"], frame["sold"]), expected)


def test_dates_and_missing_options_reach_the_table(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("date,sold\n01-02-03,a\n01-02-04,b\nunknown,a\n01-02-05,b\n")
    assert run_weigh(tmp_path / "in.csv", "--dates", "%y-%m-%d", "--missing", "Unknown")[0] == 0
    assert "serves for 1 day" in capsys.readouterr().out
    assert pl.read_csv(tmp_path / "out.csv")["omega"].to_list() == [1, 1, None, 1]
