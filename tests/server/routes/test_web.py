import re

import pytest
from fastapi.testclient import TestClient

from sql_env import SQLObservation
from sql_env.agents.heuristic import heuristic_reply
from sql_env.server.app import create_app

HTML = {"Accept": "text/html"}
VIEWS = ["/web/tables", "/web/transcript", "/web/baseline"]


@pytest.fixture(scope="module")
def http(make_tasks):
    script = """
        CREATE TABLE "order" (id INTEGER PRIMARY KEY, "unit price" REAL, next REFERENCES "order",
            CHECK (id > 0));
        INSERT INTO "order" VALUES (1, 2.5, NULL), (2, 4.0, 1);
    """
    data = make_tasks(script, """SELECT id, 'top' || 'secret' AS hidden_name FROM "order" """)
    with TestClient(create_app(data=[data])) as client:
        yield client


def start(http, **options):
    reply = http.post("/reset", json={"task_id": "own/0", **options}).json()
    return {"episode_id": reply["episode_id"]}


@pytest.mark.parametrize("path", ["/", "/web/"])
def test_the_root_leads_to_the_page_and_keeps_a_spaces_theme(http, path):
    response = http.get(f"{path}?__theme=dark")
    assert (response.url.path, response.url.query) == ("/web", b"__theme=dark")
    assert "<title>SQLEnv</title>" in response.text


def test_the_policy_allows_a_frame_but_nothing_inline_or_from_outside(http):
    headers = http.get("/web").headers
    policy = dict(rule.split(" ", 1) for rule in headers["Content-Security-Policy"].split("; "))
    assert policy["default-src"] == "'none'"
    assert {policy[rule] for rule in policy if rule.endswith("-src")} == {"'none'", "'self'"}
    assert "frame-ancestors" not in policy
    assert not {"x-frame-options", "set-cookie"} & set(headers)


def test_without_the_key_only_the_pages_own_files_are_served():
    http = TestClient(create_app(api_key="sesame"))
    page = http.get("/web", headers=HTML)
    assert (page.status_code, http.get("/web").json()["code"]) == (401, "UNAUTHORIZED")
    assert 'id="sign-in"' in page.text
    files = re.findall(r'"(web/static/[^"]+)"', page.text)
    assert {http.get(file).status_code for file in files} == {200}
    closed = [
        "/web/setup",
        "/web/search",
        "/web/next",
        "/web/static/index.html",
        "/web/static/..%2Fsetup",
        *VIEWS,
    ]
    assert {http.get(path, headers=HTML).status_code for path in closed} == {401}
    assert http.get("/web", headers={"X-API-Key": "sesame"}).status_code == 200


def test_tables_come_with_their_keys_and_names_fit_for_a_query(http):
    [table] = http.get("/web/tables", params=start(http)).json()
    assert (table["sql_name"], table["row_count"]) == ('"order"', 2)
    assert table["checks"] == ["CHECK (id > 0)"]
    assert [(c["sql_name"], c["primary"], c["references"]) for c in table["columns"]] == [
        ("id", True, None),
        ('"unit price"', False, None),
        ("next", False, "order"),
    ]
    [named_only] = http.get("/web/tables", params=start(http, schema="tables")).json()
    assert (named_only["columns"], named_only["checks"], named_only["row_count"]) == ([], [], None)


def test_the_transcript_is_the_observations_tokens_under_its_loss_mask(http):
    episode = start(http)
    observation = http.post("/step", json={"action": "SELECT 'é'", **episode}).json()["observation"]
    runs = http.get("/web/transcript", params=episode).json()
    assert [run["trainable"] for run in runs for _ in run["pieces"]] == observation["loss_mask"]
    assert ["".join(run["pieces"]) for run in runs if run["trainable"]] == ["SELECT 'é'"]


def test_the_baseline_is_the_heuristic_and_no_view_reveals_the_gold(http):
    episode, seen = start(http), http.get("/web/setup").text
    reply = http.post("/step", json={"action": "DESCRIBE", **episode}).json()
    while not reply["done"]:
        seen += "".join(http.get(path, params=episode).text for path in VIEWS)
        move = http.get("/web/baseline", params=episode).json()["reply"]
        assert move == heuristic_reply(SQLObservation(**reply["observation"]))
        reply = http.post("/step", json={"action": move, **episode}).json()
    runs = http.get("/web/transcript", params=episode).json()
    seen += "".join(piece for run in runs for piece in run["pieces"])
    assert "unit price" in seen
    assert not re.search("secret|hidden_name", seen)
    assert http.get("/web/baseline", params=episode).status_code == 422


def test_a_transcript_past_the_pages_limit_is_refused(http):
    episode = start(http, view="text")
    http.post("/step", json={"action": " " * 250_000, **episode})
    assert "250,000 tokens" in http.get("/web/transcript", params=episode).json()["detail"]


@pytest.mark.parametrize("path", VIEWS)
def test_a_view_needs_an_episodes_name(http, path):
    assert http.get(path).status_code == 422
    assert http.get(path, params={"episode_id": "nobody's"}).status_code == 404


def test_no_route_gives_a_later_question_early(http):
    episode = start(http, task_id="dialogues/1")

    def everything():
        runs = http.get("/web/transcript", params=episode).json()
        replies = [
            *(http.get(path, params=episode) for path in (*VIEWS, "/state")),
            *(
                http.get(f"{path}?split=dialogues")
                for path in ("/tasks", "/web/next", "/web/search")
            ),
        ]
        assert {reply.status_code for reply in replies} == {200}
        return "".join(
            [*(reply.text for reply in replies), *(p for r in runs for p in r["pieces"])]
        )

    later = "different customers placed them"
    assert not re.search(f"{later}|cancelled more than once", everything())
    assert not http.get("/web/search", params={"split": "dialogues", "text": later}).json()["tasks"]
    http.post("/step", json={"action": "ANSWER SELECT 1", **episode})
    assert later in everything()


@pytest.mark.parametrize("split", ["dialogues", "repairs", "writes"])
def test_the_next_task_may_be_of_any_kind(http, split):
    task = http.get("/web/next", params={"split": split, "after": f"{split}/1"}).json()
    assert (task["task_id"], task["kind"]) == (f"{split}/2", split[:-1])
