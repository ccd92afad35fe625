import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import tracemalloc
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import pytest
from typer.testing import CliRunner

from sql_env import SQLEnvironment
from sql_env.cli.main import app
from sql_env.datatools.importing.from_sql import TableChoice
from sql_env.datatools.importing.sources import import_data
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.registry import ENGINES
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import DatabaseRef

pytestmark = pytest.mark.full

PASSWORD = "hunter2@/:#"
SHOP = """
CREATE TYPE mood AS ENUM ('ok', 'sad');
CREATE DOMAIN price AS numeric(10, 2);
CREATE TABLE customers (
    id serial PRIMARY KEY, zip varchar(5) NOT NULL, email text UNIQUE,
    boss int REFERENCES customers
);
CREATE UNIQUE INDEX ON customers (zip) WHERE boss IS NULL;
CREATE INDEX ON customers (lower(email));
INSERT INTO customers VALUES (1, '00123', 'zoë@example.com', NULL), (2, '00123', NULL, 1);
CREATE TABLE "Order ""Lines"" 5%" (
    customer int REFERENCES customers, "select" int, "a:b" int, PRIMARY KEY ("select", customer)
);
INSERT INTO "Order ""Lines"" 5%" VALUES (2, 7, 8);
CREATE TABLE events (day date PRIMARY KEY) PARTITION BY RANGE (day);
CREATE TABLE events_rest PARTITION OF events DEFAULT;
CREATE TABLE notes (day date REFERENCES events);
INSERT INTO events VALUES ('2024-01-02');
CREATE MATERIALIZED VIEW zips AS SELECT DISTINCT zip FROM customers;
ALTER DATABASE postgres SET timezone = 'Asia/Tokyo';
ALTER DATABASE postgres SET datestyle = 'German';
"""
VALUES = [
    ("bigint", "9223372036854775807", "INTEGER", 2**63 - 1),
    ("numeric(10, 2)", "10.00", "REAL", 10.0),
    ("numeric(30, 0)", "9007199254740993", "INTEGER", 2**53 + 1),
    ("numeric(30, 0)", "1" * 30, "TEXT", "1" * 30),
    ("numeric", "0.12345678901234567890123", "REAL", 0.12345678901234568),
    ("price", "1.5", "REAL", 1.5),
    ("money", "1234.5", "REAL", 1234.5),
    ("float8", "0.1", "REAL", 0.1),
    ("float8", "NaN", "REAL", "NaN"),
    ("real", "-Infinity", "REAL", float("-inf")),
    ("boolean", "yes", "BOOLEAN", 1),
    ("char(5)", "007", "TEXT", "007"),
    ("bytea", r"\xff00", "BLOB", b"\xff\x00"),
    ("date", "2024-01-02", "DATE", "2024-01-02"),
    ("date", "infinity", "DATE", "infinity"),
    ("timestamp", "2024-01-02 03:04:05.5", "DATETIME", "2024-01-02 03:04:05.5"),
    ("timestamptz", "2024-01-02 03:00+02", "DATETIME", "2024-01-02 01:00:00"),
    ("time", "03:04", "TIME", "03:04:00"),
    ("interval", "1 month", "TEXT", "1 mon"),
    ("uuid", "0" * 32, "TEXT", "00000000-0000-0000-0000-000000000000"),
    ("jsonb", '{"a": [1.10]}', "TEXT", '{"a": [1.10]}'),
    ("int[]", "{1,2}", "TEXT", "[1,2]"),
    ("mood", "sad", "TEXT", "sad"),
    ("point", "(1,2)", "TEXT", "(1,2)"),
    ("numeric", "9007199254740993", "TEXT", "9007199254740993"),
    ("numeric", "Infinity", "REAL", float("inf")),
]


def postgres_programs():
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))  # Debian's place
    initdb = installed[-1] if installed else shutil.which("initdb")
    assert initdb, "these tests need PostgreSQL: apt-get install postgresql"
    return Path(initdb).parent


