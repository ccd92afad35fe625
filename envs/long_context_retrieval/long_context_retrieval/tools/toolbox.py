"""One rollout's tools, and the private state behind them."""

import asyncio
import inspect
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from pydantic import validate_call

from long_context_retrieval.errors import ToolError
from long_context_retrieval.tools.artifacts import Artifact, ArtifactTools
from long_context_retrieval.tools.files import FileTools
from long_context_retrieval.tools.graph import GraphTools
from long_context_retrieval.tools.sql import SqlTools
from long_context_retrieval.tools.vectors import VectorTools
from long_context_retrieval.worker import Worker, WorkerStopped
from long_context_retrieval.workspace.layout import Workspace

# The backstop for work that SQLite does not count, and the only bound on a graph algorithm.
SECONDS_PER_CALL = 15.0


@dataclass(frozen=True)
class Tool:
    name: str
    manual: str
    call: Callable[..., Awaitable[object]]
    timed: bool = True
    """Whether the wait counts against the cell's time limit."""


def manual_of(function: Callable[..., object]) -> str:
    """The signature and docstring, so that what a model is told cannot drift from the code."""
    parameters = inspect.signature(function).parameters.values()
    bare = ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)
    return f"{function.__name__}({bare}): {' '.join((function.__doc__ or '').split())}"


class Toolbox:
    """A model and its sub-models share one. Whatever they wrote is discarded on exit."""

    def __init__(self, workspace: Workspace, seconds_per_call: float = SECONDS_PER_CALL) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="long-context-retrieval-")
        self._worker = Worker(seconds_per_call)
        # One thread: calls never overlap, so the tools need no locks.
        self._thread = ThreadPoolExecutor(1, "toolbox")
        scratch = Path(self._scratch.name)
        sql = SqlTools(workspace, scratch, self._worker)
        files = FileTools(workspace)
        self._vectors = VectorTools(workspace, sql)
        self._artifacts = ArtifactTools(sql, files)
        functions: list[Callable[..., object]] = [
            sql.text_search,
            sql.sql_query,
            sql.sql_write,
            self._vectors.vector_search,
            self._vectors.vector_get,
            self._vectors.vector_upsert,
            self._vectors.vector_delete,
            GraphTools(workspace, scratch, self._worker, sql).graph_query,
            files.list_files,
            files.read_file,
            files.write_file,
            self._artifacts.register_artifact,
        ]
        self.tools = [
            Tool(function.__name__, manual_of(function), partial(self._call, function))
            for function in functions
        ]
        self._checked = cache(validate_call)
        self.calls: Counter[str] = Counter()

    @property
    def artifacts(self) -> list[Artifact]:
        return self._artifacts.registered

    async def _call(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        self.calls[function.__name__] += 1
        try:
            return await asyncio.wrap_future(
                self._thread.submit(self._checked(function), *args, **kwargs)
            )
        except WorkerStopped as error:
            raise ToolError(f"the call {error} and was undone") from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # Queued behind any call still running, and finished even if the rollout is cancelled.
        closed = self._thread.submit(self._close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))

    def _close(self) -> None:
        self._worker.close()
        self._vectors.close()
        self._scratch.cleanup()
