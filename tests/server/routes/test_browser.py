"""Playing on the page, and what it says."""

import json
import re
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

pytestmark = pytest.mark.full

RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"
TOP_FIVE = """SELECT first_name, last_name, round(sum(total_amount), 2) AS total_revenue
FROM customers JOIN orders USING (customer_id) {} GROUP BY customer_id ORDER BY 3 DESC LIMIT 5"""
REVERSED = f"""SELECT * FROM ({TOP_FIVE.format("WHERE status = 'completed'")}) ORDER BY 3"""
MARKUP = "<img src=x onerror=alert(1)>"
KEY = "sésame"


@pytest.fixture(scope="module")
def private(start_lasting_server, make_tasks):
    """A server with a key, data full of markup, and more tasks than one request searches."""
    script = f"""CREATE TABLE "{MARKUP}" ("{MARKUP}" CHECK ('{MARKUP}' NOTNULL));
        INSERT INTO "{MARKUP}" VALUES ('{MARKUP}')"""
    data = make_tasks(script)
    texts = dict.fromkeys(["question", "hint", "evidence"], MARKUP)
    task = {"db": "db.sqlite", "query": f'SELECT count(*) FROM "{MARKUP}"', "difficulty": "easy"}
    data.write_text(
        f"{json.dumps(task | texts)}\n" * 100_100 + json.dumps(task | {"question": "Any zebras?"})
    )
    return start_lasting_server(SQL_ENV_API_KEY=KEY, SQL_ENV_DATA=data)


def test_two_visitors_at_once_each_play_their_own_episode(server, visit):
    first, second = visit(server.url).wait(), visit(server.url).wait()
    second.choose("split", "school")
    second.choose("difficulty", "hard")
    first.press("Sample orders")
    second.press("Describe Courses")
    assert len(first.texts("tbody tr")) == 5
    assert "course_name" in second.text("#result")

    first.run(RIGHT)
    second.run(RIGHT)
    assert (first.text("#total"), first.text("#ending-title")) == ("1.00", "Correct!")
    assert "no such table" in second.text("#result")
    assert (second.text("#level"), second.text("#steps-left")) == ("hard", "8 steps left")
    assert first.texts("#transcript mark") == ["SAMPLE orders", f"QUERY {RIGHT}"]

    first.press("Next task")
    assert (first.text("#task-id"), first.text("#steps-left")) == ("ecommerce/2", "10 steps left")


def test_a_wrong_query_is_explained_and_the_bars_point_at_its_fault(server, visit):
    visitor = visit(server.url).wait()

    def verdict(sql):
        visitor.run(sql)
        bars = visitor.page.locator(".bar").evaluate_all(
            "bars => bars.map(bar => [bar.ariaLabel, bar.firstChild.style.width === '100%'])"
        )
        return visitor.text("#reason"), [name for name, is_full in bars if not is_full]

    reason, short_bars = verdict("SELECT 423")
    assert ("hidden databases" in reason, short_bars) == (True, ["Hidden data"])
    visitor.find("2")
    reason, short_bars = verdict(REVERSED)
    assert (reason.startswith("Wrong order."), short_bars) == (True, ["Order"])
    reason, short_bars = verdict(TOP_FIVE.format(""))
    assert (reason.startswith("Wrong values."), short_bars) == (True, ["Values"])


def test_no_figure_contradicts_the_bars_and_what_decides_a_verdict_is_shown(server, visit):
    visitor = visit(server.url).wait()
    visitor.run("SELECT count(*) FROM orders")
    assert visitor.texts(".remark.right") == ["right number"] * 2
    assert set(re.findall(r"\d\.\d\d", visitor.text("#score"))) == {visitor.text("#total")}
    assert "Wrong values scale every part" in visitor.text("#bars-note")

    check = "CHECK (order_date BETWEEN '2024-01-01' AND '2024-12-31')"
    visitor.press("Describe orders")
    assert visitor.texts("#tables .check") == [check]
    assert check in visitor.text("#result")


def test_a_task_is_found_by_a_curly_apostrophe_or_a_pasted_link(server, visit):
    visitor = visit(server.url).wait()
    visitor.find("person\u2019s")
    assert "person's" in visitor.text("#question")
    for link, task, mode in [
        (f"{server.url}/web#school/2?mode=exam", "school/2", "exam"),
        ("<https://example.com/web?__theme=dark#writes%2F1>.", "writes/1", "practice"),
        ("#repairs/6", "repairs/6", "practice"),
    ]:
        visitor.find(link)
        assert (visitor.text("#task-id"), visitor.page.input_value("#mode")) == (task, mode)


