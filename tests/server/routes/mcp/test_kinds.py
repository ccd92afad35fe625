"""Dialogues, repairs and writes through MCP's tools."""

from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from sql_env.server.app import create_app

CANCELLED = "FROM orders WHERE status = 'cancelled'"
COMPLETED = "SELECT count(*) FROM orders WHERE status = 'completed' AND order_date LIKE '2024%'"
SECOND = "How many different customers placed them?"


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


class Client:
    def __init__(self, send):
        self._send = send

    def ask(self, method, **params):
        return self._send(request(method, **params))["result"]

    def call(self, name, **arguments):
        return self.ask("tools/call", name=name, arguments=arguments)["structuredContent"]

    def descriptions(self, **params):
        tools = self.ask("tools/list", **params)["tools"]
        return {tool["name"]: tool["description"] for tool in tools}


@pytest.fixture(scope="module")
def http():
    with TestClient(create_app()) as client:
        yield client


@pytest.fixture(params=["http", "socket"])
def connect(request, http):
    """connect(query) gives a client with six tools, and the instructions that it was given."""

    def over_http(path):
        headers = {}

        def send(message):
            response = http.post(path, json=message, headers=headers)
            headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
            return response.json()

        return send

    def over_socket(path):
        socket = stack.enter_context(http.websocket_connect(path))
        return lambda message: socket.send_json(message) or socket.receive_json()

    def start(query):
        client = Client((over_http if request.param == "http" else over_socket)(f"/mcp?{query}"))
        return client, client.ask("initialize")["instructions"]

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("mode", ["exam", "practice"])
def test_a_dialogues_questions_come_in_turn_and_an_exam_keeps_its_verdicts(connect, mode):
    client, _ = connect(f"split=ecommerce&difficulty=easy&mode={mode}")
    opening = client.call("next_question", task_id="dialogues/1")["text"]
    assert "1 of 2. The result of `answer` brings the next" in opening and SECOND not in opening

    first = client.call("answer", sql=f"SELECT count(*) {CANCELLED}")
    assert (first["turn"], first["turn_count"], first["done"]) == (1, 2, False)
    assert (first["correct"], first["reward"]) == ((None, None) if mode == "exam" else (True, 0.5))
    assert SECOND in first["text"]

    client.call("sample", table="orders")
    tables, _, later = client.call("question")["text"].partition("\n\nNext question: ")
    assert opening.startswith(tables) and later.startswith(SECOND) and later.endswith("2 of 2.")
    last = client.call("answer", sql=f"SELECT count(DISTINCT customer_id) {CANCELLED}")
    assert (last["correct"], last["final_score"]) == (True, 1)


def test_a_write_is_tried_and_answered_and_a_repair_shows_its_fault(connect):
    client, _ = connect("split=ecommerce&difficulty=easy")
    assert "major = NULL" in client.call("next_question", task_id="repairs/1")["text"]
    assert "INSERT, UPDATE or DELETE" in client.call("next_question", task_id="writes/1")["text"]
    assert client.call("query", sql=f"DELETE {CANCELLED}")["text"].startswith("This would delete")
    assert client.call("answer", sql=f"DELETE {CANCELLED}")["final_score"] == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("split", "words", "reworded"),
    [("writes", "UPDATE or DELETE", ["query", "answer"]), ("dialogues", "the next", ["answer"])],
)
def test_a_kind_only_adds_to_the_words_of_a_question(connect, split, words, reworded):
    plain, usual = connect("split=ecommerce&difficulty=easy")
    client, instructions = connect(f"split={split}&difficulty=easy")
    assert instructions.startswith(usual) and words in instructions and words not in usual
    before, after = plain.descriptions(), client.descriptions()
    assert all(after[name].startswith(text) for name, text in before.items())
    assert [name for name in after if words in after[name]] == reworded
    assert [name for name in after if after[name] != before[name]] == reworded


def test_a_trainers_session_gets_its_kinds_tools_and_each_turns_reward(http):
    client = Client(lambda message: http.post("/mcp", json=message).json())
    session = client.ask("openenv/session/create", task_id="dialogues/1")
    assert "In a dialogue" in client.descriptions(**session)["answer"]
    answer = {"name": "answer", "arguments": {"sql": f"SELECT count(*) {CANCELLED}"}}
    outcome = client.ask("tools/call", **answer, **session)["data"]
    assert (outcome["reward"], outcome["turn"]) == (0.5, 1)

    with http.websocket_connect("/ws") as socket:
        socket.send_json({"type": "reset", "data": {"task_id": "writes/1"}})
        socket.receive_json()
        socket.send_json({"type": "step", "data": {"type": "list_tools"}})
        assert "In a write task" in socket.receive_text()


def test_a_client_is_told_in_its_own_terms_how_to_submit_its_last_query(connect):
    client, _ = connect("max_steps=4")
    assert "Hint" not in client.call("next_question", task_id="writes/1")["text"]
    client.call("next_question", task_id="ecommerce/1")
    assert "Call `answer` with SQL" in client.call("answer")["error"]["message"]
    client.call("query", sql=COMPLETED)
    told = client.call("query", sql="There are 423 of them.")
    assert "call it with no `sql`" in told["text"] and "translator" not in str(told)
    assert client.call("answer")["final_score"] == 1


def test_an_address_may_ask_for_search_hints_and_the_last_querys_grade(connect):
    assert "search" not in connect("")[0].descriptions()
    client, _ = connect("search=true&hints=true&unanswered=last_query&max_steps=2")
    assert "Hint" in client.call("next_question", task_id="ecommerce/1")["text"]
    assert "values" in client.descriptions()["search"]
    client.call("query", sql=COMPLETED)
    found = client.call("search", text="electronics")
    assert "products.category holds 'Electronics'" in found["text"] and found["final_score"] == 1
