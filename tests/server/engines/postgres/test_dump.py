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


ELSEWHERE = r"""
CREATE PROCEDURAL LANGUAGE plpgsql;
CREATE EXTENSION IF NOT EXISTS no_such WITH SCHEMA public;
CREATE EXTENSION IF NOT EXISTS moddatetime WITH SCHEMA public;
CREATE COLLATION public.own (provider = libc, locale = 'xx_XX.UTF-8');
CREATE FUNCTION public.twice(n int) RETURNS int LANGUAGE sql LEAKPROOF AS 'SELECT 2 * n';
CREATE FUNCTION public.near(v public.vec) RETURNS int LANGUAGE sql AS 'SELECT 1';
CREATE FUNCTION public.script() RETURNS int LANGUAGE plpython3u AS 'return 1';
CREATE TABLE public.t (
    id int, name text COLLATE pg_catalog."xx_XX.utf8" NOT NULL, nick text COLLATE public.own,
    vec public.vec(3) DEFAULT public.zero(3, (1)), more public.vec(Point,4326)[],
    double int GENERATED ALWAYS AS (id * 2), half int GENERATED ALWAYS AS (id / 2) VIRTUAL,
    CONSTRAINT valid CHECK ((public.dims(vec) = 3))
);
CREATE VIEW public.close AS SELECT vec OPERATOR(public.<->) vec FROM public.t;
CREATE VIEW public.closer AS TABLE public.close;
CREATE FOREIGN TABLE public.far (n int) SERVER other;
COMMENT ON COLUMN public.far.n IS 'Elsewhere';
COPY public.spatial_ref_sys (srid) FROM stdin;
1
\.
COPY public.t (id, name, vec) FROM stdin;
1	é	[1,2,3]
\.
INSERT INTO public.t (id, name, vec) VALUES (2, 'public.vec', '[4]'::public.vec(3));
SELECT pg_catalog.lo_create('16400');
SELECT pg_catalog.lo_open('16400', 131072);
SELECT pg_catalog.lowrite(0, '\x61');
SELECT pg_catalog.lo_close(0);
CREATE INDEX by_vec ON public.t USING hnsw (vec public.vec_ops);
CREATE INDEX by_name ON public.t (name COLLATE "xx_XX");
CREATE TRIGGER stamp BEFORE UPDATE ON public.t
    FOR EACH ROW EXECUTE FUNCTION public.moddatetime('a');
SELECT * FROM pg_catalog.pg_restore_relation_stats('version', '180000'::integer);
"""


@pytest.mark.parametrize("form", ["{}", "BEGIN; {} COMMIT;"])
def test_a_dump_loads_without_its_extensions_and_names_what_is_lost(
    form, open_dump, variant_of, caplog
):
    database = open_dump(form.format(ELSEWHERE))
    for each in (database, variant_of(database)):
        rows = each.run("SELECT name, vec, double, half, twice(id) FROM t ORDER BY name").rows
        assert rows == [("public.vec", "[4]", 4, 1, 4), ("é", "[1,2,3]", 2, 0, 2)]
    lost = """no_such public.own xx_XX.utf8 near script public.vec zero dims closer foreign
        spatial_ref_sys large by_vec stamp"""
    assert [name for name in lost.split() if name not in caplog.text] == []


HOSTED = r"""-- Dumped from database version 99.1
SET standard_conforming_strings = off;
CREATE EXTENSION IF NOT EXISTS chunks WITH SCHEMA public;
CREATE EXTENSION IF NOT EXISTS citext WITH SCHEMA "extensions";
CREATE FUNCTION public.old() RETURNS int LANGUAGE c AS '$libdir/old', 'old';
CREATE CAST (character varying AS integer) WITH INOUT AS IMPLICIT;
CREATE TEXT SEARCH DICTIONARY public.words (TEMPLATE = ispell, dictfile = 'xx', afffile = 'xx');
CREATE TABLE sales.t (
    id int, name extensions.citext, tablespace text, owner uuid DEFAULT auth.uid()
) WITH (OIDS=TRUE) TABLESPACE fast;
CREATE TABLE _chunks_internal.first () INHERITS (sales.t) WITH OIDS;
COPY _chunks_catalog.chunk (id) FROM stdin;
1
\.
ALTER TABLE sales.t ADD CONSTRAINT k PRIMARY KEY (id) USING INDEX TABLESPACE fast;
ALTER TABLE _chunks_internal.first DISABLE TRIGGER ALL;
INSERT INTO _chunks_internal.first VALUES (1, 'Lamp', 'a\\b');
ALTER TABLE _chunks_internal.first ENABLE TRIGGER ALL;
CREATE VIEW public.modern AS SELECT id FROM sales.t IN NEWER WORDS;
CREATE VIEW public.later AS TABLE public.modern;
"""


