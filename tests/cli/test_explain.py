import json

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app

SCRIPT = """
    CREATE TABLE owners (id INT PRIMARY KEY, city TEXT, phone TEXT);
    CREATE TABLE pets (name TEXT, age INT, owner INT REFERENCES owners (id));
    INSERT INTO owners VALUES (1, 'Oslo', '555'), (2, 'Rome', '556');
    INSERT INTO pets VALUES ('Rex', 3, 1), ('Tom', 9, 1), ('Kit', 1, 2), ('Max', 7, 2);
"""
GOLD = "SELECT count(city) FROM pets JOIN owners ON id = owner WHERE age > 5"


@pytest.fixture(scope="module")
def explain(make_tasks):
    tasks = make_tasks(SCRIPT, GOLD)

    def run(*words, task="own/0", stdin=None):
        return CliRunner().invoke(app, ["explain", task, *words, f"--data={tasks}"], input=stdin)

    return run


def test_a_lucky_answer_is_exposed_by_a_few_rows_that_still_hold_together(explain):
    found = json.loads(explain(GOLD.replace(">", ">="), "--json").stdout)
    tables = {
        title: [line.split(" | ") for line in text.splitlines()[:-1]]
        for title, text in found["sections"]
    }
    (columns, *pets), (shown, *owners) = tables["pets"], tables["owners"]
    assert (found["miss"], columns, shown) == ("hidden_data", ["age", "owner"], ["id", "city"])
    assert len(pets) == 2 and "5" in [age for age, _ in pets]
    assert {owner for _, owner in pets} == {id_ for id_, _ in owners}
    assert (tables["The gold returns"][1], tables["The answer returns"][1]) == (["1"], ["2"])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([f"It is this:\n```sql\n{GOLD}\n```"], "Correct, on the real database and"),
        (["SELECT 2"], "Right on this data only (hidden_data)"),
        (["SELECT 2", "--verifier=spider"], "Correct, under the spider rule"),
        ([GOLD.replace("city)", "city), 1")], "Too many columns (extra_columns)"),
        ([GOLD.replace("city)", "city), 1"), "--allow-extra-columns"], "Correct"),
        (["SELECT nope"], "Error: no such column: nope"),
    ],
)
def test_each_kind_of_answer_gets_its_reason(explain, words, said):
    result = explain(*words)
    assert (result.exit_code, said in result.stdout) == (0, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_saved_query_can_be_piped_in(explain, encoding):
    assert "Correct" in explain("-", stdin=f"{GOLD};\r\n".encode(encoding)).stdout


def test_a_mistake_is_named(explain):
    assert "run from own/0" in explain("SELECT 1", task="own/7").stderr
    assert "The answer is empty" in explain(" ").stderr


@pytest.fixture
def explain_kind(every_kind):
    return lambda *words: CliRunner().invoke(app, ["explain", *words, f"--data={every_kind}"])


def test_a_dialogues_turn_is_named_and_comes_after_those_before_it(explain_kind):
    said = explain_kind("vets/talk", "SELECT 2", "--turn=2").stdout
    assert "1. Name the pets" in said and "2. How many" in said and "total cost" not in said
    assert "Gold:   SELECT count(*)" in said and "(hidden_data)" in said
    assert "--turn 1 to 3" in explain_kind("vets/talk", "SELECT 2").stderr
    assert "has no turn 2" in explain_kind("vets/fix", "SELECT 2", "--turn=2").stderr


def test_a_repair_shows_its_faulty_query_which_earns_nothing(explain_kind):
    said = explain_kind("vets/fix", "SELECT name FROM pets WHERE age < 5").stdout
    assert "Faulty: SELECT name" in said and "Score: 0.000" in said


def test_a_wrong_write_is_shown_by_its_changes(explain_kind):
    found = json.loads(explain_kind("vets/drop", "DELETE FROM pets WHERE age > 8", "--json").stdout)
    gold, answer = (text for _, text in found["sections"])
    assert found["miss"] == "row_count" and "rows are changed" in found["explanation"]
    assert "'Max'" in gold and "'Max'" not in answer and "delete visits" in answer
    assert "Correct, on" in explain_kind("vets/drop", "DELETE FROM pets WHERE 5 < age").stdout
    assert "Error:" in explain_kind("vets/drop", "SELECT 1").stdout


def test_a_lucky_write_is_exposed_by_two_rows(explain_kind):
    result = explain_kind("vets/drop", "DELETE FROM pets WHERE age >= 5", "--json")
    sections = dict(json.loads(result.stdout)["sections"])
    columns, *pets, _ = sections.pop("pets").splitlines()
    assert (columns, len(pets)) == ("id | age", 2)
    assert ["age = 5" in text for text in sections.values()] == [False, True]


NUMBERS = """
    CREATE TABLE t (n INTEGER PRIMARY KEY, third REAL, word TEXT);
    WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 300)
    INSERT INTO t SELECT n, n / 3.0, 'w' || (n % 7) FROM c;
"""
ALL = "SELECT n, third FROM t"


@pytest.fixture(scope="module")
def differences(make_tasks):
    golds = ALL, f"{ALL} ORDER BY n", "SELECT 1 FROM t LIMIT 1"
    tasks = make_tasks(NUMBERS, *golds)

    def run(task, *words):
        words = ["explain", f"own/{task}", *words, f"--data={tasks}", "--json"]
        found = json.loads(CliRunner().invoke(app, words).stdout)
        [difference] = found["differences"]
        counts = difference["missing"], difference["extra"], difference["moved"]
        return counts, found["explanation"]

    return run


@pytest.mark.parametrize(
    ("task", "sql", "flag", "counts"),
    [
        (0, "SELECT third, n FROM t WHERE n < 300", "--verifier=spider", (1, 0, 0)),
        (0, "SELECT third, n FROM t WHERE n % 3", "--verifier=bird", (300, 200, 0)),
        (0, "SELECT n, round(third, 2) FROM t WHERE n < 300", "--verifier=robust", (201, 200, 0)),
        (0, "SELECT n, round(third, 2) FROM t WHERE n < 300", "--decimals=2", (1, 0, 0)),
        (0, "SELECT word, third, n FROM t WHERE n < 299", "--allow-extra-columns", (2, 0, 0)),
        (0, f"{ALL} UNION ALL {ALL} WHERE n > 297", "--verifier=spider", (0, 3, 0)),
        (0, f"{ALL} WHERE n > 1 UNION ALL {ALL} WHERE n > 297", "--verifier=bird", (1, 0, 0)),
        (1, f"{ALL} ORDER BY n = 299, n", "--verifier=spider", (0, 0, 2)),
        (2, "SELECT 1 FROM t a, t b WHERE b.n <= 200", "--verifier=spider", (0, 59_999, 0)),
    ],
)
def test_the_rows_that_differ_are_those_that_the_rule_finds_in_the_whole_results(
    differences, task, sql, flag, counts
):
    assert differences(task, sql, flag)[0] == counts


def test_the_rows_that_differ_come_first_and_are_marked(differences):
    said = differences(1, f"{ALL} WHERE n < 300 UNION SELECT 300, 7", "--verifier=bird")[1]
    assert "  - 300 | 100.0\n  + 300 | 7\n\nThe gold returns:" in said
    assert "under the bird rule. Score:" in said


def test_a_large_write_shows_the_changes_that_differ(make_tasks):
    tasks = make_tasks(NUMBERS, "UPDATE t SET word = 'x' WHERE n > 9", kind="write")
    words = ["explain", "own/0", "UPDATE t SET word = 'x' WHERE n BETWEEN 10 AND 299"]
    said = CliRunner().invoke(app, [*words, f"--data={tasks}", "--verifier=spider"]).stdout
    assert "Missing: 1 of the gold's 291 changes." in said
    assert "  - update | 300 | 100.0 | 'x'  (word was 'w6')\n\nThe gold changes:" in said


def test_on_hidden_rows_the_columns_are_those_that_the_verdict_chose(explain):
    said = explain("SELECT 2, 0, 1", "--allow-extra-columns", "--json").stdout
    [difference] = json.loads(said)["differences"]
    assert [row["mark"] for row in difference["rows"]] == ["missing", "extra"]


@pytest.mark.parametrize(
    ("gold", "fields", "said"),
    [
        ("SELECT word, n FROM t", {"condition_cols": [1], "version": 4}, "  - 300\n"),
        ("SELECT 0", {"alternatives": ["SELECT n FROM t"]}, "compared with gold 2"),
        ("", {"gold_result": [[[n + 0.001] for n in range(1, 301)]], "version": 4}, "1 of the"),
    ],
)
def test_the_rows_are_set_against_the_gold_that_counts(make_tasks, gold, fields, said):
    tasks = make_tasks(NUMBERS, gold, **fields)
    words = ["explain", "own/0", "SELECT n FROM t WHERE n < 300", f"--data={tasks}"]
    text = CliRunner().invoke(app, [*words, "--verifier=spider"]).stdout
    assert said in text and "Missing: 1 of the gold's 300 rows.\n" in text
