import hashlib
import json
import re
import sqlite3
from contextlib import closing
from datetime import datetime

import apsw
import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app
from sql_env.datatools.importing.from_sql import TableChoice
from sql_env.datatools.importing.secrets import Secrets, is_secret
from sql_env.errors import DataError, UsageError
from sql_env.server.engines.external.stand_ins import StandIns
from sql_env.server.engines.registry import DEFAULT_ENGINE

SECRET = """password Password_Hash PASSWORDHASH passwd pwd user_pass encrypted_password salt secret
client_secret api_key apiKey APIKey api-key api_token accessToken private_key ssn SSN card_number
creditCardNumber cvv cvv2 password_reset_token aws_secret_access_key password_sha256
secret_key_base stripe_key"""
HARMLESS = """token_count password_changed_at secretary has_password isSecret basalt total_tokens
price_per_token api_key_id public_key primary_key passenger pass shipping pin_code acc_no"""
SHOP = """
CREATE TABLE users (
    id INTEGER PRIMARY KEY, name NOT NULL ON CONFLICT FAIL,
    password TEXT NOT NULL CHECK (length(password) >= 8),
    api_token TEXT UNIQUE CHECK (api_token LIKE 'sk_%'),
    shouted TEXT AS (upper(password)) STORED, has_password INT, secret INT, salt REAL
);
CREATE INDEX by_password ON users (password);
CREATE TABLE calls (caller TEXT REFERENCES users (api_token), n INT, PRIMARY KEY (caller, n))
    WITHOUT ROWID;
CREATE TABLE history (who INT, was TEXT);
CREATE TRIGGER kept AFTER UPDATE ON users BEGIN
    INSERT INTO history VALUES (old.id, old.password);
END;
CREATE VIEW logins AS SELECT name, password AS word, count(api_token) AS n FROM users GROUP BY id;
CREATE VIRTUAL TABLE found USING fts5(name, password, content=users, content_rowid=id);
CREATE VIRTUAL TABLE vault USING fts4(title, secret);
INSERT INTO users VALUES (1, 'Ann', 'hunter2-first', 'sk_hunter2a', 1, 1, 0.5),
    (2, 'Bob', 'hunter2-same', 'sk_hunter2b', 1, 0, 1.5), (3, 'Cy', 'hunter2-same', NULL, 1, 0, 2),
    (4, 'Gone', 'hunter2-deleted', NULL, 1, 0, 0);
DELETE FROM users WHERE id = 4;
UPDATE users SET password = 'hunter2-second' WHERE id = 1;
INSERT INTO calls VALUES ('sk_hunter2b', 1), ('sk_hunter2b', 2);
INSERT INTO found (found) VALUES ('rebuild');
INSERT INTO vault VALUES ('bank', 'hunter2vault');
ANALYZE;
"""


@pytest.fixture
def shop(tmp_path):
    with closing(apsw.Connection(str(tmp_path / "shop.sqlite"))) as connection:
        connection.execute(SHOP)
    (tmp_path / "shop.sql").write_text(SHOP)
    return tmp_path / "shop.sqlite"


def has_trace(path):
    return b"hunter2" in path.read_bytes().lower()


def test_secrets_are_told_by_their_names():
    assert [name for name in [*SECRET.split(), "Card Number"] if not is_secret(name)] == []
    assert [name for name in HARMLESS.split() if is_secret(name)] == []


@pytest.mark.parametrize("suffix", [".sqlite", ".sql"])
def test_a_database_keeps_its_joins_and_no_trace_of_its_secrets(snapshot, shop, suffix, caplog):
    before = shop.read_bytes()
    copy = snapshot(shop.with_suffix(suffix))
    assert has_trace(shop) and not has_trace(copy.path) and shop.read_bytes() == before
    assert list(copy.path.parent.iterdir()) == [copy.path] and DEFAULT_ENGINE.snapshot_time(
        copy.path
    )
    assert not caplog.messages
    run = DEFAULT_ENGINE.open(copy.path).run
    assert run("SELECT name, n FROM users JOIN calls ON caller = api_token").rows == [
        ("Bob", 1),
        ("Bob", 2),
    ]
    sql = "SELECT count(DISTINCT password), count(api_token), sum(shouted = upper(password))"
    assert run(f"{sql}, sum(has_password), sum(secret), sum(salt) FROM users").rows == [
        (2, 2, 3, 3, 1, 4.0)
    ]
    assert run("SELECT who, length(was) FROM history").rows == [(1, 13)]
    assert run("SELECT rowid FROM found('bob')").rows == [(2,)]
    assert run("SELECT title FROM vault WHERE vault MATCH 'bank'").rows == [("bank",)]
    assert copy.rows("SELECT * FROM pragma_foreign_key_check") == []


