"""The import rules of docs/architecture.md."""

import ast
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("agents", "cli", "data", "datatools", "integrations", "server")
SOURCES = [*ROOT.glob("*.py"), *(path for name in PACKAGES for path in (ROOT / name).rglob("*.py"))]
NAMES = [path.relative_to(ROOT).as_posix() for path in SOURCES]
# This file lists the engines, which are built on its neighbours.
COMPOSERS = {"server/engines/registry.py"}

# A part may import from its own layer and from those below it.
LAYERS = [
    "__init__ inference cli integrations server.app",
    "agents datatools",
    "client server.__init__",
    "server.routes",
    "server.sql_environment server.scoring",
    "server.episode server.settings",
    "server.host",
    "server.explanation",
    "server.kinds",
    "server.verifier",
    "server.grading",
    "server.tasks server.chat",
    "server.actions",
    "data",
    "server.engines",
    "server.files server.child server.processes server.blocking",
    "models",
    "grades startup",
    "options",
    "errors vocabulary",
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer.split()}

WEB = ("fastapi", "starlette", "openenv", "sql_env.models")
OF_SQL = ("episode", "actions", "settings", "sql_environment", "verifier", "grading")
FORBIDDEN = {
    "": ("envs", "sql_env.envs", "cache_env", "long_context_retrieval", "tests", "benchmarks"),
    "integrations/": ("sql_env.cli",),
    "options.py": WEB,
    "client.py": ("sql_env.server", "sql_env.data"),
    "server/": ("sql_env.client", "torch"),
    "server/host/": (
        "sql_env.models",
        "sql_env.data",
        *(f"sql_env.server.{name}" for name in (*OF_SQL, "tasks", "chat")),
    ),
    "server/grading/": WEB,
    "server/tasks/": WEB,
    "server/chat/": WEB,
    "server/engines/": WEB,
}

DRIVERS = ("apsw", "sqlite3", "psycopg", "psycopg2", "pymysql", "duckdb")
DIALECT_MODULES = ("sqlalchemy.dialects", "sqlglot.dialects")
DIALECTS = {"sqlite", "postgres", "postgresql", "mysql", "mariadb", "mssql", "duckdb"}
ENGINE_PACKAGES = [
    f"sql_env.server.engines.{path.parent.name}"
    for path in ROOT.glob("server/engines/*/__init__.py")
]
PAST_THE_CONTRACT = {
    # The built-in databases are built as SQLite files in memory.
    ("data/__init__.py", "sql_env.server.engines.sqlite.survey"),
    # An import reads any server, and writes a SQLite file.
    ("datatools/importing/", "sql_env.server.engines.external"),
    ("datatools/importing/", "sql_env.server.engines.sqlite.writer"),
    # HTTP episodes and the index of a task file are kept in files on which no agent's SQL runs.
    ("server/tasks/table.py", "sql_env.server.engines.sqlite.bookkeeping"),
    ("server/host/store.py", "sql_env.server.engines.sqlite.bookkeeping"),
}


@pytest.fixture(scope="module")
def nodes():
    return [
        (file, node) for file in NAMES for node in ast.walk(ast.parse((ROOT / file).read_text()))
    ]


@pytest.fixture(scope="module")
def imports(nodes):
    found = []
    for file, node in nodes:
        if isinstance(node, ast.Import):
            found += [(file, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [(file, f"{node.module}.{alias.name}") for alias in node.names]
    return found


def within(module, *packages):
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def depth_of(module):
    depths = [depth for part, depth in DEPTH.items() if within(module, f"sql_env.{part}")]
    assert depths, f"{module} is in no layer: add it to LAYERS and to docs/architecture.md"
    return depths[0]


def module_of(file):
    return f"sql_env.{file.removesuffix('.py').replace('/', '.')}"


def assert_only(found, exceptions):
    """Each import found is one of the exceptions, and each exception is still needed."""
    uses = {
        (file, module): {e for e in exceptions if file.startswith(e[0]) and within(module, e[1])}
        for file, module in found
    }
    assert [use for use, excuses in uses.items() if not excuses] == []
    assert set().union(*uses.values()) == exceptions


def test_imports_run_one_way(imports):
    own = [(file, module) for file, module in imports if within(module, "sql_env")]
    assert [(f, m) for f, m in own if depth_of(m) < depth_of(module_of(f))] == []


@pytest.fixture(scope="module")
def graph(imports):
    """For each source file, the source files that it imports anywhere, even only for types."""
    files = {module_of(file).removesuffix(".__init__"): file for file in NAMES}
    found = {file: set() for file in NAMES}
    for file, module in imports:
        if target := files.get(module) or files.get(module.rpartition(".")[0]):
            found[file].add(target)
    return found


def test_no_module_imports_itself_through_others(graph):
    assert len(list(TopologicalSorter(graph).static_order())) == len(NAMES)


def test_no_two_folders_import_each_other(graph):
    """A file directly in the root or in `server/` has a layer of its own, as a folder has."""

    def part(file):
        folder = file.rpartition("/")[0]
        return file if folder in ("", "server") or file in COMPOSERS else folder

    folders = defaultdict(set)
    for file, targets in graph.items():
        folders[part(file)] |= {part(target) for target in targets} - {part(file)}
    assert "server/grading/hidden" in TopologicalSorter(folders).static_order()


@pytest.mark.parametrize("place", FORBIDDEN)
def test_a_part_knows_nothing_of_what_it_is_kept_from(imports, place):
    own = [(file, module) for file, module in imports if file.startswith(place)]
    assert own
    assert not [(file, module) for file, module in own if within(module, *FORBIDDEN[place])]


def test_only_the_engines_import_a_driver(imports):
    files = {file for file, module in imports if within(module, *DRIVERS, *DIALECT_MODULES)}
    assert files
    assert not [file for file in files if not file.startswith("server/engines/")]


def test_only_the_engines_name_a_dialect(nodes):
    """Prose may mention one, as a help text does. A string that is a dialect's name may not."""
    files = {
        file
        for file, node in nodes
        if isinstance(node, ast.Constant) and str(node.value).lower() in DIALECTS
    }
    # The values of the `engine` option are among the words that every part shares.
    assert [file for file in files if not file.startswith("server/engines/")] == ["vocabulary.py"]


def test_an_engine_is_reached_through_the_contract(imports):
    outside = [(file, module) for file, module in imports if not file.startswith("server/engines/")]
    assert_only([(f, m) for f, m in outside if within(m, *ENGINE_PACKAGES)], PAST_THE_CONTRACT)


def test_the_tests_mirror_the_source():
    tests = ROOT / "tests"
    folders = {path.parent.relative_to(tests).as_posix() for path in tests.rglob("test_*.py")}
    assert {name for name in folders if not (ROOT / name).is_dir()} <= {"packaging", "release"}
    assert set(PACKAGES) <= folders | {name.split("/")[0] for name in folders}


def test_no_root_module_hides_another_package_when_the_root_is_on_the_path():
    others = {
        n for n, owners in packages_distributions().items() if "openenv-sql-env" not in owners
    }
    names = {path.stem for path in ROOT.glob("*.py")} | set(PACKAGES)
    assert not names & (others | sys.stdlib_module_names) - {"__init__"}
