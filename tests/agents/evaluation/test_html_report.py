import pytest

from sql_env.agents.evaluation.html_report import NotedRun, report_html
from sql_env.agents.runs.run_file import read_run

MARKUP = "</script><!--<img src=x onerror=document.title=1>{{ 7 * 7 }}"


@pytest.fixture
def html(evaluate, model_server):
    model_server.script(
        "ANSWER SELECT count(*) FROM pets WHERE age > 5",
        f"QUERY SELECT '{MARKUP}'",
        "ANSWER SELECT 2",
        (400, MARKUP, {}),
    )
    evaluate("--model", MARKUP)
    return report_html([NotedRun(read_run(evaluate.out))])


def test_a_runs_text_never_becomes_markup(html):
    assert "<img" not in html
    assert html.count("</script>") == 2
    assert "{{ 7 * 7 }} on own" in html


def test_the_page_says_what_its_figures_leave_out(html):
    assert "The figures cover 2 of 3 episodes" in html
    assert "exam mode" in html


def test_a_run_with_nothing_graded_has_a_page_with_no_accuracy(evaluate, model_server):
    model_server.script((401, "no", {}))
    evaluate()
    html = report_html([NotedRun(read_run(evaluate.out))])
    assert "no_access" in html
    assert "Accuracy" not in html
