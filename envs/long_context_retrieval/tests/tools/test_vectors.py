import pytest

from long_context_retrieval.errors import ToolError
from long_context_retrieval.workspace.vectors import chroma

NOTES = [
    {"id": "pet", "text": "The kitten sleeps on the sofa.", "metadata": {"room": "lounge"}},
    {"id": "money", "text": "Interest rates rose in spring."},
]


async def test_pages_are_found_by_meaning_and_fetched_by_id(tools):
    (hit,) = await tools.vector_search("herbs and flowers gathered on journeys to islands", k=1)
    assert (hit["metadata"]["path"], hit["metadata"]["page"]) == ("quillwort.pdf", 1)
    (item,) = await tools.vector_get([hit["id"], "absent"])
    assert item["text"] == hit["text"]


async def test_a_filter_keeps_a_search_to_one_paper(tools, ids):
    hits = await tools.vector_search("plants", where={"document_id": ids["heron"]})
    assert {hit["metadata"]["path"] for hit in hits} == {"heron.pdf"}


@pytest.mark.parametrize(
    "where",
    [
        {"page": {"$near": 1}},
        {"a": 1, "b": 2},
        {"$and": 1},
        {"a": {"$in": []}},
        {"$or": [{"page": 1}] * 1200},
    ],
)
async def test_a_bad_filter_is_the_callers_mistake(tools, where):
    with pytest.raises(ToolError):
        await tools.vector_search("plants", where=where)


async def test_own_texts_are_stored_searched_and_deleted(tools):
    assert await tools.vector_upsert(NOTES) == 2
    hits = await tools.vector_search("a napping cat", namespace="scratch")
    assert [(hit["id"], hit["metadata"]) for hit in hits] == [
        ("pet", {"room": "lounge"}),
        ("money", {}),
    ]
    assert await tools.vector_delete(["pet", "absent"]) == 1
    assert [item["id"] for item in await tools.vector_get(["pet", "money"], "scratch")] == ["money"]
    assert await tools.sql_query("SELECT name FROM namespaces WHERE kind = 'vector'") == [
        {"name": "pages"},
        {"name": "scratch"},
    ]


async def test_the_same_namespace_is_separate_in_each_rollout(open_tools, workspace):
    mine, other = open_tools(workspace), open_tools(workspace)
    await mine.vector_upsert(NOTES[:1])
    await other.vector_upsert(NOTES[1:])
    assert [hit["id"] for hit in await other.vector_search("cat", namespace="scratch")] == ["money"]


async def test_the_shared_pages_cannot_be_changed(tools):
    with pytest.raises(ToolError, match="read-only"):
        await tools.vector_upsert(NOTES, namespace="pages")
    with pytest.raises(ToolError, match="read-only"):
        await tools.vector_delete(["any"], namespace="pages")


def test_telemetry_is_off_and_finished_rollouts_leave_no_collection(workspace):
    assert not chroma(workspace.vectors).get_settings().anonymized_telemetry
    assert not chroma(None).get_settings().anonymized_telemetry
    assert chroma(None).count_collections() == 0
