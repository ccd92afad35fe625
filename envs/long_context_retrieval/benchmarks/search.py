"""Search latency as a model meets it: a whole REPL cell, sandbox and tool call included.

The baseline is a cell that reads every page and counts the query's words in it. Queries are
eight words from seeded random pages, and "Found" is how often that page is among ten results.
"""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import typer

from long_context_retrieval.config import Limits
from long_context_retrieval.repl import Repl
from long_context_retrieval.tools.toolbox import Toolbox
from long_context_retrieval.workspace.index import index_workspace
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import open_registry

QUERY_WORDS = 8
BASELINE = "Scan of every page"
SEARCHES = {
    BASELINE: "sorted(sql_query('SELECT document_id, page, text FROM pages'),"
    " key=lambda row: -sum(word in row['text'] for word in query.split()))[:10]",
    "`text_search`": "text_search(query, k=10)",
    "`sql_query` on `pages_fts`": "sql_query('SELECT document_id, page FROM pages_fts"
    " WHERE pages_fts MATCH ? ORDER BY rank LIMIT 10', [query.lower()])",
    "`vector_search`": "[hit['metadata'] for hit in vector_search(query, k=10)]",
}


@dataclass(frozen=True)
class Query:
    words: str
    place: tuple[str, int]


def draw_queries(workspace: Workspace, count: int) -> list[Query]:
    chooser, queries = random.Random(0), list[Query]()
    with open_registry(workspace.registry) as registry:
        pages = [(doc, n + 1) for doc in registry.documents() for n in range(doc.page_count)]
        print(f"{len(pages)} pages\n")
        for document, page in chooser.sample(pages, len(pages)):
            words = list(filter(str.isalpha, (registry.page_text(document, page) or "").split()))
            if len(words) > QUERY_WORDS and len(queries) < count:
                start = chooser.randrange(len(words) - QUERY_WORDS)
                text = " ".join(words[start : start + QUERY_WORDS])
                queries.append(Query(text, (document.document_id, page)))
    return queries


async def time_search(repl: Repl, search: str, query: Query) -> tuple[float, bool]:
    found = f"{query.place} in [(hit['document_id'], hit['page']) for hit in {search}]"
    start = time.perf_counter()
    output = await repl.run(f"query = {query.words!r}\n{found}")
    if output not in ("True", "False"):
        raise RuntimeError(output)
    return 1000 * (time.perf_counter() - start), output == "True"


async def report(workspace: Workspace, queries: list[Query]) -> None:
    print("| Search | First ms | Median ms | 95th percentile ms | Median vs. scan | Found |")
    print("|---|---|---|---|---|---|")
    medians = {}
    for name, search in SEARCHES.items():
        async with Toolbox(workspace) as toolbox, Repl(toolbox.tools, Limits()) as repl:
            results = [await time_search(repl, search, query) for query in queries]
        first, *rest = (milliseconds for milliseconds, _ in results)
        medians[name] = statistics.median(rest)
        print(
            f"| {name} | {first:.0f} | {medians[name]:.1f} "
            f"| {statistics.quantiles(rest, n=20)[-1]:.1f} "
            f"| {medians[name] / medians[BASELINE]:.2f} "
            f"| {statistics.mean(found for _, found in results):.0%} |"
        )


def main(workspace_dir: Path = Path("outputs/benchmark/1000-pages"), queries: int = 200) -> None:
    workspace = Workspace(workspace_dir)
    index_workspace(workspace)
    asyncio.run(report(workspace, draw_queries(workspace, queries)))


if __name__ == "__main__":
    typer.run(main)
