from datetime import date, datetime, timedelta

import pytest
from typer.testing import CliRunner

from sql_env import Scorer, SQLEnvClient, SQLEnvironment
from sql_env.cli.main import app
from sql_env.errors import UsageError
from sql_env.server.engines.registry import DEFAULT_ENGINE

ENGINES = ["sqlite", pytest.param("postgres", marks=pytest.mark.full)]
DAYS = [date(2026, 6, 30) - timedelta(days) for days in range(300)]
SHOP = f"""
CREATE TABLE orders (id INTEGER PRIMARY KEY, day DATE, due DATE, seen INT, closed TEXT);
INSERT INTO orders (day) VALUES {", ".join(f"('{day}')" for day in DAYS)};
UPDATE orders SET due = date(day, '+1 year'), seen = strftime('%s', day), closed = '9999-12-31';
UPDATE orders SET closed = '2026-02-03 04:05:06.5' WHERE id = 1;
CREATE TABLE totals AS SELECT DISTINCT substr(day, 1, 7) AS month, 0 + substr(day, 1, 4) AS year
    FROM orders;
CREATE VIEW recent AS SELECT id FROM orders WHERE day >= date('now', '-30 days');
"""
RECENT = "SELECT count(*) FROM orders WHERE day >= date('now', '-30 days')"
SINCE = "SELECT count(*) FROM orders WHERE day >= '{}'"
LONG = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000) "


def stated(observation):
    lines = observation.messages[1]["content"].splitlines()
    return [line.removeprefix("Current date: ") for line in lines if "Current date" in line]


def first_cell(observation):
    return next(iter(observation.result_preview[0].values()))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_last_30_days_are_those_of_the_data(make_tasks, engine):
    env = SQLEnvironment(data=make_tasks(SHOP, RECENT), return_tensors=None)
    assert stated(env.reset(seed=0, engine=engine)) == ["2026-06-30"]
    assert env.step(SINCE.format("2024-12-02")).correct is False
    assert env.step(SINCE.format("2026-06-01")).correct is False
    assert env.step("SELECT 31").miss == "hidden_data"
    assert first_cell(env.step("SELECT current_date")) == "2026-06-30"
    answered = env.step(SINCE.format("2026-05-31"))
    assert (first_cell(answered), answered.correct) == (31, True)


@pytest.mark.parametrize(
    ("gold", "time"),
    [
        ("SELECT count(*) FROM orders", None),
        ("SELECT count(*) FROM orders WHERE closed != 'now'", None),
        ("SELECT id, current_date FROM orders", "2025-01-01"),
        ("SELECT count(*) FROM recent", "2026-06-30"),
        ("SELECT due FROM orders WHERE julianday('now') - julianday(day) < 7", "2026-06-30"),
        ("SELECT year FROM totals WHERE month = strftime('%Y-%m', 'now')", "2026-06-01"),
        ("SELECT month FROM totals WHERE year = 0 + strftime('%Y', 'now')", "2026-01-01"),
        ("SELECT day FROM orders WHERE due < date()", "2027-06-30"),
        ("SELECT id FROM orders WHERE seen > strftime('%s', 'now', '-7 days')", "2026-06-30"),
        ("SELECT id FROM orders WHERE closed > datetime('now')", "2026-02-03 04:05:07"),
        (
            "WITH t AS (SELECT date('now') AS d) SELECT id FROM orders, t WHERE day = d",
            "2026-06-30",
        ),
    ],
)
def test_a_gold_gets_the_newest_date_that_it_compares_with_the_clock(make_tasks, gold, time):
    observation = SQLEnvironment(data=make_tasks(SHOP, gold)).reset(task_id="own/0")
    assert stated(observation) == ([time] if time else [])


def test_older_data_gets_the_default_date(make_tasks):
    file = make_tasks(SHOP + "UPDATE orders SET day = date(day, '-9 years')", RECENT)
    assert stated(SQLEnvironment(data=file).reset(task_id="own/0")) == ["2025-01-01"]


