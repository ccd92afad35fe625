import pytest

from long_context_retrieval.errors import ToolError


async def test_provenance_leads_from_an_artifact_back_to_a_page(tools, ids):
    (hit,) = await tools.text_search("Lazarette")
    note = await tools.register_artifact("restorer", [hit], content="Lazarette")
    await tools.write_file("summary.md", "One component restores postings.")
    summary = await tools.register_artifact("summary", [{"artifact_id": note}], path="summary.md")
    chain = """
        SELECT origin.source_id, origin.page FROM provenance AS link
        JOIN provenance AS origin ON origin.artifact_id = link.source_id WHERE link.artifact_id = ?
    """
    assert await tools.sql_query(chain, [summary]) == [{"source_id": ids["heron"], "page": 1}]


async def test_an_artifact_with_a_false_source_is_not_recorded(tools, ids):
    real = {"document_id": ids["heron"]}
    for sources, body, reason in [
        ([real, real | {"page": 4}], {"content": "x"}, "does not exist"),
        ([{"artifact_id": "artifact-9"}], {"content": "x"}, "does not exist"),
        ([real], {"path": "absent.txt"}, "no file 'absent.txt'"),
        ([real], {}, "either content or path"),
    ]:
        with pytest.raises(ToolError, match=reason):
            await tools.register_artifact("note", sources, **body)
    assert await tools.sql_query("SELECT DISTINCT kind FROM artifacts") == [{"kind": "page_text"}]