def test_the_large_score_is_always_the_episodes(server, visit):
    visitor = visit(f"{server.url}/#ecommerce/2").wait()
    visitor.run(REVERSED)
    best = visitor.text("#total")
    assert float(best) > 0.5
    visitor.run("SELECT 1", "Control+Shift+Enter")
    assert visitor.texts("#ending-text, #score-title, #score-note, #total") == [
        f"You scored {best} in 2 steps.",
        "Final score",
        "Best query: step 1",
        best,
    ]
    assert visitor.text("#checked").startswith("Step 2 alone scored 0.0")

    visitor.choose("mode", "exam")
    for number in range(10):
        visitor.run(f"SELECT {number}")
    assert visitor.texts("#ending-text, #score-note, #total") == [
        "You scored 0.00 in 10 steps.",
        "No answer was given",
        "0.00",
    ]


def test_an_exam_shows_no_score_before_the_answer_and_slips_cost_nothing(server, visit):
    visitor = visit(f"{server.url}/#no/such").wait()
    assert "No split 'no'" in visitor.text("#notice")
    visitor.choose("mode", "exam")
    visitor.press("Run")
    visitor.run(RIGHT)
    assert (visitor.text("#total"), visitor.text("#steps-left")) == ("?", "9 steps left")
    visitor.run(RIGHT, "Control+Shift+Enter")
    assert visitor.text("#total") == "1.00"


def test_the_snippet_replays_the_baselines_episode_and_the_visitors(server, visit, capsys):
    visitor = visit(server.url).wait()
    for play in (
        partial(visitor.press, "Play the baseline"),
        lambda: (visitor.run("SELECT '\"\\\n😀'"), visitor.run(RIGHT)),
    ):
        play()
        [score] = re.findall(r"\d\.\d\d", visitor.text("#ending-text"))
        tokens = re.sub(r"\D", "", visitor.text("#token-count"))
        # Playwright has this thread's event loop.
        replay = threading.Thread(target=exec, args=(visitor.text("#python"), {}))
        replay.start()
        replay.join()
        replayed_score, replayed_tokens = capsys.readouterr().out.split()
        assert (f"{float(replayed_score):.2f}", replayed_tokens) == (score, tokens)


def test_the_keyboard_alone_wins_an_episode_and_reaches_every_panel(server, visit):
    visitor = visit(server.url).wait()
    page = visitor.page

    def tab_to(selector, most=15):
        for _ in range(most):
            page.keyboard.press("Tab")
            if page.evaluate("s => document.activeElement.matches(s)", selector):
                return
        pytest.fail(f"Tab did not reach {selector}")

    page.focus("#sql")
    tab_to("[aria-label='Sample customers']", most=5)
    page.keyboard.press("Enter")
    visitor.wait()
    for key in ("ArrowUp", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    assert page.input_value("#sql") == "signup_date"
    page.fill("#sql", "")
    tab_to("#transcript-tab")
    page.keyboard.press("ArrowRight")
    assert page.is_visible("#python")
    page.focus("#random")
    tab_to("#sql")
    page.keyboard.insert_text(RIGHT)
    page.keyboard.press("Control+Enter")
    assert visitor.wait().text("#ending-text") == "You scored 1.00 in 2 steps."
    tab_to("#next", most=5)


def test_a_phone_never_scrolls_sideways_and_follows_the_dark_theme(server, visit):
    phone = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "color_scheme": "dark"}
    visitor = visit(server.url, **phone).wait()
    visitor.press("Sample customers")
    assert visitor.page.evaluate("document.documentElement.scrollWidth") == 320

    def brightness():
        colour = visitor.page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.findall(r"\d+", colour)[0])

    assert brightness() < 50
    visitor.press("light and dark")
    assert brightness() > 200


def test_it_plays_in_a_sandboxed_frame_of_another_origin(server, visit, tmp_path):
    (tmp_path / "index.html").write_text(
        f'<iframe src="{server.url}/?__theme=dark" width=1000 height=700'
        ' sandbox="allow-scripts allow-same-origin allow-forms"></iframe>'
    )
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        visitor = visit(f"http://127.0.0.1:{host.server_port}")
        framed = visitor.in_frame().wait()
        framed.run(RIGHT)
        assert framed.text("#total") == "1.00"
        assert framed.page.get_attribute("html", "data-theme") == "dark"
        visitor.page.close()
        host.shutdown()