def test_a_snapshot_gives_the_moment_at_which_it_was_taken(make_database, tmp_path):
    out = tmp_path / "shop.sqlite"
    CliRunner().invoke(app, ["data", "import", str(make_database(SHOP)), "--out", str(out)])
    taken = f"{DEFAULT_ENGINE.snapshot_time(out):%Y-%m-%d %H:%M:%S}"
    gold = "SELECT count(*), datetime('now') FROM orders"
    assert Scorer().score(f"SELECT count(*), '{taken}' FROM orders", db=out, gold=gold).correct


@pytest.mark.parametrize("engine", ENGINES)
def test_a_reset_overrules_a_tasks_own_time_and_each_episode_keeps_its_own(make_tasks, engine):
    file = make_tasks(SHOP, "SELECT count(*) FROM orders", version=2, now="2026-01-31")
    times = {None: "2026-01-31", "2030-05-06T09:00:00+02:00": "2030-05-06 07:00:00"}
    envs = [SQLEnvironment(data=file, return_tensors=None) for _ in times]
    for env, (now, time) in zip(envs, times.items(), strict=True):
        assert stated(env.reset(task_id="own/0", now=now, engine=engine)) == [time]
    for env, time in zip(envs, times.values(), strict=True):
        assert first_cell(env.step("SELECT current_timestamp")).startswith(time)
        assert first_cell(env.step(LONG + "SELECT current_date, max(i) FROM n")) == time[:10]


def test_a_view_is_sampled_at_the_episodes_time(make_tasks):
    env = SQLEnvironment(data=make_tasks(SHOP, RECENT))
    for now, rows in (("2026-07-29", 2), ("2026-07-30", 1)):
        env.reset(task_id="own/0", now=now)
        assert env.step("SAMPLE recent").result_row_count == rows


@pytest.mark.parametrize("engine", ENGINES)
def test_a_write_sees_the_time_too(make_tasks, engine):
    gold = "DELETE FROM orders WHERE day < date('now', '-30 days')"
    scorer = Scorer(make_tasks(SHOP, gold, version=2, kind="write"), engine=engine)
    assert scorer.score("DELETE FROM orders WHERE day < '2026-05-31'", "own/0").correct
    assert not scorer.score("DELETE FROM orders WHERE day < '2026-05-30'", "own/0").correct


def test_a_dialogue_states_its_date_once(make_database):
    path = make_database(SHOP).with_name("talk.jsonl")
    turns = '[{"question": "All?", "query": "SELECT count(*) FROM orders"},'
    turns += f'{{"question": "Recent?", "query": "{RECENT}"}}]'
    path.write_text(f'{{"version": 2, "db": "db.sqlite", "turns": {turns}}}')
    env = SQLEnvironment(data=path)
    assert stated(env.reset(task_id="talk/0")) == ["2026-06-30"]
    assert "Current date" not in env.step("SELECT count(*) FROM orders").messages[-1]["content"]
    assert env.step(SINCE.format("2026-05-31")).final_score == 1


def test_a_scorer_takes_the_time_as_an_argument_or_with_an_item(make_database):
    item = {"reply": SINCE.format("2026-03-01"), "db": make_database(SHOP), "gold": RECENT}
    assert not Scorer().score(**item).correct
    assert Scorer(now="2026-03-31").score(**item).correct
    assert Scorer().score(**item, now=date(2026, 3, 31)).correct
    assert Scorer().score_many([item | {"now": datetime(2026, 3, 31, 12)}])[0].correct


def test_a_server_takes_the_time_from_its_clients(server):
    gold = "SELECT count(*) FROM orders WHERE order_date > date('now')"
    answer = "SELECT count(*) FROM orders WHERE order_date > '2024-06-01'"
    scorer = Scorer(url=server.url, now=date(2024, 6, 1))
    assert scorer.score(answer, db_id="ecommerce", gold=gold).correct
    with SQLEnvClient(server.url).sync() as env:
        assert stated(env.reset(task_id=1, now=date(2024, 6, 1)).observation) == ["2024-06-01"]
        assert first_cell(env.step("SELECT date('now')").observation) == "2024-06-01"


@pytest.mark.parametrize("now", ["yesterday", "01/02/2025", "2025-02-30", 2025, ""])
def test_a_time_that_is_not_iso_is_refused(now):
    with pytest.raises(UsageError, match=r"now.*not an ISO date or time"):
        SQLEnvironment().reset(now=now)
