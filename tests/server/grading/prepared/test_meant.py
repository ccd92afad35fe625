import json

import pytest
from typer.testing import CliRunner

from sql_env import Scorer, SQLEnvironment
from sql_env.agents.targets import TaskFilter, target_for
from sql_env.cli.main import app
from sql_env.errors import NotFoundError
from sql_env.integrations.settings import trainable_tasks
from sql_env.server.episode.resources import load_resources, settings_for
from sql_env.server.kinds import kind_of

ENGINES = ["sqlite", pytest.param("postgres", marks=pytest.mark.full)]
CARS = """
CREATE TABLE makers (code TEXT PRIMARY KEY, country TEXT);
CREATE TABLE cars (
    id INTEGER PRIMARY KEY, name TEXT, power TEXT, price INT, maker TEXT, zip TEXT, room TEXT
);
CREATE TABLE gaps (n INT);
INSERT INTO gaps VALUES (30), (''), (4), (100);
INSERT INTO makers VALUES ('FI', 'Italy '), ('VO', 'Sweden');
INSERT INTO cars VALUES
    (1, 'Panda', '60', 9, ' FI', '0170', '12A'), (2, 'Uno', '95', NULL, ' FI', '901', '7'),
    (3, 'Amazon', '155', 30, ' VO', '0330', '30'), (4, 'Duett', '200', 41, ' VO', '1200', '110'),
    (5, 'Tipo', 'null', 12, ' FI', '0550', '9'), (6, 'Sport', '110', 25, ' VO', '88', '41');
"""
POWER = "CAST(nullif(power, 'null') AS INT)"
NAMES = "SELECT name FROM cars"
WRONG = {
    f"{NAMES} WHERE power > 150": ("text_numbers", f"{NAMES} WHERE {POWER} > 150"),
    "SELECT max(power) FROM cars": ("text_numbers", f"SELECT max({POWER}) FROM cars"),
    "SELECT name, power FROM cars ORDER BY 2 LIMIT 1": (
        "text_numbers",
        f"SELECT name, power FROM cars WHERE power != 'null' ORDER BY {POWER} LIMIT 1",
    ),
    f"{NAMES} WHERE power = (SELECT min(power) FROM cars)": (
        "text_numbers",
        f"{NAMES} WHERE {POWER} = (SELECT min({POWER}) FROM cars)",
    ),
    f"{NAMES} WHERE power IN (SELECT max(power) FROM cars)": (
        "text_numbers",
        f"{NAMES} WHERE {POWER} = (SELECT max({POWER}) FROM cars)",
    ),
    f"{NAMES} WHERE power >= '100'": ("text_numbers", f"{NAMES} WHERE {POWER} >= 100"),
    "SELECT price FROM cars WHERE name = 'panda'": (
        "misspelt",
        "SELECT price FROM cars WHERE name = 'Panda'",
    ),
    f'{NAMES} WHERE name != "uno"': ("misspelt", f"{NAMES} WHERE lower(name) != 'uno'"),
    "SELECT code FROM makers WHERE country IN ('Italy', 'Spain')": (
        "misspelt",
        "SELECT code FROM makers WHERE trim(country) IN ('Italy', 'Spain')",
    ),
    f"{NAMES} JOIN makers ON maker = code WHERE country = 'Sweden'": (
        "misspelt",
        f"{NAMES} JOIN makers ON trim(maker) = code WHERE country = 'Sweden'",
    ),
    f"{NAMES} ORDER BY price LIMIT 1": (
        "null_minimum",
        f"{NAMES} WHERE price IS NOT NULL ORDER BY price LIMIT 1",
    ),
    "SELECT room FROM cars WHERE id = (SELECT id FROM cars ORDER BY price LIMIT 1)": (
        "null_minimum",
        "SELECT room FROM cars WHERE price = (SELECT min(price) FROM cars)",
    ),
}
SOUND = [
    f"{NAMES} WHERE name = 'Panda'",
    f"{NAMES} WHERE name = 'Beetle'",
    f"{NAMES} WHERE name = 'panda' COLLATE NOCASE",
    "SELECT id FROM (SELECT id, lower(name) AS name FROM cars) WHERE name = 'panda'",
    f"{NAMES} ORDER BY zip",
    f"{NAMES} ORDER BY room",
    "SELECT n FROM gaps ORDER BY n",
    f"{NAMES} ORDER BY price NULLS FIRST LIMIT 1",
    f"{NAMES} ORDER BY price DESC LIMIT 1",
]


