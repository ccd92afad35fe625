"""Hidden rows obey a database's declared rules. The tasks and answers here are model-written."""

import json

import pytest

from sql_env import Scorer, SQLAction, SQLEnvClient, SQLEnvironment
from sql_env.errors import DataError
from sql_env.server.explanation import explain, findings_text
from sql_env.server.grading.prepared.cache import Store
from sql_env.server.grading.prepared.rules import DeclaredRule, add_rules, read_rules
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.catalogue import load_catalogue

CLUB = """
CREATE TABLE people (id INTEGER PRIMARY KEY, name TEXT, kilos {real}, metres {real}, bmi {real},
    band TEXT, team INTEGER, town TEXT, visits INTEGER);
CREATE TABLE teams (code INTEGER, town TEXT);
CREATE TABLE stays (who INTEGER, nights INTEGER);
INSERT INTO teams VALUES (70, 'Oslo'), (71, 'Rome'), (72, 'Lima');
INSERT INTO people (id, name, kilos, metres, team) VALUES (1, 'Ann', 60, 1.7, 70),
    (2, 'Bo', 95, 1.8, 71), (3, 'Cy', 70, 1.6, 72), (4, 'Di', 52, 1.65, 70),
    (5, 'Ed', 110, 1.9, 71);
INSERT INTO stays VALUES (1, 2), (2, 3), (3, 1), (4, 7), (5, 2), (5, 4);
UPDATE people SET bmi = kilos / (metres * metres),
    town = (SELECT town FROM teams WHERE code = team),
    visits = (SELECT count(*) FROM stays WHERE who = id);
UPDATE people SET band = CASE WHEN bmi > 25 THEN 'high' ELSE 'fine' END;
"""
BMI = "bmi = kilos / (metres * metres)"
RULES = [
    BMI,
    "(band = 'high') = (bmi > 25) AND band IN ('high', 'fine')",
    "team IN (SELECT code FROM teams)",
    "town = (SELECT town FROM teams WHERE code = people.team)",
    "(SELECT count(*) FROM people other WHERE other.name = people.name) <= 1",
    "visits = (SELECT count(*) FROM stays WHERE who = people.id)",
    "EXISTS (SELECT 1 FROM stays WHERE who = people.id)",
]
HEAVY = "SELECT name FROM people WHERE bmi > 25"
BY_FORMULA = "SELECT name FROM people WHERE kilos / (metres * metres) > 25"
# Each gold has an answer that is right only by the rules, and one that is right only by luck.
CASES = {
    HEAVY: (BY_FORMULA, HEAVY.replace("25", "26")),
    "SELECT name FROM people WHERE band = 'high'": (
        BY_FORMULA,
        "SELECT name FROM people WHERE id IN (2, 3, 5)",
    ),
    "SELECT name FROM people WHERE town = 'Rome'": (
        "SELECT name FROM people JOIN teams ON code = team WHERE teams.town = 'Rome'",
        "SELECT name FROM people WHERE team = 71",
    ),
    "SELECT count(DISTINCT name) FROM people": ("SELECT count(*) FROM people", "SELECT 5"),
}


def declare(database, *conditions):
    path = database.with_suffix(".rules.toml")
    add_rules(path, [DeclaredRule("people", holds) for holds in conditions])
    return path


@pytest.fixture
def club(make_database):
    return make_database(CLUB.format(real="REAL"))


def task_on(database, gold, **fields):
    path = database.with_name("own.jsonl")
    path.write_text(json.dumps({"db": database.name, "question": "Who?", "query": gold, **fields}))
    return load_catalogue([path]).get("own/0")


def test_a_rule_lets_a_right_answer_pass_that_mining_would_reject(club):
    gold = "SELECT name FROM people WHERE band = 'high'"
    scorer = Scorer()
    assert scorer.score(BY_FORMULA, db=club, gold=gold).miss == "hidden_data"
    declare(club, *RULES)
    assert scorer.score(BY_FORMULA, db=club, gold=gold).correct