@pytest.fixture(scope="module")
def url():
    """Run a server of our own on loopback. It refuses to run as root."""
    user = "nobody" if os.geteuid() == 0 else None
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # pytest's own temporary folders are closed to other users.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
            shutil.chown(Path(folder, "password"), user)

        def run(program, *arguments):
            command = [postgres_programs() / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, timeout=60)

        run("initdb", "-Ume", "-Ascram-sha-256", "--pwfile=password", "-EUTF8", "--locale=C", "-N")
        run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start")
        try:
            yield f"postgresql://me:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture(scope="module", autouse=True)
def execute(url):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(SHOP)
        yield connection.execute


def test_tables_keep_their_rows_and_keys(snapshot, url, caplog):
    copy, lines = snapshot(url), 'Order "Lines" 5%'
    assert set(copy.tables()) == {"customers", lines, "events", "notes"}
    assert copy.rows("SELECT * FROM customers") == [
        (1, "00123", "zoë@example.com", None),
        (2, "00123", None, 1),
    ]
    assert copy.rows('SELECT * FROM "Order ""Lines"" 5%"') == [(2, 7, 8)]
    assert copy.rows("SELECT * FROM events") == [("2024-01-02",)]
    assert copy.primary_key(lines) == ["select", "customer"]
    assert copy.foreign_keys(lines) == [("customer", "customers", "id")]
    assert copy.foreign_keys("customers") == [("boss", "customers", "id")]
    assert copy.foreign_keys("notes") == [("day", "events", "day")]
    ((definition,),) = copy.rows("SELECT sql FROM sqlite_master WHERE name = 'customers'")
    assert 'UNIQUE ("email")' in definition and '"zip" TEXT NOT NULL' in definition
    views, dialect = (message for message in caplog.messages if "these schemas" not in message)
    assert "Left out these views: zips." in views and "written for PostgreSQL" in dialect


def test_every_type_keeps_its_meaning(snapshot, url, execute, caplog):
    columns = ", ".join(f"'{text}'::{kind} AS c{n}" for n, (kind, text, _, _) in enumerate(VALUES))
    execute(f"CREATE SCHEMA kinds; CREATE TABLE kinds.t AS SELECT {columns}")
    execute("INSERT INTO kinds.t DEFAULT VALUES")
    copy = snapshot(url, selection=TableChoice(schemas=("kinds",)))
    values, nulls = copy.rows("SELECT * FROM t")
    assert list(zip(copy.types("t").values(), values, strict=True)) == [v[2:] for v in VALUES]
    assert set(nulls) == {None}
    assert copy.rows("SELECT c1 / 4 FROM t LIMIT 1") == [(2.5,)]
    warned = [message.split(":")[0] for message in caplog.messages[:-1]]
    assert warned == ["t.c3", "t.c24", "t.c4", "t.c8"]


def test_a_view_is_copied_when_it_is_named(snapshot, url):
    copy = snapshot(
        url.replace("postgresql:", "postgres:"), selection=TableChoice(tables=("zips",))
    )
    assert (copy.tables(), copy.rows("SELECT * FROM zips")) == (["zips"], [("00123",)])


def test_all_tables_are_read_as_of_one_instant(snapshot, url, execute):
    execute("CREATE SCHEMA busy; CREATE TABLE busy.a AS SELECT 1; CREATE TABLE busy.b (n int)")
    copy = snapshot(
        url,
        selection=TableChoice(schemas=("busy",)),
        on_rows=lambda table, rows: execute("INSERT INTO busy.b VALUES (1)"),
    )
    assert execute("SELECT count(*) FROM busy.b").fetchone() == (1,)
    assert copy.rows("SELECT count(*) FROM b") == [(0,)]


