"""NetworkX operations on a graph that is kept in a file. These run in a `Worker`."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import networkx as nx
from pydantic import Field, ValidationError, validate_call

from long_context_retrieval.errors import ToolError, explain
from long_context_retrieval.storage import write_atomically
from long_context_retrieval.tools.arguments import Attributes, Label
from long_context_retrieval.workspace.registry import open_registry

MAX_GRAPH_BYTES = 8 << 20
MAX_RESULT_VALUES = 500_000
# A shorter title, such as "Introduction", is on pages that do not mean that paper.
MIN_TITLE_WORDS = 3

Node = Label | int
Edge = tuple[Node, Node] | tuple[Node, Node, Attributes]

# Polynomial algorithms that neither touch files nor take code.
ALGORITHMS = (
    "all_shortest_paths",
    "ancestors",
    "betweenness_centrality",
    "closeness_centrality",
    "clustering",
    "connected_components",
    "degree_centrality",
    "density",
    "descendants",
    "find_cycle",
    "has_path",
    "in_degree_centrality",
    "is_directed_acyclic_graph",
    "out_degree_centrality",
    "pagerank",
    "shortest_path",
    "shortest_path_length",
    "strongly_connected_components",
    "topological_sort",
    "weakly_connected_components",
)


def add_nodes(graph: Any, nodes: list[Node] | dict[Node, Attributes]) -> dict[str, int]:
    graph.add_nodes_from(nodes.items() if isinstance(nodes, dict) else nodes)
    return stats(graph)


def add_edges(graph: Any, edges: list[Edge]) -> dict[str, int]:
    graph.add_edges_from(edges)
    return stats(graph)


def stats(graph: Any) -> dict[str, int]:
    return {"nodes": graph.number_of_nodes(), "edges": graph.number_of_edges()}


def nodes(graph: Any) -> object:
    return dict(graph.nodes(data=True))


def edges(graph: Any) -> object:
    return list(graph.edges(data=True))


def neighbors(graph: Any, node: Node) -> object:
    return {"out": list(graph.successors(node)), "in": list(graph.predecessors(node))}


def subgraph(graph: Any, node: Node, radius: Annotated[int, Field(ge=0)] = 1) -> object:
    around = nx.ego_graph(graph, node, radius, undirected=True)
    return {"nodes": nodes(around), "edges": edges(around)}


def shortest_path(graph: Any, source: Node, target: Node, undirected: bool = False) -> object:
    return algo(graph, "shortest_path", undirected, source=source, target=target)


def algo(graph: Any, name: str, undirected: bool = False, **options: Any) -> object:
    if name not in ALGORITHMS:
        raise ToolError(f"{name!r} is not an allowed algorithm. Choose from {ALGORITHMS}")
    if "backend" in options:
        raise ToolError("the option 'backend' is not allowed")
    return getattr(nx, name)(graph.to_undirected() if undirected else graph, **options)


_WRITES = (add_nodes, add_edges)
_READS = (stats, nodes, edges, neighbors, subgraph, shortest_path, algo)
OPERATIONS: dict[str, Callable[..., object]] = {
    function.__name__: validate_call(function) for function in (*_WRITES, *_READS)
}


def run(file: Path, registry: Path | None, op: str, arguments: dict[str, Any]) -> object:
    """Apply `op` to the graph in `file`. A new graph starts from `registry`, or else empty."""
    if op not in OPERATIONS:
        raise ToolError(f"unknown op {op!r}. Choose from {list(OPERATIONS)}")
    writes = any(op == function.__name__ for function in _WRITES)
    if file.exists():
        graph = _load(file)
    elif registry is not None:
        graph = _papers(registry)
        _save(file, graph)
    elif writes:
        graph = nx.DiGraph()
    else:
        raise ToolError(f"no graph is named {file.stem!r}: add_nodes or add_edges creates one")
    try:
        result = _plain(OPERATIONS[op](graph, **arguments), Counter())
    except ValidationError as error:
        raise ToolError(f"{op}: {explain(error)}") from None
    except ToolError:
        raise
    except Exception as error:  # Options and weights are the model's, so any failure is too.
        raise ToolError(f"{op}: {type(error).__name__}: {error}") from None
    if writes:
        _save(file, graph)
    return result


def _papers(path: Path) -> Any:
    """A node for each document, and an edge to each document whose title it mentions."""
    graph = nx.DiGraph()
    with open_registry(path) as registry:
        for document in registry.documents():
            graph.add_node(document.document_id, path=document.path, title=document.title)
            if len(document.title.split()) >= MIN_TITLE_WORDS:
                for source, page in reversed(registry.pages_with(document.title)):
                    if source != document.document_id:
                        graph.add_edge(source, document.document_id, kind="mentions", page=page)
    return graph


def _load(file: Path) -> Any:
    stored_nodes, stored_edges = json.loads(file.read_bytes())
    graph = nx.DiGraph()
    graph.add_nodes_from(map(tuple, stored_nodes))
    graph.add_edges_from(map(tuple, stored_edges))
    return graph


def _save(file: Path, graph: Any) -> None:
    content = json.dumps([list(graph.nodes(data=True)), edges(graph)]).encode()
    if len(content) > MAX_GRAPH_BYTES:
        raise ToolError(f"a graph may take {MAX_GRAPH_BYTES >> 20} MB, so nothing was added")
    write_atomically(file, content)


def _plain(value: object, seen: Counter[str]) -> object:
    """Generators, sets and NumPy floats as the lists and floats that the sandbox accepts."""
    seen["values"] += 1
    if seen["values"] > MAX_RESULT_VALUES:
        raise ToolError(f"the result has more than {MAX_RESULT_VALUES:,} values")
    if isinstance(value, Mapping):
        return {key: _plain(item, seen) for key, item in value.items()}
    if isinstance(value, set):
        value = sorted(value, key=str)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_plain(item, seen) for item in value]
    return float(value) if isinstance(value, float) else value
