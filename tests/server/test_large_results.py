import random
from collections import Counter

import pytest

from sql_env import Scorer, SQLEnvironment
from sql_env.server import verifier
from sql_env.server.engines.limits import Limits
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.engines.result import Excerpt, Result
from sql_env.server.grading.audit import audit
from sql_env.server.grading.compare.columns import likely_pairs
from sql_env.server.grading.compare.credit import overlap
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.grading.compare.values import result_key
from sql_env.server.grading.prepared import graders
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.tasks.catalogue import load_catalogue


def numbers(count):
    rows = f"SELECT 1 UNION ALL SELECT x + 1 FROM c LIMIT {count}"
    return f"(WITH RECURSIVE c(x) AS ({rows}) SELECT x FROM c)"


@pytest.fixture
def small_excerpts(monkeypatch):
    monkeypatch.setattr(graders, "_REAL_CELLS", 1)
    monkeypatch.setattr(graders, "_VARIANT_CELLS", 1)


def only_task(path):
    return load_catalogue([path]).splits["own"][0]


def test_an_excerpt_has_every_different_row_or_else_as_many_as_were_asked_for():
    dice = random.Random(0)
    for _ in range(300):
        rows = [(dice.randrange(8),) for _ in range(dice.randrange(20))]
        kept, left_out = Excerpt(rows=2, cells=5).take(rows, width=1)
        assert (kept[:5], len(kept) + left_out) == (rows[:5], len(rows))
        assert len(set(kept)) == min(len(set(rows)), 5)


def test_a_huge_answer_is_counted_and_keyed_whole_but_not_carried(make_tasks, small):
    path = make_tasks(small, "SELECT n FROM t")
    sql = f"SELECT {'1, ' * 19}x FROM {numbers(6000)}"
    answer = verifier.run(PreparedTasks(), only_task(path), sql)
    assert (len(answer.rows), answer.row_count) == (2500, 6000)

    whole = DEFAULT_ENGINE.open(path.with_name("db.sqlite")).run(sql)
    assert kind_of(PreparedTasks(), only_task(path)).result_key(sql, answer) == result_key(whole)


@pytest.mark.usefixtures("small_excerpts")
def test_an_excerpt_gives_the_count_the_reason_and_the_key_of_the_whole(grader, make_tasks, small):
    gold, repeated = "SELECT name FROM t", f"SELECT name FROM t CROSS JOIN {numbers(200)}"
    shown = grader(gold)(repeated)
    assert (shown.result_row_count, shown.miss) == (600, "duplicates")
    assert "(10 of 600 rows)" in shown.messages[-1]["content"]
    assert grader(gold)(f"{repeated} UNION ALL SELECT 'z'").miss == "row_count"

    scorer = Scorer(data=[make_tasks(small, gold)])
    answers = repeated, f"{repeated} ORDER BY 1 DESC", f"{repeated} LIMIT 599"
    first, same, other = (scorer.score(sql, task_id="own/0").result_key for sql in answers)
    assert first == same != other


@pytest.mark.usefixtures("small_excerpts")
@pytest.mark.parametrize("extra", ["", ", x"])
def test_birds_rule_still_ignores_any_number_of_repeats(grader, extra):
    grade = grader("SELECT name FROM t", verifier="bird", allow_extra_columns=bool(extra))
    sql = f"SELECT name{extra} FROM t CROSS JOIN {numbers(200)}"
    assert grade(sql).correct
    assert not grade(f"{sql} UNION ALL SELECT 'z'{extra and ', 0'}").correct


@pytest.mark.parametrize("cell", [lambda r, c: r * 2000 + c, lambda r, c: c >> r & 1, min])
def test_a_very_wide_result_is_compared_in_few_pairs_and_scored_as_it_should_be(cell):
    width, names = 2000, tuple(f"c{n}" for n in range(2000))
    rows = [tuple(cell(r, c) for c in range(width)) for r in range(4)]
    bags = [Counter(column) for column in zip(*rows, strict=True)]
    assert len(set(likely_pairs(names, bags, names, bags))) < 10 * width

    one_row_short = overlap(Expected(Result(names, rows)), Result(names, rows[:3]))
    assert (one_row_short.columns, one_row_short.cells) == (1.0, pytest.approx(6 / 7))


@pytest.mark.parametrize(
    ("gold", "limits", "advice"),
    [
        (f"SELECT x FROM {numbers(250)}", Limits(max_result_rows=100), "MAX_RESULT_ROWS=250"),
        ("SELECT zeroblob(100) FROM t", Limits(max_result_bytes=200), "MAX_RESULT_BYTES=324"),
        (
            f"SELECT {'x, ' * 50}x FROM {numbers(-1)}",
            Limits(max_result_rows=9),
            "raise SQL_ENV_MAX_RESULT",
        ),
        (f"SELECT max(x) FROM {numbers(-1)}", Limits(vm_steps=1), "SQL_ENV_VM_STEPS"),
        (f"SELECT max(x) FROM {numbers(-1)}", Limits(cpu_seconds=0.01), "SQL_ENV_CPU_SECONDS"),
        ("SELECT zeroblob(2000000)", Limits(), "SQL_ENV_MAX_VALUE_BYTES"),
        (
            f"SELECT hex(zeroblob(400000)), x FROM {numbers(-1)} ORDER BY 2 DESC",
            Limits(query_memory_bytes=8_000_000),
            "SQL_ENV_QUERY_MEMORY_BYTES",
        ),
        ("SELECT n FROM t" + " " * 99 + "WHERE 1", Limits(max_sql_chars=99), "MAX_SQL_CHARS"),
    ],
    ids=["rows", "bytes", "endless", "steps", "seconds", "value", "memory", "length"],
)
@pytest.mark.full
def test_a_gold_past_a_limit_is_audited_with_the_setting_to_raise(
    make_tasks, small, gold, limits, advice
):
    [finding] = audit(PreparedTasks(limits), only_task(make_tasks(small, gold)))
    assert finding.fault == "broken"
    assert advice in finding.message


@pytest.mark.full
def test_a_gold_of_a_quarter_of_a_million_rows_plays_as_its_audit_says(make_tasks, monkeypatch):
    script = f"CREATE TABLE t AS SELECT x AS id, x % 7 AS n FROM {numbers(250_000)}"
    path = make_tasks(script, "SELECT id, n FROM t")
    [finding] = audit(PreparedTasks(), only_task(path))
    monkeypatch.setenv(*finding.message.rstrip(".").split()[-1].split("="))

    env = SQLEnvironment(data=path, return_tensors=None)
    env.reset(task_id="own/0")
    last = env.step("ANSWER SELECT n, id FROM t ORDER BY n")
    assert (last.correct, last.result_row_count) == (True, 250_000)


def test_an_agent_is_told_of_no_setting(grader):
    error = grader("SELECT n FROM t")("SELECT zeroblob(2000000)").error
    assert (error.kind, "SQL_ENV" in error.message) == ("limit", False)