def test_a_large_table_is_streamed(url, execute, tmp_path):
    execute("CREATE SCHEMA big")
    execute("CREATE TABLE big.t AS SELECT repeat('x', 1000) FROM generate_series(1, 50000)")
    tracemalloc.start()
    try:
        import_data([url], tmp_path / "big.sqlite", selection=TableChoice(schemas=("big",)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "big.sqlite").stat().st_size / 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda url: url.replace("hunter2", "hunter2x"), "password authentication failed"),
        (lambda url: url + "x", "does not exist"),
        (lambda url: url + "?sslmode=" + quote(PASSWORD, safe=""), r"sslmode.*\*\*\*"),
    ],
)
def test_a_failure_names_its_cause_and_not_the_password(snapshot, url, tmp_path, change, message):
    with pytest.raises(DataError, match=message) as error:
        snapshot(change(url))
    assert "hunter2" not in str(error.value)
    assert not list((tmp_path / "out").iterdir())


def test_an_empty_schema_names_the_others(snapshot, url, execute):
    execute("CREATE SCHEMA bare")
    with pytest.raises(DataError, match=r"bare has no tables.*public"):
        snapshot(url, selection=TableChoice(schemas=("bare",)))
    with pytest.raises(UsageError, match=r"no schema 'typo'.*public"):
        snapshot(url, selection=TableChoice(schemas=("public", "typo")))


def test_several_schemas_are_copied_and_those_left_out_are_named(snapshot, url, execute, caplog):
    execute("CREATE SCHEMA sales; CREATE TABLE sales.notes (n int)")
    execute("CREATE TABLE sales.deals (buyer int REFERENCES customers)")
    copy = snapshot(url, selection=TableChoice(schemas=("public", "sales")))
    assert {"customers", "deals", "public_notes", "sales_notes"} < set(copy.tables())
    assert copy.foreign_keys("deals") == [("buyer", "customers", "id")]
    assert "sales.notes is sales_notes" in caplog.text and "these schemas" not in caplog.text
    assert "deals" not in snapshot(url, force=True).tables()
    assert re.search("Left out these schemas: .*sales", caplog.text)


def test_a_comment_on_a_column_is_shown_to_the_agent(snapshot, url, execute, caplog):
    comment = 'Net */ "é" -- UNIQUE (a)'
    execute("CREATE SCHEMA told; CREATE TABLE told.t (a int, b int)")
    execute(f"COMMENT ON COLUMN told.t.b IS '{comment}'; COMMENT ON TABLE told.t IS 'x'")
    path = snapshot(url, selection=TableChoice(schemas=("told",))).path
    opened = PreparedTasks().open(DatabaseRef("told", path))
    assert comment in opened.table_texts["t"]
    assert opened.tables["t"].unique == ()
    assert "comments on these tables: t" in caplog.text


def test_text_that_ignores_case_still_does(snapshot, url, execute):
    execute("CREATE EXTENSION citext; CREATE SCHEMA blind")
    execute("CREATE TABLE blind.t AS SELECT 'Ann'::citext AS a, 'Ann'::text AS b")
    copy = snapshot(url, selection=TableChoice(schemas=("blind",)))
    assert copy.rows("SELECT a = 'ann', b = 'ann' FROM t") == [(1, 0)]


