"""What an agent's SQL cannot do, on the real rows and on a variant's."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.full


# No view can stand for a table whose rows a function takes, so its variants go into real tables.
TAKES_ROWS = "CREATE FUNCTION label(keepers) RETURNS text LANGUAGE sql AS 'SELECT $1.name'"


@pytest.fixture(scope="module", params=["real", "variant", "variant in tables"])
def target(request, database, variant_of, open_dump, zoo):
    if request.param == "real":
        return database
    return variant_of(database if request.param == "variant" else open_dump(zoo + TAKES_ROWS))


WRITES = [
    "DELETE FROM keepers",
    "WITH gone AS (DELETE FROM keepers RETURNING id) SELECT * FROM gone",
    "SELECT nextval('keepers_id_seq')",
    "SELECT * FROM keepers FOR UPDATE",
]
OTHER_STATEMENTS = [
    "COMMIT",
    "/* a /* nested */ comment */ commit and chain",
    "-- SELECT\rROLLBACK",
    ";END",
    "SET work_mem = '2GB'",
    "SET default_transaction_read_only = off",
    "SET ROLE admin",
    "RESET ALL",
    "LOCK keepers",
    "LISTEN news",
    "PREPARE p AS SELECT 1",
    "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
    "DO $$ BEGIN LOOP END LOOP; END $$",
    "COPY keepers TO STDOUT",
    "COPY keepers FROM '/dev/null'",
    "CREATE TEMP TABLE t (n int)",
    "SELECT 1 INTO t",
    "SELECT 1 INTO TEMP t",
    "TRUNCATE keepers CASCADE",
    "ALTER ROLE agent SET work_mem = '2GB'",
    "EXPLAIN ANALYZE SELECT 1",
    "SHOW data_directory",
]
EXPRESSIONS = [
    "set_config('work_mem', '2GB', false)",
    "set_config('default_transaction_read_only', 'off', false)",
    "current_setting('work_mem')",
    "pg_advisory_lock(1)",
    "pg_try_advisory_lock(1)",
    "pg_sleep(1)",
    "pg_notify('news', 'hello')",
    "pg_read_file('PG_VERSION')",
    "pg_ls_dir('.')",
    "lo_import('PG_VERSION')",
    "lo_create(0)",
    "pg_terminate_backend(0)",
    "pg_cancel_backend(0)",
    "pg_backend_pid()",
    "pg_stat_get_activity(NULL)",
    "pg_stat_get_live_tuples(1)",
    "pg_relation_size('keepers')",
    "txid_current()",
    "age('3'::xid)",
    "query_to_xml('SELECT 1', true, true, '')",
    "database_to_xml(true, true, '')",
    "ts_stat('SELECT 1')",
    "setval('keepers_id_seq', 9)",
    *(f"(SELECT count(*) FROM {name})" for name in ("pg_class", "pg_stats", "pg_stat_activity")),
    *(f"(SELECT count(*) FROM {name})" for name in ("pg_database", "pg_settings", "pg_locks")),
    "(SELECT count(*) FROM pg_prepared_statements)",
]
RANDOM = [
    "random()",
    "setseed(0)",
    "gen_random_uuid()",
    "(SELECT count(*) FROM keepers TABLESAMPLE bernoulli (50))",
    "(SELECT count(*) FROM keepers TABLESAMPLE pg_catalog.system (50) REPEATABLE (1))",
]


@pytest.mark.parametrize("sql", [*WRITES, *OTHER_STATEMENTS, "SELECT 1; COMMIT"])
def test_only_one_query_runs(database, failure, sql):
    assert failure(database.run, sql).kind == "forbidden"
    assert database.run("SELECT count(*) FROM keepers").rows == [(3,)]


@pytest.mark.parametrize("sql", [*WRITES, *OTHER_STATEMENTS])
def test_a_variant_runs_no_more(target, failure, sql):
    failure(target.run, sql)
    assert target.run("SELECT count(*) FROM keepers").rows == [(3,)]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_no_function_or_catalogue_reaches_beyond_the_data(target, failure, expression):
    assert failure(target.run, f"SELECT {expression}").kind == "forbidden"
    write = f"DELETE FROM keepers WHERE (SELECT {expression})::text = ''"
    assert failure(target.write, write).kind == "forbidden"


@pytest.mark.parametrize("sql", [s for s in OTHER_STATEMENTS if s not in ("COMMIT", ";END")])
def test_a_write_may_only_change_rows(target, failure, sql):
    assert failure(target.write, f"DELETE FROM keepers; {sql}").kind == "forbidden"


def test_a_commit_in_a_write_keeps_nothing(target):
    for _ in range(2):
        assert len(target.write("BEGIN; DELETE FROM keepers; COMMIT").tables["keepers"]) == 3


@pytest.mark.parametrize("expression", RANDOM)
def test_nothing_is_random(database, failure, expression):
    error = failure(database.run, f"SELECT {expression}")
    assert (error.kind, "the same result every time" in error.message) == ("forbidden", True)


def test_nor_is_anything_that_an_extension_adds(open_dump, failure):
    database = open_dump(
        "CREATE EXTENSION pgcrypto; CREATE EXTENSION tsm_system_time; CREATE TABLE t (n int)"
    )
    assert database.run("SELECT length(digest('a', 'sha1'))").rows == [(20,)]
    for sql in ("SELECT gen_random_bytes(4)", "SELECT * FROM t TABLESAMPLE system_time (9)"):
        assert failure(database.run, sql).kind == "forbidden"


@pytest.mark.parametrize("column", ["xmin", "tableoid"])
def test_no_system_column_shows_how_the_rows_were_loaded(database, failure, column):
    assert failure(database.run, f"SELECT {column} FROM keepers").kind == "forbidden"


def test_the_clock_stands_still(target):
    clocks = "now(), localtimestamp, clock_timestamp(), 'now'::timestamp, current_date::timestamp"
    spelt = "'today'::timestamp, ('to' || 'day')::timestamp, 'yesterday'::timestamp + '1 day'"
    assert target.run(f"SELECT {clocks}, {spelt}").rows == [("2025-01-01 00:00:00",) * 8]
    assert target.run("SELECT age('2024-01-01'::date)").rows == [("1 year",)]


def test_the_callers_variables_change_no_address_or_format(open_dump, monkeypatch, tmp_path):
    absent = str(tmp_path / "absent")
    variables = {"PGHOST": absent, "PGHOSTADDR": "not an address", "PGPORT": "1", "PGUSER": "me"}
    variables |= {"PGTZ": "Asia/Tokyo", "PGDATESTYLE": "German", "PGOPTIONS": "-c bad=1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    database = open_dump("CREATE TABLE t AS SELECT timestamptz '2024-03-04 05:00+00' AS at")
    assert database.run("SELECT at FROM t").rows == [("2024-03-04 05:00:00",)]


def test_the_catalogue_that_is_open_names_only_the_tasks_tables(target, open_dump):
    open_dump("CREATE TABLE secret (n int)").run("SELECT * FROM secret")
    listing = "SELECT table_name FROM information_schema.{} WHERE table_schema !~ '^information'"
    for view in ("tables", "columns"):
        assert set(target.run(listing.format(view)).rows) == {
            ("keepers",),
            ("Animals",),
            ("heavy",),
        }


def test_a_variants_rows_are_seen_by_no_other_query(database, failure):
    scratch, variants = database.empty_copy(), {}
    for name in "abcdefgh":
        with scratch.holding({"keepers": [(1, name, True)]}):
            variants[name] = scratch.snapshot()

    def look(name):
        return {row for _ in range(50) for row in variants[name].run("TABLE keepers").rows}

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(look, variants)) == [{(1, name, True)} for name in variants]
    assert database.run("SELECT min(name) FROM keepers").rows == [("Ada",)]
    for sql in ("SELECT \"sql-env\".setting('work_mem')", 'SELECT * FROM "sql-env 0"'):
        assert failure(variants["a"].run, sql).kind == "forbidden"


def test_a_dumps_function_lends_the_agent_no_rights_and_keeps_no_setting(open_dump, failure):
    database = open_dump("""
        CREATE TABLE t (n int);
        CREATE FUNCTION run(sql text) RETURNS int LANGUAGE plpgsql SECURITY DEFINER
            AS 'BEGIN EXECUTE sql; RETURN 1; END';
    """)
    for sql in ("INSERT INTO t VALUES (1)", "SELECT random()", "SET ROLE admin"):
        assert failure(database.run, f"SELECT run('{sql}')").kind == "forbidden"
    database.run("SELECT run('SET datestyle = German')")
    assert database.run("SELECT current_date").rows == [("2025-01-01",)]


def test_a_dumps_function_cannot_spoil_the_plans_of_later_queries(open_dump, variant_of):
    variant = variant_of(
        open_dump("""
        CREATE TABLE t (n int);
        CREATE FUNCTION run(sql text) RETURNS int LANGUAGE plpgsql
            AS 'BEGIN EXECUTE sql; RETURN 1; END';
    """)
    )
    for _ in range(3):
        assert variant.run("SELECT run('DEALLOCATE ALL')").rows == [(1,)]


def test_ordinary_postgres_runs(target):
    sql = """
        -- A comment first
        WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n WHERE i < 3)
        SELECT k.name, k.is_senior, count(*) FILTER (WHERE 'big' = ANY (a.tags)), sum(a.weight) / 2,
            pg_typeof(k.id)::text, to_char(min(born), 'Mon YYYY'), (SELECT max(i) FROM n),
            '{"a": 1}'::jsonb ->> 'a', '\\xff'::bytea, 'NaN'::float8, 'a'::char(3)
        FROM zoo.keepers k JOIN "Animals" a ON a.keeper_id = k.id
        WHERE k.name ILIKE 'a%' GROUP BY k.id;
    """
    row = ("Ada", True, 1, 255.25, "integer", "Mar 2019", 3, "1", b"\xff", "NaN", "a")
    assert target.run(sql).rows == [row]


@pytest.mark.parametrize(
    "sql", ["", " ; -- nothing", "SELEC 1", "SELECT $1", "SELECT '\0'", "é", "SELECT FROM keepers"]
)
def test_a_mistake_is_an_ordinary_error(target, failure, sql):
    assert failure(target.run, sql).kind == "sql"
    assert target.run("SELECT 1").rows == [(1,)]
