"""The formats that need an extra. Each file is written by the format's own library."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from zipfile import ZipFile

import pytest

from sql_env.datatools.importing.from_sql import TableChoice
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.tasks.csv_file import CsvOptions

pytestmark = pytest.mark.full

DUCKDB_VALUES = [
    ("BIGINT", "9223372036854775807", "INTEGER", 2**63 - 1),
    ("HUGEINT", "9007199254740993", "INTEGER", 2**53 + 1),
    ("UBIGINT", str(2**63), "TEXT", str(2**63)),
    ("DECIMAL(10, 2)", "10.00", "REAL", 10.0),
    ("DECIMAL(20, 2)", "9007199254740993.50", "TEXT", "9007199254740993.50"),
    ("FLOAT", "0.1", "REAL", 0.1),
    ("BOOLEAN", "true", "BOOLEAN", 1),
    ("BLOB", r"\xff\x00", "BLOB", b"\xff\x00"),
    ("DATE", "infinity", "DATE", "infinity"),
    ("TIME", "03:04", "TIME", "03:04:00"),
    ("TIMESTAMP_NS", "2024-01-02 03:04:05.123456789", "DATETIME", "2024-01-02 03:04:05.123456789"),
    ("TIMESTAMPTZ", "2024-01-02 03:00:00+02", "DATETIME", "2024-01-02 01:00:00"),
    ("INTERVAL", "1 month", "TEXT", "1 month"),
    ("ENUM ('ok', 'sad')", "sad", "TEXT", "sad"),
    ("INTEGER[]", "[1, 2]", "TEXT", "[1,2]"),
    ("STRUCT(a INTEGER)", "{a: 1}", "TEXT", '{"a":1}'),
]


@pytest.fixture
def write_duckdb(tmp_path):
    import duckdb

    def write(sql, name="shop.duckdb"):
        offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        with duckdb.connect(tmp_path / name, config=offline) as connection:
            connection.execute(sql)
        return tmp_path / name

    return write


@pytest.fixture
def write_workbook(tmp_path):
    from openpyxl import Workbook

    def write(sheets, formats=()):
        book = Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
            for cell, number_format in formats:
                sheet[cell].number_format = number_format
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


def test_parquet_keeps_the_meaning_of_every_type(snapshot, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    noon = datetime(2024, 1, 2, 12, tzinfo=UTC)
    cases = [
        (pa.int8(), 1, "INTEGER", 1),
        (pa.uint64(), 2**63, "TEXT", str(2**63)),
        (pa.decimal128(30, 0), Decimal(2**53 + 1), "INTEGER", 2**53 + 1),
        (pa.decimal128(10, 2), Decimal("10.00"), "REAL", 10.0),
        (pa.decimal128(20, 1), Decimal(2**53 + 1), "TEXT", f"{2**53 + 1}.0"),
        (pa.float32(), 0.1, "REAL", 0.1),
        (pa.bool_(), True, "BOOLEAN", 1),
        (pa.string(), "007", "TEXT", "007"),
        (pa.dictionary(pa.int8(), pa.string()), "a", "TEXT", "a"),
        (pa.binary(), b"\xff", "BLOB", b"\xff"),
        (pa.date32(), date(2020, 10, 20), "DATE", "2020-10-20"),
        (pa.time64("us"), time(3, 40), "TIME", "03:40:00"),
        (pa.timestamp("ms", "Asia/Tokyo"), noon, "DATETIME", "2024-01-02 12:00:00"),
        (pa.timestamp("ns"), 10, "DATETIME", "1970-01-01 00:00:00.00000001"),
        (pa.duration("ns"), timedelta(hours=1), "TEXT", "1:00:00"),
        (pa.list_(pa.int8()), [1, 2], "TEXT", "[1, 2]"),
        (pa.map_(pa.string(), pa.int8()), [("é", 1)], "TEXT", '{"é": 1}'),
        (pa.null(), None, "TEXT", None),
    ]
    arrays = {f"c{n}": pa.array([value, None], kind) for n, (kind, value, *_) in enumerate(cases)}
    pq.write_table(pa.table(arrays), tmp_path / "t.parquet")
    copy = snapshot(tmp_path / "t.parquet")
    values, nulls = copy.rows("SELECT * FROM t")
    assert list(zip(copy.types("t").values(), values, strict=True)) == [c[2:] for c in cases]
    assert set(nulls) == {None}


def test_a_folder_of_parquet_parts_is_one_table(snapshot, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = tmp_path / "lake/sales"
    pq.write_to_dataset(pa.table({"n": [1], "year": [2023]}), folder, ["year"])
    pq.write_to_dataset(pa.table({"n": [2], "year": [2024], "new": ["x"]}), folder, ["year"])
    (folder / "_SUCCESS").touch()
    for source in (folder, folder.parent):
        rows = snapshot(source, force=True).rows("SELECT n, year, new FROM sales")
        assert rows == [(1, 2023, None), (2, 2024, "x")]


def test_keys_are_found_across_formats(snapshot, tmp_path, write_workbook):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"id": range(2500)}), tmp_path / "shops.parquet")
    book = write_workbook({"orders": [["id", "shop_id"], [1, 2499]]})
    (tmp_path / "lines.csv").write_text("order_id\n1\n")
    copy = snapshot(tmp_path / "shops.parquet", book, tmp_path / "lines.csv")
    assert copy.foreign_keys("orders") == [("shop_id", "shops", "id")]
    assert copy.foreign_keys("lines") == [("order_id", "orders", "id")]


def test_a_sheet_keeps_the_meaning_of_its_cells(snapshot, write_workbook, caplog):
    cases = [
        (7, "INTEGER", 7),
        (1.234, "REAL", 1.234),
        ("00123", "TEXT", "00123"),
        (123, "TEXT", "00123"),
        (True, "INTEGER", 1),
        (date(2024, 1, 2), "DATE", "2024-01-02"),
        (datetime(2024, 1, 2), "DATETIME", "2024-01-02 00:00:00"),
        (timedelta(hours=30), "TEXT", "30:00:00"),
    ]
    rows = [["Sales"], [], [f"c{n}" for n in range(len(cases))], [case[0] for case in cases]]
    indented = [[None, *row] for row in rows]
    copy = snapshot(write_workbook({"Sheet1": indented}, formats=[("E4", "00000")]))
    [values] = copy.rows("SELECT * FROM book")
    assert list(zip(copy.types("book").values(), values, strict=True)) == [c[1:] for c in cases]
    assert "above the header on row 3" in caplog.text


def test_a_formula_with_no_saved_result_is_refused(snapshot, write_workbook):
    with pytest.raises(DataError, match="the formula in B2 has no saved result"):
        snapshot(write_workbook({"t": [["a", "b"], [1, "=A2+1"]]}))


def test_a_sheet_gives_what_its_reader_sees(snapshot, write_workbook, caplog):
    from openpyxl import load_workbook

    sales = [["n", "region"], [1, "North"], [2], [3], [4, "South"]]
    path = write_workbook({"sales": sales, "pay": [["n"], [9]]})
    book = load_workbook(path)
    book["sales"].merge_cells("B2:B3")
    book["pay"].sheet_state = "veryHidden"
    book.save(path)
    copy = snapshot(path)
    assert copy.rows("SELECT * FROM sales") == [(1, "North"), (2, "North"), (3, None), (4, "South")]
    assert copy.tables() == ["sales"] and "hidden sheets: pay." in caplog.text
    assert snapshot(path, force=True, selection=TableChoice(tables=("pay",))).tables() == ["pay"]


def test_each_sheet_with_rows_is_a_table_and_some_may_be_chosen(snapshot, write_workbook):
    book = write_workbook({"Our shops": [["n"], [1.5]], "Blank": [], "b": [["x"], ["-"]]})
    assert snapshot(book).tables() == ["Our_shops", "b"]
    options = CsvOptions(has_header=False, nulls=("-",))
    copy = snapshot(book, force=True, selection=TableChoice(tables=("B",)), csv_options=options)
    assert (copy.tables(), copy.rows("SELECT * FROM b")) == (["b"], [("x",), (None,)])
    with pytest.raises(UsageError, match=r"no sheet 'c'\. Choose from: Our shops, Blank, b"):
        snapshot(book, force=True, selection=TableChoice(tables=("c",)))


def test_duckdb_keeps_the_meaning_of_every_type(snapshot, write_duckdb):
    columns = ", ".join(f"'{v[1]}'::{v[0]} AS c{n}" for n, v in enumerate(DUCKDB_VALUES))
    sql = f"CREATE TABLE t AS SELECT {columns}; INSERT INTO t DEFAULT VALUES"
    copy = snapshot(write_duckdb(sql, "named_otherwise.db"))
    values, nulls = copy.rows("SELECT * FROM t")
    assert list(zip(copy.types("t").values(), values, strict=True)) == [
        v[2:] for v in DUCKDB_VALUES
    ]
    assert set(nulls) == {None}


def test_duckdb_keeps_keys_and_comments_and_names_what_it_leaves(snapshot, write_duckdb, caplog):
    path = write_duckdb("""
        CREATE TABLE a (id INT PRIMARY KEY, name TEXT COLLATE NOCASE, code TEXT UNIQUE);
        CREATE TABLE b (parent INT REFERENCES a (id));
        COMMENT ON COLUMN a.code IS 'The till code';
        INSERT INTO a SELECT n, 'Ann', 'c' || n FROM range(2500) AS r(n);
        CREATE VIEW v AS SELECT max(id) AS n FROM a;
        CREATE SCHEMA sales; CREATE TABLE sales.deals (n INT);
    """)
    before = path.read_bytes()
    copy = snapshot(path)
    assert (copy.primary_key("a"), copy.foreign_keys("b")) == (["id"], [("parent", "a", "id")])
    assert copy.rows("SELECT sum(name = 'ann'), sum(code = 'C1') FROM a") == [(2500, 0)]
    assert DEFAULT_ENGINE.open(copy.path).read_schema()[0].columns[2].description == "The till code"
    views, schemas, dialect = caplog.messages
    assert "views: v." in views and "schemas: sales." in schemas and "for DuckDB" in dialect
    chosen = snapshot(path, force=True, selection=TableChoice(("main", "sales"), ("v", "deals")))
    assert (chosen.tables(), chosen.rows("SELECT n FROM v")) == (["v", "deals"], [(2499,)])
    assert path.read_bytes() == before


def test_a_duckdb_view_reads_no_other_file(snapshot, write_duckdb, tmp_path):
    (tmp_path / "other.csv").write_text("n\n1\n")
    path = write_duckdb(f"CREATE VIEW v AS FROM read_csv('{tmp_path}/other.csv')")
    with pytest.raises(DataError, match=r"other\.csv.*disabled"):
        snapshot(path, selection=TableChoice(tables=("v",)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1\x15cut", "not a whole Parquet file"),
        ("a.xlsx", b"PK\x03\x04cut", "cannot be read as an Excel workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0", r"Save it as a plain \.xlsx"),
        ("a.duckdb", b"cut", "not a valid DuckDB"),
    ],
)
def test_a_damaged_file_says_why(snapshot, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        snapshot(tmp_path / name)


def test_timestamps_from_spark_keep_far_dates_and_nanoseconds(snapshot, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    write = partial(pq.write_table, use_deprecated_int96_timestamps=True, store_schema=False)
    (tmp_path / "far").mkdir()
    write(
        pa.table({"at": [datetime(9999, 12, 31), datetime(1, 1, 1)]}),
        tmp_path / "far/part-0.parquet",
    )
    write(pa.table({"at": pa.array([10], pa.timestamp("ns"))}), tmp_path / "fine.parquet")
    copy = snapshot(tmp_path / "far", tmp_path / "far/part-0.parquet", tmp_path / "fine.parquet")
    far = [("9999-12-31 00:00:00",), ("0001-01-01 00:00:00",)]
    assert copy.rows("SELECT * FROM far") == copy.rows("SELECT * FROM part_0") == far
    assert copy.rows("SELECT * FROM fine") == [("1970-01-01 00:00:00.00000001",)]


def test_a_partition_is_a_number_only_if_that_loses_nothing(snapshot, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    keys = {"zip": ["00123", "10001", None], "id": [2**40, -1, None], "a b": ["x/y", "0x1F", "1"]}
    pq.write_to_dataset(pa.table({"n": [0, 1, 2], **keys}), tmp_path / "t", list(keys))
    rows = snapshot(tmp_path / "t").rows('SELECT zip, id, "a b" FROM t ORDER BY n')
    assert rows == list(zip(*keys.values(), strict=True))


@pytest.mark.parametrize("given", ["lake", "lake/t", "lake/t/year=2024"])
@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/a", "Hudi"),
    ],
)
def test_a_table_whose_log_may_delete_rows_is_refused(snapshot, tmp_path, given, log, name):
    for file in (tmp_path / "lake/t" / each for each in (log, "year=2024/a.parquet")):
        file.parent.mkdir(parents=True)
        file.touch()
    with pytest.raises(DataError, match=f"lake/t is a table of .*{name}"):
        snapshot(tmp_path / given)


def rewritten(path, old, new):
    with ZipFile(path) as book:
        parts = {name: book.read(name).replace(old, new) for name in book.namelist()}
    with ZipFile(path, "w") as book:
        for name, content in parts.items():
            book.writestr(name, content)
    return path


@pytest.mark.parametrize("number", [b"31", b"57", b"71"])
def test_a_date_in_a_format_of_east_asia_or_thailand_is_a_date(snapshot, write_workbook, number):
    book = write_workbook({"t": [["day"], [45352]]}, formats=[("A2", "0%")])
    copy = snapshot(rewritten(book, b'numFmtId="9"', b'numFmtId="%s"' % number))
    assert copy.rows("SELECT day FROM t") == [("2024-03-01",)]


def test_a_strict_workbook_is_refused_by_name(snapshot, write_workbook):
    usual = b"schemas.openxmlformats.org/officeDocument/2006/relationships"
    book = rewritten(
        write_workbook({"t": [["n"], [1]]}),
        usual,
        b"purl.oclc.org/ooxml/officeDocument/relationships",
    )
    with pytest.raises(DataError, match="Strict Open XML"):
        snapshot(book)


def test_a_column_of_versions_does_not_settle_the_decimal_mark(snapshot, write_workbook):
    book = write_workbook({"t": [["version", "weight"], ["1.10", "1.200"], ["1.1", "3.400"]]})
    assert snapshot(book).rows("SELECT weight FROM t") == [("1.200",), ("3.400",)]


@pytest.mark.parametrize(
    ("cells", "number_format", "as_numbers"),
    [
        (["1.10", "2.5"], "@", [1.1, 2.5]),
        (["1.10", "1.1"], "General", [1.1, 1.1]),
        (["1.200", "3"], "General", [1.2, 3]),
    ],
)
def test_text_cells_that_may_be_no_such_number_stay_text(
    snapshot, write_workbook, caplog, cells, number_format, as_numbers
):
    rows = [["text", "weight"], *([cell, 1.234] for cell in cells)]
    book = write_workbook({"t": rows}, formats=[("A2", number_format)])
    assert snapshot(book).rows("SELECT * FROM t") == [(cell, 1.234) for cell in cells]
    assert ["--decimal" in message for message in caplog.messages] == [True]
    told = snapshot(book, force=True, csv_options=CsvOptions(decimal="."))
    assert told.rows("SELECT * FROM t") == [(number, 1.234) for number in as_numbers]


def test_a_point_beside_decimal_commas_is_not_guessed(snapshot, write_workbook, tmp_path):
    book = write_workbook({"t": [["amount", "units", "kg"], ["1.234,5", "1.200", 1.234]]})
    (tmp_path / "c.csv").write_text('amount,units\n"1.234,5",1.200\n')
    copy = snapshot(book, tmp_path / "c.csv")
    assert copy.rows("SELECT t.units, c.units, kg FROM t, c") == [("1.200", "1.200", 1.234)]
    told = snapshot(book, force=True, csv_options=CsvOptions(decimal=","))
    assert told.rows("SELECT * FROM t") == [(1234.5, 1200, 1.234)]


def test_a_header_of_two_rows_is_joined(snapshot, write_workbook, tmp_path):
    from openpyxl import load_workbook

    rows = [
        ["region", 2023, None, 2024, None, None],
        [None, "units", "revenue", "units", "revenue", "note"],
        ["North", 9, 90.5, 12, 130, "new"],
    ]
    book = load_workbook(path := write_workbook({"t": rows}))
    for cells in ("A1:A2", "B1:C1", "D1:E1"):
        book["t"].merge_cells(cells)
    book.save(path)
    names = ["region", "2023 units", "2023 revenue", "2024 units", "2024 revenue"]
    copy = snapshot(path)
    assert (list(copy.types("t")), copy.rows("SELECT * FROM t")) == (
        [*names, "note"],
        [tuple(rows[2])],
    )
    assert (
        len(
            snapshot(path, force=True, csv_options=CsvOptions(header_rows=1)).rows(
                "SELECT * FROM t"
            )
        )
        == 2
    )

    (tmp_path / "c.csv").write_text(
        "".join(",".join(str(c or "") for c in row[:5]) + "\n" for row in rows)
    )
    copy = snapshot(tmp_path / "c.csv", force=True, csv_options=CsvOptions(header_rows=2))
    assert (list(copy.types("c")), copy.rows("SELECT * FROM c")) == (names, [tuple(rows[2][:5])])


def test_a_merged_name_above_values_is_one_header_row(snapshot, write_workbook):
    from openpyxl import load_workbook

    rows = [["id", "name", None], [1, "Ada", "Byron"], [2, "Bo", "Berg"]]
    book = load_workbook(path := write_workbook({"t": rows}))
    book["t"].merge_cells("B1:C1")
    book.save(path)
    assert snapshot(path).rows("SELECT * FROM t") == list(map(tuple, rows[1:]))
