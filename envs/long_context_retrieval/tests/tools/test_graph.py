import pytest

from long_context_retrieval.errors import ToolError
from long_context_retrieval.tools.graph_ops import ALGORITHMS


async def test_the_papers_graph_links_each_paper_to_those_it_names(tools, ids):
    edges = {(a, b, attrs["page"]) for a, b, attrs in await tools.graph_query("edges")}
    assert edges == {
        (ids["heron"], ids["saltmarsh"], 2),
        (ids["quillwort"], ids["saltmarsh"], 1),
        (ids["lantern"], ids["quillwort"], 2),
        (ids["lantern"], ids["heron"], 3),
    }
    ranks = await tools.graph_query("algo", name="pagerank")
    assert max(ranks, key=ranks.get) == ids["saltmarsh"]


async def test_a_rollout_builds_and_walks_a_graph_of_its_own(open_tools, workspace):
    mine, other = open_tools(workspace), open_tools(workspace)
    await mine.graph_query("add_nodes", "g", nodes={"a": {"colour": "red"}})
    await mine.graph_query("add_edges", "g", edges=[("a", "b"), ["b", 3, {"weight": 2}]])
    assert await mine.graph_query("shortest_path", "g", source="a", target=3) == ["a", "b", 3]
    assert await mine.graph_query("neighbors", "g", node="b") == {"out": [3], "in": ["a"]}
    assert await mine.graph_query("subgraph", "g", node="a") == {
        "nodes": {"a": {"colour": "red"}, "b": {}},
        "edges": [["a", "b", {}]],
    }
    await mine.graph_query("add_nodes", nodes=["extra"])
    assert await other.graph_query("stats") == {"nodes": 4, "edges": 4}
    with pytest.raises(ToolError, match="no graph is named 'g'"):
        await other.graph_query("stats", "g")


async def test_every_allowed_algorithm_returns_plain_data(tools):
    await tools.graph_query("add_edges", "g", edges=[("a", "b"), ("b", "c"), ("a", "c")])
    ends = {"source": "a", "target": "c"}
    options = {name: ends for name in ALGORITHMS if "path" in name}
    options |= {"ancestors": {"source": "c"}, "descendants": {"source": "a"}}
    options |= {name: {"undirected": True} for name in ("connected_components", "find_cycle")}
    for name in ALGORITHMS:
        result = await tools.graph_query("algo", "g", name=name, **options.get(name, {}))
        assert type(result) in (list, dict, float, int, bool), name


async def test_anything_else_is_refused_with_the_reason(tools, tmp_path):
    for op, arguments, reason in [
        ("algo", {"name": "write_gml", "path": str(tmp_path / "g")}, "not an allowed algorithm"),
        ("algo", {"name": "pagerank", "backend": "other"}, "'backend' is not allowed"),
        ("neighbors", {"node": "nobody"}, "nobody is not in"),
        ("add_edges", {"edges": [("a",)]}, "add_edges: edges"),
        ("draw", {}, "unknown op 'draw'"),
    ]:
        with pytest.raises(ToolError, match=reason):
            await tools.graph_query(op, **arguments)
    assert list(tmp_path.iterdir()) == []
