import json
import sys

import pytest

from sql_env import Scorer, SQLEnvironment
from sql_env.errors import DataError, NotFoundError
from sql_env.integrations.rewards import SQLReward
from sql_env.server.tasks.catalogue import load_catalogue

GOLD = "SELECT n FROM t"
OURS = {"db": "school", "question": "N?", "query": GOLD}


def skyrl(content, db_id="school", data="synsql", reward="reward_spec"):
    prompt = [{"role": "system", "content": "{question}: no"}, {"role": "user", "content": content}]
    return {"prompt": prompt, "db_id": db_id, "data": data, reward: {"ground_truth": GOLD}}


@pytest.fixture
def write(tmp_path):
    def write(*records, name="tasks.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        return tmp_path / name

    return write


@pytest.fixture
def write_parquet(tmp_path):
    import pyarrow.parquet

    def write(*records, name="tasks.parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(records)), tmp_path / name)
        return tmp_path / name

    return write


def tasks_at(path):
    return list(load_catalogue([path]).select())


SCHEMA = "{db_details}:CREATE TABLE t (n);"
RECORDS = {
    "SynSQL": {"db_id": "school", "question": "N?", "external_knowledge": "E; F", "sql": GOLD},
    "defog": {"db_name": "school", "question": "N?", "instructions": "E; F", "query": GOLD},
    "NeMo Gym": {
        "responses_create_params": {"input": [{"content": "x" * 100_000}]},
        **{"db_id": "school", "question": "N?", "evidence": "E; F", "gt_sql": GOLD},
    },
    "SkyRL": skyrl(SCHEMA + ";\n {external_knowledge}: E; F;\n {question}: N?"),
    "verl": skyrl(SCHEMA + " {external_knowledge}: E; F ; {question}: N?", reward="reward_model"),
    "ours first": OURS | {"evidence": "E; F", "instructions": "G", "db_name": "x", "gt_sql": [1]},
}


@pytest.mark.parametrize("source", RECORDS)
def test_each_sets_record_gives_the_same_task(write, source):
    (task,) = tasks_at(write(RECORDS[source]).parent)
    assert (task.database.name, task.question, task.evidence, task.gold) == (
        ("school", "N?", "E; F", GOLD)
    )


@pytest.mark.parametrize(
    "content",
    ["N?", SCHEMA + "; {question}: N?", SCHEMA + ";\n {external_knowledge}: ;\n {question}: N?"],
)
def test_a_prompt_may_have_no_evidence(write, content):
    (task,) = tasks_at(write(skyrl(content)))
    assert (task.question, task.evidence) == ("N?", None)


def test_synsql_loads_as_it_unpacks(tmp_path, write, write_database):
    write_database(tmp_path / "databases/polls/polls.sqlite")
    write([{"db_id": "polls", "column_names": [[0, "question"]]}], name="tables.json")
    labels = ["Simple", "Moderate", "Complex", "Highly Complex", "another set's word"]
    task = RECORDS["SynSQL"] | {"db_id": "polls"}
    write([task | {"sql_complexity": label} for label in labels], name="data.json")
    difficulties = [task.difficulty for task in tasks_at(tmp_path)]
    assert difficulties == ["easy", "medium", "hard", "expert", "easy"]


def test_skyrl_finds_each_database_in_its_own_set(tmp_path, write, write_database):
    folders = {
        "synsql": "SynSQL-2.5M/databases",
        "spider": "data/spider/database",
        "bird": "bird/train/train_databases",
    }
    places = [write_database(tmp_path / folder / "a/a.sqlite") for folder in folders.values()]
    tasks = tasks_at(write(*(skyrl("N?", "a", data) for data in folders)))
    assert [task.database.location for task in tasks] == places


def test_nemo_gyms_spider_2_gives_queries_and_results_but_none_for_a_warehouse(write):
    task = {"db_id": "school", "question": "N?", "gold_result": [[[1]]], "ignore_order": True}
    with_query = task | {"gold_sql": GOLD}
    catalogue = load_catalogue([write(task, with_query, with_query | {"engine": "bigquery"})])
    assert [(t.gold, t.ordered) for t in catalogue.select()] == [
        ("VALUES (1)", False),
        (GOLD, False),
    ]
    with pytest.raises(NotFoundError, match="written for 'bigquery'"):
        catalogue.get("tasks/2")


def test_either_of_defogs_golds_is_right(tmp_path):
    path = tmp_path / "defog.csv"
    golds = "SELECT product_name FROM products;SELECT product_id FROM products;"
    path.write_text(f"db_name,query,question,instructions\necommerce,{golds},Which products?,\n")
    env = SQLEnvironment(data=path, return_tensors=None)
    for column, correct in {"product_name": True, "product_id": True, "category": False}.items():
        env.reset(task_id="defog/0")
        assert env.step(f"ANSWER SELECT {column} FROM products").correct is correct


def test_parquet_without_its_extra_names_it(tmp_path, write, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "train.parquet").write_bytes(b"PAR1")
    for path in (tmp_path / "train.parquet", tmp_path):
        with pytest.raises(DataError, match="parquet extra"):
            tasks_at(path)
    write(OURS)
    assert len(tasks_at(tmp_path)) == 1
    assert "parquet extra" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("source", RECORDS)
def test_parquet_gives_what_json_does(write, write_parquet, source):
    record = RECORDS[source] | {"alternatives": ["SELECT 2"], "decimals": 2.0, "ordered": True}
    assert tasks_at(write_parquet(record).parent) == tasks_at(write(record))


@pytest.mark.full
def test_parquet_may_hold_text_as_bytes_and_a_gap_as_nan(write_parquet):
    (task,) = tasks_at(write_parquet(OURS | {"question": "Café?".encode(), "hint": float("nan")}))
    assert (task.question, task.hint) == ("Café?", None)


@pytest.mark.full
def test_a_folders_other_parquet_files_are_passed_over(tmp_path, write, write_parquet):
    write(OURS)
    write_parquet(OURS)
    write_parquet({"question": "Why?", "answer": "Because"}, name="faq.parquet")
    (tmp_path / "pointer.parquet").write_text("version https://git-lfs")
    assert load_catalogue([tmp_path]).default_splits == ("tasks",)


@pytest.mark.full
def test_bad_parquet_is_refused_with_its_row_or_cause(write_parquet):
    path = write_parquet(OURS, OURS | {"query": None})
    with pytest.raises(DataError, match="row 2: 'query' is empty"):
        tasks_at(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="not a whole Parquet file"):
        tasks_at(path)


SPIDER = {"db_id": "pets", "question": "N?", "query": GOLD}


@pytest.mark.parametrize(
    ("name", "record", "dialect"),
    [
        ("mini_dev_postgresql.json", SPIDER, "postgres"),
        ("mini_dev_pg-00000-of-00001.json", SPIDER, "postgres"),
        ("mini_dev_mysql.json", SPIDER, "'mysql'"),
        ("questions_gen_postgres.csv", SPIDER, "postgres"),
        ("instruct_basic_tsql.csv", SPIDER, "'tsql'"),
        ("instruct_basic_postgres.csv", SPIDER | {"db_type": "sqlite"}, "sqlite"),
        ("tasks.json", SPIDER | {"sql_dialect": "PostgreSQL 14"}, "postgres"),
        ("tasks.json", SPIDER | {"dialect": "SQL Server"}, "'SQL Server'"),
        ("tasks.json", SPIDER | {"dialect": "MySQL", "engine": "sqlite"}, "sqlite"),
        ("tasks.json", SPIDER | {"dialect": "Scots"}, "sqlite"),
        ("tasks.json", SPIDER | {"dialect": "Oracle 19c"}, "'Oracle 19c'"),
        ("tasks.json", SPIDER | {"dbms": "Amazon Redshift"}, "'Amazon Redshift'"),
        ("tasks.json", SPIDER | {"database_type": "Aurora PostgreSQL"}, "postgres"),
        ("tasks.json", SPIDER | {"dialect": "Hanazono upgrade"}, "sqlite"),
        ("mini_dev_postgresql (1).json", SPIDER, "postgres"),
        ("Mini_Dev_MySQL_first50.csv", SPIDER, "'MySQL'"),
        ("mini_dev_mine.json", SPIDER, "sqlite"),
    ],
)
def test_a_task_is_played_in_its_own_dialect_or_not_at_all(
    tmp_path, write, write_database, name, record, dialect
):
    write_database(tmp_path / "dev_databases/pets/pets.sqlite")
    path = write([record], name=name)
    if path.suffix == ".csv":
        path.write_text(f"{','.join(record)}\n{','.join(record.values())}")
    for given in (path, tmp_path):
        try:
            [task] = load_catalogue([given]).select(path.stem)
        except DataError as error:
            assert f"1 because it is written for {dialect}" in str(error)
        else:
            assert task.database.engine.dialect == dialect


@pytest.mark.parametrize("mark", [True, "True", 1])
def test_a_question_with_no_answer_is_skipped(write, caplog, mark):
    impossible = OURS | {"query": "null", "is_impossible": mark}
    assert len(tasks_at(write(OURS | {"is_impossible": False}, impossible))) == 1
    assert "Skipped 1 of 2 tasks, each because it is marked" in caplog.text


def test_ehrsqls_gold_means_what_its_evaluator_makes_of_it(write, make_database, tmp_path):
    make_database(
        "CREATE TABLE signs (id INTEGER PRIMARY KEY, taken TIMESTAMP, rate REAL);"
        "INSERT INTO signs VALUES (1, '2105-03-01 10:00:00', 70), (2, '2104-03-01 10:00:00', 80),"
        "(3, '2105-04-01 10:00:00', 140)"
    ).rename(tmp_path / "eicu.sqlite")
    gold = (
        "select id from signs where strftime('%y',taken) = strftime('%y',current_time) "
        "and rate between heart_rate_lower and heart_rate_upper"
    )
    record = {"db_id": "eicu", "question": "Normal this year?", "query": gold}
    path = write(record := record | {"is_impossible": False})
    [task] = tasks_at(path)
    assert (task.now.year, task.evidence) == (2105, "A normal heart rate is from 60 to 100.")
    right = "SELECT id FROM signs WHERE taken LIKE '2105%' AND rate BETWEEN 60 AND 100"
    assert Scorer(path).score(right, task.id).correct
    assert SQLReward(path)([right], **{name: [cell] for name, cell in record.items()}) == [1.0]


def test_a_field_that_other_tools_grade_by_is_named(write, caplog):
    tasks_at(write(OURS | {"preprocess_sql": [], "order_matters": True, "ordered": True}))
    assert not caplog.text
    tasks_at(write(*[OURS | {"preprocess_sql": ["DROP TABLE t"], "tolerance": 0.1}] * 2))
    assert sorted(message.split("'")[1] for message in caplog.messages) == [
        "preprocess_sql",
        "tolerance",
    ]


@pytest.mark.parametrize(
    ("name", "record", "split"),
    [
        ("Spider-DK.json", SPIDER, "Spider-DK"),
        ("other.json", SPIDER, "other"),
        (
            "dev.json",
            {"db_id": "pets", "SpiderQuestion": "M?", "SpiderSynQuestion": "N?", "query": GOLD},
            "spider-syn-dev",
        ),
    ],
)
def test_a_rewording_of_spider_uses_its_databases(
    tmp_path, write, write_database, name, record, split
):
    database = write_database(tmp_path / "spider/database/pets/pets.sqlite")
    write([SPIDER], name="spider/dev.json")
    (tmp_path / "reworded").mkdir()
    write([record], name=f"reworded/{name}")
    [task] = load_catalogue([tmp_path / "reworded", tmp_path / "spider"]).select(split)
    assert (task.question, task.database.location) == ("N?", database)
    with pytest.raises(DataError, match="has its database"):  # defog has names of Spider's.
        load_catalogue([write(RECORDS["defog"] | {"db_name": "pets"}), tmp_path / "spider"])


@pytest.mark.parametrize("given", ["", "examples", "examples/pets_test.json"])
def test_kaggledbqa_loads_as_it_unpacks(tmp_path, write, write_database, given):
    database = write_database(tmp_path / "databases/pets/pets.sqlite")
    (tmp_path / "examples").mkdir()
    write([SPIDER], name="examples/pets_test.json")
    [task] = load_catalogue([tmp_path / given]).select("pets_test")
    assert task.database.location == database


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "question", ['Call it "total", then stop.', '"All" of them', 'Call it "total"', 'A\n"b, c" d']
)
def test_a_pair_of_quotes_that_is_not_doubled_is_kept(tmp_path, caplog, question, ending):
    rows = f'db_name,query,question,instructions\nschool,{GOLD},"{question}","Say ""x""\nand y"\n'
    (path := tmp_path / "defog.csv").write_text(f"{rows}school,{GOLD},Next?,\n", newline=ending)
    first, second = tasks_at(path)
    assert (first.question, first.evidence, second.question) == (
        question,
        'Say "x"\nand y',
        "Next?",
    )
    assert ["line 2: kept quotes" in message for message in caplog.messages] == [True]
    path.write_text(f'{rows}school,{GOLD},"Never closed,\nschool,{GOLD},"Next?",\n')
    with pytest.raises(
        DataError, match=f"line {rows.count(chr(10)) + 1}: a quoted value is not closed"
    ):
        tasks_at(path)
