import json
import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from sql_env.cli.main import app
from sql_env.server.tasks.catalogue import load_catalogue

SCRIPT = "CREATE TABLE t(n); INSERT INTO t VALUES (1), (2)"
GOLD = "SELECT n FROM t"
# For each task, whether each sample is right. None is the endpoint's failure.
SAMPLES = [[1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0], [1, 0, None, None], [None] * 4]


@pytest.fixture(scope="module")
def own(make_tasks):
    return make_tasks(SCRIPT, *[GOLD] * len(SAMPLES), "SELECT nothing", "SELECT random() FROM t")


@pytest.fixture(scope="module")
def run(own, tmp_path_factory):
    """A real run's file, with answers as above in place of its own."""
    path = tmp_path_factory.mktemp("run") / "run.jsonl"
    flags = ["--data", own, "--split", "own", "--samples", 4, "--limit", len(SAMPLES)]
    assert CliRunner().invoke(app, ["eval", *map(str, flags), "--out", str(path)]).exit_code == 0
    header, *episodes = map(json.loads, path.read_text().splitlines())
    for episode in episodes:
        right = SAMPLES[int(episode["task_id"].removeprefix("own/"))][episode["sample"]]
        if right is None:
            episode |= {"verdicts": None, "failure": {"kind": "timeout", "message": "No reply"}}
        else:
            episode["answer"] = GOLD if right else "SELECT 1 UNION SELECT 2"
    path.write_text("".join(json.dumps(line) + "\n" for line in [header, *episodes]))
    return path


@pytest.fixture
def select(tmp_path):
    def select(*flags):
        out = tmp_path / "new/chosen.jsonl"
        arguments = ["data", "select", "--force", "--out", out, *flags]
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert out.exists() or result.exit_code
        result.tasks = [] if result.exit_code else list(load_catalogue([out]).splits["chosen"])
        result.ids = [task.id.removeprefix("chosen/") for task in result.tasks]
        return result

    return select


def test_a_run_keeps_the_tasks_that_it_solved_sometimes(select, own, run):
    result = select("--data", own, "--run", run)
    assert result.ids == ["own/2", "own/3", "own/4"]
    assert "3 that the run did not grade, 1 always solved, 1 never solved" in result.stderr


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (["--min-pass-rate", 0], [1, 2, 3, 4]),
        (["--max-pass-rate", 1], [0, 2, 3, 4]),
        (["--min-pass-rate", 0.5, "--max-pass-rate", 0.5], [4]),
        (["--limit", 2, "--difficulty", "easy", "--db-id", "db"], [2, 3]),
    ],
)
def test_bounds_are_kept_and_failures_do_not_count(select, own, run, flags, kept):
    assert select("--data", own, "--run", run, *flags).ids == [f"own/{n}" for n in kept]


def test_a_run_may_lie_in_the_folder_of_its_tasks(select, own, run, tmp_path):
    for path in (own, own.with_name("db.sqlite"), run):
        shutil.copy(path, tmp_path)
    assert len(select("--data", tmp_path, "--run", tmp_path / run.name).ids) == 3


def test_a_run_on_other_tasks_is_refused(select, own, run):
    assert "Give its --data" in select("--run", run).stderr
    other = own.parent / "other/own.jsonl"
    other.parent.mkdir()
    other.write_text(own.read_text().replace("What", "Who").replace("db.sql", "../db.sql"))
    assert "had another question" in select("--data", other, "--run", run).stderr


def test_a_runs_answers_are_graded_against_todays_golds(select, own, run, tmp_path):
    shutil.copy(own.with_name("db.sqlite"), tmp_path)
    lines = own.read_text().splitlines(keepends=True)
    lines[2], lines[3] = lines[2].replace(GOLD, "SELECT -n FROM t"), lines[3].replace(GOLD, "SELEC")
    (tmp_path / own.name).write_text("".join(lines))
    result = select("--data", tmp_path / own.name, "--run", run)
    assert (result.ids, "3 never solved" in result.stderr) == (["own/4"], True)


def test_a_run_of_every_kind_keeps_its_rates(select, every_kind, tmp_path):
    flags, path = (f"--data={every_kind}", "--split=vets"), tmp_path / "run.jsonl"
    CliRunner().invoke(app, ["eval", *flags, f"--out={path}"])
    header, *episodes = map(json.loads, path.read_text().splitlines())
    catalogue = load_catalogue([every_kind])
    for episode in episodes:
        turns = catalogue.get(episode["task_id"]).turns()
        for stored, turn in zip(episode.get("turns", [episode]), turns, strict=True):
            stored["answer"] = turn.gold
    next(each for each in episodes if each["task_id"] == "vets/chat")["turns"][-1]["answer"] = None
    path.write_text("".join(json.dumps(line) + "\n" for line in [header, *episodes]))
    ids = select(*flags, "--run", path, "--min-pass-rate=1", "--max-pass-rate=1").ids
    assert ids == ["vets/talk", "vets/fix", "vets/drop"]


