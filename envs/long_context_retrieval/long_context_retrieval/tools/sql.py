"""SQL and keyword search over the registry, and SQL over a scratch database."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from long_context_retrieval.errors import ToolError
from long_context_retrieval.tools import sqlite_guard
from long_context_retrieval.tools.arguments import HitCount, Passage
from long_context_retrieval.tools.sqlite_guard import Database, Params, Row
from long_context_retrieval.worker import Worker
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import open_registry

Statement = Annotated[str, Field(min_length=1, max_length=100_000)]
DatabaseName = Literal["registry", "scratch"]


class SqlTools:
    def __init__(self, workspace: Workspace, scratch: Path, worker: Worker) -> None:
        self._workspace = workspace
        self._worker = worker
        self._databases = {
            "registry": Database(scratch / "registry.sqlite", shared=workspace.registry),
            "scratch": Database(scratch / "scratch.sqlite"),
        }

    def text_search(
        self, query: Passage, k: HitCount = 10, document_id: str | None = None
    ) -> list[dict[str, object]]:
        """The best pages for plain keywords: [{document_id, path, page, score, snippet}]."""
        with open_registry(self._workspace.registry) as registry:
            if document_id is not None and registry.document(document_id) is None:
                raise ToolError(f"no document has the id {document_id!r}")
            return [asdict(match) for match in registry.search(query, k, document_id)]

    def sql_query(
        self, sql: Statement, params: Params = (), db: DatabaseName = "registry"
    ) -> list[Row]:
        """Run one SQLite SELECT, with ? or :name parameters, and return its rows as dicts.
        db is "registry" or "scratch", which starts empty."""
        return self._worker.call(sqlite_guard.query, self._databases[db], sql, params)

    def sql_write(self, sql: Statement, params: Params = (), db: DatabaseName = "scratch") -> int:
        """Run one statement that writes, and return the number of rows changed.
        In the registry, documents and pages are read-only."""
        return self._worker.call(sqlite_guard.write, self._databases[db], [(sql, params)])

    def record(self, statements: Sequence[tuple[str, Params]]) -> None:
        """Write to this rollout's registry for another tool. The guard applies here too,
        because the model may have put a trigger on the table."""
        self._worker.call(sqlite_guard.write, self._databases["registry"], statements)

    def record_namespace(self, kind: str, name: str) -> None:
        self.record([("INSERT OR IGNORE INTO namespaces VALUES (?, ?, 1)", (kind, name))])