def test_the_password_may_come_from_the_environment(snapshot, url, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert "customers" in snapshot(url.replace(f":{quote(PASSWORD, safe='')}@", "@")).tables()


def test_nothing_of_the_shared_source_is_left_out_in_silence(snapshot, url, execute, cases, caplog):
    import psycopg

    execute("CREATE DATABASE postgres2")
    with psycopg.connect(f"{url}2", autocommit=True) as connection:
        connection.execute((cases / "files/pg_source.sql").read_text())
    copy = snapshot(f"{url}2", selection=TableChoice(schemas=("public", "sales")))
    assert copy.tables() == ["ev", "item", "pair", "deal"]
    assert "views: dear, mv." in caplog.text


def import_as_postgres(url, out, *flags):
    command = ["data", "import", url, "--engine=postgres", f"--out={out}", *flags]
    result = CliRunner().invoke(app, command)
    assert PASSWORD not in result.output and quote(PASSWORD, safe="") not in result.output
    return result


def test_a_postgres_snapshot_keeps_its_types_views_and_partitions(url, execute, tmp_path, caplog):
    out = tmp_path / "shop.sql"
    result = import_as_postgres(url, out, "--schema=public")
    assert (
        "customers: 2 rows\n  id integer, primary key\n  zip character varying(5)" in result.stdout
    )
    assert "time zone is Asia/Tokyo" in caplog.text
    execute("UPDATE customers SET email = 'later' WHERE id = 2")
    copy = ENGINES["postgres"].open(out)
    assert copy.run("SELECT email, 'sad'::mood > 'ok' FROM customers WHERE id = 2").rows == [
        (None, True)
    ]
    execute("UPDATE customers SET email = NULL WHERE id = 2")
    assert copy.run("SELECT day + 1, zip FROM events, zips").rows == [("2024-01-03", "00123")]


def test_both_snapshots_of_a_server_record_their_moment(snapshot, url, tmp_path):
    before = datetime.now(UTC).replace(microsecond=0)
    assert import_as_postgres(url, tmp_path / "shop.sql", "--table=events").exit_code == 0
    for path in (tmp_path / "shop.sql", snapshot(url).path):
        assert before <= ENGINES["postgres"].snapshot_time(path) <= datetime.now(UTC)


def test_a_postgres_snapshot_of_some_tables_drops_its_keys_to_the_others(url, tmp_path, caplog):
    out = tmp_path / "some.sql"
    result = import_as_postgres(url, out, "--table=EVENTS", '--table=Order "Lines" 5%')
    assert result.exit_code == 0, result.output
    tables = ENGINES["postgres"].open(out).read_schema()
    assert {t.name: t.row_count for t in tables} == {"events": 1, 'Order "Lines" 5%': 1}
    assert "zoë" not in out.read_text() and "customers" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda url: url.replace("me:", "nobody:"), "authentication failed"),
        (lambda url: "shop.csv", "takes one URL"),
        (lambda url: url.replace("postgresql", "mysql"), "takes one URL"),
    ],
)
def test_a_postgres_snapshot_that_fails_says_why_and_writes_nothing(url, tmp_path, change, cause):
    result = import_as_postgres(change(url), tmp_path / "shop.sql")
    assert result.exit_code and cause in result.output and not list(tmp_path.iterdir())


