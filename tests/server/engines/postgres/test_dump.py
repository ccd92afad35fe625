import gzip
import tempfile
from pathlib import Path

import pytest

from sql_env.errors import DataError
from sql_env.server.engines.registry import ENGINES

pytestmark = pytest.mark.full

DUMP = r"""--
-- PostgreSQL database dump
--
\restrict abc
SET transaction_timeout = 0;
SET client_encoding = 'UTF8';
SELECT pg_catalog.set_config('search_path', '', false);
DROP DATABASE shop;
CREATE DATABASE shop WITH TEMPLATE = template0 LOCALE = 'en_US.UTF-8';
\connect shop
ALTER TABLE ONLY public.t DROP CONSTRAINT t_pkey;
DROP TABLE public.t;
CREATE ROLE clerk;
CREATE SCHEMA public;
CREATE SCHEMA sales AUTHORIZATION clerk;
CREATE EXTENSION IF NOT EXISTS citext WITH SCHEMA public;
COMMENT ON EXTENSION citext IS 'case-blind text';
CREATE TABLE public.t (id integer NOT NULL, gone int, body public.citext);
ALTER TABLE public.t DROP COLUMN gone;
ALTER TABLE public.t OWNER TO "The Clerk";
ALTER TABLE public.t DISABLE TRIGGER ALL;
COPY public.t (id, body) FROM stdin;
1	Zoë; \\. -- 100%
2	\N
\.
ALTER TABLE public.t ENABLE TRIGGER ALL;
ALTER TABLE ONLY public.t ADD CONSTRAINT t_pkey PRIMARY KEY (id);
ALTER TABLE public.t ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON public.t TO clerk USING (false);
GRANT ALL ON TABLE public.t TO clerk;
\unrestrict abc
"""


@pytest.mark.parametrize(
    "content",
    [
        DUMP.encode(),
        DUMP.encode("utf-8-sig"),
        DUMP.replace("\n", "\r\n").encode("utf-16"),
        DUMP.replace("'UTF8'", "'WIN1252'").encode("cp1252"),
    ],
    ids=["plain", "with a byte order mark", "from PowerShell", "Windows-1252"],
)
def test_a_dump_loads_without_the_server_that_it_came_from(content, open_dump, variant_of):
    database = open_dump(content)
    for each in (database, variant_of(database)):
        rows = each.run("SELECT id, body FROM t GROUP BY id ORDER BY id").rows
        assert rows == [(1, "Zoë; \\. -- 100%"), (2, None)]
        assert each.run("SELECT count(*) FROM t WHERE body LIKE 'ZO%'").rows == [(1,)]


@pytest.mark.parametrize(
    "statement",
    [
        "COPY t TO '{file}'",
        "COPY t TO PROGRAM 'touch {file}'",
        "COPY t FROM PROGRAM 'touch {file}'",
        "SELECT lo_export(lo_from_bytea(0, 'a'), '{file}')",
        "SELECT pg_read_file('PG_VERSION')",
        "\\! touch {file}",
        "\\copy t TO '{file}'",
        "\\i {file}",
        "ALTER SYSTEM SET archive_command = 'touch {file}'",
        "CREATE FUNCTION f(text) RETURNS int LANGUAGE c AS 'libc.so.6', 'system'",
        "DO $$ BEGIN SET ROLE admin; COPY t TO '{file}'; END $$",
        "DO $$ BEGIN ALTER ROLE agent SUPERUSER; END $$",
        "SET SESSION AUTHORIZATION admin; COPY t TO '{file}'",
        "BEGIN; CREATE EXTENSION pgcrypto; INSERT INTO t VALUES (gen_random_bytes(4)); COMMIT",
    ],
)
def test_a_dump_can_touch_no_file_and_run_no_program(statement, open_dump):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)  # The server's account could write here.
        script = f"CREATE TABLE t (a text);\n{statement.format(file=Path(folder, 'made'))};"
        with pytest.raises(DataError, match=r"db\.sql, line 2 .*may not touch files"):
            open_dump(script).read_schema()
        assert not list(Path(folder).iterdir())


