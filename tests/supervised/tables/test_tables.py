import datetime
import gzip

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from omegabuffer.supervised.columns.dates import parse_dates
from omegabuffer.supervised.columns.parsing import parse_column
from omegabuffer.supervised.columns.text import Notation
from omegabuffer.supervised.tables import Table

CLEAN = "day,kind,size\n2024-01-02,a,1234.5\n2024-01-13,b,\n2024-02-01,a,-0.25\n"
DIALECTS = {
    "european": "\ufeffday;kind;size\r\n02/01/2024;a;1.234,5\r\n"
    "13/01/2024;b;\r\n01/02/2024;a;-0,25\r\n;;\r\n\r\n",
    "american": 'Day,Kind,Size\n1/2/24,A,"$1,234.50"\n1/13/24,B,N/A\n2/1/24,a ,(0.25)\n',
    "ending in a separator": "day,kind,size\n2024-01-02,a,1234.5,\n2024-01-13,b,,\n2024-02-01,a,-0.25,\n",
    "titled": "Sizes, 2024\t\t\n\nday\tkind\tsize\n2 Jan 2024\ta\t1234.5\n\n"
    "13 Jan 2024\tb\t-\n1 Feb 2024\ta\t-.25",
}


def make_table(tmp_path, text, **options):
    (tmp_path / "in.csv").write_bytes(text.encode())
    return Table(tmp_path / "in.csv", **options)


@pytest.mark.parametrize("text", [CLEAN, *DIALECTS.values()], ids=["clean", *DIALECTS])
def test_csv_dialects_parse_to_equal_values(tmp_path, text):
    table = make_table(tmp_path, text)
    assert table.read_times("DAY").dt.to_string("%F").to_list() == ["2024-01-02", "2024-01-13", "2024-02-01"]
    np.testing.assert_array_equal(table.numbers("size"), [1234.5, np.nan, -0.25])
    assert table.encode_inputs(["day"])[:].tolist() == [[1, 1234.5, 0], [0, 617.125, 1], [1, -0.25, 0]]


def test_output_preserves_cell_text_and_dialect(tmp_path):
    table = make_table(tmp_path, ';code;note;size\n0;007;"a;\n""b""";1,50\n1;+1;=x;NA\n')
    table.write(tmp_path / "out.csv.gz", {"omega": np.array([0.5, np.nan])})
    lines = gzip.decompress((tmp_path / "out.csv.gz").read_bytes()).decode()
    assert lines == '"";code;note;size;omega\n0;007;"a;\n""b""";1,50;0,5\n1;+1;\'=x;NA;\n'
    assert Table(tmp_path / "out.csv.gz").numbers("omega")[0] == 0.5