ACCOUNTS = r"""
CREATE DOMAIN api_key AS varchar(12) CHECK (VALUE ~ '^sk_[a-zA-Z0-9]+$');
CREATE TYPE tier AS ENUM ('free', 'paid');
CREATE TABLE users (
    id int PRIMARY KEY, "Password" char(14) NOT NULL, api_token api_key UNIQUE, salt bytea,
    reset_token uuid, pin smallint, backup_codes text[], credentials jsonb, has_password boolean,
    loud text GENERATED ALWAYS AS (upper("Password")) STORED,
    born date, seen timestamptz, pay numeric(6, 2), tier tier, ip inet, spot point
);
CREATE TABLE calls (caller varchar(12) REFERENCES users (api_token)) PARTITION BY HASH (caller);
CREATE TABLE calls_0 PARTITION OF calls FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE calls_1 PARTITION OF calls FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE audit (who int, was text, whole jsonb);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO audit (who, was, whole) VALUES (OLD.id, OLD."Password", to_jsonb(OLD));
    RETURN NEW;
END $$;
CREATE TRIGGER noted AFTER UPDATE ON users FOR EACH ROW EXECUTE FUNCTION note();
CREATE TABLE notes (secret text, found tsvector);
CREATE TRIGGER indexed BEFORE INSERT ON notes
    FOR EACH ROW EXECUTE FUNCTION tsvector_update_trigger(found, 'pg_catalog.simple', secret);
INSERT INTO notes VALUES ('hunter2');
CREATE TABLE apps (
    id int, "Token" text DEFAULT E'hunter2''s\nkey', pin int DEFAULT 32000, secret serial,
    backup_codes text[] DEFAULT '{hunter2}', salt text DEFAULT 'hunter2' || 1,
    state text DEFAULT 'new'
) PARTITION BY RANGE (id);
CREATE TABLE all_apps PARTITION OF apps DEFAULT;
INSERT INTO apps DEFAULT VALUES;
CREATE TABLE "Ältere ""A"", b.c" AS SELECT 'hunter2' AS pwd;
CREATE MATERIALIZED VIEW words AS SELECT "Password" AS word FROM users;
INSERT INTO users VALUES (
    1, E'hunter2\t\\\n', 'sk_hunter2a', 'hunter2', '68756e74-6572-4200-8000-000000000000', 32000,
    '{"hunter2 \"x\"",NULL,hunter2}', '{"key": "hunter2"}', true, DEFAULT,
    '1961-02-03', '2024-01-02 03:04:05.5+00', 9876.5, 'paid', '10.1.2.3', '(1,2)'
);
INSERT INTO users (id, "Password") VALUES (2, 'hunter2');
UPDATE users SET id = id;
REFRESH MATERIALIZED VIEW words;
INSERT INTO calls VALUES ('sk_hunter2a'), ('sk_hunter2a'), (NULL);
"""
PAGILA = """
CREATE TABLE customer (customer_id int PRIMARY KEY, name text);
CREATE TABLE staff (staff_id int PRIMARY KEY);
CREATE TABLE payment (payer int, taker int, either int, day date) PARTITION BY RANGE (day);
CREATE TABLE payment_1 PARTITION OF payment FOR VALUES FROM ('2022-01-01') TO ('2022-02-01');
CREATE TABLE payment_2 (day date, either int, taker int, payer int);
ALTER TABLE payment ATTACH PARTITION payment_2 FOR VALUES FROM ('2022-02-01') TO ('2022-03-01');
CREATE TABLE payment_3 PARTITION OF payment DEFAULT;
ALTER TABLE payment_1 ADD FOREIGN KEY (payer) REFERENCES customer,
    ADD FOREIGN KEY (taker) REFERENCES staff, ADD FOREIGN KEY (either) REFERENCES staff;
ALTER TABLE payment_2 ADD FOREIGN KEY (payer) REFERENCES customer,
    ADD FOREIGN KEY (taker) REFERENCES staff, ADD FOREIGN KEY (either) REFERENCES customer;
INSERT INTO customer VALUES (1, 'Ann'), (2, 'Bob'), (3, 'Cy');
INSERT INTO staff VALUES (7);
INSERT INTO payment VALUES (1, 7, NULL, '2022-01-05'), (1, 7, NULL, '2022-02-05'),
    (2, 7, NULL, '2022-07-05');
"""


@pytest.fixture(scope="module")
def database(url, execute):
    """database(name, script) gives the URL of a new database."""
    import psycopg

    def make(name, script):
        execute(f"CREATE DATABASE postgres_{name}")
        with psycopg.connect(f"{url}_{name}", autocommit=True) as connection:
            connection.execute(script)
        return f"{url}_{name}"

    return make


@pytest.fixture(scope="module")
def accounts(database):
    return database("accounts", ACCOUNTS)


def has_trace(path):
    return bool(re.search(b"(?i)hunter2|68756e74|32000", path.read_bytes()))


def test_a_snapshot_of_a_server_holds_no_secret(snapshot, accounts):
    copy = snapshot(accounts)
    assert copy.rows("SELECT id FROM users JOIN calls ON caller = api_token") == [(1,), (1,)]
    assert not has_trace(copy.path)
    view = snapshot(accounts, force=True, selection=TableChoice(tables=("words",)))
    assert view.rows("SELECT count(word) FROM words") == [(2,)] and not has_trace(view.path)


