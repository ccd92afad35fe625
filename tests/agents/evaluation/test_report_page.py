"""The report in real Chromium, which must be on PATH."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from sql_env.agents.policies import HeuristicPolicy
from sql_env.agents.runs.records import EpisodeRecord, RunConfig, TurnRecord
from sql_env.agents.runs.run_file import open_run
from sql_env.cli.main import app
from sql_env.options import EpisodeOptions
from sql_env.vocabulary import RULES

pytestmark = pytest.mark.full

MARKUP = "</script><!--<img src=x onerror=document.title=1>{{ 7 * 7 }}"
RIGHT = "SELECT count(*) FROM pets WHERE 5 < age"
PHONE = {"width": 390, "height": 700}
GO_TO = """address => new Promise(done => {
    addEventListener("hashchange", done, {once: true});
    location.hash = address;
}).then(() => null)"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def evaluate(evaluate):
    """Playwright keeps an event loop running in this thread, and `eval` needs its own."""

    def run(*flags):
        with ThreadPoolExecutor() as pool:
            return pool.submit(evaluate, *flags).result()

    run.out = evaluate.out
    return run


@pytest.fixture
def report(browser, tmp_path):
    """report(*words) opens the page of `sql-env report`. It may load nothing, and log nothing."""
    file, page, requests, complaints = tmp_path / "report.html", browser.new_page(), set(), []
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))

    def show(*words):
        result = CliRunner().invoke(app, ["report", *map(str, words), f"--out={file}"])
        assert result.exit_code == 0, result.output
        page.goto(file.as_uri())
        return page

    yield show
    assert (requests, complaints, page.locator("img").count()) == ({file.as_uri()}, [], 0)
    page.close()


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """250 tasks of 28 to 30 steps. A tenth fail after a mistake, and those alone are hard."""
    path = tmp_path_factory.mktemp("run") / "long.jsonl"
    options, policy = EpisodeOptions(max_steps=30), HeuristicPolicy().info()
    config = RunConfig(split="s", tasks=250, tasks_digest="", policy=policy, options=options)
    verdict = "n\n1\n(1 row)\nNot correct. Score: 0.30 (columns 0.30, rows 0.00, values 0.00)"
    step = {"reply": "QUERY SELECT 1", "response": verdict, "reward": 0}
    slip = step | {"response": "Error: no such column: x", "error": {"kind": "sql", "message": ""}}
    with open_run(path, config) as writer:
        for n in range(250):
            steps = [step] * (27 + n % 3) + [slip if n % 5 == 0 else step]
            result = {"verdicts": dict.fromkeys(RULES, n % 2 == 0), "difficulty": "easy"}
            result["stop_reason"] = "max_steps" if n % 2 else "answered"
            if n % 10 == 0:
                result = {"failure": {"kind": "rate_limit", "message": ""}, "difficulty": "hard"}
            writer.append(EpisodeRecord(task_id=f"s/{n}", question="Why?", steps=steps, **result))
    return path


def write_run(path, episodes, **options):
    options, policy = EpisodeOptions(**options), HeuristicPolicy().info()
    config = RunConfig(
        split="s", tasks=len(episodes), tasks_digest="", policy=policy, options=options
    )
    with open_run(path, config) as writer:
        for episode in episodes:
            writer.append(episode)
    return path


def turn(question, answer=None, miss=None, passes=()):
    verdicts = {rule: rule in passes for rule in RULES}
    return TurnRecord(question=question, answer=answer, miss=miss, verdicts=verdicts)


def episode(task_id, *turns, **fields):
    """A dialogue, or with one turn a question. A turn with no answer takes two steps."""
    steps = [
        {"reply": reply, "response": "", "reward": 0, "turn": n}
        for n, one in enumerate(turns)
        for reply in ([one.answer] if one.answer else ["DESCRIBE"] * 2 * bool(one.question))
    ]
    kind = "dialogue" if len(turns) > 1 else "question"
    return EpisodeRecord.of_turns(turns, kind, "robust", task_id=task_id, steps=steps, **fields)


def ids(page):
    return page.locator(".row .meta code").all_inner_texts()


def count(page):
    return int(page.inner_text("#matches").split()[0])


