"""Whole episodes on PostgreSQL, from each way in."""

import asyncio
import json
import re

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from sql_env import Scorer, SQLAction, SQLEnvClient, SQLEnvironment
from sql_env.agents.heuristic import heuristic_reply
from sql_env.cli.main import app
from sql_env.errors import DataError, UsageError
from sql_env.integrations.trl import SQLToolEnv
from sql_env.server.actions.reading import as_reply
from sql_env.server.actions.table import Command
from sql_env.server.episode.resources import load_resources, settings_for
from sql_env.server.kinds import kind_of

pytestmark = pytest.mark.full

HEAVY = 'SELECT "Name" FROM zoo."Animals" WHERE weight > 100'
COMPLETED = (
    "SELECT count(*) FROM orders WHERE status = 'completed' "
    "AND date_part('year', order_date) = 2024"
)


@pytest.fixture(scope="module")
def env():
    return SQLEnvironment(return_tensors=None)


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_prompt_names_the_dialect_and_describe_shows_types_and_comments(dump_tasks):
    env = SQLEnvironment(data=dump_tasks(HEAVY), return_tensors=None)
    opening = env.reset(task_id="own/0")
    assert (
        opening.engine == "postgres" and "a PostgreSQL database" in opening.messages[0]["content"]
    )
    assert "SQLite" not in json.dumps(opening.messages)
    assert env.step("DESCRIBE animals").messages[-1]["content"].splitlines() == [
        '"Animals" (5 rows)',
        "  id integer PRIMARY KEY",
        '  "Name" character varying(20) NOT NULL',
        "  keeper_id integer REFERENCES keepers(id)",
        "  eats diet -- one of 'meat', 'plants'",
        "  weight numeric(6,1) -- In kilograms",
        "  born timestamp without time zone",
        "  tags text[]",
        "  CHECK (weight > 0::numeric)",
    ]
    assert (
        "keepers (3 rows) -- Those who feed" in env.step("DESCRIBE keepers").messages[-1]["content"]
    )
    sample = env.step("SAMPLE zoo.keepers")
    assert "1 | 'Ada' | True" in sample.messages[-1]["content"]
    assert json.loads(sample.model_dump_json())["result_preview"][0]["is_senior"] is True


def test_an_answer_is_graded_on_hidden_data_with_partial_credit_and_a_miss(exam):
    grade = exam(HEAVY)
    assert grade("TABLE heavy").final_score == 1.0
    for lucky in (
        "VALUES ('Leo'), ('Zed')",
        HEAVY.replace("100", "150"),
        f"{HEAVY} AND keeper_id = 1",
    ):
        assert grade(lucky).miss == "hidden_data"
    wider = grade(HEAVY.replace('"Name"', '"Name", id'))
    assert (wider.miss, 0 < wider.final_score < 1) == ("extra_columns", True)