def test_a_selected_task_is_the_same_task(select, own):
    extras = {"hint": "H", "evidence": "É", "ordered": False, "difficulty": "hard", "decimals": 0}
    tasks = [
        {"db": "school", "question": "A?", "query": "SELECT count(*) FROM students"},
        {"db": "db.sqlite", "question": "B?", "query": "SELECT {n, -n} FROM t", **extras},
    ]
    path = own.with_name("rich.json")
    path.write_text(json.dumps(tasks))
    chosen = select("--data", path, "--split", "rich").tasks
    originals = load_catalogue([path]).splits["rich"]
    assert chosen == [replace(t, id=f"chosen/{t.id}", split="chosen") for t in originals]


def test_unsound_golds_are_left_out_and_quickly_only_broken_ones(select, own):
    flags = "--data", own, "--split", "own"
    assert select(*flags).ids == [f"own/{n}" for n in range(6)]
    assert select(*flags, "--quick").ids[-2:] == ["own/5", "own/7"]


def test_weights_hold_in_every_part_until_a_split_runs_out(select, own):
    ids = select(
        "--data", own, "--split", "school=1", "--split", "own=3", "--split", "ecommerce=0"
    ).ids
    assert [task_id.split("/")[0] for task_id in ids] == ["own", "school", "own", "own"] * 2


def test_a_seed_makes_the_limit_a_sample_of_every_split(select):
    flags = "--split", "school", "--split", "ecommerce", "--quick", "--limit", 12, "--seed"
    ids = select(*flags, 1).ids
    assert (len(set(ids)), {task_id.split("/")[0] for task_id in ids}) == (
        12,
        {"school", "ecommerce"},
    )
    assert select(*flags, 1).ids == ids != select(*flags, 2).ids


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--split or --run"),
        (["--split", "scool"], "Did you mean school?"),
        (["--split", "school", "--min-pass-rate", 0.5], "needs --run"),
        (["--split", "school=2", "--split", "ecommerce"], "every split as NAME=WEIGHT"),
        (["--split", "school=2", "--split", "school=1"], "two weights"),
        (["--split", "school=-1"], "greater than or equal to 0"),
        (["--split", "school=nan"], "finite"),
        (["--run", "absent.jsonl"], "absent.jsonl: No such file"),
    ],
)
def test_a_bad_choice_says_why(select, flags, message):
    result = select(*flags)
    assert result.exit_code
    assert message in result.stderr


def test_a_range_with_no_task_says_what_was_left_out(select, own, run):
    result = select("--data", own, "--run", run, "--min-pass-rate", 0.9)
    assert "4 below --min-pass-rate" in result.stderr and "more --samples" in result.stderr


def test_the_source_is_never_replaced(select, own, run):
    for source in (own, run):
        assert (
            "is a source"
            in select("--data", own.parent / own.name, "--run", run, "--out", source).stderr
        )


def test_every_kind_is_selected_whole(select, every_kind):
    chosen = select("--data", every_kind, "--split=vets").tasks
    originals = load_catalogue([every_kind]).splits["vets"]
    assert [replace(task, id="", split="") for task in chosen] == [
        replace(task, id="", split="") for task in originals
    ]


def test_a_dialogue_whose_later_gold_fails_is_left_out(select, make_tasks):
    tasks = make_tasks(SCRIPT)
    turns = [{"question": "What?", "query": gold} for gold in (GOLD, "SELECT nothing")]
    lines = (json.dumps({"db": "db.sqlite", "turns": some}) for some in (turns, turns[:1] * 2))
    tasks.write_text("\n".join(lines))
    assert select("--data", tasks, "--split=own", "--quick").ids == ["own/1"]


def test_own_fields_are_kept(select, make_tasks, tmp_path):
    select("--data", make_tasks(SCRIPT, GOLD, tags=["a", 1.5]), "--split=own")
    assert json.loads((tmp_path / "new/chosen.jsonl").read_text())["tags"] == ["a", 1.5]


@pytest.mark.parametrize("is_link", [False, True])
def test_a_database_keeps_its_name_and_descriptions(select, tmp_path, write_database, is_link):
    database = write_database(tmp_path / "bird/dev_databases/shop/shop.sqlite", SCRIPT)
    (descriptions := database.with_name("database_description")).mkdir()
    if is_link:
        database.symlink_to(database.rename(tmp_path / "3f9a"))
    task = {"question_id": 7, "db_id": "shop", "question": "N?", "SQL": GOLD}
    (tmp_path / "bird/dev.json").write_text(json.dumps([task]))
    [chosen] = select("--data", tmp_path / "bird", "--split=bird-dev").tasks
    assert (chosen.database.name, chosen.database.descriptions.resolve()) == ("shop", descriptions)


def test_a_file_never_takes_the_place_of_a_built_in_database(select, tmp_path, write_database):
    write_database(tmp_path / "new/school.sqlite")
    assert "in place of the built-in school" in select("--split=school", "--limit=1").stderr
    assert not (tmp_path / "new/chosen.jsonl").exists()


def test_a_selection_beside_spider_may_be_made_again(select, make_spider, tmp_path):
    flags = "--data", make_spider(tmp_path / "new"), "--quick", "--split"
    assert select(*flags, "spider-dev").ids == select(*flags, "spider-dev").ids == ["spider-dev/1"]
    assert "is a source" in select(*flags, "chosen").stderr