def is_in_view(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


def test_a_reason_filters_the_list_and_stands_by_the_question(report, evaluate, model_server, pets):
    lucky = RIGHT.replace("<", "<=")
    model_server.script(f"ANSWER {RIGHT}", f"ANSWER {lucky}", f"ANSWER SELECT '{MARKUP}', 1")
    evaluate("--model", MARKUP)
    page = report(evaluate.out, "--data", pets)
    page.get_by_role("button", name="Right on this data only hidden_data").click()
    assert ids(page) == ["own/1"]
    assert "hidden databases" in page.inner_text(".verdict")
    assert page.inner_text(".answer") == lucky
    assert page.inner_text(".gold") == "SELECT count(*) FROM pets WHERE age > 5"
    assert "\n5\n" in page.inner_text(".findings")
    assert is_in_view(page, ".verdict") and is_in_view(page, ".answer")

    page.click("#tag")
    page.locator(".row").last.click()
    assert MARKUP in page.inner_text(".answer")
    page.select_option("#outcome", "disputed")
    assert ids(page) == ["own/1"]
    page.fill("#search", "age > 5")
    assert page.inner_text("#episode") == "No episode matches."


def test_samples_are_grouped_and_each_figure_has_its_tasks(report, evaluate, model_server):
    model_server.script(f"ANSWER {RIGHT}", "ANSWER SELECT 0", "ANSWER SELECT 0", (429, MARKUP, {}))
    evaluate("--samples", 2)
    page = report(evaluate.out)
    badges = page.locator(".row .badge").all_inner_texts()
    assert badges == ["1 of 2 correct", "0 of 1 correct, 1 failed", "2 failed"]
    assert "accuracy has 2, pass@2 has 1" in page.inner_text("main > .notice")
    assert page.inner_text(".answer") == "SELECT 0"
    page.get_by_label("Sample 0, correct").click()
    page.reload()
    assert page.inner_text(".answer") == RIGHT


def test_counts_agree_with_their_lists_and_errors_can_be_found(report, long_run):
    page = report(long_run)
    for words, expected in {"rate_limit": 25, "max_steps": 125, "No such column": 50}.items():
        page.fill("#search", words)
        assert count(page) == expected
    lines = page.locator("button.count").all()
    assert len(lines) == 5
    for line in lines:
        line.click()
        assert count(page) == int(line.locator(".figure").inner_text())
    assert "With a mistake (25)" in page.inner_text("#outcome")
    assert page.inner_text("[data-tag='mistake:sql'] .figure") == "25"
    assert "none graded" in page.locator(".rate", has_text="hard").inner_text()
    page.select_option("#difficulty", "hard")
    assert count(page) == 25


def test_the_address_holds_the_filter_and_the_episode(report, long_run):
    page = report(long_run)
    page.select_option("#outcome", "wrong")
    page.fill("#search", "why")
    page.click("#more")
    page.locator(".row").nth(110).click()
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave()
        assert (page.input_value("#outcome"), page.input_value("#search")) == ("wrong", "why")
        assert (count(page), page.inner_text("#episode .meta code")) == (125, "s/221")
        assert is_in_view(page, ".row[aria-current]")


def test_a_new_filter_starts_at_the_top_and_the_transcript_is_few_tabs_away(report, long_run):
    page = report(long_run)
    page.locator(".row").nth(80).click()
    page.select_option("#outcome", "wrong")
    assert page.evaluate("document.getElementById('pane').scrollTop") == 0
    page.focus("#search")
    for key in ("Tab", "ArrowDown", "Tab", "Tab"):
        page.keyboard.press(key)
    assert page.inner_text("#episode:focus .meta code") == "s/3"


def test_on_a_phone_a_tap_shows_the_verdict_and_nothing_is_cut_off(report, long_run):
    page = report(long_run)
    page.set_viewport_size(PHONE)
    bar = page.locator(".columns .bar").bounding_box()
    assert bar["height"] > 100 and bar["width"] > 10 and bar["x"] + bar["width"] < PHONE["width"]
    page.locator(".row").nth(3).click()
    assert is_in_view(page, ".verdict")
    line = page.locator("pre", has_text="Not correct").first
    assert line.evaluate("line => line.scrollWidth <= line.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.click(".back")
    assert is_in_view(page, ".row[aria-current]")


def test_two_runs_show_gains_and_losses_side_by_side(report, evaluate, model_server, tmp_path):
    right, wrong = f"ANSWER {RIGHT}", "ANSWER SELECT 0"
    model_server.script(wrong, right, right, right, wrong)
    evaluate("--out", tmp_path / "a.jsonl")
    evaluate("--limit=2", "--hints")
    page = report(tmp_path / "a.jsonl", evaluate.out)
    assert page.locator(".row .meta .badge").all_inner_texts() == ["gained", "lost", "not compared"]
    assert "hints (false in A, true in B)" in page.inner_text("main > .notice")
    page.get_by_label("List the 1 lost").click()
    assert ids(page) == ["own/1"]
    assert page.locator(".answer").all_inner_texts() == [RIGHT, "SELECT 0"]
    left, right = (answer.bounding_box() for answer in page.locator(".answer").all())
    assert left["x"] + left["width"] < right["x"]
    page.click("[data-tag='why:values'][data-side=A]")
    assert ids(page) == ["own/0"]


def test_a_page_shows_each_turn_a_faulty_query_and_a_writes_changes(
    evaluate, model_server, report, every_kind
):
    names = "ANSWER SELECT name FROM pets WHERE 5 < age"
    by_id = "ANSWER DELETE FROM pets WHERE id IN (2, 4)"
    flags = "--data", every_kind, "--split=vets", "--task=talk,fix,drop"
    model_server.script(names, "ANSWER SELECT 2", f"ANSWER SELECT '{MARKUP}'", names, by_id)
    evaluate(*flags)
    page = report(evaluate.out, "--data", every_kind)
    shown = page.locator("#episode")
    assert "The gold changes" in shown.inner_text() and "copies an id" in shown.inner_text()
    page.locator(".row", has_text="vets/fix").click()
    assert shown.locator(".faulty").inner_text().endswith("age < 5")
    page.fill("#search", "total cost")
    assert "Turn 3: What is the total cost" in page.locator(".row").inner_text()
    assert "1 of 3 turns correct" in shown.inner_text()
    second = shown.locator(".turn").nth(1).inner_text()
    assert all(part in second for part in ("How many of", "SELECT 2", "hidden_data", "count(*)"))

    first = evaluate.out.rename(evaluate.out.with_name("first.jsonl"))
    model_server.script(names, (400, "no", {}), names)
    evaluate(*flags)
    page = report(first, evaluate.out)
    page.locator(".row", has_text="vets/talk").click()
    assert "Failed: rejected" in shown.inner_text() and shown.locator(".turn").count() == 3


def test_the_rows_that_differ_come_first_in_view_and_stay_text(report, make_tasks, tmp_path):
    script = f"""
        CREATE TABLE t (n INT, note TEXT, "{MARKUP}" TEXT);
        WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 230)
        INSERT INTO t SELECT n, 'a note that is too long for a phone', 'x' FROM c;
    """
    answer = f"SELECT n, note, iif(n = 229, '{MARKUP}', 'x') FROM t WHERE n < 230"
    played = episode("own/0", turn("What is it?", answer, "row_count"))
    run = write_run(tmp_path / "run.jsonl", [played], verifier="spider")
    page = report(run, "--data", make_tasks(script, "SELECT * FROM t"))
    page.set_viewport_size({"width": 1366, "height": 650})
    page.click("button.count")
    assert page.locator(".marked tbody td:nth-child(2)").all_inner_texts() == ["229", "229", "230"]
    assert page.locator("tr.extra mark").all_inner_texts() == [f"'{MARKUP}'"]
    assert is_in_view(page, "tr.missing")
    page.set_viewport_size(PHONE)
    page.click(".row")
    assert 0 < page.locator("mark").first.bounding_box()["x"] < PHONE["width"] - 30
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_an_older_run_under_bird_is_not_told_to_check_its_order(report, tmp_path):
    swapped = turn("Why?", "SELECT b, a", "order", passes=("robust", "spider"))
    repeated = turn("Why?", "SELECT b, a", "duplicates")
    episodes = [episode("s/0", swapped), episode("s/1", repeated)]
    page = report(write_run(tmp_path / "run.jsonl", episodes, verifier="bird"))
    reasons = page.locator(".row .why").all_inner_texts()
    assert reasons == ["Columns in another order", "Reason not recorded"]
    assert "ORDER BY" not in page.inner_text("#episode")


def test_back_gives_the_view_before(report, long_run):
    page = report(long_run)
    page.set_viewport_size(PHONE)
    page.select_option("#outcome", "wrong")
    page.locator("#search").press_sequentially("why")
    page.click("#more")
    row = page.locator(".row").nth(110)
    row.scroll_into_view_if_needed()
    place = row.bounding_box()
    row.click()
    page.go_back()
    page.wait_for_selector("#episode .meta code:text-is('s/1')")
    assert (page.input_value("#search"), row.bounding_box()) == ("why", place)
    page.go_back()
    page.go_back()
    page.wait_for_selector("#matches:text('250 of 250')")
    page.go_forward()
    page.wait_for_selector("#matches:text('125 of 250')")


def test_an_address_that_names_what_the_report_lacks_gets_a_notice(report, long_run):
    page = report(long_run)
    for address, notice, shown in [
        (f"task={MARKUP}", f"no task {MARKUP}", []),
        ("s/999", "no task s/999", []),
        ("task=s/2&outcome=wrong", "filters leave this task out", ["s/2"]),
        ("task=s/2&sample=4", "no sample 4", ["s/2"]),
        ("s/3&outcome=gained", "no outcome gained", ["s/3"]),
    ]:
        page.evaluate(GO_TO, address)
        assert notice in page.inner_text("#episode > .notice")
        assert page.locator("#episode > .meta code").all_inner_texts() == shown
    page.click(".row")
    assert page.locator("#episode > .notice").count() == 0


@pytest.fixture
def talks(tmp_path):
    """Two runs of a dialogue, of which the second played under another rule."""
    asked = "Name the dogs.", "Which is the youngest?", "What is its owner\u2019s caf\u00e9?", ""
    first = [
        turn(asked[0], "SELECT 1", "values"),
        turn(asked[1]),
        turn(asked[2], "SELECT 3", "order", passes=["bird"]),
        turn(asked[3]),
    ]
    second = [turn(question, "SELECT 9", passes=("spider", "bird")) for question in asked[:3]]
    second.append(turn("And the cats?", "SELECT 9", passes=RULES))
    return (
        write_run(tmp_path / "a.jsonl", [episode("s/0", *first)], max_steps=2),
        write_run(tmp_path / "b.jsonl", [episode("s/0", *second, score=1)], verifier="spider"),
    )


def test_filters_and_words_in_any_order_find_each_turn_of_a_dialogue(report, talks):
    page = report(talks[0])

    def row():
        return " ".join(page.locator(".row :is(.question, .gist > *)").all_inner_texts())

    assert row() == "Turn 1: Name the dogs. Wrong values SELECT 1"
    turns = page.locator(".turn .verdict p").all_inner_texts()
    assert turns[1] == "This turn used all 2 of its steps and gave no answer."
    assert turns[3] == "The episode ended before this question was asked."
    page.click("[data-tag='why:order']")
    assert row().startswith("Turn 3:") and row().endswith("Wrong order SELECT 3")
    page.click("#tag")
    for search, found in {
        "YOUNGEST, which": "Turn 2: Which is the youngest? No answer",
        "youngest dog": "Turn 1:",
        "cafe owner's": "Turn 3:",
        '"the youngest"': "Turn 2:",
        '"youngest the"': None,
        "youngest cat": None,
    }.items():
        page.fill("#search", search)
        assert row().startswith(found) if found else count(page) == 0
    page.fill("#search", "")
    page.select_option("#outcome", "disputed")
    assert row().startswith("Turn 3:")


def test_a_comparison_labels_each_turn_on_a_phone_and_each_score_with_its_rule(report, talks):
    page = report(*talks)
    page.set_viewport_size(PHONE)
    assert "B played under spider" in page.inner_text("main > .notice")
    verdict = page.locator(".verdict").nth(1).inner_text()
    assert "turns correct under robust" in verdict and "score 1.000 under spider" in verdict
    assert "scored under the spider rule" in page.inner_text("#episode")
    for each in page.locator(".turn").all():
        assert each.locator(".label").all_inner_texts() == ["A: a.jsonl", "B: b.jsonl"]
    page.get_by_role("button", name="Turn 3").first.click()
    assert is_in_view(page, ".turn:has-text('Turn 3') .verdict")


def test_one_gain_and_seven_losses_have_an_interval_that_holds_zero(report, tmp_path):
    def run(name, right):
        turns = (turn("Why?", f"SELECT '{name}'", passes=RULES * (n in right)) for n in range(20))
        return write_run(tmp_path / name, [episode(f"s/{n}", t) for n, t in enumerate(turns)])

    figures = report(run("a", range(7)), run("b", [7])).inner_text(".headline")
    assert re.search(r"interval -5\d\.\d to \+\d\.\d", figures) and "p = 0.070" in figures
