import pytest

from long_context_retrieval.errors import ToolError
from long_context_retrieval.storage import sha256_of

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


async def test_full_text_search_finds_a_page_by_an_inflected_word(tools, ids):
    query = "SELECT document_id, page FROM pages_fts WHERE pages_fts MATCH :word ORDER BY rank"
    assert await tools.sql_query(query, {"word": "damaged"}) == [
        {"document_id": ids["saltmarsh"], "page": 3}
    ]


async def test_text_search_reads_nothing_as_query_syntax(tools, ids):
    best, *_ = await tools.text_search('"water-damage" AND (NOT* text: \0')
    assert (best["path"], best["page"]) == ("saltmarsh.pdf", 3)
    assert await tools.text_search("?!") == []
    within = await tools.text_search("milliseconds", document_id=ids["lantern"])
    assert {hit["path"] for hit in within} == {"lantern.pdf"}


@pytest.mark.parametrize("db", ["registry", "scratch"])
async def test_a_write_is_seen_by_its_rollout_alone(open_tools, workspace, db):
    mine, other = open_tools(workspace), open_tools(workspace)
    before = sha256_of(workspace.registry)
    await mine.sql_write("CREATE TABLE notes (text)", db=db)
    assert await mine.sql_write("INSERT INTO notes VALUES (?), (?)", ["a", "'; --"], db=db) == 2
    assert await mine.sql_query("SELECT max(text) t FROM notes", db=db) == [{"t": "a"}]
    await mine.sql_write("DELETE FROM artifacts", db="registry")
    with pytest.raises(ToolError, match="no such table: notes"):
        await other.sql_query("SELECT * FROM notes", db=db)
    assert len(await other.sql_query("SELECT * FROM artifacts")) == 4
    assert sha256_of(workspace.registry) == before


async def test_statements_outside_the_rules_are_refused_with_the_reason(tools, tmp_path):
    for sql, reason in {
        f"ATTACH '{tmp_path}/other.db' AS other": "ATTACH",
        f"VACUUM INTO '{tmp_path}/copy.db'": "VACUUM",
        "DETACH corpus": "DETACH",
        "SELECT 1; SELECT 2": "one statement at a time",
        "PRAGMA query_only = 0": "PRAGMA query_only is not allowed",
        "SELECT * FROM pragma_database_list": "PRAGMA database_list is not allowed",
        "COMMIT": "its own transaction",
        "SELECT load_extension('none')": "load_extension",
        "UPDATE pages SET text = 'forged'": "read-only",
        "DELETE FROM corpus.artifacts": "read-only",
        "DROP TABLE provenance": "cannot be dropped",
        "ALTER TABLE artifacts ADD extra": "cannot be altered",
    }.items():
        with pytest.raises(ToolError, match=reason):
            await tools.sql_write(sql, db="registry")
    assert list(tmp_path.iterdir()) == []


async def test_sql_query_cannot_write_however_the_statement_begins(tools):
    with pytest.raises(ToolError, match="use sql_write"):
        await tools.sql_query("WITH x AS (SELECT 1) DELETE FROM artifacts")


async def test_an_endless_write_spends_its_budget_and_leaves_nothing(tools):
    await tools.sql_write("CREATE TABLE t (i)")
    with pytest.raises(ToolError, match="work budget"):
        await tools.sql_write(f"{FOREVER} INSERT INTO t SELECT i FROM n WHERE i < 9")
    assert await tools.sql_query("SELECT * FROM t", db="scratch") == []


async def test_work_inside_one_function_is_stopped_and_earlier_writes_survive(
    open_tools, workspace
):
    tools = open_tools(workspace, seconds_per_call=1)
    await tools.sql_write("CREATE TABLE t AS SELECT 7 AS i")
    slow = "SELECT instr(printf('%.*c', 7000000, 'a'), printf('%.*c', 3000000, 'a') || 'b')"
    with pytest.raises(ToolError, match="took longer than 1 s"):
        await tools.sql_query(slow)
    assert await tools.sql_query("SELECT i FROM t", db="scratch") == [{"i": 7}]


async def test_a_result_is_refused_rather_than_silently_changed(tools):
    with pytest.raises(ToolError, match="over 10,000 rows"):
        await tools.sql_query(f"{FOREVER} SELECT i FROM n")
    with pytest.raises(ToolError, match="more than one column is named 'page'"):
        await tools.sql_query("SELECT a.page, b.page FROM pages a, pages b")


async def test_a_database_cannot_fill_the_disk(tools):
    with pytest.raises(ToolError, match="limit of 64 MB"):
        await tools.sql_write(f"CREATE TABLE t AS {FOREVER} SELECT zeroblob(1000000) FROM n")