def test_parquet_output_preserves_dtypes_and_csv_escapes_formulas(tmp_path):
    frame = pl.DataFrame({"day": [datetime.date(2024, 1, 2)], "size": [-1], "note": ["=1+1"]})
    frame.write_parquet(tmp_path / "in.parquet")
    for name in ("out.parquet", "out.csv"):
        Table(tmp_path / "in.parquet").write(tmp_path / name, {"omega": np.ones(1)})
    assert pl.read_parquet(tmp_path / "out.parquet").equals(frame.with_columns(omega=1.0))
    assert (tmp_path / "out.csv").read_text() == "day,size,note,omega\n2024-01-02,-1,'=1+1,1.0\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("day,size\n", "no rows"),
        ("dai,size\n1,2\n", "did you mean 'dai'"),
        ("day,day\n1,2\n", "more than one column named 'day'"),
        ("day,size\n01/02/2024,1\n01/03/2024,2\n", "row 1: '01/02/2024' is ambiguous.*--dates"),
        ("day;size\n1.234;1\n567;2\n", "row 1: '1.234' is ambiguous.*--decimal"),
        ("day,size\n" + "2024-01-13,1\n" * 9 + "Total,9\n", "row 10: 'Total' is not a date"),
        (
            "day,size\n" + "".join(f"{n},1\n" for n in range(30)) + "#REF!,1\n",
            "row 31: '#REF!' is not a number",
        ),
        ("day,size\nmonday,1\n", "must hold numbers or dates, but has 'monday'"),
    ],
)
def test_invalid_table_raises_value_error(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        make_table(tmp_path, text).read_times("day")


def test_non_utf8_encoding_is_rejected(tmp_path):
    (tmp_path / "in.csv").write_bytes("day,größe\n1,2\n".encode("cp1252"))
    with pytest.raises(ValueError, match="UTF-8"):
        Table(tmp_path / "in.csv")


def test_options_resolve_ambiguous_notation(tmp_path):
    table = make_table(tmp_path, "day;size\n01/02/2024;1.234\n", dates="month-first", decimal="comma")
    assert table.read_times("day")[0] == datetime.datetime(2024, 1, 2)
    assert table.numbers("size")[0] == 1234


def test_workbook_and_partitioned_parquet_match_csv(tmp_path):
    frame = pl.read_csv(CLEAN.encode(), try_parse_dates=True)
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as workbook:
        frame.write_excel(workbook, "Sizes", position="B3")
        workbook.get_worksheet_by_name("Sizes").write("B1", "Sizes, 2024")
    frame.write_parquet(tmp_path / "parts", partition_by="day")
    (tmp_path / "parts/_SUCCESS").touch()
    clean = make_table(tmp_path, CLEAN)
    for table in (Table(tmp_path / "in.xlsx"), Table(tmp_path / "parts")):
        assert table.read_times("day").cast(pl.Date).equals(frame["day"])
        assert table.encode_inputs()[:].tolist() == clean.encode_inputs()[:].tolist()
        table.write(tmp_path / "out.csv", {"omega": np.ones(3)})
        np.testing.assert_array_equal(Table(tmp_path / "out.csv").numbers("size"), clean.numbers("size"))
    with pytest.raises(ValueError, match="part of the input"):
        table.write(tmp_path / "parts/out.parquet", {})
    (tmp_path / "in.xlsx").write_text(CLEAN)
    with pytest.raises(ValueError, match="cannot read"):
        Table(tmp_path / "in.xlsx")


def test_unnamed_index_column_is_accepted(tmp_path):
    assert make_table(tmp_path, "day,size\n0,7,1.5\n1,8,2.5\n").numbers("day").tolist() == [7, 8]


def test_formula_headers_are_escaped(tmp_path):
    pl.DataFrame({"=1+1": [1], "@x": [2], "-3": [3]}).write_parquet(tmp_path / "in.parquet")
    Table(tmp_path / "in.parquet").write(tmp_path / "out.csv", {})
    assert (tmp_path / "out.csv").read_text() == "'=1+1,'@x,-3\n1,2,3\n"
    assert Table(tmp_path / "out.csv").numbers("=1+1") == [1]


def test_categorical_option_encodes_numbers_as_categories(tmp_path):
    table = make_table(tmp_path, "store,size\n7,1\n7.0,2\n12,3\n12,4\n", categorical=["Store"])
    assert table.encode_inputs().names == ["store=12", "store=7", "size"]


@pytest.mark.parametrize(
    "text",
    [
        "2024-W14",
        "2024W14",
        "2024-W14-1",
        "Week 14 2024",
        "2024Q2",
        "Q2 2024",
        "2024-q2",
        "2024M04",
        "202404",
    ],
)
def test_weeks_months_and_quarters_parse_to_first_day(tmp_path, text):
    assert (
        make_table(tmp_path, f"day,size\n{text},1\n").read_times("day").dt.to_string("%F")[0] == "2024-04-01"
    )


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt16, pl.Float32, pl.Decimal(5, 1), pl.Categorical])
def test_time_column_accepts_numeric_and_categorical_dtypes(tmp_path, dtype):
    pl.DataFrame({"day": ["1", "20"]}).cast(dtype).write_parquet(tmp_path / "in.parquet")
    assert Table(tmp_path / "in.parquet").read_times("day").to_list() == [1, 20]


def test_eight_digit_integer_parses_as_date(tmp_path):
    assert make_table(tmp_path, "day,size\n20240131,1\n").read_times("day")[0] == datetime.date(2024, 1, 31)


def test_output_path_equal_to_input_is_rejected(tmp_path):
    table = make_table(tmp_path, CLEAN)
    (tmp_path / "link.csv").symlink_to(tmp_path / "in.csv")
    for name in ("in.csv", "link.csv"):
        with pytest.raises(ValueError, match="is the input"):
            table.write(tmp_path / name, {"omega": np.ones(3)})
    assert (tmp_path / "in.csv").read_text() == CLEAN


@given(
    timestamp=st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)),
    date_format=st.sampled_from(["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M:%S", "%A, %B %d, %Y %I:%M:%S %p"]),
)
def test_date_formats_round_trip(timestamp, date_format):
    assert parse_dates(pl.Series([timestamp.strftime(date_format)]), Notation())[0] == timestamp.replace(
        microsecond=0
    )


def test_offsets_are_converted_to_utc():
    timestamps = parse_dates(
        pl.Series(["2024-01-01T02:00:00.5+02:00", "2023-12-31 19:00:00.5-0500"]), Notation()
    )
    assert timestamps.to_list() == [datetime.datetime(2024, 1, 1, microsecond=500_000)] * 2