@pytest.mark.parametrize(
    ("gold", "right", "lucky"),
    [
        (
            "SELECT date_trunc('month', born), count(*) FROM \"Animals\" GROUP BY 1",
            "SELECT date_trunc('month', born)::date, count(id) FROM \"Animals\" GROUP BY 1",
            "SELECT date_trunc('month', born), count(DISTINCT eats) FROM \"Animals\" GROUP BY 1",
        ),
        (
            "SELECT name FROM keepers WHERE is_senior",
            "SELECT name FROM keepers WHERE is_senior IS TRUE",
            "SELECT name FROM keepers ORDER BY id LIMIT 1",
        ),
        (
            "SELECT id FROM \"Animals\" WHERE eats = 'meat' AND \"Name\" ILIKE 'l%'",
            "SELECT id FROM \"Animals\" WHERE eats < 'plants' AND lower(\"Name\") LIKE 'l%'",
            'SELECT id FROM "Animals" WHERE "Name" ILIKE \'l%\'',
        ),
        (
            'SELECT DISTINCT ON (keeper_id) "Name" FROM "Animals" ORDER BY keeper_id, weight DESC',
            'SELECT "Name" FROM (SELECT *, rank() OVER (PARTITION BY keeper_id'
            ' ORDER BY weight DESC) FROM "Animals") AS a WHERE rank = 1 ORDER BY keeper_id',
            "SELECT \"Name\" FROM \"Animals\" WHERE \"Name\" IN ('Zed', 'Rex', 'Moe')",
        ),
        (
            'SELECT keeper_id, array_agg("Name") FROM "Animals" GROUP BY 1',
            'SELECT keeper_id, array_agg("Name" ORDER BY id DESC) FROM "Animals" GROUP BY 1',
            'SELECT keeper_id, array_agg("Name") FROM "Animals" GROUP BY 1 LIMIT 3',
        ),
        (
            "SELECT sum(id) / NULLIF(count(*) FILTER (WHERE eats = 'meat'), 0) FROM \"Animals\"",
            "SELECT sum(id) / count(*) FILTER (WHERE eats = 'meat') FROM \"Animals\"",
            'SELECT sum(id) / 2 FROM "Animals"',
        ),
    ],
    ids=["dates", "booleans", "enums", "distinct on", "arrays", "division"],
)
def test_postgres_own_types_and_forms_are_graded_fairly(exam, gold, right, lucky):
    grade = exam(gold)
    assert (grade(right).final_score, grade(lucky).miss) == (1.0, "hidden_data")


THINGS = """
CREATE TABLE things AS SELECT i AS id, i % 3 AS size, (1000 + i)::money AS cost,
    jsonb_build_object('owner', jsonb_build_object('age', 20 + i), 'new', true) AS doc,
    i * interval '10 minutes' AS took, ARRAY['t' || i % 3] AS tags
FROM generate_series(1, 20) i
"""


@pytest.mark.parametrize(
    ("gold", "right", "lucky"),
    [
        ("(doc -> 'owner' ->> 'age')::int >= 18", "(doc #>> '{owner,age}')::int > 17", "true"),
        ("(doc ->> 'new')::boolean = true", """doc @> '{"new": true}'""", "true"),
        ("""doc @> '{"new": false}' OR id = 1""", "doc ->> 'new' = 'false' OR id = 1", "id = 1"),
        ("'t1' = ANY (tags)", "tags @> ARRAY['t1']", "tags[1] = 't1'"),
        ("tags && '{t1,rare}'", "'t1' = ANY (tags) OR 'rare' = ANY (tags)", "'t1' = ANY (tags)"),
        ("size = ANY (ARRAY[1, 7])", "size IN (1, 7)", "size = 1"),
        ("took > interval '125 minutes'", "took > '2:05'", "took > '2:09'"),
    ],
)
def test_a_filter_on_a_document_an_array_or_a_duration_is_tested(exam, gold, right, lucky):
    grade = exam(f"SELECT id FROM things WHERE {gold}", script=THINGS)
    verdicts = [grade(f"SELECT id FROM things WHERE {sql}") for sql in (right, lucky)]
    assert (verdicts[0].final_score, verdicts[1].miss) == (1.0, "hidden_data")


@pytest.mark.parametrize(
    ("gold", "right"),
    [
        ("sum(cost) FROM things", "sum(cost::numeric) FROM things"),
        ("jsonb_agg(id) FROM things", "json_agg(id ORDER BY id DESC) FROM things"),
        (
            "json_build_object('size', size, 'id', id) FROM things",
            "jsonb_build_object('id', id, 'size', size) FROM things",
        ),
        (
            "id FROM things ORDER BY size FETCH FIRST 1 ROW WITH TIES",
            "id FROM things WHERE size = (SELECT min(size) FROM things) ORDER BY id DESC",
        ),
        ("id FROM things", "id FROM things WHERE $$a;'$$ <> E'it\\'s; b'"),
    ],
)
def test_the_same_values_in_another_type_order_or_spelling_are_right(exam, gold, right):
    assert exam(f"SELECT {gold}", script=THINGS)(f"SELECT {right}").final_score == 1.0