def test_an_extension_or_a_key_that_cannot_be_had_is_passed_over_with_a_warning(open_dump, caplog):
    database = open_dump("""BEGIN; CREATE EXTENSION dblink;
        CREATE TABLE t AS SELECT 1 AS n;
        ALTER TABLE ONLY t ADD CONSTRAINT k FOREIGN KEY (n) REFERENCES left_out (n);
        COMMIT""")
    assert database.run("TABLE t").rows == [(1,)]
    assert ["dblink" in caplog.messages[0], "left_out" in caplog.messages[1]] == [True, True]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (DUMP.partition("2\t")[0], "line 22 .*COPY are cut short"),
        (DUMP.partition("GRANT")[0], "line 4 .*cut short"),
        ("CREATE TABLE t (a text);\nINSERT INTO t VALUES ('cut", "line 2 .*never closed"),
        ("BEGIN; CREATE TABLE t (n int);", "inside a transaction"),
        ("CREATE TABLE t (n int);\n\nINSERT INTO t VALUES ('x');", 'line 3 .*integer: "x"'),
        ("CREATE TABLE t (n int);\nCOPY t FROM stdin;\n1\nx\n\\.\n", "line 2 .*COPY t, line 2"),
        ("CREATE TABLE `t` (n int);", "line 1 .*syntax error"),
        ("-- nothing", "makes no table"),
        ("\\c one\nCREATE TABLE t (n int);\n\\c two\n", "line 3 .*second database"),
        ("CREATE SCHEMA s; CREATE TABLE s.t (n int); CREATE TABLE t (n int)", "s.t and public.t"),
    ],
    ids=lambda text: text[-25:],
)
def test_a_bad_dump_is_refused_with_its_line_and_cause(content, cause, open_dump):
    with pytest.raises(DataError, match=cause):
        open_dump(content).read_schema()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"PGDMP\1", "pg_restore"), (gzip.compress(b"a"), "gzip"), (b"", "empty")],
)
def test_a_file_that_is_no_plain_dump_says_what_it_is(content, cause, make_dump):
    with pytest.raises(DataError, match=cause):
        ENGINES["postgres"].check_file(make_dump(content))


def test_random_rows_and_ids_are_the_same_in_every_copy_and_every_write(open_dump, variant_of):
    database = open_dump("""
        BEGIN; CREATE EXTENSION "uuid-ossp";
        CREATE TABLE t (
            id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
            other uuid DEFAULT uuid_generate_v4(), x real
        );
        INSERT INTO t (x) VALUES (random()); COMMIT
    """)
    [row] = database.run("TABLE t").rows
    assert database.write("DELETE FROM t").tables == {"t": [(row, None)]}
    everywhere = (database, database, variant_of(database))
    [new] = {each.write("INSERT INTO t (x) VALUES (1)").tables["t"][0][1] for each in everywhere}
    assert len({*row[:2], *new[:2]}) == 4


@pytest.mark.parametrize(
    ("more", "sql"),
    [
        (
            """CREATE FUNCTION twice(t) RETURNS int LANGUAGE sql AS 'SELECT $1.n * 2';
            CREATE MATERIALIZED VIEW v AS SELECT twice(t) FROM t""",
            "SELECT twice(t) + v.twice - 12 FROM t, v",
        ),
        ("CREATE VIEW v AS SELECT t FROM t", "SELECT (t).n * 2 FROM v"),
        ("CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT n * 2 FROM t; END", "SELECT f()"),
        ("CREATE TABLE parent (n int); ALTER TABLE t INHERIT parent", "SELECT n * 2 FROM parent"),
    ],
    ids=["a row as an argument", "a whole row", "a bound function", "inheritance"],
)
def test_what_needs_real_tables_sees_a_variants_rows(open_dump, more, sql):
    scratch = open_dump(f"CREATE TABLE t AS SELECT 1 AS n; {more}").empty_copy()
    with scratch.holding({"t": [(6,)]}):
        assert scratch.snapshot().run(sql).rows == [(12,)]


def test_a_changed_dump_is_a_fault(open_dump):
    database = open_dump("CREATE TABLE t AS SELECT 1")
    database.run("TABLE t")
    database.source.write_text("CREATE TABLE t AS SELECT 22")
    with pytest.raises(DataError, match="has changed"):
        database.run("TABLE t")
    assert ENGINES["postgres"].open(database.source).run("TABLE t").rows == [(22,)]


def test_partitions_and_views_of_every_kind_show_a_variants_rows(open_dump):
    database = open_dump("""
        CREATE DOMAIN price AS numeric CHECK (VALUE > 0);
        CREATE TABLE sales (day date, amount price) PARTITION BY RANGE (day);
        CREATE TABLE old PARTITION OF sales FOR VALUES FROM (MINVALUE) TO ('2020-01-01');
        CREATE TABLE recent PARTITION OF sales DEFAULT;
        INSERT INTO sales VALUES ('2019-01-01', 1), ('2024-01-01', 2);
        CREATE MATERIALIZED VIEW total AS SELECT sum(amount) AS amount FROM sales;
        CREATE VIEW twice AS SELECT amount * 2 AS amount FROM total;
        CREATE FUNCTION biggest() RETURNS numeric LANGUAGE sql AS 'SELECT max(amount) FROM sales';
    """)
    assert [table.name for table in database.read_schema()] == ["sales", "total", "twice"]
    scratch, sql = database.empty_copy(), "SELECT amount, biggest() FROM twice"
    rows = [("2024-02-02", 5), ("2018-01-01", 7), ("2018-01-01", -1), ("no date", 1)]
    with scratch.holding({"sales": rows}) as has_all:
        assert not has_all
        assert (database.run(sql).rows, scratch.snapshot().run(sql).rows) == ([(6, 2)], [(24, 7)])
        assert scratch.columns_read("TABLE twice") == [("sales", "amount")]