def test_a_postgres_snapshot_holds_no_secret_and_loads(accounts, tmp_path):
    out = tmp_path / "accounts.sql"
    hidden = (f"--hide={name}" for name in ("born", "seen", "pay", "tier", "ip", "has_password"))
    result = import_as_postgres(accounts, out, *hidden)
    assert "  api_token api_key, hidden" in result.stdout, result.output
    assert not has_trace(out) and not re.search(r"1961-02-03|9876\.5|10\.1\.2\.3", out.read_text())
    assert list(tmp_path.iterdir()) == [out] and ENGINES["postgres"].snapshot_time(out)
    run = ENGINES["postgres"].open(out).run
    assert run("SELECT id FROM users JOIN calls ON caller = api_token").rows == [(1,), (1,)]
    [(_, new)] = (
        ENGINES["postgres"].open(out).write("INSERT INTO apps DEFAULT VALUES").tables["apps"]
    )
    assert run('SELECT "Token", pin, state FROM apps').rows == [(*new[1:3], "new")]
    sql = 'SELECT was = "Password", length(salt), backup_codes[2], cardinality(backup_codes)'
    assert run(f"{sql} FROM users JOIN audit ON who = id ORDER BY id").rows == [
        (True, 7, None, 3),
        (True, None, None, None),
    ]


def test_a_postgres_column_with_no_stand_ins_is_refused(accounts, tmp_path):
    result = import_as_postgres(accounts, tmp_path / "a.sql", "--hide=spot")
    assert "users.spot is of the type point" in result.output and not list(tmp_path.iterdir())


def test_the_foreign_keys_of_partitions_are_their_tables(snapshot, database, tmp_path):
    pagila = database("pagila", PAGILA)
    keys = [("payer", "customer", "customer_id"), ("taker", "staff", "staff_id")]
    assert sorted(snapshot(pagila).foreign_keys("payment")) == keys

    assert import_as_postgres(pagila, tmp_path / "pagila.sql").exit_code == 0
    gold = "SELECT count(payer) FROM payment"
    task = {"db": "pagila.sql", "engine": "postgres", "question": "How many?", "query": gold}
    (tmp_path / "own.jsonl").write_text(json.dumps(task))
    env = SQLEnvironment(data=tmp_path / "own.jsonl", return_tensors=None)
    prompt = str(env.reset(task_id="own/0").messages).lower()
    assert re.search(r"payer[^,]* references customer", prompt), prompt
    # The join drops no payment only if the hidden databases keep the key too.
    assert env.step(f"{gold} JOIN customer ON customer_id = payer").reward == 1.0


def test_a_snapshot_loads_without_the_extensions_that_its_server_had(database, tmp_path):
    url = database(
        "extended",
        """
        CREATE EXTENSION moddatetime; CREATE EXTENSION earthdistance CASCADE;
        CREATE EXTENSION file_fdw;
        CREATE TABLE shops (lat float8, lon float8, spot earth, changed timestamp);
        CREATE INDEX near ON shops USING gist (ll_to_earth(lat, lon));
        CREATE TRIGGER stamp BEFORE UPDATE ON shops
            FOR EACH ROW EXECUTE FUNCTION moddatetime(changed);
        COMMENT ON TRIGGER stamp ON shops IS 'Keeps the time';
        CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE far (n int) SERVER files OPTIONS (filename 'none');
        COMMENT ON COLUMN far.n IS 'Elsewhere';
        INSERT INTO shops VALUES (0, 0, ll_to_earth(0, 0));
    """,
    )
    result = import_as_postgres(url, tmp_path / "shops.sql")
    assert "shops: 1 row" in result.stdout and "spot text" in result.stdout, result.output