def test_a_bare_merge_answers_a_write(dump_tasks):
    path = dump_tasks({"kind": "write", "query": "UPDATE keepers SET name = 'Z' WHERE id = 1"})
    reply = (
        "MERGE INTO keepers USING (SELECT 1 i) s ON id = i WHEN MATCHED THEN UPDATE SET name = 'Z'"
    )
    assert Scorer(path).score(reply, "own/0").correct


def test_the_baseline_solves_what_it_does_on_sqlite(env):
    seen = env.reset(task_id=1, engine="postgres")
    while not seen.done:
        seen = env.step(heuristic_reply(seen))
    assert seen.final_score == 1.0


def test_a_write_is_graded_with_its_cascades_and_sequences(exam):
    gold = "DELETE FROM keepers WHERE NOT is_senior; INSERT INTO keepers (name) VALUES ('Di')"
    grade = exam({"kind": "write", "query": gold})
    seen = grade(gold.replace("NOT is_senior", "is_senior = false"))
    assert seen.final_score == 1.0
    assert "delete 2 rows in Animals" in seen.messages[-1]["content"]
    assert "insert keepers: id = 4, name = 'Di'" in seen.messages[-1]["content"]
    assert grade(gold.replace("NOT is_senior", "id = 2")).miss == "hidden_data"


@pytest.mark.parametrize("split", ["ecommerce", "school", "dialogues", "repairs", "writes"])
def test_every_built_in_gold_is_translated_and_scores_in_full(env, split):
    resources = load_resources(settings_for(None))
    for task in resources.catalogue.splits[split]:
        rule = "spider" if task.index % 3 else "robust"  # Hidden databases take a second to make.
        opening = env.reset(task_id=task.id, engine="postgres", mode="exam", verifier=rule)
        assert not re.search("julianday|strftime|SQLite", json.dumps(opening.messages))
        for turn in resources.on_engine(task, "postgres").turns():
            seen = env.step(SQLAction(action_type="answer", action_description=turn.gold))
        assert seen.final_score == 1.0, task.id


@pytest.mark.parametrize("style", ["commands", "tags", "tools", "single_turn"])
def test_each_style_names_the_dialect_and_is_read(env, style):
    options = {"style": style, "format_penalty": 0.5, "schema": "ddl", "example_values": 2}
    opening = env.reset(task_id=1, engine="postgres", mode="exam", **options)
    text = json.dumps([opening.messages, opening.tools])
    assert "PostgreSQL" in text and "SQLite" not in text and "order_date date NOT NULL" in text
    reply = as_reply(Command("answer", COMPLETED), style).replace("```sql", "```postgresql")
    assert env.step(reply).final_score == 1.0


def test_a_gold_that_translation_changes_is_audited_and_never_served(make_tasks):
    script = "CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (9), ('')"
    golds = (
        "SELECT count(*) FROM t WHERE n > 5",
        "SELECT typeof(n) FROM t",
        "SELECT count(n) FROM t",
    )
    path = make_tasks(script, *golds)
    report = json.loads(
        cli("data", "check", "--data", path, "--split=own", "--engine=postgres", "--json")
    )
    assert report["counts"] == {"untranslated": 2, "duplicate": 2}
    assert "does not give what it gives on SQLite" in report["tasks"]["own/0"][0]["message"]
    assert "typeof(text) does not exist" in report["tasks"]["own/1"][0]["message"]

    env = SQLEnvironment(data=path, return_tensors=None)
    assert {env.reset(seed=seed, engine="postgres").task_id for seed in range(9)} == {"own/2"}
    with pytest.raises(UsageError, match="own/0 cannot be played"):
        env.reset(task_id="own/0", engine="postgres")
    assert env.reset(task_id="own/0").engine == "sqlite"


