import csv
import random
import subprocess
import sys
from pathlib import Path

import pytest

from sql_env.errors import DataError, UsageError
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.tasks.csv_file import CsvOptions


@pytest.fixture
def from_text(tmp_path, snapshot):
    def load(text, saved_as="utf-8", **options):
        (tmp_path / "t.csv").write_bytes(text.encode(saved_as))
        return snapshot(tmp_path / "t.csv", csv_options=CsvOptions(**options), force=True)

    return load


@pytest.fixture
def column(from_text):
    def load(cells, delimiter=",", **options):
        rows = "".join(f'x{delimiter}"{cell}"\n' for cell in cells)
        loaded = from_text(f"k{delimiter}v\n{rows}", **options)
        return loaded.types("t")["v"], [value for (value,) in loaded.rows("SELECT v FROM t")]

    return load


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["1", "-20", " 0 ", "", "NA"], ",", ("INTEGER", [1, -20, 0, None, None])),
        (["9223372036854775807"], ",", ("INTEGER", [2**63 - 1])),
        (["1,200", "1,000,000"], ",", ("INTEGER", [1200, 1_000_000])),
        (["1", "2.50", "1e-05", ".5", "1,234.5"], ",", ("REAL", [1, 2.5, 1e-5, 0.5, 1234.5])),
        (["1.234"], ",", ("REAL", [1.234])),
        (["3,5", "1.234,5", "1 000"], ";", ("REAL", [3.5, 1234.5, 1000])),
        (["$2,334.87", "-$5", "($6.50)", " $ 7 ", ""], ",", ("REAL", [2334.87, -5, -6.5, 7, None])),
        (["1.234,50 €", "-3\xa0€"], ";", ("REAL", [1234.5, -3])),
        (["10%", "-5 %"], ",", ("INTEGER", [10, -5])),
        (["$", "$$", "%"], ",", ("TEXT", ["$", "$$", "%"])),
        (["2024-01-02", "NULL"], ",", ("DATE", ["2024-01-02", None])),
        (["2024-01-02 03:04"], ",", ("DATETIME", ["2024-01-02 03:04"])),
        (["NA", "DE", " FR ", ""], ",", ("TEXT", ["NA", "DE", " FR ", None])),
    ],
)
def test_a_column_takes_the_type_of_all_its_values(column, cells, delimiter, expected, caplog):
    assert column(cells, delimiter) == expected
    assert not caplog.messages


@pytest.mark.parametrize("code", ["00123", "+4912345", "12E3", "9223372036854775808", "٣", "1_000"])
def test_one_code_keeps_its_column_text(column, code):
    cells = [*map(str, range(1500)), code]  # It comes after the first batch.
    assert column(cells) == ("TEXT", cells)


@pytest.mark.parametrize(
    ("cells", "delimiter", "warning"),
    [
        (["1.234"], ";", "line 2 has '1.234'. To read it as a number, add --decimal ',' or"),
        (["7", "1,234"], ",", "line 3 has '1,234'"),
        (["1,2"], ",", "add --decimal ','"),
        (["1", "2.5", "#DIV/0!"], ",", "line 4 has '#DIV/0!', which is not a plain number"),
        (["$5.00", "€6.00"], ",", "line 3 has '€6.00', whose unit, marks or precision differ"),
        (["5%", "0.05"], ",", "line 3 has '0.05', whose unit"),
        (["9007199254740993", "0.5"], ",", "line 3 has '0.5', whose unit, marks or precision"),
        (["1.234 €"], ";", "add --decimal ',' or"),
        (["01/02/2024"], ",", "add --date-format '%d/%m/%Y' or --date-format '%m/%d/%Y'"),
        (["12/25/24"], ",", "add --date-format '%m/%d/%y'"),
        (["2024-01-02", "2024-13-45"], ",", "line 3 has '2024-13-45'"),
    ],
)
def test_what_is_unclear_stays_text_with_a_warning(column, cells, delimiter, warning, caplog):
    assert column(cells, delimiter) == ("TEXT", cells)
    assert warning in caplog.text


