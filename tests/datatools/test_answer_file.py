import json

import pytest

from sql_env.datatools.answers import read_answers
from sql_env.errors import DataError, UsageError
from sql_env.server.tasks.catalogue import load_catalogue

A, B = "SELECT 1", "SELECT n FROM t"
NAMES = ("ann", "bob", "cy")
BIRD = "\t----- bird -----\t"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def split(make_tasks):
    return load_catalogue([make_tasks("CREATE TABLE t (n INT)", A, B)]).split("own")


@pytest.fixture
def read(split, tmp_path):
    def run(text, field=None, encoding="utf-8"):
        (tmp_path / "answers").write_bytes(text.encode(encoding))
        return ["".join(turns) for turns in read_answers(tmp_path / "answers", split, field)]

    return run


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\tdb\n{B}\tDB \n\n",
        f"{A}\n{B}\tdb",
        f"{A}{BIRD}db\n{B}{BIRD}db\n",
        json.dumps({"1": f"{B}{BIRD}db", "0": f"{A}{BIRD}db"}, indent=4),
        json.dumps({"own/1": B, "own/0": A}),
        json.dumps([A, B], indent=1),
        json.dumps([{"SQL": A}, {"SQL": B}]),
        lines({"db_id": "db", "sql": A}, {"db_id": "db", "sql": B}),
        "// A run\n" + lines({"db": "db ", "sql": A}, {"sql": B}),
        lines({"query": B, "pred_sql": A}, {"query": A, "pred_sql": B}),
        lines({"gold": B, "sql": A, "id": 7}, {"gold": A, "sql": B, "id": 3}),
        lines({"question_id": 1, "sql": B}, {"question_id": 0, "sql": A}),
        lines({"task_id": "own/1", "reply": f"So:\n```sql\n{B}\n```"}, {"task_id": 0, "reply": A}),
    ],
)
def test_every_form_gives_the_same_answers(read, text):
    assert read(text) == [A, B]
    assert read(text.replace("\n", "\r\n"), encoding="utf-16") == [A, B]


def test_a_tab_inside_a_query_names_no_database(read):
    assert read("SELECT\t1\nSELECT n FROM\tt") == ["SELECT\t1", "SELECT n FROM\tt"]


def test_an_answer_that_is_no_text_is_blank(read):
    assert read('{"0": 0, "1": null}') == read(lines({"sql": None}, {})) == ["", ""]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A}\tdb\n{B}\tshop\n", "line 2: this answer names the database 'shop', but own/1"),
        (json.dumps({"0": f"{A}{BIRD}shop", "1": B}), "answer 0: .*'shop'"),
        (lines({"db": "db", "sql": A}, {"db": "shop", "sql": B}), "line 2: .*'shop'"),
        (json.dumps({"1": A, "2": B}), "no task '2'. Its positions are 0 to 1"),
        (json.dumps({"0": A}), "none for own/1"),
        ('{"0": "a", "0": "b"}', "for the same task"),
        (lines({"task_id": "own/1", "sql": B}, {"sql": A}), "line 2: this record has no task_id"),
        (lines({"sql": A}), "has 1 lines, but own has 2 tasks"),
        (lines({"sql": [A]}, {"sql": [B]}), "line 1: an answer is text"),
        (lines({"text": A}, {"text": B}), "--field: text"),
        (lines({"sql": A}) + '{"sql": ', "line 2: not valid JSON"),
    ],
)
def test_a_file_that_does_not_fit_the_split_says_where(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_a_run_is_sent_to_the_report(read):
    run = lines({"format": "sql-env-run", "version": 1}, {"task_id": "own/0", "answer": A})
    with pytest.raises(UsageError, match=r"is a run.*sql-env report"):
        read(run)


def test_the_gold_is_not_taken_for_the_answer(read):
    text = lines({"SQL": A, "mine": B}, {"SQL": B, "mine": A})
    with pytest.raises(DataError, match="--field: SQL, mine"):
        read(text)
    assert read(text, "mine") == [B, A]
    with pytest.raises(UsageError, match="no field 'ours'"):
        read(text, "ours")


@pytest.fixture
def read_named(tmp_path):
    """Read answers to the tasks named/ann, named/bob and named/cy."""
    tasks = [{"id": n, "db": "school", "question": f"Who is {n}?", "query": A} for n in NAMES]
    (tmp_path / "named.jsonl").write_text(lines(*tasks))
    split = load_catalogue([tmp_path / "named.jsonl"]).split("named")

    def run(**columns):
        rows = zip(*columns.values(), strict=True)
        records = (
            dict(zip(columns, row, strict=True), sql=f"SELECT {n}") for n, row in enumerate(rows)
        )
        (tmp_path / "answers").write_text(lines(*records))
        return [int(sql.split()[1]) for (sql,) in read_answers(tmp_path / "answers", split)]

    return run


@pytest.mark.parametrize("column", [{"id": ["cy", "ann", "bob"]}, {"idx": [3, 1, 2]}])
def test_records_out_of_order_are_placed_by_their_own_ids_or_by_counting_from_1(read_named, column):
    assert read_named(**column) == [1, 2, 0]


@pytest.mark.parametrize(
    "questions", [["Who is ann?", "Who is cy?", "Who is bob?"], ["Who is ann?", "Wer?", "Qui?"]]
)
def test_answers_to_other_questions_are_refused(read_named, questions):
    with pytest.raises(DataError, match="line 2: its question is not that of named/bob"):
        read_named(question=questions)


def test_a_reworded_question_is_graded_where_its_place_is_sure(read_named, caplog):
    assert read_named(question=["who is Ann", "Who is bob? Bob is a name", "Cy?"]) == [0, 1, 2]
    ids = [f"named/{name}" for name in reversed(NAMES)]
    assert read_named(question=["Wer?", "Qui?", "Chi?"], task_id=ids) == [2, 1, 0]
    assert ["line 3: its question is not" in warning for warning in caplog.messages] == [True] * 2


def test_a_response_object_is_an_answer_and_a_gold_beside_it_is_not(read):
    def response(sql):
        content = [{"type": "output_text", "text": f"Here:\n```sql\n{sql}\n```"}]
        return {"id": "r", "output": [{"type": "message", "role": "assistant", "content": content}]}

    assert read(lines({"response": response(A)}, {"response": {"output": []}})) == [A, ""]
    with pytest.raises(DataError, match="--field: response, sql"):
        read(lines({"response": response(B), "sql": A}, {"response": response(A), "sql": B}))
