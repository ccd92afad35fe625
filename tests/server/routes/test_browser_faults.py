"""Slips of the hand and faults of the network lose no work, and spend no step twice."""

import re

import httpx
import pytest

pytestmark = pytest.mark.full

RIGHT = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"
LONG = "SELECT first_name,\n  last_name\nFROM customers -- " + "and more words " * 12 + "to the end"
DRAFT = "SELECT -- not yet\n  city"
PHONE = {"viewport": {"width": 390, "height": 664}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def play(server, visit):
    """play(task) gives a visitor whose `on_server()` lists the steps that the server holds."""

    def start(task="ecommerce/1", **options):
        visitor = visit(f"{server.url}/web#{task}", **options).wait()
        calls = visitor.page.evaluate("performance.getEntries().map(call => call.name)")
        episode = {"episode_id": re.findall(r"episode_id=([\w-]+)", " ".join(calls))[0]}

        def on_server():
            state = httpx.get(f"{server.url}/state", params=episode).json()
            return [m["content"] for m in state["history_messages"] if m["role"] == "assistant"]

        def drop_episode():
            session = {"Mcp-Session-Id": episode["episode_id"]}
            assert httpx.delete(f"{server.url}/mcp", headers=session).status_code == 204

        visitor.on_server, visitor.drop_episode = on_server, drop_episode
        return visitor

    return start


def get_under_way(visitor):
    visitor.press("Sample orders")
    visitor.run(LONG)
    visitor.run("SELECT 2")
    visitor.page.fill("#sql", DRAFT)


def work_of(visitor):
    values = [visitor.page.input_value(field) for field in ("#sql", "#mode", "#split")]
    return visitor.texts("#task-id, #result, #score, #transcript"), values, visitor.on_server()


def steps_of(visitor):
    """The steps, on which the page's squares, its transcript and the server must agree."""
    steps = visitor.texts("#transcript mark")
    assert (visitor.on_server(), len(visitor.texts("#steps button"))) == (steps, len(steps))
    return steps


def twice(visitor, selector, gap_ms, press):
    button = visitor.page.locator(selector)
    button.evaluate("button => button.scrollIntoView({block: 'center'})")
    box = button.bounding_box()
    press(box["x"] + 20, box["y"] + 10)
    visitor.page.wait_for_timeout(gap_ms)
    press(box["x"] + 20, box["y"] + 10)
    visitor.wait()


def lose_reply(route):
    route.fetch()
    route.abort()


def test_an_exam_survives_a_reload_the_menus_back_and_the_baseline(play):
    visitor = play("ecommerce/2?mode=exam")
    page = visitor.page
    get_under_way(visitor)
    before = work_of(visitor)
    assert (before[1], len(before[2])) == ([DRAFT, "exam", "ecommerce"], 3)

    page.reload()
    assert work_of(visitor.wait()) == before
    for menu, there, back in (("split", "school", "ecommerce"), ("mode", "practice", "exam")):
        visitor.choose(menu, there)
        assert steps_of(visitor) == []
        visitor.choose(menu, back)
        assert work_of(visitor) == before
    for key in ("ArrowDown", "ArrowDown", "ArrowUp", "Escape"):
        page.press("#task", key)
    assert work_of(visitor.wait()) == before

    visitor.choose("difficulty", "hard")
    assert (visitor.text("#task-id"), page.input_value("#sql")) == ("ecommerce/3", "")
    visitor.go("history.back()")
    assert work_of(visitor) == before
    visitor.go("location.hash = 'school/3'")
    page.click("#task")
    page.get_by_text("Your work, in exam mode").click()
    visitor.wait()
    assert work_of(visitor) == before

    page.click("#baseline")
    # The page scrolls as each of the baseline's steps lands, so a click could miss.
    page.get_by_role("button", name="Back to mine").press("Enter")
    assert work_of(visitor.wait()) == before
    visitor.press("Start over")
    assert steps_of(visitor) == []
    visitor.press("Bring it back")
    assert work_of(visitor) == before


def test_an_earlier_query_is_shown_whole_and_taken_back_without_losing_the_draft(play):
    visitor = play("ecommerce/2")
    get_under_way(visitor)
    visitor.press("Step 2")
    query = visitor.page.locator("#result .query")
    assert query.inner_text() == LONG
    assert query.evaluate("n => n.scrollWidth <= n.clientWidth && n.scrollHeight <= n.clientHeight")
    visitor.press("Edit this query")
    assert visitor.page.input_value("#sql") == LONG
    visitor.page.reload()
    visitor.wait().press("Bring back my draft")
    assert visitor.page.input_value("#sql") == DRAFT
    assert visitor.page.is_hidden("#restore-draft")


@pytest.mark.parametrize("gap_ms", [150, 300])
def test_a_double_click_is_one_step(play, gap_ms):
    visitor = play()
    visitor.page.fill("#sql", "SELECT 1")
    twice(visitor, "#run", gap_ms, visitor.page.mouse.click)
    twice(visitor, "[aria-label='Describe orders']", gap_ms, visitor.page.mouse.click)
    for _ in range(2):
        visitor.run("SELECT 2")
    assert steps_of(visitor) == ["QUERY SELECT 1", "DESCRIBE orders", "QUERY SELECT 2"]
    assert "no step was spent" in visitor.text("#notice")


def test_on_a_phone_the_score_and_the_question_come_into_view_and_a_double_tap_keeps_a_win(play):
    visitor = play(**PHONE)
    page = visitor.page
    page.fill("#sql", "SELECT 423")
    page.tap("#run")
    visitor.wait()
    assert visitor.sees("#total", "#reason", "table")

    # Wherever the page scrolls to, the second tap is made to land on Try again.
    page.evaluate(
        """addEventListener("pointerdown", ({ clientX, clientY }) => {
          const place = { position: "fixed", left: `${clientX - 9}px`, top: `${clientY - 9}px` };
          Object.assign(document.getElementById("retry").style, place);
        }, { once: true })"""
    )
    page.fill("#sql", RIGHT)
    twice(visitor, "#run", 250, page.touchscreen.tap)
    assert (visitor.text("#total"), len(steps_of(visitor))) == ("1.00", 2)

    page.tap("#next")
    assert (visitor.wait().text("#task-id"), visitor.sees("#question")) == ("ecommerce/2", True)


def test_a_step_whose_reply_is_lost_counts_once(play):
    visitor = play()
    visitor.page.route("**/step", lose_reply, times=1)
    visitor.run("SELECT 1")
    visitor.run("SELECT 1")
    assert steps_of(visitor) == ["QUERY SELECT 1"]

    def send_twice(route):
        route.fetch()
        route.continue_()

    visitor.page.route("**/step", send_twice, times=1)
    visitor.run("SELECT 2")
    assert steps_of(visitor) == ["QUERY SELECT 1", "QUERY SELECT 2"]


def test_a_win_whose_replies_are_all_lost_is_shown_on_the_next_run(play):
    visitor = play()
    visitor.page.route("**/step", lose_reply)
    visitor.run(RIGHT)
    assert "cannot be reached" in visitor.text("#notice")
    assert visitor.on_server() == [f"QUERY {RIGHT}"]
    visitor.page.unroute("**/step")
    visitor.run(RIGHT)
    assert visitor.text("#ending-text") == "You scored 1.00 in 1 step."


def test_the_page_and_a_server_that_forgot_it_agree_whichever_request_of_the_replay_is_lost(play):
    visitor = play("ecommerce/2")
    visitor.press("Sample orders")
    played = ["SAMPLE orders"]
    for lost, fault in [(2, lose_reply), (3, lambda route: route.abort()), (4, lose_reply)]:
        calls = []

        def intercept(route, _, calls=calls, lost=lost, fault=fault):
            calls.append(route)
            return fault(route) if len(calls) == lost else route.continue_()

        visitor.drop_episode()
        visitor.page.route(lambda url: url.endswith(("/step", "/reset")), intercept)
        visitor.run(f"SELECT {lost}")
        visitor.page.unroute_all()
        played.append(f"QUERY SELECT {lost}")
        assert (steps_of(visitor), len(calls) > lost) == (played, True)


def test_an_answer_during_a_slow_run_gets_a_notice(play):
    visitor, held = play(), []
    visitor.page.route("**/step", lambda route: held.append(route), times=1)
    visitor.page.fill("#sql", "SELECT 1")
    visitor.page.click("#run")
    visitor.page.click("#answer")
    assert "still running" in visitor.text("#notice")
    while not held:
        visitor.page.wait_for_timeout(10)
    held[0].continue_()
    assert steps_of(visitor.wait()) == ["QUERY SELECT 1"]


def refuse(status):
    return lambda route: route.fulfill(status=status, headers={"Retry-After": "0.01"})


def test_a_reload_outlasts_a_busy_server_with_its_address_and_its_steps(play):
    visitor = play("school/2")
    page, address = visitor.page, visitor.page.url
    visitor.run("SELECT 1")
    for path, status in [("reset", 503), ("step", 429), ("web/setup?*", 502)]:
        page.route(f"**/{path}", refuse(status), times=1)
    page.reload()
    assert (steps_of(visitor.wait()), page.url) == (["QUERY SELECT 1"], address)

    for path in ("reset", "web/setup?*"):
        page.route(f"**/{path}", refuse(503))
        page.reload()
        page.get_by_text("The server answered 503.").wait_for()
        assert (page.is_hidden("#game"), page.url) == (True, address)
        page.unroute_all()
        page.keyboard.press("Enter")
        assert (steps_of(visitor.wait()), page.url) == (["QUERY SELECT 1"], address)


def test_a_second_press_at_a_questions_last_step_spends_none_of_the_next(play):
    visitor = play("dialogues/3")
    for table in ["orders", "products"] * 4 + ["orders"]:
        visitor.page.get_by_label(f"Describe {table}", exact=True).press("Enter")
        visitor.wait()
    for _ in range(2):
        visitor.page.get_by_label("Sample orders", exact=True).press("Enter")
        assert "Question 1 ran out of steps" in visitor.wait().text("#notice")
    assert visitor.texts("#earlier b, #steps-left") == ["Out of steps, 0.00", "10 steps left"]
    assert (len(visitor.on_server()), visitor.sees("#question")) == (10, True)


def test_a_second_press_on_next_task_skips_none(play):
    visitor = play()
    visitor.run(RIGHT)
    visitor.page.locator("#next").evaluate("button => { button.click(); button.click(); }")
    assert visitor.wait().text("#task-id") == "ecommerce/2"


def test_a_result_and_its_reason_come_into_view_on_any_screen(play):
    visitor = play("repairs/6")
    visitor.press("Edit the faulty SQL")
    sql = visitor.page.input_value("#sql")
    for width, height in [(1366, 650), (800, 600), (390, 664)]:
        visitor.page.set_viewport_size({"width": width, "height": height})
        visitor.run(f"{sql} -- {width}")
        assert visitor.sees(".caption", "#reason", "table"), width
        assert width < 1366 or visitor.sees("#sql", "#score")
