import ast
import re
from pathlib import Path

import pytest
from typer.main import get_command

from sql_env import SQLObservation
from sql_env.cli.main import app
from sql_env.options import ResetOptions
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.settings import Settings

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def test_every_setting_is_in_the_reference_with_its_default():
    for name, field in Settings.model_fields.items():
        [row] = re.findall(rf"^\|[^|]*`{Settings.variable(name)}`.*", REFERENCE, re.MULTILINE)
        if isinstance(field.default, (int, float, str)):
            assert f"`{str(field.default).removesuffix('.0')}`" in row


def test_the_reference_names_the_sqlite_in_use():
    assert f"run on SQLite {DEFAULT_ENGINE.version}," in REFERENCE


def test_every_source_path_in_the_docs_exists():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"[` ]((?:server|agents|datatools|cli|tests)/[\w/.]*)[` ]", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_command_is_in_the_reference():
    commands = get_command(app).commands
    names = [*commands, *(f"data {name}" for name in commands["data"].commands)]
    assert [name for name in names if f"`sql-env {name}" not in REFERENCE] == []


def test_the_cache_environment_imports_only_documented_names():
    pages = REFERENCE + (ROOT / "docs/deployment.md").read_text()
    files = [*ROOT.glob("envs/cache_env/*.py"), *ROOT.glob("envs/cache_env/[!.]*/*.py")]
    imports = [
        node
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sql_env")
    ]
    names = {name for node in imports for name in (node.module, *(a.name for a in node.names))}
    assert "base_app" in names
    assert {name for name in names if f"`{name}`" not in pages} == set()


def test_every_option_and_observation_field_is_described():
    page = (ROOT / "docs/episodes.md").read_text()
    names = {*ResetOptions.model_fields, *SQLObservation.model_fields} - {"metadata"}
    assert {name for name in names if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_every_page(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
