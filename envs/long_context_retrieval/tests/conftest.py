# ruff: noqa: E402
import os
import sys

# The tests start many processes. With no cached bytecode, each would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

import pytest

from long_context_retrieval.config import Limits
from long_context_retrieval.dataset.bundle import build_bundle, from_sample
from long_context_retrieval.repl import Repl
from long_context_retrieval.tools.toolbox import Toolbox
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import open_registry


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("long_context_retrieval.config.user_cache_path", lambda _: cache)
        yield cache


@pytest.fixture(scope="session")
def contexts(tmp_path_factory):
    """The sample, built once. No test may change it."""
    out = tmp_path_factory.mktemp("contexts")
    build_bundle(from_sample(), out)
    return out


@pytest.fixture(scope="session")
def workspace(contexts):
    return Workspace(contexts / "workspace")


@pytest.fixture(scope="session")
def registry(workspace):
    with open_registry(workspace.registry) as registry:
        yield registry


@pytest.fixture(scope="session")
def ids(registry):
    return {doc.path.removesuffix(".pdf"): doc.document_id for doc in registry.documents()}


class Calls:
    """A toolbox's tools as attributes."""

    def __init__(self, toolbox):
        vars(self).update({tool.name: tool.call for tool in toolbox.tools})


@pytest.fixture
async def open_tools():
    """Starts the tools of one more rollout."""
    opened = []

    def start(workspace, **options):
        opened.append(Toolbox(workspace, **options))
        return Calls(opened[-1])

    yield start
    for toolbox in opened:
        await toolbox.__aexit__()


@pytest.fixture
def tools(open_tools, workspace):
    return open_tools(workspace)


@pytest.fixture
async def repl(workspace):
    limits = Limits(max_memory_mb=64, max_output_length=1000)
    async with Toolbox(workspace) as toolbox, Repl(toolbox.tools, limits) as repl:
        yield repl
