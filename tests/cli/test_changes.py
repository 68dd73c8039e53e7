import re
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from omegabuffer.cli import main


@pytest.fixture
def sales():
    rng = np.random.default_rng(0)
    price, shop = rng.normal(20, 3, 300).round(2), rng.choice(["north", "south"], 300)
    sold = (
        500 + np.where(np.arange(300) < 150, -4, -9) * price + 30 * (shop == "north") + rng.normal(0, 2, 300)
    )
    days = [date(2024, 1, 1) + timedelta(i) for i in range(300)]
    return pl.DataFrame({"day": days, "shop": shop, "price": price, "sold": sold.round(1)})


@pytest.fixture
def run_changes(tmp_path):
    def run_command(table, *options, **csv):
        table.write_csv(tmp_path / "in.csv", **csv)
        arguments = [tmp_path / "in.csv", "--target", "sold", "--out", tmp_path / "out.parquet", *options]
        return None if main(["changes", *map(str, arguments)]) else pl.read_parquet(tmp_path / "out.parquet")

    return run_command


def parse_printed_changes(capsys):
    return [line.split() for line in capsys.readouterr().out.splitlines() if re.match(r"  +\d", line)]


def test_changes_are_sorted_by_size_in_output_and_report(run_changes, capsys, tmp_path):
    level = np.repeat([0, 10, 60, 30, 90], [100, 100, 100, 100, 3])
    table = pl.DataFrame({"sold": level + np.random.default_rng(0).normal(size=len(level))})
    run_changes(table)
    printed = parse_printed_changes(capsys)
    assert [(row, round(float(size))) for row, size, _ in printed] == [("201", 50), ("301", -30), ("101", 10)]
    assert main(["report", str(tmp_path / "out.parquet"), "--out", str(tmp_path / "page.html")]) == 0
    cells = re.findall("<td>(.*?)</td>", (tmp_path / "page.html").read_text(encoding="utf-8"))
    assert cells == [cell for row in printed for cell in row]

    run_changes(table, "--sensitivity", "0.9")
    assert parse_printed_changes(capsys)[0][0] == "401", "three rows are weak evidence"


def test_change_is_printed_written_and_plotted(sales, run_changes, capsys, tmp_path):
    out = run_changes(sales, "--plot", tmp_path / "plot.png")
    ((row, size, confidence),) = parse_printed_changes(capsys)
    assert (row, float(size), confidence) == ("151", pytest.approx(-5 * 20, abs=4), "1.000")
    assert out.columns[4:] == ["prediction", "p_change", "change_rank", "change_size", "change_confidence"]
    assert out.drop_nulls()[0, -3:].rows() == [(1, pytest.approx(float(size), abs=0.5), 1)]
    assert (out["p_change"] > 0.5).arg_true().to_list() == [150]
    assert out["prediction"][0] is None
    assert (out["prediction"] - sales["sold"]).abs().median() < 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_prediction_uses_only_earlier_targets(sales, run_changes):
    altered = sales.with_columns(sold=pl.when(pl.int_range(300) >= 100).then(-1e6).otherwise("sold"))
    before, after = run_changes(sales)["prediction"], run_changes(altered)["prediction"]
    assert before[:101].equals(after[:101])
    assert before[110] != after[110]


def test_time_option_sorts_rows_and_output_preserves_file_order(sales, run_changes, capsys):
    forward, backward = run_changes(sales, "--time", "day"), run_changes(sales.reverse(), "--time", "day")
    assert backward.reverse().equals(forward)
    assert parse_printed_changes(capsys)[-1][:2] == ["2024-05-30", "150"]


def test_rows_with_missing_target_are_predicted_but_not_learned(sales, run_changes, capsys):
    out = run_changes(sales.with_columns(sold=pl.when(pl.int_range(300) % 10 != 5).then("sold")))
    assert [row for row, *_ in parse_printed_changes(capsys)] == ["151"]
    assert out["p_change"][295] is None
    assert out["prediction"][295] == pytest.approx(sales["sold"][295], abs=8)


def test_single_column_table_detects_mean_shift(sales, run_changes, capsys):
    run_changes(sales.select("sold"))
    assert [row for row, *_ in parse_printed_changes(capsys)] == ["151"]


def test_european_csv_gives_equal_predictions(sales, run_changes):
    saved = run_changes(sales, separator=";", decimal_comma=True, include_bom=True, date_format="%d.%m.%Y")
    assert saved["prediction"].equals(run_changes(sales)["prediction"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "sols"], "did you mean 'sold'"),
        (["--target", "shop"], "must hold numbers"),
        (["--time", "sold"], "both --time and --target"),
        (["--sensitivity", "2"], "from 0 to 1"),
        (["--plot", "plot.txt"], "--plot takes"),
    ],
)
def test_invalid_options_are_rejected_before_writing(sales, run_changes, capsys, tmp_path, options, message):
    assert run_changes(sales, *options) is None
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.parquet").exists()


def test_array_columns_are_inputs_and_their_elements_targets(sales, capsys, tmp_path):
    sales.select("shop", state=pl.concat_arr("price", "sold")).write_parquet(tmp_path / "in.parquet")
    arguments = [tmp_path / "in.parquet", "--target", "state[1]", "--out", tmp_path / "out.csv"]
    assert main(["changes", *map(str, arguments)]) == 0
    assert [row for row, *_ in parse_printed_changes(capsys)] == ["151"]
