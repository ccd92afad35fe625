"""Directed graphs: one of the papers, and any that the rollout builds."""

from pathlib import Path
from typing import Any

from long_context_retrieval.errors import ToolError
from long_context_retrieval.tools import graph_ops
from long_context_retrieval.tools.arguments import Name
from long_context_retrieval.tools.sql import SqlTools
from long_context_retrieval.worker import Worker
from long_context_retrieval.workspace.layout import Workspace

PAPERS = "papers"
MAX_GRAPHS = 16


class GraphTools:
    def __init__(self, workspace: Workspace, scratch: Path, worker: Worker, sql: SqlTools) -> None:
        self._workspace = workspace
        self._folder = scratch / "graphs"
        self._worker = worker
        self._sql = sql
        self._names = {PAPERS}

    def graph_query(self, op: str, graph: Name = PAPERS, **arguments: Any) -> object:
        """Query a directed graph. In "papers" a node is a document_id, and an edge says that one
        paper mentions the title of another. Add to any other name to start a graph of your own.
        op and its keyword arguments: stats, nodes, edges, neighbors(node),
        subgraph(node, radius=1), shortest_path(source, target, undirected=False),
        add_nodes(nodes=[id] or {id: attrs}), add_edges(edges=[(a, b) or (a, b, attrs)]),
        algo(name, undirected=False, **options) for a NetworkX function such as "pagerank"."""
        is_new = graph not in self._names
        if is_new and len(self._names) == MAX_GRAPHS:
            raise ToolError(f"a rollout may have {MAX_GRAPHS} graphs")
        registry = self._workspace.registry if graph == PAPERS else None
        file = self._folder / f"{graph}.json"
        result = self._worker.call(graph_ops.run, file, registry, op, arguments)
        if is_new:
            self._names.add(graph)
            self._sql.record_namespace("graph", graph)
        return result
