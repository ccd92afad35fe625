"""Repairs, writes and dialogues on the page."""

import json

import pytest

pytestmark = pytest.mark.full

OLD = "SELECT name FROM pets WHERE age > 5"
TURNS = [
    {"question": "Which pets are over 5?", "query": OLD},
    {"question": "Once more, <b>zebra</b>?", "query": OLD, "hint": "Quagga", "evidence": "Okapi"},
    {"question": "How many, walrus?", "query": "SELECT count(*) FROM pets WHERE age > 5"},
]
FAULTY = "SELECT name FROM pets WHERE name <> '<i>'"
ANSWER = "Control+Shift+Enter"


@pytest.fixture(scope="module")
def page_url(start_lasting_server, make_tasks):
    data = make_tasks("""
        CREATE TABLE pets (name TEXT, age INT);
        INSERT INTO pets VALUES ('Rex', 3), ('Tom', 9), ('Kit', 1), ('Max', 7);
    """)
    tasks = [
        {"kind": "dialogue", "turns": TURNS},
        {"kind": "repair", **TURNS[0], "faulty_query": FAULTY},
        {
            "kind": "write",
            "question": "Drop those over 5.",
            "query": "DELETE FROM pets WHERE age > 5",
        },
    ]
    data.write_text("".join(json.dumps({"db": "db.sqlite"} | task) + "\n" for task in tasks))
    return f"{start_lasting_server(SQL_ENV_DATA=data).url}/web#own"


def test_a_dialogue_goes_turn_by_turn_through_a_reload_and_a_second_press(page_url, visit):
    visitor = visit(f"{page_url}/0").wait()
    visitor.run("SELECT name FROM pets")
    visitor.run(OLD)
    visitor.page.press("#sql", "Control+Enter")

    def shown():
        return visitor.texts("#kind, #earlier b, #question, #evidence, #total, #steps-left")

    second = ["question 2 of 3", "Correct, 1.00", TURNS[1]["question"], "Evidence: Okapi"]
    assert shown() == [*second, "0.33", "10 steps left"]
    visitor.page.reload()
    assert visitor.wait() and shown() == [*second, "0.33", "10 steps left"]
    assert (visitor.texts("#earlier button"), visitor.texts("#steps button")) == (["1", "2"], [])
    assert "walrus" not in visitor.page.content()

    visitor.run(OLD)
    visitor.run("SELECT 1, 2")
    visitor.run("SELECT 1, 2")
    assert visitor.texts("#kind, #steps button") == ["question 3 of 3", "4"]
    before = visitor.text("#total")
    visitor.press("Answer")
    assert visitor.texts("#ending-title, #total") == ["2 of 3 correct.", before]


def test_an_exam_shows_a_dialogues_verdicts_only_at_its_end(page_url, visit):
    visitor = visit(f"{page_url}/0?mode=exam").wait()
    visitor.run("SELECT name FROM pets", ANSWER)
    assert not visitor.texts("#reason, .caption b")
    assert visitor.text("#notice") == "Question 1 is answered, and question 2 begins."
    visitor.run(OLD, ANSWER)
    assert visitor.texts("#earlier b, #total") == ["?", "?", "?"]
    assert not visitor.texts(".steps .correct, .bar.right")
    visitor.run(TURNS[2]["query"], ANSWER)
    outcomes = [text.split(",")[0] for text in visitor.texts("#earlier b")]
    assert outcomes == ["Not correct", "Correct", "Correct"]


def test_a_repair_shows_its_fault_and_a_write_what_it_would_change(page_url, visit):
    visitor = visit(f"{page_url}/1").wait()
    assert visitor.text("#faulty-query") == FAULTY and "Rex" in visitor.text("#faulty-result")
    visitor.page.fill("#sql", "SELECT 'mine'")
    visitor.press("Edit the faulty SQL")
    visitor.press("Run")
    assert visitor.texts(".text.query, #total") == [FAULTY, "0.00"]
    visitor.press("Bring back my draft")
    assert visitor.page.input_value("#sql") == "SELECT 'mine'"

    visitor.go("location.hash = 'own/2'")
    assert visitor.page.is_hidden("#fault")
    visitor.run("DELETE FROM pets")
    assert visitor.text("#changes") == "This would delete 4 rows in pets. Nothing is kept."
    assert "Too many rows are changed" in visitor.text("#reason")
    visitor.run("UPDATE pets SET age = 0 WHERE age > 5")
    assert visitor.texts("#reason strong, .remark.wrong") == ["Wrong kind of change.", "wrong"]
    visitor.run("SELECT count(*) FROM pets")
    assert visitor.texts("#changes, tbody td") == ["4"]
    visitor.run("DELETE FROM pets WHERE age > 5")
    assert visitor.texts("#ending-title, #total") == ["Correct!", "1.00"]
