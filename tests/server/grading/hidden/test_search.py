from contextlib import closing

import pytest

from sql_env.server.engines.sqlite.connection import connect
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue

SHOP = """
CREATE TABLE maker (id INTEGER PRIMARY KEY, name TEXT, city TEXT, founded TEXT);
CREATE TABLE item (id INTEGER PRIMARY KEY, maker INT REFERENCES maker,
    price INT CHECK (price < 90), note);
CREATE TABLE sale (item_id INT REFERENCES item (id), day TEXT);
INSERT INTO maker VALUES (1, 'Ash', 'Oslo', '1990-03-01'), (2, 'Birch', 'Oslo', '2001-07-09'),
    (3, 'Cedar', 'Rome', '2001-11-30'), (4, 'Dog Rose', 'Bern', '2015-01-15');
INSERT INTO item VALUES (1, 1, 10, NULL), (2, 1, 20, 'x'), (3, 2, 20, NULL),
    (4, 3, 70, 'y'), (5, 1, 5, 'x');
INSERT INTO sale VALUES (1, '2024-01-01'), (1, '2024-01-02'), (4, '2024-01-02');
"""
JOIN = "FROM maker m JOIN item i ON i.maker = m.id"


@pytest.fixture
def variants(make_tasks):
    def of(gold, script=SHOP):
        task = load_catalogue([make_tasks(script, gold)]).get("own/0")
        return PreparedTasks().hidden(task)

    return of


