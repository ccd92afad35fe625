"""The package as its users get it: from a wheel or a git URL, with freshly resolved packages."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import PurePosixPath

import httpx
import pytest

NOT_SHIPPED = {"benchmarks", "docs", "envs", "examples", "tests"}
HEAVY = {"fastapi", "httpx", "numpy", "openenv", "pydantic", "ray", "sqlalchemy", "sqlglot"}
HEAVY |= {"mcp", "prompt_toolkit", "tokenizers", "torch", "transformers"}

PLAY = """
import sys, sql_env.startup
sql_env.startup.skip_stock_web_ui()
from sql_env import SQLAction, SQLEnvClient
assert sql_env.__file__.startswith(sys.prefix), sql_env.__file__
with SQLEnvClient(sys.argv[1]).sync() as env:
    env.reset(task_id="ecommerce/1")
    print(env.step(SQLAction(action_type="answer", action_description=sys.argv[2])).reward)
"""


@pytest.fixture(scope="module")
def package_files(source_files):
    """Every file of the tree that belongs to the package."""
    return {
        file
        for file in source_files
        if file.parts[0] not in NOT_SHIPPED and not file.parts[0].startswith(".")
        if len(file.parts) > 1 or file.suffix in (".py", ".typed", ".yaml")
    }


def test_pyproject_lists_every_sub_package_and_data_file(root, package_files):
    listed = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    modules = {file for file in package_files if file.suffix == ".py"}
    assert set(listed["packages"]) == {".".join(["sql_env", *m.parent.parts]) for m in modules}

    data = {
        file.relative_to(root)
        for package, patterns in listed["package-data"].items()
        for pattern in patterns
        for file in root.joinpath(*package.split(".")[1:]).glob(pattern)
    }
    assert package_files - modules - data == set()


def test_help_imports_nothing_heavy(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "sql_env.cli.main", "--help"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Commands:" in done.stdout and "typer" in imported
    assert not imported & HEAVY


@pytest.fixture(scope="module")
def wheel(checkout, run, tmp_path_factory):
    """Built from the source distribution, which proves that one too."""
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--out-dir", folder, checkout)
    return next(folder.glob("*.whl"))


@pytest.mark.full
def test_the_wheel_holds_the_package_and_nothing_else(wheel, package_files):
    with zipfile.ZipFile(wheel) as archive:
        names = [PurePosixPath(name) for name in archive.namelist()]
    metadata = {name for name in names if name.parts[0].endswith(".dist-info")}
    assert set(names) - metadata == {PurePosixPath("sql_env", file) for file in package_files}
    assert {"py.typed", "ecommerce.jsonl", "index.html", "LICENSE"} <= {n.name for n in names}


@pytest.mark.full
@pytest.mark.parametrize(("source", "version"), [("wheel", "3.11"), ("git", ">=3.12")])
def test_an_install_serves_plays_and_runs_its_command_from_any_folder(
    source, version, find_python, wheel, checkout, run, serving, gold, tmp_path, tmp_path_factory
):
    venv = tmp_path_factory.mktemp("venv")
    run("uv", "venv", "--no-project", "--python", find_python(version), venv)
    python = venv / "bin/python"
    requirement = wheel if source == "wheel" else f"git+{checkout.as_uri()}"
    run("uv", "pip", "install", "--python", python, requirement, cwd=tmp_path)
    [origin] = venv.glob("lib/*/site-packages/openenv_sql_env-*/direct_url.json")
    assert ("vcs_info" in json.loads(origin.read_text())) == (source == "git")

    listing = run(venv / "bin/sql-env", "data", "list", cwd=tmp_path)
    assert "ecommerce" in listing and "school" in listing

    def start(port):
        return subprocess.Popen(venv / "bin/server", cwd=tmp_path, env=os.environ | {"PORT": port})

    with serving(start) as (_, url):
        assert run(python, "-c", PLAY, url, gold, cwd=tmp_path) == "1.0\n"
        assert "<html" in httpx.get(url, follow_redirects=True).text
    assert not any(tmp_path.iterdir())