def test_a_symbol_moves_to_the_description_unless_the_column_is_kept_as_text(from_text):
    text = "item,price,off\npen,$1.50,10%\nink,$2.00,5%\npad,$4.00,0%\n"
    loaded = from_text(text, text_columns=("off",))
    [table] = DEFAULT_ENGINE.open(loaded.path).read_schema()
    assert [each.description for each in table.columns] == [None, "In $", None]
    assert loaded.rows("SELECT sum(price), max(off) FROM t") == [(7.5, "5%")]


def test_plain_numbers_after_a_batch_of_amounts_keep_the_column_text(column):
    cells = [*["5%"] * 1000, *map(str, range(10))]
    assert column(cells) == ("TEXT", cells)


def test_options_settle_what_is_unclear(column, from_text):
    assert column(["1.234"], ";", decimal=",") == ("INTEGER", [1234])
    assert column(["1.234"], ";", decimal=".") == ("REAL", [1.234])
    assert column(["01/02/2024"], date_formats=("%d/%m/%Y",)) == ("DATE", ["2024-02-01"])
    assert column(["1.10"], text_columns=("T.v",)) == ("TEXT", ["1.10"])
    with pytest.raises(UsageError, match="'w', which no file has"):
        column(["1"], text_columns=("w",))


@pytest.mark.parametrize(
    "options",
    [{"delimiter": "ab"}, {"encoding": "hex"}, {"encoding": "utf-16"}, {"date_formats": ("%d%d",)}],
)
def test_an_option_that_cannot_work_is_refused(from_text, options):
    with pytest.raises((UsageError, DataError), match=r"^--|not valid UTF-16"):
        from_text("a\n1\n", **options)


def test_another_encoding_is_refused_until_it_is_named(tmp_path, from_text, snapshot):
    with pytest.raises(DataError, match=r"t\.csv, line 2: .* with --encoding$"):
        from_text("city\nМосква\n", "cp1251")  # noqa: RUF001
    loaded = snapshot(tmp_path / "t.csv", csv_options=CsvOptions(encoding="cp1251"))
    assert loaded.rows("SELECT * FROM t") == [("Москва",)]


def test_other_columns_show_which_mark_is_decimal(from_text):
    assert from_text("a;b\n1.234;0,5\n").rows("SELECT * FROM t") == [(1234, 0.5)]


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,x y\n2,z\n",
        "a, b\n1, x y\n2, z\n",
        "\ufeffa;b\r\n1;x y\r\n;\r\n2;z\r\n",
        "a\tb\r1\tx y\r2\tz",
        "Sales\n\na|b\n1|x y\n2|z\n",
        "a,b,\n1,x y,\n2,z,\n",
        "\ufeffa,b\n1,x y\n\ufeffa,b\n2,z\n",
    ],
)
def test_every_usual_form_gives_the_same_table(from_text, text):
    loaded = from_text(text)
    assert loaded.types("t") == {"a": "INTEGER", "b": "TEXT"}
    assert loaded.rows("SELECT * FROM t") == [(1, "x y"), (2, "z")]


def test_a_single_column_keeps_every_row(from_text):
    cells = ["plain", "a;b", "c|d", "name", "e"]
    assert from_text("\n".join(["name", *cells])).rows("SELECT * FROM t") == [(c,) for c in cells]


def test_any_header_is_only_a_name(from_text):
    loaded = from_text(',order,"x""); DROP TABLE t; --",Order\n0,1,2,3\n')
    assert list(loaded.types("t")) == ["column_1", "order", 'x"); DROP TABLE t; --', "Order_4"]


def test_values_come_back_as_they_were_written(tmp_path, snapshot):
    dice = random.Random(0)
    rows = [
        (
            dice.randrange(-(2**63), 2**63),
            dice.uniform(-1, 1) * 10.0 ** dice.randrange(-30, 30),
            "".join(dice.choices('0,;"\r\n é', k=dice.randrange(1, 9))),
        )
        for _ in range(1200)
    ]
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("i", "r", "s"), *rows, (0, 0, "x" * 200_000)])
    assert snapshot(tmp_path / "t.csv").rows("SELECT * FROM t")[:-1] == rows