@pytest.mark.parametrize(
    "gold",
    [
        f"SELECT m.name {JOIN} WHERE i.price > 89 OR m.city = 'Lima'",
        f"SELECT m.city, count(*) {JOIN} GROUP BY 1 HAVING count(*) > 3",
        "SELECT name FROM maker WHERE strftime('%Y', founded) = '1850'",
    ],
)
def test_variants_keep_what_is_true_of_the_real_data_and_give_the_gold_rows(variants, gold):
    hidden = variants(gold)
    assert len(hidden) >= 3
    for variant in hidden:
        assert variant.expected.gold.rows
        with closing(connect(variant.database.source)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert db.execute("PRAGMA foreign_key_check").fetchall() == []
            assert db.execute(
                "SELECT count(*) = count(DISTINCT name), count(*) = count(city),"
                " min(date(founded) IS founded), (SELECT min(typeof(price) = 'integer') FROM item),"
                " (SELECT count(*) > 0 FROM sale) FROM maker"
            ).fetchall() == [(1, 1, 1, 1, 1)]


@pytest.mark.parametrize(
    ("gold", "answer", "right"),
    [
        (
            f"SELECT m.name, count(*) {JOIN} GROUP BY m.id",
            f"SELECT m.name, count(*) {JOIN} GROUP BY 1",
            True,
        ),
        (
            f"SELECT i.price {JOIN} WHERE m.name = 'Ash'",
            "SELECT price FROM item WHERE maker = (SELECT id FROM maker WHERE name = 'Ash')",
            True,
        ),
        (
            "SELECT id FROM item WHERE price = (SELECT max(price) FROM item)",
            "SELECT id FROM item ORDER BY price DESC LIMIT 1",
            True,
        ),
        (
            "SELECT name FROM maker WHERE founded LIKE '2001%'",
            "SELECT name FROM maker WHERE strftime('%Y', founded) = '2001'",
            True,
        ),
        ("SELECT count(*) FROM sale", "SELECT count(*) FROM sale JOIN item ON id = item_id", True),
        (
            f"SELECT i.price {JOIN} WHERE m.name = 'Ash'",
            "SELECT price FROM item WHERE maker = 1",
            False,
        ),
        (
            f"SELECT m.name {JOIN} GROUP BY m.id HAVING count(*) > 2",
            f"SELECT m.name {JOIN} GROUP BY m.id HAVING count(*) >= 2",
            False,
        ),
        (
            "SELECT id FROM item WHERE price BETWEEN 15 AND 60",
            "SELECT id FROM item WHERE price > 15 AND price < 60",
            False,
        ),
        ("SELECT count(DISTINCT name) FROM maker", "SELECT count(*) FROM maker", False),
    ],
)
def test_variants_tell_luck_from_another_way_of_being_right(grader, gold, answer, right):
    assert grader(gold, SHOP, verifier="spider")(answer).correct
    assert grader(gold, SHOP)(answer).correct == right


EXPORT = """
CREATE TABLE t (id INTEGER PRIMARY KEY, boss INT, buyer INT, buyer_name TEXT, email TEXT,
    month TEXT, day TEXT, iso TEXT, meta TEXT, status TEXT, free INT, total INT,
    label TEXT COLLATE NOCASE, code TEXT UNIQUE);
WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 60)
INSERT INTO t SELECT x, nullif(x / 2, 0), x % 9, 'buyer ' || char(97 + x % 9),
    'user' || x || iif(x % 4, '@mail.org', '@post.com'), printf('%d%02d', 2011 + x % 3, 1 + x % 11),
    printf('%02d/15/%d', 1 + x % 11, 2021 + x % 4), date('2023-06-01', (x * 9) || ' days'),
    json_object('plan', iif(x % 7 > 3, 'pro', 'basic')), iif(x % 13, 'done', 'open'),
    x * 7 % 50, 50 + x, iif(x % 2, 'a', 'A'), iif(x % 5, 'c' || x, NULL) FROM c;
"""
ID = "SELECT id FROM t WHERE"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (f"{ID} substr(month, 1, 4) = '2012'", f"{ID} month BETWEEN '201201' AND '201212'"),
        (f"{ID} substr(day, 7, 4) = '2023'", f"{ID} day LIKE '%2023'"),
        (
            f"{ID} substr(email, instr(email, '@') + 1) = 'post.com'",
            f"{ID} email LIKE '%@post.com'",
        ),
        (f"{ID} json_extract(meta, '$.plan') = 'pro'", f"{ID} meta LIKE '%\"pro\"%'"),
        (f"{ID} CAST(free AS REAL) / total > 0.5", f"{ID} free > 0.5 * total"),
        (
            f"{ID} strftime('%Y-%m', iso) = '2024-02'",
            f"{ID} iso >= '2024-02-01' AND iso < '2024-03'",
        ),
        (f"{ID} code IS NULL", f"{ID} coalesce(code, '') = ''"),
        (
            "SELECT buyer FROM t GROUP BY buyer HAVING sum(status <> 'done') = 0",
            "SELECT buyer FROM t EXCEPT SELECT buyer FROM t WHERE status = 'open'",
        ),
        (
            "SELECT buyer, sum(total) FROM t GROUP BY buyer",
            "SELECT buyer, sum(total) FROM t GROUP BY buyer, buyer_name",
        ),
        (
            "WITH a AS (SELECT id, free + 0 AS n FROM t),"
            " b AS (SELECT id, CAST(n AS INT) AS n FROM a) SELECT id FROM b WHERE n > 30",
            f"{ID} free > 30",
        ),
    ],
)
def test_either_of_two_right_spellings_may_be_the_gold_and_a_copy_fails(grader, one, other):
    for gold, answer in ((one, other), (other, one)):
        grade = grader(gold, EXPORT)
        assert grade(answer).correct
        assert not grade(f"SELECT * FROM ({gold}) WHERE (SELECT count(*) FROM t) = 60").correct


def test_rows_tie_under_a_columns_own_collation(grader):
    grade = grader("SELECT id FROM t ORDER BY label", EXPORT)
    assert grade("SELECT id FROM t ORDER BY label, id DESC").correct


def test_a_mutant_that_grows_a_string_for_ever_is_cut_short(variants):
    gold = """WITH RECURSIVE c(id, path) AS (SELECT id, email FROM t WHERE boss IS NULL UNION ALL
        SELECT t.id, path || email FROM t JOIN c ON t.boss = c.id) SELECT path FROM c ORDER BY 1"""
    assert variants(gold, EXPORT)


def test_no_variant_leaves_the_gold_a_choice(variants):
    tied = variants(f"SELECT m.name {JOIN} GROUP BY m.id ORDER BY count(*) DESC LIMIT 1")
    bare = variants("SELECT city, name FROM maker GROUP BY city")
    assert tied
    for variant in tied:
        counts = variant.database.run(
            "SELECT count(*) FROM item GROUP BY maker ORDER BY 1 DESC"
        ).rows
        assert counts[1:2] != counts[:1]
    for variant in bare:
        assert not variant.database.run(
            "SELECT 1 FROM maker GROUP BY city HAVING count(*) > 1"
        ).rows