@pytest.mark.parametrize("table", ["users", "history", "logins"])
def test_a_chosen_table_holds_nothing_that_was_made_from_a_secret(snapshot, shop, table):
    copy = snapshot(shop, selection=TableChoice(tables=(table,)))
    assert copy.rows(f"SELECT * FROM {table}") and not has_trace(copy.path)
    if table == "logins":
        assert copy.rows("SELECT name, n FROM logins") == [("Ann", 1), ("Bob", 1), ("Cy", 0)]


def test_any_column_can_be_kept_or_hidden(snapshot, shop):
    secrets = Secrets(keep=("Password",), hide=("users.NAME", "id", "has_password"))
    copy = snapshot(shop, secrets=secrets)
    rows = copy.rows("SELECT password, name, has_password FROM users ORDER BY 1")
    assert [row[0] for row in rows] == ["hunter2-same", "hunter2-same", "hunter2-second"]
    assert rows[2][1] != "Ann" and {row[2] for row in rows} in ({0}, {1})
    assert copy.rows("SELECT was FROM history") == [("hunter2-first",)]


@pytest.mark.parametrize(
    ("secrets", "message"),
    [
        (Secrets(keep=("pasword",)), "--keep names the column 'pasword', which no table has"),
        (Secrets(hide=("calls.name",)), "--hide names the column 'calls.name'"),
        (Secrets(keep=("name",), hide=("NAME",)), "both name name"),
        (Secrets(keep=("caller",)), "joins calls.caller, which is kept, to users.api_token"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(snapshot, shop, tmp_path, secrets, message):
    with pytest.raises(UsageError, match=message):
        snapshot(shop, secrets=secrets)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE t (pwd CHECK (instr(pwd, char(50)))); INSERT INTO t VALUES ('hunter2');",
        "CREATE VIRTUAL TABLE t USING fts5(pwd, content=''); INSERT INTO t VALUES ('hunter2');",
    ],
)
def test_a_secret_that_cannot_be_replaced_is_not_written(snapshot, tmp_path, sql):
    (tmp_path / "a.sql").write_text(sql)
    with pytest.raises(DataError, match=r"Cannot hide t\.pwd: .*--keep"):
        snapshot(tmp_path / "a.sql")
    assert not list((tmp_path / "out").iterdir())


def test_a_unique_column_that_uses_every_value_still_does(snapshot, tmp_path):
    (tmp_path / "a.sql").write_text(
        "CREATE TABLE t (n, cvv TEXT UNIQUE CHECK (cvv GLOB '[0-9][0-9][0-9]'));"
        "WITH s (n) AS (SELECT 0 UNION SELECT n + 1 FROM s LIMIT 1000)"
        " INSERT INTO t SELECT n, printf('%03d', n) FROM s;"
    )
    [(count, same)] = snapshot(tmp_path / "a.sql").rows("SELECT count(*), sum(cvv + 0 = n) FROM t")
    assert count == 1000 and same < 20


def test_a_counter_does_not_keep_the_largest_secret(snapshot, tmp_path):
    (tmp_path / "a.sql").write_text(
        "CREATE TABLE t (ssn INTEGER PRIMARY KEY AUTOINCREMENT); INSERT INTO t VALUES (999999999);"
    )
    [(ssn, counter)] = snapshot(tmp_path / "a.sql").rows("SELECT ssn, seq FROM t, sqlite_sequence")
    assert ssn == counter != 999999999


def test_the_summary_names_what_is_hidden_and_no_warning_quotes_it(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "users.csv").write_text("name,pwd,ssn\nAnn,1/21/55,078-05-1120\nBob,,078-05-1120\n")
    command = "data import users.csv --out a.sqlite --keep ssn --hide users.name"
    assert CliRunner().invoke(app, command).stdout.splitlines()[1:] == [
        "  name TEXT, hidden",
        "  pwd TEXT, hidden",
        "  ssn TEXT",
        "Replaced the values of users.name, users.pwd by stand-ins. "
        "To keep a column's real values, add --keep COLUMN",
        "Wrote a.sqlite",
    ]
    assert "1/21/55" not in caplog.text
    with closing(sqlite3.connect("a.sqlite")) as copy:
        rows = copy.execute("SELECT pwd = '1/21/55', ssn FROM users").fetchall()
    assert rows == [(False, "078-05-1120"), (None, "078-05-1120")]


@pytest.mark.full
def test_every_format_hides_its_secrets(snapshot, tmp_path):
    import duckdb
    import pyarrow as pa
    import pyarrow.parquet as pq
    from openpyxl import Workbook

    pq.write_table(pa.table({"apiKey": ["hunter2"]}), tmp_path / "a.parquet")
    book = Workbook()
    for row in (["API Key"], ["hunter2"]):
        book.active.append(row)
    book.save(tmp_path / "b.xlsx")
    copy = snapshot(tmp_path / "a.parquet", tmp_path / "b.xlsx")
    assert copy.rows('SELECT apiKey = "API Key" FROM a, b') == [(1,)] and not has_trace(copy.path)

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(tmp_path / "c.duckdb", config=offline) as connection:
        connection.execute("CREATE TABLE c (pwd TEXT, loud TEXT AS (upper(pwd)))")
        connection.execute("INSERT INTO c VALUES ('hunter2')")
    copy = snapshot(tmp_path / "c.duckdb", force=True)
    assert copy.rows("SELECT loud = upper(pwd) FROM c") == [(1,)] and not has_trace(copy.path)


def test_stand_ins_are_equal_exactly_where_their_values_are():
    letters = [*map(chr, range(33, 128)), *"éÉßñÑøØłŁжЖΩω"]  # More than there are short stand-ins.
    values = [*letters, *range(-120, 120), "ab", "Ab", "aB", "AB", "ab ", "", b"a"]
    values += ["1.5", "1.50", "-01", "007", "2024-01-02", "2024-01-02 03:04", "03:04", "03:04:00"]
    values += [f"{home}-{away}" for home in range(9, -1, -1) for away in range(10)]
    hide = StandIns([])
    assert len(set(map(hide, values))) == len(values)
    assert list(map(hide, values)) == list(map(hide, values))
    assert hide("Hunter2").lower() == hide("hunter2") and hide(None) is None
    assert hide(4111111111) == hide(4111111111.0) == int(hide("4111111111"))


def test_a_stand_in_has_the_form_of_its_value_and_cannot_be_drawn_again():
    hide, digest = StandIns(["age BETWEEN 18 AND 65", "mail LIKE '%@%'"]), hashlib.sha256(b"a")
    assert re.fullmatch("[0-9a-f]{64}", hide(digest.hexdigest()))
    assert re.fullmatch(r"\d{3}-\d\d-\d{4}", hide("078-05-1120"))
    assert re.fullmatch("[a-z]{3}@[a-z]{4}", hide("an1@x.io"))
    assert len(hide(digest.digest())) == 32 and 10_000 <= hide(32_000) < 2**15
    assert all(18 <= hide(age) <= 65 for age in range(18, 66))
    assert datetime.fromisoformat(hide("2024-01-02 03:04:05")) != datetime(2024, 1, 2, 3, 4, 5)
    assert json.loads(hide('{"a": ["hunter2", null]}')) == {"a": [hide("hunter2"), None]}
    assert hide(digest.hexdigest()) != StandIns([])(digest.hexdigest())


def test_a_short_hexadecimal_secret_in_capitals_keeps_its_form():
    hide = StandIns([])
    assert all(re.fullmatch("[A-F][0-9A-F]{7}", hide(f"AB{n:06X}")) for n in range(1000))


@pytest.mark.parametrize(
    "default",
    [
        "'hunter2''s'",
        '"hunter2"',
        "hunter2",
        "('hunter2')",
        "('hunter2' || 1)",
        "73519864",
        "(-73519864)",
        "x'73519864'",
    ],
)
@pytest.mark.parametrize("declared", ["TEXT", "", "DECIMAL(9, 0)"])
def test_the_default_of_a_hidden_column_is_hidden(snapshot, tmp_path, default, declared):
    (tmp_path / "apps.sql").write_text(f"""
        CREATE TABLE apps (
            parent REFERENCES apps ON DELETE SET DEFAULT, state DEFAULT 'new', -- default 'a', b
            token {declared} DEFAULT {default} NOT NULL, salt DEFAULT (hex(randomblob(8)))
        );
        INSERT INTO apps DEFAULT VALUES;
        ALTER TABLE apps ADD api_key TEXT DEFAULT 'hunter2-added';
    """)
    copy = snapshot(tmp_path / "apps.sql")
    assert not re.search(b"hunter2|73519864", copy.path.read_bytes())
    [old] = copy.rows("SELECT state, length(salt), api_key, token FROM apps")
    [new] = copy.rows(
        "INSERT INTO apps DEFAULT VALUES RETURNING state, length(salt), api_key, token"
    )
    assert (
        new[:2] == ("new", 16)
        and new[: 3 if "||" in default else 4] == old[: 3 if "||" in default else 4]
    )