@pytest.fixture(scope="module")
def file(make_tasks):
    return make_tasks(CARS, *WRONG, *SOUND)


def kind_at(data, task_id):
    resources = load_resources(settings_for(data))
    return kind_of(resources.prepared, resources.on_engine(resources.catalogue.get(task_id)))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("position", range(len(WRONG)))
def test_what_a_wrong_gold_meant_is_right_too(file, position, engine):
    _, answer = list(WRONG.values())[position]
    scorer, task_id = Scorer(file, engine=engine), f"own/{position}"
    assert scorer.score(answer, task_id).reward == 1
    assert scorer.score(answer, task_id, reward="binary").reward == 1
    assert not scorer.score(answer, task_id, verifier="spider").correct
    assert not scorer.score(answer, task_id, verifier="bird").correct


@pytest.mark.parametrize(("position", "gold"), list(enumerate(WRONG)))
def test_a_wrong_gold_is_audited_and_still_plays_by_id(file, position, gold):
    found = kind_at(file, f"own/{position}").audit()
    assert WRONG[gold][0] in {finding.fault for finding in found if finding.meant}
    env = SQLEnvironment(data=file)
    env.reset(task_id=f"own/{position}")
    assert env.step(gold).reward == 1


def test_the_meant_result_cannot_be_pasted(file):
    assert Scorer(file).score("SELECT 200", "own/1").reward == 0


def test_no_draw_demonstration_or_selection_holds_a_wrong_gold(file, tmp_path):
    sound = {f"own/{len(WRONG) + n}" for n in range(len(SOUND))}
    env = SQLEnvironment(data=file)
    assert {env.reset(seed=seed).task_id for seed in range(100)} == sound
    for command, field in ((["demos"], "task_id"), (["data", "select"], "id")):
        out = tmp_path / f"{field}.jsonl"
        CliRunner().invoke(app, [*command, "--split=own", f"--data={file}", f"--out={out}"])
        assert {json.loads(line)[field] for line in out.read_text().splitlines()} == sound


def test_a_task_with_a_repaired_reading_counts_as_prepared(file):
    result = CliRunner().invoke(
        app, ["data", "prepare", "--split=own", f"--data={file}", "--jobs=1"]
    )
    assert result.exit_code == 0, result.output


@pytest.mark.full
def test_no_trainers_data_set_holds_a_wrong_gold_even_from_a_server(file, start_server):
    sound = [f"own/{len(WRONG) + n}" for n in range(len(SOUND))]
    for target in (target_for(data=file), target_for(url=start_server(f"--data={file}").url)):
        assert [task.task_id for task in trainable_tasks(target, TaskFilter("own"))] == sound


def test_a_wrong_gold_is_not_drawn_even_if_nothing_else_matches(make_tasks):
    with pytest.raises(NotFoundError, match="data check"):
        SQLEnvironment(data=make_tasks(CARS, next(iter(WRONG)))).reset()


def test_a_slip_that_changes_no_result_allows_both_readings_and_is_drawn(make_tasks):
    gold = f"{NAMES} WHERE power > 150 AND price > 20"
    file = make_tasks(CARS, gold)
    assert SQLEnvironment(data=file).reset().task_id == "own/0"
    answers = gold, f"{NAMES} WHERE {POWER} > 150 AND price > 20"
    assert [Scorer(file).score(sql, "own/0").reward for sql in answers] == [1, 1]