@pytest.mark.parametrize("form", ["{}", "BEGIN;\n{} COMMIT;"])
def test_a_dump_loads_without_its_servers_schemas_files_and_disks(form, open_dump, caplog):
    database = open_dump(form.format(HOSTED))
    sql = r"SELECT id, owner FROM t WHERE name = 'LAMP' AND tablespace = 'a\b'"
    assert database.run(sql).rows == [(1, None)]
    lost = ["chunks", "public.old", "CAST", "public.words", "auth.uid", "PostgreSQL 99", "later"]
    assert [name for name in lost if name not in caplog.text] == []


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        (
            "CREATE TABLE t (n int DEFAULT newer())",
            "from PostgreSQL 99, and [0-9]+ is installed. [^.]*$",
        ),
        ("CREATE TABLE t (n int) IN NEWER WORDS", "from PostgreSQL 99"),
        ("CREATE TABLE t (n public.mood)", "it needs more of them$"),
        ("CREATE TABLE t AS SELECT 1 / 0", "division by zero$"),
        ("CREATE EXTENSION gis; CREATE TABLE t AS TABLE left_out.t", "the extension gis$"),
        ("CREATE EXTENSION gis; CREATE TABLE t AS SELECT public.spot()", "the extension gis$"),
        (
            "CREATE EXTENSION gis; CREATE TABLE t (at spot); INSERT INTO t VALUES (make_spot(1))",
            "make_spot.*skipped: the extension gis",
        ),
    ],
)
def test_an_error_gives_only_advice_that_applies(script, advice, open_dump):
    with pytest.raises(DataError, match=advice):
        open_dump(f"-- Dumped from database version 99.1\n{script}").read_schema()


@pytest.mark.parametrize(
    ("declared", "saved", "name"),
    [
        ("LATIN2", "iso8859-2", "śruba"),
        ("WIN1251", "cp1251", "шуруп"),
        ("SJIS", "shift_jis", "ねじ表"),
        ("LATIN2", "utf-8", "śruba"),
        ("LATIN2", "utf-16", "śruba"),
        ("SQL_ASCII", "utf-8", "śruba"),
    ],
)
def test_a_dump_is_read_in_the_encoding_that_it_states(declared, saved, name, open_dump, caplog):
    script = f"SET client_encoding = '{declared}';\nCREATE TABLE t AS SELECT '{name}' AS name;"
    assert open_dump(script.encode(saved)).run("TABLE t").rows == [(name,)]
    assert not caplog.text


def test_one_insert_may_hold_more_rows_than_the_server_could_parse_at_once(open_dump):
    """Each row refers to the last, and has a text that looks like a row's end."""
    rows = ",\n".join(f"({n}, 59999, '),(')" for n in [*range(60_000), 0])
    database = open_dump(
        "CREATE TABLE t (id int PRIMARY KEY, boss int REFERENCES t, note text, n serial);"
        f"INSERT INTO t (id, boss, note) VALUES {rows} ON CONFLICT DO NOTHING",
        query_memory_bytes=20_000_000,
    )
    assert database.run("SELECT count(*), max(n - id), max(note) FROM t").rows == [
        (60_000, 1, "),(")
    ]


def test_a_table_has_its_own_checks_and_those_of_its_domains(open_dump):
    [table] = open_dump("""
        CREATE DOMAIN word AS text CHECK (VALUE <> 'VALUE');
        CREATE DOMAIN short AS word CHECK (length(VALUE) < 9);
        CREATE TABLE t (n int CHECK (n > 0), "A b" short);
        ALTER TABLE t ADD CHECK (n < 5) NOT VALID;
    """).read_schema()
    assert table.checks == (
        "CHECK (n > 0)",
        "CHECK (n < 5) NOT VALID",
        """CHECK ("A b" <> 'VALUE'::text)""",
        """CHECK (length("A b"::text) < 9)""",
    )