@pytest.mark.parametrize("clock", ["now()", "current_date", "'today'::date", "'yesterday'"])
def test_a_dumps_gold_that_reads_the_clock_gets_the_time_of_its_data(dump_tasks, clock):
    file = dump_tasks(f'SELECT id FROM "Animals" WHERE born < {clock}')
    dump = file.with_name("db.sql")
    dump.write_text(dump.read_text().replace("2023-01-15", "2026-01-15"))
    env = SQLEnvironment(data=file, return_tensors=None)
    assert "Current date: 2026-01-15 23:10:00" in env.reset(seed=0).messages[1]["content"]
    seen = env.step("SELECT 'tomorrow'::date AS day, localtimestamp AS time").result_preview
    assert seen == [{"day": "2026-01-16", "time": "2026-01-15 23:10:00"}]


def test_the_audit_knows_postgres_choices(dump_tasks):
    golds = {
        "broken": "SELECT random()",
        "arbitrary": 'SELECT DISTINCT ON (eats) "Name" FROM "Animals"',
        "tie": 'SELECT id FROM "Animals" ORDER BY keeper_id FETCH FIRST 1 ROW ONLY',
    }
    resources = load_resources(settings_for(dump_tasks(*golds.values())))
    for fault, task in zip(golds, resources.catalogue.splits["own"], strict=True):
        assert fault in [finding.fault for finding in kind_of(resources.prepared, task).audit()]


def test_a_dumps_task_cannot_move_to_sqlite(dump_tasks):
    env = SQLEnvironment(data=dump_tasks(HEAVY), return_tensors=None)
    for options in ({"task_id": "own/0"}, {"split": "own"}):
        with pytest.raises(UsageError, match="is for PostgreSQL"):
            env.reset(engine="sqlite", **options)
    assert env.reset(split=["own", "school"], engine="sqlite").task_id.startswith("school")


def test_the_scorer_takes_tasks_dumps_and_golds(make_dump, zoo):
    scorer = Scorer(engine="postgres")
    assert scorer.score(COMPLETED, task_id="ecommerce/1").reward == 1.0
    assert Scorer().score(COMPLETED, task_id="ecommerce/1").error.kind == "sql"
    assert scorer.score(COMPLETED, db_id="ecommerce", gold=COMPLETED).correct
    given = {"db": make_dump(zoo), "gold": HEAVY}
    right, copy = scorer.score_many(
        {"reply": r, **given} for r in ("SELECT * FROM heavy", "VALUES ('Leo'), ('Zed')")
    )
    assert (right.correct, copy.miss, right.result_key) == (True, "hidden_data", copy.result_key)
    with pytest.raises(DataError, match='"engine": "postgres"'):
        Scorer().score("SELECT 1", **given)


def test_a_prepared_task_is_read_from_the_store(monkeypatch, tmp_path, make_tasks, small):
    from sql_env.server.grading.prepared import graders

    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path))
    path = make_tasks(small, "SELECT name FROM t WHERE n > 2")
    assert "Prepared 1 of 1" in cli(
        "data", "prepare", "--data", path, "--split=own", "--engine=postgres"
    )
    monkeypatch.delattr(graders, "make_variants")
    assert Scorer(path, engine="postgres").score("SELECT 'a'", "own/0").miss == "hidden_data"


def test_the_commands_take_the_engine(tmp_path, dump_tasks, no_variables):
    run, page, demos = (tmp_path / name for name in ("run.jsonl", "run.html", "demos.jsonl"))
    cli("eval", "--split=ecommerce", "--limit=4", "--engine=postgres", "--out", run)
    assert '"postgres":"' in run.read_text().partition("\n")[0]
    cli("report", run, "--out", page)
    cli("demos", "--split=ecommerce", "--limit=7", "--engine=postgres", "--out", demos)
    assert "TO_CHAR" in demos.read_text() and "strftime" not in demos.read_text()

    path, chosen = dump_tasks(HEAVY), tmp_path / "chosen.jsonl"
    explained = cli("explain", "own/0", HEAVY.replace("100", "150"), "--data", path)
    assert "Animals" in explained and "hidden" in explained
    cli("data", "select", "--data", path, "--split=own", "--out", chosen)
    assert json.loads(chosen.read_text()).items() >= {"version": 2, "engine": "postgres"}.items()
    assert Scorer(chosen).score(HEAVY, "chosen/own/0").correct


