"""Pages a second and peak memory of indexing, at 1 and 10 times the pages. Linux only.

Each measurement is a fresh process. The baseline is PDFium alone, extracting the same pages and
keeping nothing. The larger workspace is left in `--out` for `search.py`.
"""

import resource
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import pypdfium2 as pdfium
import typer

from long_context_retrieval.workspace.layout import Workspace


@dataclass(frozen=True)
class Cost:
    wall_seconds: float
    cpu_seconds: float
    megabytes: float


def cut_pages(pdf_dir: Path, workspace: Workspace, pages: int) -> None:
    """Fill the workspace with the first `pages` pages of the folder's PDFs, in name order."""
    shutil.rmtree(workspace.root, ignore_errors=True)
    workspace.root.mkdir(parents=True)
    for path in sorted(pdf_dir.glob("*.pdf")):
        with pdfium.PdfDocument(path) as source, pdfium.PdfDocument.new() as part:
            part.import_pages(source, list(range(min(pages, len(source)))))
            part.save(workspace.root / path.name)
            pages -= len(part)
        if not pages:
            return
    raise typer.BadParameter(f"{pdf_dir} is {pages} pages short")


def prepare_baseline(workspace: Workspace) -> Callable[[], object]:
    def extract() -> None:
        for path in workspace.pdfs():
            with pdfium.PdfDocument(path) as document:
                for page in document:
                    page.get_textpage().get_text_range()
                    page.close()

    return extract


def prepare_text(workspace: Workspace) -> Callable[[], object]:
    # Imported here, so that each stage's memory counts only the libraries it needs.
    from rich.progress import Progress

    from long_context_retrieval.workspace.extraction import extract_text

    workspace.state.mkdir()
    return lambda: extract_text(workspace, Progress(disable=True))


def prepare_whole(workspace: Workspace) -> Callable[[], object]:
    from long_context_retrieval.workspace.embedding import embedder
    from long_context_retrieval.workspace.index import index_workspace

    embedder()
    return lambda: index_workspace(workspace)


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure(prepare: Callable[[Workspace], Callable[[], object]], workspace: Workspace) -> Cost:
    stage = prepare(workspace)
    wall, cpu = time.perf_counter(), _cpu_seconds()
    stage()
    wall, cpu = time.perf_counter() - wall, _cpu_seconds() - cpu
    # A child's peak starts from its parent's size at the fork, so the two cannot be added.
    peaks = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return Cost(wall, cpu, max(usage.ru_maxrss for usage in peaks) / 1024)


def main(pdf_dir: Path, pages: int = 100, out: Path = Path("outputs/benchmark")) -> None:
    print("| Pages | Stage | Pages/s | Pages/CPU s | CPU vs. PDFium | Peak MB |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for count in (pages, 10 * pages):
            workspace = Workspace(out / f"{count}-pages")
            pool.submit(cut_pages, pdf_dir, workspace, count).result()
            costs = {"PDFium alone": pool.submit(measure, prepare_baseline, workspace).result()}
            costs["Text"] = pool.submit(measure, prepare_text, workspace).result()
            shutil.rmtree(workspace.state)
            for stage in ("Text and embeddings", "Again, unchanged"):
                costs[stage] = pool.submit(measure, prepare_whole, workspace).result()
            for stage, cost in costs.items():
                ratio = cost.cpu_seconds / costs["PDFium alone"].cpu_seconds
                print(
                    f"| {count} | {stage} | {count / cost.wall_seconds:.1f} "
                    f"| {count / cost.cpu_seconds:.1f} | {ratio:.2f} | {cost.megabytes:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