@pytest.mark.parametrize("gold", CASES)
def test_variants_obey_every_rule_and_still_catch_luck(club, gold):
    declare(club, *RULES)
    variants = PreparedTasks().hidden(task_on(club, gold))
    assert len(variants) >= 4
    for database in (variant.database for variant in variants):
        for holds in RULES:
            assert not database.run(f"SELECT * FROM people WHERE NOT ({holds})").rows, holds
    sizes = [len(each.database.run("SELECT 1 FROM people").rows) for each in variants]
    assert sum(sizes) >= 4 * len(sizes)
    right, lucky = (Scorer().score(sql, db=club, gold=gold) for sql in CASES[gold])
    assert right.correct and lucky.miss == "hidden_data"


def test_a_row_is_mended_through_the_column_that_the_gold_does_not_need(club):
    declare(club, "abs(bmi - kilos / (metres * metres)) < 0.001")
    assert Scorer().score(HEAVY.replace(">", ">="), db=club, gold=HEAVY).miss == "hidden_data"


def test_a_write_is_graded_on_rows_that_obey(club):
    declare(club, *RULES[:2])
    gold, answer = (f"DELETE FROM people WHERE {c}" for c in ("band = 'high'", "bmi > 25"))
    assert Scorer().score(answer, db=club, gold=gold, kind="write").correct


def test_a_rule_that_would_empty_the_variants_is_not_kept(make_database, caplog):
    club = make_database(
        CLUB.format(real="REAL") + "INSERT INTO stays SELECT s.* FROM stays s, people;"
    )
    declare(club, "(SELECT count(*) FROM stays) > 30", BMI)
    scorer = Scorer()
    assert scorer.score(BY_FORMULA, db=club, gold=HEAVY).correct
    assert scorer.score(HEAVY.replace("25", "26"), db=club, gold=HEAVY).miss == "hidden_data"
    assert "rule 1 is not kept" in caplog.text


def test_rules_give_way_only_where_a_constant_would_pass_for_what_the_real_rows_show(club):
    declare(club, "metres < 2")
    always, never = (
        "SELECT count(*) = 0 FROM people WHERE metres >= 2",
        "SELECT id FROM people WHERE metres >= 2",
    )
    assert not Scorer().score("SELECT 1", db=club, gold=always).correct
    assert not any(each.expected.gold.rows for each in PreparedTasks().hidden(task_on(club, never)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[[rule]]\ntable = people", r"is not TOML: .*line 2"),
        ('[[rules]]\ntable = "people"', "has the unknown key 'rules'"),
        ('[[rule]]\ntable = "people"\nhold = "1"', "rule 1 has the unknown key 'hold'"),
        ('[[rule]]\ntable = "people"', "rule 1 has no 'holds'"),
        ('[[rule]]\ntable = "people"\nholds = true', "needs text in quotes for 'holds'"),
        ('[[rule]]\ntable = "peple"\nholds = "1"', "not a table. Did you mean 'people'"),
        ("kilo > 0", "does not run: no such column: kilo"),
        ('"kilo" > 0', "does not run: no such column: kilo"),
        ("DELETE FROM people", "tries to write"),
        ("1); UPDATE people SET kilos = 0; SELECT (1", "tries to write"),
        ("1) UNION SELECT (1", "must be one condition"),
        ("random() < 1e30", "calls a random function"),
        (
            "kilos < 100 -- Nobody is heavier.",
            "broken by this row of people: id = 5, kilos = 110.0",
        ),
    ],
)
def test_a_faulty_rule_is_an_error_that_names_the_cause(club, text, cause):
    path = club.with_suffix(".rules.toml")
    path.write_text(text) if text.startswith("[") else declare(club, text)
    task_on(club, HEAVY)
    with pytest.raises(DataError, match=rf"(?s)db\.rules\.toml.*{cause}"):
        SQLEnvironment(data=club.with_name("own.jsonl")).reset(task_id="own/0")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_adding_to_a_file_keeps_all_that_it_holds(tmp_path, encoding):
    text = "# Caf\u00e9\r\n[[rule]]\r\ntable = 't'  # Ours\r\nholds = '''a > 0'''"
    (path := tmp_path / "db.rules.toml").write_bytes(text.encode(encoding))
    new = DeclaredRule("t", "b <> '\"\\\x7f'\n[[rule]]", "\u00e9")
    add_rules(path, [new])
    assert read_rules(path) == (DeclaredRule("t", "a > 0"), new)
    assert path.read_bytes().startswith(text.encode())