@pytest.mark.parametrize(
    ("script", "gold"),
    [
        (
            f"{SHOP} CREATE VIEW dear AS SELECT * FROM item WHERE price > 80",
            "SELECT count(*) FROM dear",
        ),
        (
            "CREATE TABLE t (a TEXT, b INT, c, PRIMARY KEY (a, b)) WITHOUT ROWID;"
            "INSERT INTO t VALUES ('x', 1, x'00'), ('x', 2, 1.5)",
            "SELECT b FROM t WHERE a = 'y'",
        ),
        (
            "CREATE TABLE t (a INT, b INT AS (a * 2), c TEXT AS (date(a)) STORED) STRICT;"
            "INSERT INTO t VALUES (1), (2)",
            "SELECT sum(b) FROM t",
        ),
        (
            "CREATE TABLE p (a INT, b TEXT, v, PRIMARY KEY (a, b));"
            "CREATE TABLE t (a INT, b TEXT, FOREIGN KEY (a, b) REFERENCES p);"
            "INSERT INTO p VALUES (1, 'x', 5), (1, 'y', 6);"
            "INSERT INTO t VALUES (1, 'x'), (1, 'x')",
            "SELECT sum(v) FROM t JOIN p USING (a, b)",
        ),
        (
            "CREATE TABLE a (id INT PRIMARY KEY, b INT NOT NULL REFERENCES b (id));"
            "CREATE TABLE b (id INT PRIMARY KEY, a INT NOT NULL REFERENCES a (id));"
            "INSERT INTO a VALUES (1, 7), (2, 7); INSERT INTO b VALUES (7, 1), (8, 1)",
            "SELECT count(*) FROM a JOIN b ON a.b = b.id",
        ),
        (
            "CREATE TABLE t (id INT PRIMARY KEY, boss INT REFERENCES t (id));"
            "INSERT INTO t VALUES (1, NULL), (2, 1), (3, 1)",
            "WITH RECURSIVE c(id) AS (SELECT id FROM t WHERE boss IS NULL"
            " UNION ALL SELECT t.id FROM t JOIN c ON t.boss = c.id) SELECT count(*) FROM c",
        ),
        (
            "CREATE TABLE p (id INT);"
            "CREATE TABLE t (a INT REFERENCES gone (id), b REFERENCES p (nope),"
            " c INT REFERENCES p (id)); INSERT INTO t VALUES (1, 2, 3)",
            "SELECT count(*) FROM t",
        ),
        (
            "CREATE TABLE t (a TEXT, d DATE, n REAL)",
            "SELECT a FROM t WHERE d > '2001-01-01' AND n < 0",
        ),
        (
            'CREATE TABLE "a ""b" ("select" INT, "é ?" TEXT);INSERT INTO "a ""b" VALUES (1, \'x\')',
            'SELECT "é ?" FROM "a ""b" WHERE "select" = 4',
        ),
        (
            "CREATE VIRTUAL TABLE t USING fts5(body); INSERT INTO t VALUES ('a b')",
            "SELECT count(*) FROM t",
        ),
    ],
    ids=[
        "view",
        "no rowid",
        "generated",
        "composite",
        "circle",
        "self",
        "dangling",
        "empty",
        "names",
        "fts",
    ],
)
def test_variants_hold_up_on_unusual_schemas(variants, script, gold):
    hidden = variants(gold, script)
    assert len({repr(variant.expected.gold.rows) for variant in hidden}) > 1
    for variant in hidden:
        assert variant.expected.accepts(variant.database.run(gold))


def test_variants_do_not_grow_with_the_database(variants):
    script = """CREATE TABLE t AS
        WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT 50000)
        SELECT x, x % 7 AS y FROM c"""
    hidden = variants("SELECT count(*) FROM t WHERE y = 3", script)
    assert 0 < max(len(variant.database.run("SELECT * FROM t").rows) for variant in hidden) < 50