def test_keys_need_both_the_name_and_the_values(tmp_path, snapshot):
    for name, text in {
        "categories": "id,name\n1,a\n2,b\n",
        "shops": "shop_id\n001\n",
        "order items": "id,category_id,shop_id,n\n1,2.0,001,1\n1,,002,2\n",
    }.items():
        (tmp_path / f"{name}.csv").write_text(text)
    loaded = snapshot(tmp_path)
    keys = {table: loaded.primary_key(table) for table in loaded.tables()}
    assert keys == {"categories": ["id"], "order_items": [], "shops": ["shop_id"]}
    assert loaded.foreign_keys("order_items") == [("category_id", "categories", "id")]
    assert loaded.types("order_items")["category_id"] == "INTEGER"


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("tags\nred;blue\ngreen;blue\n", ["tags"], [("red;blue",), ("green;blue",)]),
        ("tags\na|b\nc|d|e\n", ["tags"], [("a|b",), ("c|d|e",)]),
        ("name\nRoe, Jan\nPoe, Kim\n", ["name"], [("Roe, Jan",), ("Poe, Kim",)]),
        ("price\n1,5\n2,25\n", ["price"], [(1.5,), (2.25,)]),
        ("name,\nann,1\nbob,2\n", ["name", "column_2"], [("ann", 1), ("bob", 2)]),
        ("name;\nann;x\nbob;y\n", ["name", "column_2"], [("ann", "x"), ("bob", "y")]),
        ("Sales,\nname,n\nann,1\n", ["name", "n"], [("ann", 1)]),
        ("Sales\nname;n\nann;1\n", ["name", "n"], [("ann", 1)]),
        ("Of,X\n\nAt,Y\n\nc,1960,1961\nA,1,2\n", ["c", "1960", "1961"], [("A", 1, 2)]),
        ("Of,X,\nAt,Y,\n,,\na,b,c\n1,2,3\n", ["a", "b", "c"], [(1, 2, 3)]),
        ("a,\n1,\n\n2,x\n3,y\n", ["a", "column_2"], [(1, None), (2, "x"), (3, "y")]),
    ],
)
def test_the_header_is_found_and_a_warning_names_the_way_out(
    from_text, text, columns, rows, caplog
):
    loaded = from_text(text)
    assert (list(loaded.types("t")), loaded.rows("SELECT * FROM t")) == (columns, rows)
    assert "--skip-lines" in caplog.text


@pytest.mark.parametrize(
    ("text", "message", "option", "values"),
    [
        ('a\tb\n1\t"x\n2\ty"\n', "line 2.*--quotes none", {"quotes": "none"}, ['"x', 'y"']),
        ('a;b\n1;"x\n2;y"\n', "line 2.*--quotes double", {"quotes": "double"}, ["x\n2;y"]),
        ('a\tb\n1\t"x" y\n', "line 2.*--quotes none", {"quotes": "none"}, ['"x" y']),
        (
            'a,b\n1,"a \\"b\\" c"\n2,C:\\new\n3,"\\\\"\n',
            "line 2.*--quotes backslash",
            {"quotes": "backslash"},
            ['a "b" c', "C:\\new", "\\"],
        ),
        ("a,b\n1,x\\,y\n", "line 2.*--quotes backslash", {"quotes": "backslash"}, ["x,y"]),
        ("a,b\n1,x\0y\n\0\0", "line 2.*--drop-nul", {"drop_nul": True}, ["xy"]),
        ("Of,X\na,b,c\n1,2,3\n", "line 2.*--skip-lines 1", {"skip_lines": 1}, [2]),
    ],
)
def test_a_refusal_names_an_option_that_works(from_text, text, message, option, values):
    with pytest.raises(DataError, match=message):
        from_text(text)
    assert from_text(text, **option).rows("SELECT b FROM t") == [(value,) for value in values]


def test_between_commas_a_quote_that_may_swallow_rows_gets_one_warning(from_text, caplog):
    assert from_text('a,b\n1,"x\n2,y"\n').rows("SELECT b FROM t") == [("x\n2,y",)]
    [warning] = caplog.messages
    assert "line 2" in warning and "--quotes none" in warning


def test_with_no_header_every_row_is_kept(from_text):
    loaded = from_text("a,1\nb,2\na,1\n", has_header=False)
    assert loaded.types("t") == {"column_1": "TEXT", "column_2": "INTEGER"}
    assert loaded.rows("SELECT * FROM t") == [("a", 1), ("b", 2), ("a", 1)]