def test_trls_tools_and_prompt_name_the_dialect():
    tools = SQLToolEnv(engine="postgres")
    assert "a PostgreSQL database" in tools.reset(task_id="ecommerce/1")
    assert "PostgreSQL" in tools.answer.__doc__ and "SQLite" in SQLToolEnv().answer.__doc__
    tools.answer(sql=COMPLETED)
    assert tools.get_reward() == 1.0


def test_a_server_with_two_workers_plays_on_one_cluster(start_server, tmp_path, eventually):
    from sql_env.server.engines.postgres.keeper import Folder, home

    server = start_server("--engine=postgres", "--workers=2", SQL_ENV_CACHE=tmp_path)

    async def play():
        async with SQLEnvClient(server.url, return_tensors=None) as client:
            await client.reset(task_id=1)
            return (await client.step(SQLAction(action_description=COMPLETED))).reward

    async def play_many():
        return await asyncio.gather(*(play() for _ in range(16)))

    assert asyncio.run(play_many()) == [1.0] * 16
    assert Scorer(url=server.url).score(COMPLETED, "ecommerce/1").correct
    with httpx.Client(base_url=server.url, timeout=120) as http:
        listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        assert "PostgreSQL" in http.post("/mcp", json=listing).text
        client = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        greeting = {"method": "initialize", "params": client | {"protocolVersion": "2025-06-18"}}
        opened = http.post("/mcp", json=listing | greeting)
        assert "a PostgreSQL database" in opened.json()["result"]["instructions"]
        asking = listing | {"method": "tools/call", "params": {"name": "question"}}
        session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
        assert "database is PostgreSQL" in http.post("/mcp", json=asking, headers=session).text
        assert http.get("/metadata").json()["engines"].keys() == {"sqlite", "postgres"}
        assert "engine" not in http.post("/reset", json={"engine": "sqlite"}).json()["observation"]
        started = http.post("/reset", json={"task_id": 1}).json()["episode_id"]
        tables = http.get("/web/tables", params={"episode_id": started})
        assert "numeric" in tables.text
    ours = {child.pid for child in psutil.Process(server.process.pid).children(recursive=True)}
    clusters = {file.parents[1] for pid in ours for file in home().glob(f"*/clients/{pid}-*")}
    [cluster] = map(Folder, clusters)
    server.stop()
    eventually(lambda: not cluster.path.exists())


PARTS = """
CREATE TABLE parts (id integer PRIMARY KEY, price numeric(8,2), weight real);
INSERT INTO parts VALUES (1, 6.90, 0.3), (2, 2.68, 1.7), (3, 15.00, 2.9), (4, 9.10, 0.11);
"""


def test_what_passes_through_a_real_is_compared_to_its_precision(tmp_path):
    (dump := tmp_path / "parts.sql").write_text(PARTS)
    scorer = Scorer()

    def is_right(gold, sql, **more):
        return scorer.score(sql, db=dump, gold=gold, engine="postgres", **more).correct

    mean = "SELECT sum(price) / count(*) FROM parts"
    cast = "SELECT CAST(sum(price) AS REAL) / count(*) FROM parts"
    assert is_right(cast, mean) and is_right(mean, cast) and is_right(cast, mean, reward="binary")
    assert is_right("SELECT avg(weight) FROM parts", "SELECT avg(weight::numeric) FROM parts")
    gold, other = (
        f"UPDATE parts SET weight = {n}" for n in ("weight / 3", "weight * 0.33333333::real")
    )
    assert is_right(gold, other, kind="write")
    assert not is_right(cast, mean.replace("count(*)", "count(*) + 0.001"))
    assert not is_right(mean, mean.replace("count(*)", "count(*) + 0.000001"))