def test_a_person_signs_in_once_with_the_key(private, visit):
    visitor = visit(private.url).sign_in("   ")
    assert "blank" in visitor.text("#sign-in-problem")
    visitor.sign_in("wrong")
    visitor.page.get_by_text("refused that key").wait_for()
    visitor.sign_in(KEY).wait().run("SELECT 1")
    assert visitor.text("#steps-left") == "9 steps left"
    assert "SQL_ENV_API_KEY" in visitor.text("#python")
    assert KEY not in visitor.page.content() + visitor.page.url
    assert visitor.page.reload().status == 401
    assert visitor.wait().text("#task-id") == "own/0"


def test_a_person_behind_a_proxy_signs_in_with_the_printed_key(
    start_server, make_tasks, small, capfd, visit
):
    server = start_server("--data", str(make_tasks(small, "SELECT n FROM t")))
    key = capfd.readouterr().err.partition("API key: ")[2].split()[0]
    visitor = visit(server.url, extra_http_headers={"X-Forwarded-For": "203.0.113.1"})
    assert visitor.sign_in(key).wait().text("#task-id") == "own/0"


def test_markup_stays_text_and_values_stay_exact(private, visit):
    visitor = visit(private.url).sign_in(KEY).wait()
    visitor.press("Sample")
    assert visitor.texts("th, td, #question, #hint-text") == [MARKUP] * 4
    visitor.run(f"SELECT 9007199254740993 AS __proto__, NULL, 'NULL', 'a ', '{MARKUP}' AS \"0\"")
    assert visitor.texts("td") == ["9007199254740993", "NULL", "'NULL'", "'a '", MARKUP]
    visitor.run("SELECT 649.0, 649, '649', -0.5")
    assert visitor.texts("td") == ["649.0", "649", "'649'", "-0.5"]
    assert visitor.texts(".check") == [f"CHECK ('{MARKUP}' NOTNULL)"]
    visitor.page.check("#boundaries")
    assert MARKUP in visitor.text("#transcript")
    assert visitor.page.locator("main img").count() == 0


def test_any_task_is_found_by_its_words_or_id_and_next_goes_on_from_it(private, visit):
    visitor = visit(private.url).sign_in(KEY).wait()
    visitor.find("ZEBRA any")
    assert visitor.text("#task-id") == "own/100100"
    visitor.find("own/5000")
    visitor.run("SELECT 1", "Control+Shift+Enter")
    visitor.press("Next task")
    assert visitor.text("#task-id") == "own/5001"

    visitor.press("Random")
    drawn = int(visitor.text("#task-id").removeprefix("own/"))
    visitor.run("SELECT 2", "Control+Shift+Enter")
    visitor.page.press("#next", "Enter")
    assert visitor.wait().text("#task-id") == f"own/{(drawn + 1) % 100_101}"


def test_the_list_grows_without_starting_a_task_and_says_when_there_is_none(private, visit):
    visitor = visit(private.url).sign_in(KEY).wait()
    visitor.page.click("#task")
    visitor.page.get_by_text("Show more").click()
    visitor.page.get_by_text("own/59").wait_for()
    assert visitor.texts("#found .words") == [MARKUP] * 60
    assert visitor.page.locator("main img").count() == 0
    visitor.page.fill("#task", "unicorn")
    visitor.page.get_by_text("No task has all those words").wait_for()
    visitor.choose("difficulty", "expert")
    assert visitor.text("#notice") == "own has no expert tasks."
    assert (visitor.text("#task-id"), visitor.page.input_value("#difficulty")) == ("own/0", "")


def test_a_link_keeps_the_mode_and_a_damaged_one_gets_a_plain_message(server, visit):
    sharer = visit(f"{server.url}/web#%E0").wait()
    assert sharer.text("#notice") == "The link is damaged, and names no task."
    sharer.find("school/12")
    sharer.choose("mode", "exam")
    friend = visit(sharer.page.url).wait()
    assert (friend.text("#task-id"), friend.page.input_value("#mode")) == ("school/12", "exam")
    assert friend.text("#total") == "?"