SALES = """
CREATE TABLE sales (id INT PRIMARY KEY, team TEXT, year TEXT, day TEXT, account TEXT, note TEXT);
WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 19)
INSERT INTO sales SELECT i, char(65 + i % 3), 2020 + i / 4,
    (2020 + i / 4) || '0' || (1 + i % 9) || 15,
    substr((3 + i % 3) || '10', 1, 1 + i % 4), iif(i % 7, 'paid', ' ') FROM n;
"""
LATEST = "(SELECT max(year) FROM sales)"


@pytest.mark.parametrize(
    "gold",
    [
        f"SELECT id FROM sales WHERE year IN {LATEST}",
        f"SELECT id FROM sales WHERE {LATEST} = year",
        f"SELECT count(*) FROM sales WHERE year <> {LATEST}",
        "SELECT id FROM sales WHERE (team, year) IN (SELECT team, max(year) FROM sales GROUP BY 1)",
        "SELECT id FROM sales JOIN (SELECT max(year) AS latest FROM sales) ON year = latest",
        "WITH m AS (SELECT max(year) AS latest FROM sales) SELECT id FROM sales, m"
        " WHERE year = latest",
        "SELECT min(year) || '-' || max(year) FROM sales",
        "SELECT count(*) FROM sales WHERE day >= '2024'",
        "SELECT count(*) FROM sales WHERE day BETWEEN 202301 AND 202307",
        "SELECT count(*) FROM sales WHERE year < '203' AND team = 'A'",
        "SELECT id FROM sales WHERE account >= '4' AND account < '5'",
        "SELECT CAST(id AS NUMERIC) / 10 FROM sales WHERE year > '2021'",
        "SELECT id FROM sales WHERE note = '' OR team = 'A'",
        f"DELETE FROM sales WHERE year NOT IN {LATEST}",
        "DELETE FROM sales WHERE day >= '2024'",
    ],
)
def test_a_gold_that_is_right_as_text_is_not_taken_for_wrong(make_tasks, gold):
    fields = {"version": 2, "kind": "write"} if gold.startswith("DELETE") else {}
    found = kind_at(make_tasks(SALES, gold, **fields), "own/0").audit()
    assert not [finding for finding in found if finding.meant]


def test_a_write_is_read_as_it_was_meant_too(make_tasks):
    golds = "DELETE FROM cars WHERE name = 'panda'", "UPDATE cars SET name = 'panda' WHERE id < 3"
    file = make_tasks(CARS, *golds, version=2, kind="write")
    assert Scorer(file).score("DELETE FROM cars WHERE name = 'Panda'", "own/0").reward == 1
    assert not Scorer(file).score("UPDATE cars SET name = 'Panda' WHERE id < 3", "own/1").correct
    assert [kind_at(file, f"own/{n}").can_be_drawn() for n in (0, 1)] == [False, True]


def test_check_says_what_a_wrong_gold_means(file):
    said = CliRunner().invoke(app, ["data", "check", "--split=own", f"--data={file}"]).stdout
    assert "own/6  misspelt: cars.name has no 'panda', but has 'Panda'" in said
    assert "It means: SELECT price FROM cars WHERE name = 'Panda'" in said
    assert f"{len(WRONG)} never sampled" in said


SPIDER = {
    125: "SELECT count(*) FROM cars_data WHERE CAST(horsepower AS INT) > 150",
    387: "SELECT name FROM teacher WHERE hometown != 'Little Lever Urban District'",
    554: "SELECT cell_mobile_number FROM students"
    " WHERE first_name = 'Timmothy' AND last_name = 'Ward'",
    583: "SELECT first_name FROM students JOIN addresses ON permanent_address_id = address_id"
    " WHERE country = 'Haiti' OR cell_mobile_number = '09700166582'",
    810: "SELECT sum(population), avg(surfacearea) FROM country"
    " WHERE continent = 'North America' AND surfacearea > 3000",
}


@pytest.mark.parametrize("position", SPIDER)
def test_right_answers_to_wrong_spider_golds_get_full_marks(spider, position):
    assert Scorer(spider).score(SPIDER[position], f"spider-dev/{position}").reward == 1
    assert not kind_at(spider, f"spider-dev/{position}").can_be_drawn()
