import shutil

import pytest

from sql_env.agents.evaluation.html_report import report_html
from sql_env.agents.evaluation.run_file import read_run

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
    return report_html(read_run(evaluate.out))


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
    html = report_html(read_run(evaluate.out))
    assert "no_access" in html
    assert "Accuracy" not in html


@pytest.mark.full
def test_episodes_can_be_browsed_with_nothing_but_the_file(html, tmp_path):
    from playwright.sync_api import sync_playwright

    file = tmp_path / "report.html"
    file.write_text(html, "utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(file.as_uri())

        assert page.inner_text(".lead dd").startswith("50.0%")
        assert page.locator(".row .badge").all_inner_texts()[::2] == ["correct", "failed"]
        page.locator(".row").last.click()
        assert MARKUP in page.inner_text("#episode .notice")
        page.keyboard.press("ArrowUp")
        assert page.inner_text("#episode .reply") == f"QUERY SELECT '{MARKUP}'"

        page.select_option("#outcome", "Rules disagree")
        assert page.locator(".row code").all_inner_texts() == ["own/1"]
        page.fill("#search", "age > 5")
        assert page.inner_text("#episode") == "No episode matches."
        assert (requests, complaints, page.locator("img").count()) == ([file.as_uri()], [], 0)
