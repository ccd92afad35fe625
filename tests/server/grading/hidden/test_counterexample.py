"""The search that is aimed at an answer, and the check that its rows could be real."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from random import Random
from sqlite3 import connect

import httpx
import pytest

from sql_env import Scorer
from sql_env.server.engines.contract import Database
from sql_env.server.engines.sqlite.scratch import SQLiteScratch
from sql_env.server.grading.prepared import answers

ENGINES = ["sqlite", pytest.param("postgres", marks=pytest.mark.full)]


def _script():
    """A club whose tables declare few keys, and hold derived and copied columns."""
    random, teams, members, games = Random(0), [], [], []
    for n in range(1, 41):
        men, women = random.randint(20, 900), random.randint(20, 900)
        cells = f"{men}, {women}, {round(women / (men + women), 9)}, {n % 5 + 2001}"
        teams.append(f"({n}, 'Team{random.randrange(10**5)}', {cells})")
    for n in range(1, 201):
        town = f"Town{random.randrange(40):02}" if n % 9 else "Ely"
        day = date(2018, 1, 1) + timedelta(random.randrange(365))
        team = random.randint(1, 40 if n % 4 else 60)  # Some refer to teams that have gone.
        cells = f"{random.randint(18, 80)}, '{town}', {team}, {day:%Y%m%d}"
        members.append(f"({n}, 'M{random.randrange(10**6)}', {cells}, '{'ab'[n % 2]}')")
    for n in range(1, 121):
        (home, away), goals = random.sample(range(1, 41), 2), random.choices(range(6), k=2)
        result = "won" if goals[0] > goals[1] else "lost" if goals[0] < goals[1] else "drawn"
        payer = random.randint(1, 200)
        games.append(f"({n}, {home}, {away}, {goals[0]}, {goals[1]}, '{result}', {payer})")
    return f"""
    CREATE TABLE teams (
        id INTEGER PRIMARY KEY, name TEXT, men INT, women INT, share REAL, since INT
    );
    CREATE TABLE members (
        id INTEGER PRIMARY KEY, name TEXT, age INT, town TEXT, team INT, joined INT, tier TEXT
    );
    CREATE TABLE games (
        id INTEGER PRIMARY KEY, home INT REFERENCES teams, away INT REFERENCES teams,
        scored INT, conceded INT, result TEXT, referee INT
    );
    INSERT INTO teams VALUES {", ".join(teams)};
    INSERT INTO members VALUES {", ".join(members)};
    INSERT INTO games VALUES {", ".join(games)};
    """


ELY = "SELECT name FROM members WHERE town = 'Ely'"
MOSTLY_WOMEN = "SELECT name FROM teams WHERE women > men"
WON = "SELECT count(*) FROM games WHERE result = 'won'"
APRIL = "SELECT name FROM members WHERE joined BETWEEN 20180401 AND 20180430"
ORPHANS = "SELECT count(*) FROM members m LEFT JOIN teams t ON t.id = m.team WHERE t.id IS NULL"
REFEREED = "SELECT referee, count(*) FROM games GROUP BY referee"
PLAYED = "SELECT t.name, count(*) FROM teams t JOIN games g ON t.id IN (home, away) GROUP BY t.id"
OLDEST = "SELECT max(age) FROM members"
TIER = "SELECT count(*) FROM members WHERE tier = 'a'"
GOLDS = [ELY, MOSTLY_WOMEN, WON, APRIL, ORPHANS, REFEREED, PLAYED, OLDEST, TIER]

LUCKY = [
    (ELY, f"{ELY} AND age < 90"),
    (ELY, "SELECT name FROM members WHERE town LIKE '%Ely%'"),
    (MOSTLY_WOMEN, f"{MOSTLY_WOMEN} AND since < 2010"),
    (OLDEST, f"{OLDEST} WHERE joined >= 20180101"),
    (WON, f"{WON} AND referee < 500"),
    (WON, "SELECT count(*) FROM (SELECT 1 FROM games WHERE result = 'won' LIMIT 100) first"),
    (REFEREED, f"{REFEREED} HAVING count(*) < 9"),
]
RIGHT = [
    (MOSTLY_WOMEN, "SELECT name FROM teams WHERE share > 0.5"),
    (WON, "SELECT count(*) FROM games WHERE scored > conceded"),
    (APRIL, "SELECT name FROM members WHERE joined >= 20180401 AND joined < 20180501"),
    (APRIL, "SELECT name FROM members WHERE joined / 100 = 201804"),
    (ORPHANS, "SELECT count(*) FROM members WHERE team NOT IN (SELECT id FROM teams)"),
    (REFEREED, "SELECT m.id, count(*) FROM members m JOIN games g ON referee = m.id GROUP BY m.id"),
    (TIER, "SELECT count(*) FROM members WHERE tier <> 'b'"),
    (ELY, f"{ELY} AND age > 0 AND name <> '' AND name IS NOT NULL"),
    (ELY, "SELECT name FROM members WHERE town IN ('Ely', 'ely', 'City of Ely')"),
    (
        PLAYED,
        "SELECT name, count(*) FROM teams JOIN"
        " (SELECT home AS side FROM games UNION ALL SELECT away FROM games) s ON side = id"
        " GROUP BY id",
    ),
]


@pytest.fixture(scope="module")
def file(make_tasks):
    return make_tasks(_script(), *GOLDS)


@pytest.fixture(scope="module")
def scorer(file):
    return Scorer(file)


@pytest.fixture(autouse=True)
def no_search_fails(request, caplog):
    yield
    failures = [each for each in caplog.get_records("call") if each.name == answers.__name__]
    assert not failures or "is_not_searched" in request.node.name


def task_of(gold):
    return f"own/{GOLDS.index(gold)}"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("gold", "answer"), LUCKY)
def test_what_an_answer_adds_is_tested(file, gold, answer, engine):
    grade = Scorer(file, engine=engine).score(answer, task_of(gold))
    assert grade.miss == "hidden_data"
    assert 0 < grade.reward <= 0.8


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("gold", "answer"), RIGHT)
def test_an_answer_may_rely_on_what_the_data_rules_out(file, gold, answer, engine):
    assert Scorer(file, engine=engine).score(answer, task_of(gold)).reward == 1


def test_a_copy_is_not_excused_by_agreeing_with_every_real_row(file, scorer):
    def listed(column, sql):
        rows = connect(file.with_name("db.sqlite")).execute(sql.replace("name", column, 1))
        return ", ".join(repr(value) for (value,) in rows)

    for column in ("id", "name"):
        copy = f"SELECT name FROM teams WHERE {column} IN ({listed(column, MOSTLY_WOMEN)})"
        assert scorer.score(copy, task_of(MOSTLY_WOMEN)).miss == "hidden_data"
    # These conditions make most hidden rows implausible, and the constant ignores them.
    smoke = "(scored > conceded) + (scored < conceded) + (scored = conceded) > 0"
    constant = f"SELECT DISTINCT {listed('', WON)} FROM games WHERE {smoke}"
    assert scorer.score(constant, task_of(WON)).miss == "hidden_data"


def test_a_gold_that_looks_for_orphans_is_not_graded_on_one_blank_database(file, scorer):
    [(count,)] = connect(file.with_name("db.sqlite")).execute(ORPHANS)
    blind = f"SELECT {count} FROM members LIMIT 1 OFFSET 150"
    assert scorer.score(blind, task_of(ORPHANS)).miss == "hidden_data"


ORDERS = """
CREATE TABLE orders (id INT PRIMARY KEY, day TEXT, year INT, amount INT, price REAL, total REAL);
WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n LIMIT 100)
INSERT INTO orders (id, day, amount, price)
SELECT x, date('2023-01-01', (x * 7) || ' days'), 3 + x % 7 * 4, 10.07 + x * 37 % 61 FROM n;
UPDATE orders SET year = substr(day, 1, 4), total = round(amount * price, 2);
"""


@pytest.mark.parametrize(
    ("condition", "slip"),
    [
        ("year = 2024", "day >= '2024-01-01'"),
        ("total > 500", "total >= 500"),
        ("amount > 5 AND price < 100", "amount > 5 AND price < 100 AND amount < 100"),
    ],
    ids=["no next year yet", "a derived column's boundary", "the gold's constant again"],
)
def test_a_slip_is_not_hidden_by_a_rule_or_a_constant(grader, condition, slip):
    grade = grader(f"SELECT id FROM orders WHERE {condition}", ORDERS)
    assert grade(f"SELECT id FROM orders WHERE {slip}").miss == "hidden_data"


def test_each_query_is_edited_by_its_own_comparisons(grader):
    groups = "GROUP BY t.id HAVING count(*) >= 9"
    grade = grader(f"SELECT t.name FROM members JOIN teams t ON t.id = team {groups}", _script())
    answer = f"SELECT t.name FROM teams t JOIN members ON t.id = team WHERE since > women {groups}"
    assert grade(answer).reward > 0


def test_a_count_of_distinct_parents_is_reached(grader):
    script = """
    CREATE TABLE products (id INTEGER PRIMARY KEY);
    CREATE TABLE lines (basket INT, product INT REFERENCES products);
    WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n LIMIT 80)
    INSERT INTO products SELECT x FROM n;
    INSERT INTO lines SELECT 1, id FROM products UNION ALL SELECT 2, id FROM products WHERE id < 9;
    """
    gold = "SELECT basket FROM lines GROUP BY basket HAVING count(DISTINCT product) > 40"
    grade = grader(gold, script)
    assert grade(gold.replace("> 40", ">= 41")).reward == 1
    assert grade(gold.replace("> 40", ">= 40")).miss == "hidden_data"


@pytest.mark.parametrize("engine", ENGINES)
def test_a_write_is_searched_and_excused_as_a_query_is(make_tasks, engine):
    gold = "UPDATE teams SET since = 1999 WHERE women > men"
    scorer = Scorer(make_tasks(_script(), gold, kind="write"), engine=engine)
    assert scorer.score(gold.replace("women > men", "share > 0.5"), "own/0").reward == 1
    assert scorer.score(f"{gold} AND men < 950", "own/0").miss == "hidden_data"


@pytest.mark.full
def test_a_gold_that_would_divide_by_zero_on_no_rows_has_variants(make_tasks):
    gold = "SELECT 100 * count(CASE WHEN age > 40 THEN 1 END) / count(*) FROM members"
    scorer = Scorer(make_tasks(_script(), gold), engine="postgres")
    assert scorer.score(gold, "own/0").reward == 1
    assert scorer.score(gold.replace("> 40", ">= 41"), "own/0").reward == 1
    assert scorer.score(f"{gold} WHERE age < 90", "own/0").miss == "hidden_data"


def test_allowances_hold_in_the_search(scorer):
    wider = "SELECT name, share FROM teams WHERE share > 0.5"
    assert scorer.score(wider, task_of(MOSTLY_WOMEN), allow_extra_columns=True).reward == 1
    lucky = scorer.score(
        f"{wider} AND since < 2010", task_of(MOSTLY_WOMEN), allow_extra_columns=True
    )
    assert lucky.miss == "hidden_data"


def test_an_answer_of_the_golds_substance_is_not_searched(scorer, monkeypatch, caplog):
    monkeypatch.setattr(answers, "find_counterexample", None)
    same = "WITH w AS (SELECT name AS since FROM teams t WHERE (t.women > men)) SELECT since FROM w"
    assert not scorer.score(same.replace("since", "label"), task_of(MOSTLY_WOMEN)).miss
    assert not scorer.score(same, task_of(MOSTLY_WOMEN)).miss
    assert not caplog.records
    # A search that does start fails here, and leaves the verdict to the variants.
    assert scorer.score(f"{MOSTLY_WOMEN} AND men > 0", task_of(MOSTLY_WOMEN)).correct
    assert "The search for rows against an answer to own/1 failed" in caplog.text
    assert scorer.score("SELECT name FROM teams WHERE share > 0.50", "own/1").miss == "hidden_data"


SPELT = [
    (OLDEST, "SELECT max({c}) FROM (SELECT {t}.age AS {c} FROM members {t} WHERE {t}.id < 300)"),
    (WON, "SELECT sum({c}) FROM (SELECT {t}.scored > {t}.conceded AS {c} FROM games AS {t})"),
    (TIER, "SELECT count(*) AS {c} FROM members {t} WHERE tier = 'a' AND {t}.age <= 85"),
]


@pytest.mark.parametrize(("gold", "template"), SPELT)
def test_spacing_case_and_aliases_change_no_score(scorer, gold, template):
    random, rewards = Random(0), set()
    for column, table in (("x", "t"), ("town", "T1"), ("result", "games2"), ("age", "teams")):
        pieces = re.split("('.*?')", template.format(c=column, t=table))
        pieces[::2] = (random.choice([str.upper, str.lower])(piece) for piece in pieces[::2])
        sql = "".join(pieces).replace(" ", random.choice([" ", "\n  ", " /* */ ", " " * 200]))
        rewards.add(scorer.score(sql, task_of(gold)).reward)
    assert len(rewards) == 1
    assert rewards.pop() > 0


@pytest.mark.parametrize(
    "extra",
    [
        "date(" * 30 + "'2018-01-01'" + ")" * 30 + " IS NOT NULL",
        "name NOT LIKE '%_%_%_%_%_%_%_%_%_%q'",
        "age NOT IN ({})".format(", ".join(map(str, range(100, 900)))),
        "id NOT IN (SELECT id FROM members GROUP BY id HAVING count(*) > 499)",
        "1 = (WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n LIMIT 150000)"
        " SELECT min(x) FROM n)",
        "({})".format(" OR ".join(f"age = {n}" for n in range(300))),
        "1 = (WITH c0 AS (SELECT 1 x), {}, z AS (SELECT q FROM c30) SELECT 1)".format(
            ", ".join(f"c{n + 1} AS (SELECT * FROM c{n}, c{n})" for n in range(30))
        ),
    ],
    ids=[
        "backtracking parser",
        "backtracking pattern",
        "many filters",
        "large group",
        "slow",
        "deep",
        "doubling",
    ],
)
def test_an_answer_cannot_make_the_search_long(scorer, extra):
    assert scorer.score(f"{ELY} AND {extra}", task_of(ELY)).reward > 0


def test_no_part_of_an_answer_runs_without_an_agents_guards(scorer, monkeypatch):
    unguarded = []
    for owner, name in ((Database, "run_trusted"), (SQLiteScratch, "run")):
        run = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda s, sql, run=run: unguarded.append(sql) or run(s, sql)
        )
    answer = "SELECT name FROM teams WHERE share + 0 * unicode('x') > 0.5 * unicode('y') / 121"
    assert scorer.score(answer, task_of(MOSTLY_WOMEN)).miss in (None, "hidden_data")
    assert unguarded
    assert not [sql for sql in unguarded if "unicode" in sql.lower()]


@pytest.mark.full
def test_a_server_and_other_processes_give_the_same_verdicts(file, scorer, start_server):
    items = [{"reply": answer, "task_id": task_of(gold)} for gold, answer in (*LUCKY, *RIGHT)]
    rewards = [scorer.score(**item).reward for item in items]
    program = (
        "import json, sys; from sql_env import Scorer; scorer = Scorer(sys.argv[1]);"
        "print([scorer.score(**item).reward for item in json.loads(sys.argv[2])])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, file, json.dumps(items)])
    assert json.loads(printed) == rewards

    server = start_server(SQL_ENV_DATA=file)
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(
            lambda item: httpx.post(f"{server.url}/score", json={"items": [item]}, timeout=120),
            items[::-1],
        )
    assert [reply.json()["grades"][0]["reward"] for reply in replies] == rewards[::-1]