def test_a_marker_of_null_is_a_word_until_it_is_named(column, caplog):
    assert column(["Ann", "NULL"]) == ("TEXT", ["Ann", "NULL"])
    assert "--null 'NULL'" in caplog.text
    assert column(["Ann", "NULL"], nulls=("NULL",)) == ("TEXT", ["Ann", None])
    assert column(["1", "-"], nulls=("-",)) == ("INTEGER", [1, None])


@pytest.mark.parametrize(
    "dates",
    [
        {"2014-7-1": "2014-07-01", "2014/12/02": "2014-12-02"},
        {"03/04/2024": "2024-03-04", "12/25/2024": "2024-12-25"},
        {"3.4.2024": "2024-04-03", "25.12.2024": "2024-12-25"},
        {"Jan 2, 2024": "2024-01-02", "September 30 2024": "2024-09-30"},
        {"02-JAN-2024": "2024-01-02"},
        {"Tue, 02 Jan 2024 03:04:05 GMT": "2024-01-02 03:04:05"},
        {"1/13/2024 12:05 AM": "2024-01-13 00:05:00", "1/2/2024 1:05 pm": "2024-01-02 13:05:00"},
        {"2024-01-02T03:04:05": "2024-01-02 03:04:05", "2024-01-02 4:00": "2024-01-02 04:00:00"},
        {
            "2024-03-02 04:30:00+00": "2024-03-02 04:30:00",
            "2024-03-01T23:30:00.250-0530": "2024-03-02 05:00:00.25",
            "2024-01-01T01:00+02:00": "2023-12-31 23:00:00",
            "2024-01-01T01:00:00.000Z": "2024-01-01 01:00:00",
            "2024-01-01 02:00:00 UTC": "2024-01-01 02:00:00",
        },
    ],
)
def test_dates_with_one_reading_become_iso_in_utc(column, dates, caplog):
    kind = "DATETIME" if ":" in next(iter(dates)) else "DATE"
    assert column(list(dates)) == (kind, list(dates.values()))
    assert not caplog.messages


def test_what_is_assumed_of_a_date_is_said(column, caplog):
    short = {"cells": ["1/21/55"], "date_formats": ("%m/%d/%y",)}
    assert column(**short, latest_year=2010) == ("DATE", ["1955-01-21"])
    assert not caplog.messages
    assert column(**short | {"cells": ["1/21/77", "1/21/24"]})[1] == ["1977-01-21", "2024-01-21"]
    assert not caplog.messages
    assert column(**short) == ("TEXT", ["1/21/55"])
    assert "past or to come. To convert it, add --latest-year" in caplog.text
    column(["2024-01-02 03:04Z", "2024-01-02 05:00"])
    assert "for UTC: line 3" in caplog.text


@pytest.mark.parametrize(
    ("last", "expected", "said"),
    [
        ("Total,,3.75", [(1, 1.5), (2, 2.25)], "line 4 is the total of the rows above"),
        (",Total:,3.75", [(1, 1.5), (2, 2.25)], "line 4 is the total of the rows above"),
        ("3,Total,9.5", [(1, 1.5), (2, 2.25), (3, 9.5)], "kept as a row"),
        ("3,Total Recall,", [(1, 1.5), (2, 2.25), (3, None)], "kept as a row"),
    ],
)
def test_a_last_row_is_left_out_only_if_it_adds_up(from_text, caplog, last, expected, said):
    copy = from_text(f"id,name,price\n1,a,1.5\n2,b,2.25\n{last}\n")
    assert copy.rows("SELECT id, price FROM t") == expected
    assert said in caplog.messages[0]


def test_a_stated_format_gives_utc_and_is_never_overruled(column):
    zoned = column(["02.01.2024 03:00+0200"], date_formats=("%d.%m.%Y %H:%M%z",))
    assert zoned == ("DATETIME", ["2024-01-02 01:00:00"])
    assert column(["01/02/2024", "12/25/2024"], date_formats=("%d/%m/%Y",))[0] == "TEXT"


@pytest.mark.full
def test_a_million_rows_stay_under_300_mb():
    script = Path(__file__).parents[3] / "benchmarks/import_csv.py"
    output = subprocess.check_output([sys.executable, script], text=True)
    figures = dict(line.split(": ") for line in output.splitlines())
    assert figures["rows imported"] == "1000000"
    assert int(figures["peak memory, MB"]) < 300
