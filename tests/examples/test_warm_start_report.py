import json
import runpy
from pathlib import Path
from xml.etree import ElementTree

REPORT = Path(__file__).parents[2] / "examples" / "warm_start_report.py"


def evaluation(right):
    return [{"task_id": str(n), "correct": n in right, "score": n in right} for n in range(10)]


def test_a_run_is_reported_with_intervals_paired_changes_and_curves(tmp_path, capsys):
    stages = {
        "evaluate-base": evaluation([]),
        "evaluate-warm": evaluation(range(5)),
        "evaluate-grpo": evaluation(range(1, 9)),
        "warm-start": [{"loss": 1.5}, {"loss": 0.5}],
        "grpo": [{"reward": 0.0}, {"reward": 1.0}],
    }
    for name, result in stages.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"cpu_seconds": 60, "result": result}))
    runpy.run_path(str(REPORT))["main"](tmp_path)

    printed = capsys.readouterr().out
    assert "5 of 10 (50.0%) | 23.7% to 76.3% | 0.500 | 5, 0 | p = 0.062 |" in printed
    assert "| 4, 1 | p = 0.38 |" in printed
    assert "CPU minutes: 5.0" in printed
    _, rewards = ElementTree.parse(tmp_path / "training.svg").iterfind(".//{*}polyline")
    assert rewards.get("points") == "150.0,150.0 300.0,0.0"
