"""The golds of Spider that `data check` doubts, printed for reading.

    uv run python benchmarks/wrong_golds.py $SQL_ENV_TEST_DATA

Seven published systems' answers to the dev split stand for seven samples of a run.
"""

import sys
from pathlib import Path

from sql_env.datatools.answers import read_answers
from sql_env.datatools.checking import Sample, outvoted
from sql_env.options import EpisodeOptions
from sql_env.server.episode.resources import load_resources, settings_for
from sql_env.server.grading.audit import fan_outs

SYSTEMS = ("c3", "codes_7b", "dail_sql", "din_sql", "graphix_3b_picard", "resdsql_3b", "supersql")


def main(data: Path) -> None:
    resources = load_resources(settings_for(data / "spider"))
    catalogue, options = resources.catalogue, EpisodeOptions()
    dev = catalogue.split("spider-dev")
    answers = [read_answers(data / "predictions" / f"{name}.sql", dev) for name in SYSTEMS]
    found = []
    for task in catalogue.select(["spider-dev"]):
        samples = [Sample(own[task.index], options) for own in answers]
        found += [(task, finding) for finding in outvoted(resources, task, samples)]
    for task in catalogue.select(["spider-train", "spider-others"]):
        found += [(task, finding) for finding in fan_outs(resources.prepared, task)][:1]
    for task, finding in found:
        print(f"{task.id}  {finding.fault}: {finding.message}")
        print(*filter(None, ["", task.question, task.gold, finding.rival]), sep="\n    ")
    for fault in ("outvoted", "fan_out"):
        print(f"{fault}: {sum(finding.fault == fault for _, finding in found)} tasks")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
