import json

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app

SCRIPT = "CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (1), (3)"
GOLDS = [
    "SELECT count(*) FROM t",
    "SELECT DISTINCT n FROM t",
    "SELECT max(n) FROM t",
    "SELECT nope",
]
ANSWERS = "SELECT 3\nSELECT n FROM t\nSELECT n FROM t ORDER BY n DESC LIMIT 1\tdb\n\n"


@pytest.fixture(scope="module")
def tasks(make_tasks):
    return make_tasks(SCRIPT, *GOLDS)


@pytest.fixture
def grade(tasks, tmp_path):
    def run(content, *flags):
        (tmp_path / "answers.sql").write_bytes(content)
        arguments = ["grade", str(tmp_path / "answers.sql"), "--split=own", f"--data={tasks}"]
        return CliRunner().invoke(app, [*arguments, *flags])

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_each_rule_is_counted_however_the_file_was_saved(grade, encoding, newline):
    report = json.loads(grade(ANSWERS.replace("\n", newline).encode(encoding), "--json").stdout)
    counts = {rule: groups["all"]["correct"] for rule, groups in report["rules"].items()}
    assert counts == {"robust": 1, "spider": 2, "bird": 3}
    assert (report["graded"], report["skipped"], report["lucky"]) == (3, 1, [0])


def test_the_table_points_to_a_lucky_answer_and_explain_shows_its_counterexample(grade):
    assert "--explain 0" in grade(ANSWERS.encode()).stdout
    explained = grade(ANSWERS.encode(), "--explain=0").stdout
    assert "Right on the real database, but not on this one" in explained
    assert "\nt:\n  n\n" in explained and "The gold returns" in explained
    assert "Wrong on the real database" in grade(ANSWERS.encode(), "--explain=1").stdout


def test_a_wrong_number_of_lines_is_an_error(grade):
    result = grade(b"SELECT 1\n")
    assert result.exit_code == 1
    assert "has 1 lines, but own has 4 tasks" in result.stderr


def test_data_check_lists_faults_and_fails_only_when_strict(tasks):
    check = ["data", "check", "--split=own", f"--data={tasks}"]
    result = CliRunner().invoke(app, check)
    assert result.exit_code == 0
    assert "own/3  broken: it does not run: no such column: nope" in result.stdout
    strict = CliRunner().invoke(app, [*check, "--strict", "--json"])
    assert strict.exit_code == 1
    assert json.loads(strict.stdout)["counts"] == {"broken": 1, "duplicate": 3}


def test_the_summary_counts_what_did_not_run_with_the_commonest_error(grade):
    content = "SELECT\xa0 1\nSELECT nope\nSELECT\xa0 2\n\n".encode()
    summary = grade(content).stdout
    assert "Did not run: 3. The commonest error (2) is " in summary and r"SELECT\xa0" in summary
    assert json.loads(grade(content, "--json").stdout)["did_not_run"] == [0, 1, 2]


def test_a_random_gold_is_not_graded(make_tasks, tmp_path):
    tasks = make_tasks(SCRIPT, "SELECT n FROM t WHERE n > random()")
    (tmp_path / "answers.sql").write_text("SELECT 1 WHERE 0")
    command = ["grade", str(tmp_path / "answers.sql"), "--split=own", f"--data={tasks}"]
    assert "is random or is always empty: 1." in CliRunner().invoke(app, command).stdout
    report = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert (report["graded"], report["skipped"], report["ungradable"]) == (0, 1, [0])


@pytest.mark.parametrize(
    ("answers", "split", "expected"),
    [
        ("predict_dev.json", "two", (2, 2)),
        ("pred_records.jsonl", "two", (2, 2)),
        ("yes_no.sql", "yes_no", (2, 0)),
        ("group_concat.sql", "group_concat", (1, 1)),
    ],
)
def test_the_shared_files_get_their_right_scores(cases, answers, split, expected):
    folder = cases / "files"
    command = ["grade", str(folder / answers), f"--data={folder / split}.jsonl", f"--split={split}"]
    robust = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["rules"]["robust"]
    assert (robust["all"]["tasks"], robust["all"]["correct"]) == expected


def test_a_database_with_a_collation_of_its_own_has_variants(cases, tmp_path):
    tasks, answers = cases / "files/collation.jsonl", tmp_path / "answers.sql"
    answers.write_text("SELECT price FROM r WHERE kind = 'pie'\nSELECT 5.5\n")
    command = ["grade", str(answers), f"--data={tasks}", "--split=collation", "--json"]
    report = json.loads(CliRunner().invoke(app, command).stdout)
    assert (report["rules"]["robust"]["all"]["correct"], report["lucky"]) == (1, [1])


@pytest.mark.full
def test_every_kind_is_graded_with_question_and_interaction_match(every_kind, tmp_path):
    names, total = "SELECT name FROM pets WHERE 5 < age", "SELECT sum(cost) FROM visits"
    lines = [names, "SELECT 2", total, "", names, names.replace("name", "count(*)"), "", names, ""]
    (tmp_path / "a.txt").write_text("\n".join([*lines, "DELETE FROM pets WHERE id IN (2, 4)"]))

    def run(*flags):
        words = ["grade", str(tmp_path / "a.txt"), "--split=vets", f"--data={every_kind}", *flags]
        return CliRunner().invoke(app, words).stdout

    report = json.loads(run("--json"))
    assert [rule["all"]["correct"] for rule in report["rules"].values()] == [2, 4, 4]
    turns = {n: (c["correct"], c["turns"]) for n, c in report["question_match"]["robust"].items()}
    assert turns == {"1": (2, 2), "2": (1, 2), "3": (1, 1), "all": (4, 5)}
    assert report["lucky"] == [0, 3]
    assert "4 (80.0%)" in run() and "Interaction match" in run()
    assert run("--explain=0").count("Correct, on") == 2
    assert "The answer changes" in run("--explain=3")
