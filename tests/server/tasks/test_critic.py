import json

import pytest
from typer.testing import CliRunner

from sql_env import SQLEnvironment
from sql_env.cli.main import app
from sql_env.errors import DataError, NotFoundError
from sql_env.server.tasks import table
from sql_env.server.tasks.catalogue import load_catalogue

GOLD, FAULTY, DELETE = "SELECT n FROM t", "SELECT m FROM t", "DELETE FROM t WHERE n = 1"
ISSUE = {
    "instance_id": "TRAIN_0",
    "db_id": "pets",
    "dialect": "SQLite",
    "version": "3.45",
    "category": "Query",
    "query": "Why does this fail?",
    "issue_sql": [FAULTY],
    "sol_sql": [f"{GOLD};"],
    "preprocess_sql": [],
    "clean_up_sql": [],
    "test_cases": ["def test_case(pred_sqls, sol_sqls, db_name, conn): ..."],
}
LIVE = {
    "instance_id": "pets_1",
    "selected_database": "pets",
    "query": "Which are big?",
    "sol_sql": [],
    "external_knowledge": [],
    "test_cases": [],
    "conditions": {"decimal": 2, "distinct": False, "order": True},
    "difficulty_tier": "Challenging",
}
KNOWLEDGE = [
    {"id": 0, "knowledge": "Size", "definition": "n", "children_knowledge": -1},
    {"id": 1, "knowledge": "Unused", "definition": "m", "children_knowledge": -1},
    {"id": 2, "knowledge": "Big", "description": "Of pets.", "definition": "Size > 1"}
    | {"children_knowledge": [0, 2]},
]


def write(path, *records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture
def gym(tmp_path, write_database):
    write_database(tmp_path / "database/pets/pets_template.sqlite")
    return tmp_path / "train.jsonl"


@pytest.fixture
def live(tmp_path, write_database):
    write_database(tmp_path / "pets/pets_template.sqlite")
    write(tmp_path / "pets/pets_kb.jsonl", *KNOWLEDGE)
    rounds_nothing = {"instance_id": "pets_2", "conditions": {"decimal": -1, "order": False}}
    tasks = LIVE, LIVE | rounds_nothing, LIVE | {"instance_id": "pets_M_1"}
    return write(tmp_path / "livesqlbench_data_sqlite.jsonl", *tasks)


def send_golds(folder, first=GOLD, name="livesqlbench_sqlite_gt_kg_testcases_0528.jsonl"):
    return write(
        folder / name,
        {"instance_id": "pets_M_1", "sol_sql": [DELETE], "external_knowledge": []},
        {"instance_id": "pets_2", "sol_sql": GOLD},
        {"instance_id": "pets_1", "sol_sql": [first], "external_knowledge": [2]},
    )


def test_an_issue_is_a_repair_or_a_write(gym):
    change = {"instance_id": "TRAIN_1", "sol_sql": ["BEGIN;", DELETE, f"{DELETE}; COMMIT"]}
    repair, writes = load_catalogue([write(gym, ISSUE, ISSUE | change).parent]).select()
    assert (repair.id, repair.kind, repair.database.name) == (
        "six-gym-train/TRAIN_0",
        "repair",
        "pets",
    )
    assert (repair.question, repair.gold, repair.faulty_query) == (ISSUE["query"], GOLD, FAULTY)
    assert (writes.kind, writes.gold, writes.faulty_query) == (
        "write",
        f"{DELETE};\n{DELETE}",
        FAULTY,
    )


def test_the_golds_and_the_knowledge_are_joined_to_their_tasks(live):
    send_golds(live.parent)
    first, second, change = load_catalogue([live.parent]).select("livesqlbench")
    assert (first.kind, first.gold, first.difficulty) == ("question", GOLD, "hard")
    assert first.evidence == "Big: Of pets. Size > 1\nSize: n"
    assert [(task.ordered, task.decimals) for task in (first, second, change)] == [
        (True, 2),
        (False, 2),
        (None, None),
    ]
    assert (change.kind, change.gold, change.faulty_query) == ("write", DELETE, None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sol_sql": []}, "it has no gold"),
        ({"dialect": "Oracle"}, "it is written for 'Oracle'"),
        ({"efficiency": True}, "it is about speed"),
        ({"test_cases": ["assert performance_compare_by_qep(a, b)"]}, "it is about speed"),
        ({"preprocess_sql": ["CREATE TABLE u (n)"]}, "it needs its preprocess_sql"),
        ({"sol_sql": ["CREATE TRIGGER a DELETE ON t BEGIN SELECT 1; END"]}, "its gold changes the"),
        ({"sol_sql": ["PRAGMA optimize"]}, "its gold has a statement that neither"),
        ({"sol_sql": [DELETE, GOLD]}, "its gold both writes and queries"),
        ({"sol_sql": [f"{GOLD}; {GOLD}"]}, "its gold is several queries"),
        ({"issue_sql": [GOLD]}, "its faulty query is the same"),
        ({"external_knowledge": [7]}, "it needs knowledge"),
    ],
)
def test_a_task_that_cannot_be_graded_keeps_its_place_and_says_why(gym, caplog, change, cause):
    other = ISSUE | {"instance_id": "other", "dialect": "MySQL"}
    write(gym, other, ISSUE | change, ISSUE | {"instance_id": "sound"})
    catalogue = load_catalogue([gym])
    assert [task.index for task in catalogue.select()] == [2]
    assert f"Skipped 1 of 3 tasks, each because {cause}" in caplog.text
    with pytest.raises(NotFoundError, match=f"TRAIN_0 was skipped because {cause}"):
        catalogue.get("six-gym-train/TRAIN_0")