@given(cents=st.integers(-(10**12), 10**12), marks=st.sampled_from([",.", ".,", " ,", "'."]))
def test_number_formats_round_trip(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_column(pl.Series([text]), Notation(decimal=None))[0] == cents / 100


@pytest.mark.parametrize("name", ["None", "NA", "null", "-"])
def test_null_tokens_are_class_names_unless_listed_as_missing(tmp_path, name):
    text = f"kind,size\n{name},{name}\nminor,-99\n,1\n"
    table = make_table(tmp_path, text)
    assert table.read_column("kind").to_list() == [name.lower(), "minor", None]
    assert table.read_column("size").to_list() == [None, -99, 1]
    table = make_table(tmp_path, text, missing=[name, "-99"])
    assert table.read_column("kind").to_list() == [None, "minor", None]
    assert table.read_column("size").to_list() == [None, None, 1]


def test_none_is_a_third_class_beside_yes_and_no(tmp_path):
    table = make_table(tmp_path, "a,b\nyes,yes\nno,no\nNone,NA\n")
    assert table.read_column("a").to_list() == ["yes", "no", "none"]
    assert table.read_column("b").to_list() == [1, 0, None]


def test_missing_option_applies_to_typed_columns(tmp_path):
    days = [datetime.datetime(2024, 1, 2), datetime.datetime(9999, 12, 31)]
    pl.DataFrame({"day": days, "size": [-1, 0]}).write_parquet(tmp_path / "in.parquet")
    table = Table(tmp_path / "in.parquet", missing=["9999-12-31", "-1", "0.5"])
    assert table.read_times("day").to_list() == [days[0], None]
    assert table.read_column("size").to_list() == [None, 0]


def test_workbook_cells_keep_their_types_and_precision(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "A title")
        sheet.write_row("B3", ["size", "mixed", "code", "elapsed", "start", "day"])
        sheet.write_column("B4", [1.5e-12, 2])
        sheet.write_column("C4", [2.5e-12, "-"])
        sheet.write_column("D4", ["007", "012"])
        for cell, values, number_format in [
            ("E4", [1.5, 3], "[h]:mm"),
            ("F4", [0.25, 0.5], "hh:mm"),
            ("G4", [45292, "n/a"], "yyyy-mm-dd"),
        ]:
            sheet.write_column(cell, values, workbook.add_format({"num_format": number_format}))
    Table(tmp_path / "in.xlsx").write(tmp_path / "out.csv", {})
    assert (tmp_path / "out.csv").read_text().splitlines()[:2] == [
        "size,mixed,code,elapsed,start,day",
        "1.5e-12,2.5e-12,007,P1DT12H,06:00:00,2024-01-01",
    ]


def test_parquet_directory_is_read_in_natural_order_without_hidden_parts(tmp_path):
    directory = tmp_path / "value=7" / "run=1" / "data"
    for index, name in enumerate(["m=2/p-9", "m=2/p-10", "m=10/p-0", "_temporary/0/p-0", "m=2/.cache/p-0"]):
        pl.DataFrame({"value": [index]}).write_parquet(directory / f"{name}.parquet", mkdir=True)
    table = Table(directory)
    assert {name: table.numbers(name).tolist() for name in table.names} == {
        "value": [0, 1, 2],
        "m": [2, 2, 10],
    }


@pytest.mark.parametrize(
    "cells", [['12" pipe', "nail"], ['12" pipe', '3" nail'], ["x" * 140_000, "y"]], ids=len
)
def test_unmatched_quotes_and_long_cells_are_preserved(tmp_path, cells):
    table = make_table(tmp_path, 'step,item,note\n1,{},"a,\nb"\n2,{},c\n'.format(*cells))
    table.write(tmp_path / "out.parquet", {})
    assert pl.read_parquet(tmp_path / "out.parquet").rows() == [
        ("1", cells[0], "a,\nb"),
        ("2", cells[1], "c"),
    ]


def test_unterminated_quote_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="cannot read"):
        make_table(tmp_path, 'step,item\n1,a\n2,b\n3,"c\n4,d\n')


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_formulas_are_escaped_once_and_signed_numbers_are_not(tmp_path, suffix):
    formulas, others = ["=1+1", "@a", "-1+1", "+cmd", " =1"], ["-1.5e-3", "-$1,000", "-5%", "-", "'=1", "a=1"]
    frame = pl.DataFrame({"step": 1, "note": formulas + others})
    getattr(frame, f"write_{suffix}")(tmp_path / f"in.{suffix}")
    Table(tmp_path / f"in.{suffix}").write(tmp_path / "out.csv", {})
    assert pl.read_csv(tmp_path / "out.csv")["note"].to_list() == [f"'{cell}" for cell in formulas] + others


def test_array_columns_are_flattened_for_inputs_and_csv_output(tmp_path):
    frame = pl.DataFrame(
        {"pose": [[1.0, 2.0], [3.0, 4.0]], "ragged": [[5], [6, 7]], "meta": [{"k": 8}, {"k": 9}]}
    )
    frame.cast({"pose": pl.Array(pl.Float32, 2)}).write_parquet(tmp_path / "in.parquet")
    table = Table(tmp_path / "in.parquet")
    assert table.numbers("Pose[1]").tolist() == [2, 4]
    assert table.encode_inputs(["pose[1]", "ragged"]).names == ["pose[0]", "meta.k"]
    with pytest.raises(ValueError, match=r"such as 'pose\[0\]'"):
        table.numbers("pose")
    table.write(tmp_path / "out.csv", {})
    assert (tmp_path / "out.csv").read_text().splitlines()[:2] == [
        "pose[0],pose[1],ragged[0],ragged[1],meta.k",
        "1.0,2.0,5,,8",
    ]