def test_a_file_that_cannot_be_added_to_is_left_as_it_is(tmp_path):
    (path := tmp_path / "db.rules.toml").write_text(text := 'rule = [{table="t", holds="a"}]')
    with pytest.raises(DataError, match="cannot be added to"):
        add_rules(path, [DeclaredRule("t", "b")])
    assert path.read_text() == text


def test_a_stored_task_is_not_used_once_the_rules_have_changed(club, tmp_path):
    task, store = task_on(club, HEAVY), Store(tmp_path / "store", 10**8)

    def is_stored():
        return PreparedTasks(store=store).is_stored(task)

    prepared = PreparedTasks(store=store)
    prepared.hidden(task), prepared.meant(task)
    assert is_stored()
    path = declare(club, BMI)
    assert not is_stored()
    path.unlink()
    assert is_stored()


@pytest.mark.full
def test_a_server_prepares_with_the_rules_beside_a_link_and_sees_them_change(
    club, tmp_path, start_server
):
    (link := tmp_path / "club.sqlite").symlink_to(club)
    path = declare(link, BMI)
    task_on(link, "SELECT name FROM people WHERE band = 'high'")
    url = start_server("--data", str(tmp_path / "own.jsonl")).url

    def answered():
        with SQLEnvClient(base_url=url).sync() as client:
            client.reset(task_id="own/0")
            return client.step(SQLAction(action_type="answer", action_description=BY_FORMULA))

    assert not answered().observation.correct
    declare(link, RULES[1])
    assert answered().observation.correct
    path.write_text(path.read_text().replace("25", "20"))
    with pytest.raises(Exception, match=r"rule 2 .* is broken by this row"):
        answered()


def test_the_rules_beside_a_link_come_first(club, tmp_path):
    declare(club, "kilos < 0")
    (link := tmp_path / "club.sqlite").symlink_to(club)
    with pytest.raises(DataError, match="is broken"):
        Scorer().score(HEAVY, db=link, gold=HEAVY)
    declare(link, *RULES[:2])
    gold = "SELECT name FROM people WHERE band = 'high'"
    assert Scorer().score(BY_FORMULA, db=link, gold=gold).correct


def test_exposing_rows_obey_the_rules_and_come_with_how_to_declare_one(club):
    declare(club, *RULES)
    task, lucky = task_on(club, HEAVY), HEAVY.replace("25", "26")
    found = explain(PreparedTasks(), task, lucky)
    assert "declare a rule in db.rules.toml" in found.advice
    assert "[[rule]]" in findings_text(task, lucky, found)
    assert explain(PreparedTasks(), task, "SELECT 1").advice is None


@pytest.mark.full
@pytest.mark.parametrize("real", ["REAL", "double precision", "numeric"])
def test_rules_hold_on_postgres_for_a_dump_and_for_a_sqlite_file(make_database, tmp_path, real):
    if real == "REAL":
        database = make_database(CLUB.format(real=real))
        declare(database, *RULES, "iif(bmi > 25, 'high', 'fine') = band")
    else:
        (database := tmp_path / "club.sql").write_text(CLUB.format(real=real))
        declare(database, *RULES)
    scorer, gold = Scorer(), "SELECT name FROM people WHERE band = 'high'"
    right, lucky = (
        scorer.score(sql, db=database, gold=gold, engine="postgres") for sql in CASES[gold]
    )
    assert right.correct and lucky.miss == "hidden_data"