@pytest.mark.parametrize(
    ("change", "cause"), [({"db_id": None}, "'db_id' or"), ({"sol_sql": [1]}, "'sol_sql' must be")]
)
def test_a_damaged_task_is_refused_in_its_own_words(gym, change, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        load_catalogue([write(gym, ISSUE | change)])


@pytest.mark.full
@pytest.mark.parametrize("gold", [GOLD, DELETE])
def test_an_issues_gold_is_right_and_its_faulty_query_earns_nothing(gym, gold):
    env = SQLEnvironment(data=[write(gym, ISSUE | {"sol_sql": [gold]})])
    for answer, reward in [(gold, 1.0), (FAULTY, 0.0)]:
        env.reset(task_id="six-gym-train/TRAIN_0", mode="exam")
        assert env.step(f"ANSWER {answer}").reward == reward


def test_the_test_cases_are_never_run(gym):
    mark = gym.parent / "ran"
    code = f"open({str(mark)!r}, 'w')"
    write(
        gym, ISSUE | {"test_cases": [code]}, ISSUE | {"instance_id": 1, "test_cases": f"[{code}]"}
    )
    assert len(load_catalogue([gym]).select()) == 2
    assert not mark.exists()


def test_misplaced_golds_are_explained(live):
    with pytest.raises(DataError, match=r"3 because it has no gold. Put the file of golds"):
        load_catalogue([live])
    with pytest.raises(DataError, match="holds only golds"):
        load_catalogue([send_golds(live.parent)])
    send_golds(live.parent, "SELECT 2", name="older.jsonl")
    with pytest.raises(DataError, match=r"older.jsonl, line 3: pets_1 has another gold in"):
        load_catalogue([live])


def test_new_golds_outdate_a_catalogue_and_an_index(live, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("SQL_ENV_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(table, "LARGE_FILE_BYTES", 0)
    send_golds(live.parent)
    before = load_catalogue([live])
    send_golds(live.parent, "SELECT 2")
    assert before.is_stale()
    assert load_catalogue([live]).get("livesqlbench/pets_1").gold == "SELECT 2"


@pytest.mark.full
def test_a_copy_in_parquet_loads(gym):
    import pyarrow.parquet

    path = gym.with_name("issues.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ISSUE]), path)
    assert load_catalogue([gym.parent]).get("issues/TRAIN_0").faulty_query == FAULTY


def test_the_earlier_name_of_the_faulty_query_is_read(gym):
    record = {name.replace("issue_", "error_"): value for name, value in ISSUE.items()}
    [task] = load_catalogue([write(gym, record)]).select()
    assert (task.kind, task.faulty_query, task.decimals) == ("repair", FAULTY, None)


@pytest.mark.parametrize(
    ("name", "dialect"), [("open.jsonl", "PostgreSQL"), ("livesqlbench_data.jsonl", None)]
)
@pytest.mark.parametrize("dump", ["database/pets/pets_template.sql", "pets_template.sql", None])
def test_a_task_for_postgresql_is_played_there(gym, name, dialect, dump):
    if dump:
        (gym.parent / "database/pets/pets_template.sqlite").unlink()
        (gym.parent / dump).write_text('CREATE TABLE t ("N" int)')
    record = ISSUE | {"dialect": dialect, "sol_sql": """SELECT "N", '"N"' FROM t"""}
    [task] = load_catalogue([write(gym.with_name(name), record)]).select(name.partition(".")[0])
    assert (task.database.name, task.database.engine.dialect) == ("pets", "postgres")
    # Converting a SQLite file puts its names in lower case.
    assert task.gold == f"""SELECT "{"N" if dump else "n"}", '"N"' FROM t"""


def test_selected_tasks_keep_their_databases_name_and_column_meanings(live, tmp_path):
    meaning = {"column_meaning": "Its  size.", "fields_meaning": {"kg": "Weight", "a": {"b": "C"}}}
    meanings = json.dumps({"pets|T|N": meaning, "pets|t|gone": "Nothing"})
    (tmp_path / "pets/pets_column_meaning_base.json").write_text(meanings, "utf-16")
    send_golds(tmp_path)
    out = tmp_path / "chosen/some.jsonl"
    arguments = ["--data", live, "--split", "livesqlbench", "--quick", "--out", out]
    assert not CliRunner().invoke(app, ["data", "select", *map(str, arguments)]).exit_code
    for data, split in ((live, "livesqlbench"), (out, "some")):
        env = SQLEnvironment(data=data, return_tensors=None)
        env.reset(split=split, index=0, db_id="pets")
        assert "Its size. kg: Weight a: b: C" in env.step("DESCRIBE t").messages[-1]["content"]
