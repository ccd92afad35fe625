import json

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app
from sql_env.server.grading.prepared.rules import DeclaredRule, read_rules

SHOP = """
CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT, api_token TEXT);
CREATE TABLE lines (item INT REFERENCES items, price INT, count INT, total INT);
WITH RECURSIVE c(x) AS (SELECT 1 UNION SELECT x + 1 FROM c LIMIT 12)
INSERT INTO items SELECT x, 'item ' || x, 'hush' || x FROM c;
INSERT INTO lines SELECT 1 + id % 5, id * 7 % 13 + 2, id % 4 + 2, 0 FROM items;
UPDATE lines SET total = price * count;
"""
OURS = '# Ours\n[[rule]]\ntable = "lines"\nholds = "count > 1"\nsays = "nothing is sold singly"\n'


@pytest.fixture
def shop(make_database):
    path = make_database(SHOP)
    path.with_suffix(".rules.toml").write_text(OURS)
    return path


def cli(*arguments):
    return CliRunner().invoke(app, ["data", *map(str, arguments)])


def test_it_prints_the_mined_and_the_declared_rules_in_words(shop):
    lines = cli("rules", shop).stdout.splitlines()
    assert {
        "  mined     name is unique",
        "  mined     item refers to items.id",
        "  mined     total is count * price",
        "  declared  nothing is sold singly: count > 1",
    } <= set(lines)
    assert "refers to" in cli("rules", "ecommerce").stdout


def test_a_key_or_a_link_that_a_rule_states_is_not_called_mined(make_database):
    path = make_database(
        "CREATE TABLE a (id INTEGER PRIMARY KEY, n INT); CREATE TABLE b (x INT);"
        "INSERT INTO a VALUES (1, 5), (2, 7); INSERT INTO b VALUES (1), (1)"
    )
    path.with_suffix(".rules.toml").write_text(
        '[[rule]]\ntable = "b"\nholds = "x IN (SELECT id FROM a)"\n'
        '[[rule]]\ntable = "a"\nholds = "(SELECT count(*) FROM a o WHERE o.n = a.n) <= 1"'
    )
    text = cli("rules", path).stdout
    assert text.count("  declared  ") == 2
    assert "refers to" not in text and "n is unique" not in text


def test_a_broken_rule_is_told_before_the_model_is_asked(shop, model_server):
    shop.with_suffix(".rules.toml").write_text(OURS.replace("> 1", "> 2"))
    result = cli("rules", shop, "--model", "m", "--base-url", model_server.url)
    assert result.exit_code == 1 and "is broken by this row of lines: count = 2" in result.stderr
    assert not model_server.requests


def test_a_model_adds_only_new_rules_that_run_and_hold(shop, model_server):
    conditions = ["total >= price", "COUNT  >  1", "price > 5", "nope > 0", "DELETE FROM lines"]
    conditions += ["1 = 1", "price > NULL", "total >= price"]
    proposed = [{"table": "lines", "holds": holds, "says": "so"} for holds in conditions]
    as_toml = '```toml\n[[rule]]\ntable = "items"\nholds = "name LIKE \'item %\'"\n```'
    model_server.script(f'Here:\n{json.dumps(proposed, indent=1)}\n{as_toml}\n{{"table": "cut')
    result = cli("rules", shop, "--model", "m", "--base-url", model_server.url)

    assert "sample values to 127.0.0.1" in result.stderr
    assert "Added 2 of the 9 rules" in result.stdout and result.stdout.count("left out") == 5
    path = shop.with_suffix(".rules.toml")
    assert path.read_text().startswith(OURS)
    assert read_rules(path)[1:] == (
        DeclaredRule("lines", "total >= price", "so"),
        DeclaredRule("items", "name LIKE 'item %'"),
    )
    [request] = model_server.requests
    prompt = request["messages"][0]["content"]
    assert "'item 1'" in prompt and "hush" not in prompt


def test_an_endpoint_that_refuses_leaves_the_file_as_it_was(shop, model_server):
    model_server.script((401, "no key", {}))
    result = cli("rules", shop, "--model", "m", "--base-url", model_server.url)
    assert result.exit_code == 1 and "The model gave no reply. HTTP 401" in result.stderr
    assert shop.with_suffix(".rules.toml").read_text() == OURS


@pytest.mark.full
def test_an_import_carries_the_rules_that_its_snapshot_obeys(shop, tmp_path):
    with shop.with_suffix(".rules.toml").open("a") as file:
        file.write('[[rule]]\ntable = "items"\nholds = "api_token LIKE \'hush%\'"\n')
    result = cli("import", shop, "--out", tmp_path / "copy.sqlite")
    assert "has 1 of the source's 2 rules" in result.stdout
    assert [rule.holds for rule in read_rules(tmp_path / "copy.rules.toml")] == ["count > 1"]
