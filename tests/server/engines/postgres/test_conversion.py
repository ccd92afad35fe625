"""A SQLite database and its queries, in PostgreSQL."""

import pytest

from sql_env.server.engines.registry import ENGINES
from sql_env.server.engines.schema import ForeignKey
from sql_env.server.grading.compare.gold import Gold

pytestmark = pytest.mark.full

SHOP = """
CREATE TABLE "User" (Id INTEGER PRIMARY KEY, "Full Name" TEXT, city TEXT DEFAULT 'Oslo',
    born DATE, seen DATETIME, active BOOLEAN DEFAULT 1, score TEXT, code INT);
CREATE TABLE sale (id INT, user_id TEXT REFERENCES "User" (Id), amount REAL CHECK (amount > 0),
    n INT, day DATE, big INT, data BLOB);
CREATE VIEW rich AS SELECT user_id, sum(amount) AS total FROM sale GROUP BY user_id;
INSERT INTO "User" VALUES (1, 'Ann', 'Oslo', '1990-05-01', '2024-01-01 10:00:00', 1, '90', 5),
    (2, 'bob', 'Rome', '1985-12-31', '2024-02-29 00:00:00', 0, '100', ''),
    (3, CAST(x'43ff' AS TEXT), NULL, NULL, NULL, NULL, '7', 12);
INSERT INTO sale VALUES (1, '1', 10.5, 3, '01/02/2024', 5000000000, x'00ff'),
    (2, '1', 4, 4, '02/02/2024', 1, NULL), (3, '2', 7.25, 0, '2024-02-30', 2, NULL);
"""


@pytest.fixture(scope="module")
def both(make_database):
    path = make_database(SHOP)
    return ENGINES["sqlite"].open(path), ENGINES["postgres"].open(path)


def test_a_column_gets_its_declared_type_only_if_every_value_fits(both):
    user, sale, rich = both[1].read_schema()
    assert [(c.name, c.type) for c in user.columns] == [
        *[("id", "integer"), ("full name", "text"), ("city", "text"), ("born", "date")],
        *[("seen", "timestamp without time zone"), ("active", "boolean")],
        *[("score", "text"), ("code", "text")],
    ]
    types = ["integer", "text", "numeric", "integer", "text", "bigint", "bytea"]
    assert ([column.type for column in sale.columns], rich.is_view) == (types, True)
    assert sale.foreign_keys == (ForeignKey(("user_id",), "user", ("id",)),)


def test_ids_defaults_and_checks_come_along(both, failure):
    changes = both[1].write("""INSERT INTO "user" ("full name") VALUES ('Di')""")
    assert changes.tables == {"user": [(None, (4, "Di", "Oslo", None, None, True, None, None))]}
    assert "check constraint" in failure(both[1].write, "UPDATE sale SET amount = 0").message


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM User",
        "SELECT * FROM sale",
        "SELECT * FROM rich",
        'SELECT "Full Name" FROM user WHERE city = "Oslo" OR [full name] LIKE "B%"',
        "SELECT city FROM user ORDER BY city",
        "SELECT city FROM user ORDER BY city DESC LIMIT 1",
        "SELECT id FROM user WHERE score > 80",
        "SELECT avg(score), sum(code), min(code) FROM user",
        "SELECT id FROM user WHERE code = 5 OR code = ''",
        "SELECT id FROM user ORDER BY code",
        "SELECT id FROM user WHERE active = 1 AND id = '1' AND id",
        "SELECT sum(active), sum(id > 1) FROM user",
        "SELECT city, sum(amount) FROM user u JOIN sale s ON s.user_id = u.id GROUP BY u.id",
        "SELECT city, count(*) FROM sale JOIN user ON user_id = user.id GROUP BY user_id",
        "SELECT *, count(*) FROM sale GROUP BY id",
        "SELECT id, max(amount) FROM sale",
        "SELECT DISTINCT user_id FROM sale ORDER BY id DESC",
        "SELECT n * 2 AS twice FROM sale WHERE twice > 6 ORDER BY -twice",
        "SELECT count(*) FROM (SELECT id FROM sale UNION SELECT city FROM user)",
        "SELECT id FROM user WHERE id IN (SELECT user_id FROM sale)",
        "SELECT id FROM user WHERE id = (SELECT id FROM sale ORDER BY amount)",
        "SELECT count(*) FROM sale a JOIN sale b ON b.id = u.id JOIN user u ON u.id = a.id",
        "SELECT id / n, 7 / 2, round(amount / 3, 2) FROM sale",
        "SELECT CAST(amount AS INT), CAST(n AS REAL) / 2 FROM sale",
        "SELECT total(n), group_concat(id, '-'), iif(max(n), 'some', 0) FROM sale",
        "SELECT substr(born, 1, 4), substr(city, -2), instr(city, 'o'), id || id FROM user",
        "SELECT id FROM user WHERE born LIKE '1990%' OR seen >= '2024-02'",
        "SELECT strftime('%Y-%m', seen), strftime('%w', born) + 0, date(seen) FROM user",
        "SELECT julianday('now') - julianday(born) FROM user",
        "SELECT date(born, 'start of year', '+1 month') FROM user",
        "SELECT strftime('%Y', born) AS year, count(*) FROM user GROUP BY year",
        "SELECT id FROM user WHERE city = 'OSLO' COLLATE NOCASE",
        "SELECT id FROM user WHERE city COLLATE NOCASE IN ('OSLO', 'x')",
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 4) SELECT sum(i) FROM n",
    ],
)
def test_a_translated_query_gives_the_same_result(both, sql):
    original, converted = both
    expected = Gold(sql, original.engine).expect(original.run)
    assert expected.gold.rows and expected.accepts(converted.run(converted.translate(sql)))


def test_a_translation_is_as_plain_as_it_can_be(both):
    sql = 'SELECT City, count(*) FROM User AS T1 WHERE "Full Name" = "Ann" GROUP BY Id ORDER BY Id'
    assert both[1].translate(sql) == (
        'SELECT city, COUNT(*) FROM "user" AS t1 '
        "WHERE \"full name\" = 'Ann' GROUP BY id ORDER BY id"
    )


def test_each_reserved_word_is_quoted(both):
    from sql_env.server.engines.postgres.cluster import ADMIN, connect, join

    with connect(join(both[1].limits.query_memory_bytes), "postgres", ADMIN) as admin:
        words = admin.execute("SELECT word FROM pg_get_keywords() WHERE catcode IN ('R', 'T')")
        names = [both[1].engine.name_text(word) for (word,) in words]
    assert len(names) > 90 and [name for name in names if not name.startswith('"')] == []
