import json

import pytest

from sql_env import Scorer
from sql_env.errors import UsageError
from sql_env.server.episode.resources import load_resources, settings_for
from sql_env.server.kinds import kind_of

pytestmark = pytest.mark.full


def test_spider_dev_plays(spider):
    """Grading all of it takes minutes, and is left to benchmarks/postgres.py."""
    resources, scorer = load_resources(settings_for(spider)), Scorer(spider, engine="postgres")
    played = 0
    for task in resources.catalogue.splits["spider-dev"]:
        gold = resources.on_engine(task, "postgres").gold
        try:
            grade = scorer.score(gold, task.id, verifier="spider" if task.index % 16 else "robust")
        except UsageError:
            continue
        assert grade.reward == 1.0, task.id
        played += 1
    assert played >= 955


@pytest.mark.parametrize("name", ["bird", "defog", "pgexercises"])
def test_published_dumps_load_and_their_golds_score_in_full(name, public_data, tmp_path):
    folder, path = public_data / "beyond_spider" / name / "postgres", tmp_path / "own.jsonl"
    records = list(map(json.loads, (folder / "golds.jsonl").read_text().splitlines()))[::10]
    tasks = (
        {"db": f"{folder / r['db']}.sql", "question": r["question"], "query": r["golds"][0]}
        for r in records
    )
    path.write_text("\n".join(json.dumps(task | {"engine": "postgres"}) for task in tasks))
    resources, scorer = load_resources(settings_for(path)), Scorer(path)
    for task in resources.catalogue.splits["own"]:
        if "broken" not in [finding.fault for finding in kind_of(resources.prepared, task).audit()]:
            assert scorer.score(task.gold, task.id).reward == 1.0, task.gold
            records.pop()
    assert len(records) <= 1
