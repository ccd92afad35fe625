"""Build a workspace, and beside it (never in it) the task bundle that holds the answers."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import datasets

from long_context_retrieval.dataset import sample
from long_context_retrieval.dataset.arxiv import Arxiv
from long_context_retrieval.dataset.questions import DEFAULT_COUNT, generate_questions
from long_context_retrieval.dataset.rows import (
    DATASET_FILE,
    MANIFEST_FILE,
    MANIFEST_VERSION,
    Row,
    read_manifest,
    to_json_lines,
)
from long_context_retrieval.errors import DatasetError
from long_context_retrieval.storage import sha256_of, write_atomically
from long_context_retrieval.workspace.catalogue import (
    Catalogue,
    Paper,
    read_catalogue,
    write_catalogue,
)
from long_context_retrieval.workspace.index import index_workspace
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import open_registry
from long_context_retrieval.workspace.staging import copy_changed, pdfs_under


@dataclass(frozen=True)
class Origin:
    """Where papers come from. `fetch` puts them in a workspace and says which they are."""

    name: str
    fetch: Callable[[Workspace], Sequence[Paper]]
    questions: Sequence[Row] = ()


@dataclass(frozen=True)
class Manifest:
    version: int
    source: str
    seed: int
    questions: dict[str, int]
    documents: list[dict[str, object]]
    skipped: dict[str, str]
    dataset_sha256: str


def from_sample() -> Origin:
    return Origin("the built-in sample", sample.write_papers, sample.questions())


def from_arxiv(client: Arxiv, query: str, count: int) -> Origin:
    return Origin(f"the arXiv query {query}", lambda into: client.download(query, count, into))


def from_folder(folder: Path, count: int | None, out: Path) -> Origin:
    source = Workspace(folder)
    files = dict(list(pdfs_under(folder, leave_out=out / "workspace").items())[:count])
    described = {paper.path: paper for paper in read_catalogue(source.catalogue).papers}

    def fetch(into: Workspace) -> list[Paper]:
        copy_changed(files, into)
        return [described.get(name, Paper(path=name)) for name in files]

    # Models can read papers.json, so it gets the folder's name and not its place on this machine.
    return Origin(f"the folder {source.root.name}", fetch)


def build_bundle(origin: Origin, out: Path, count: int = DEFAULT_COUNT, seed: int = 0) -> Manifest:
    """Write `out/workspace` and `out/tasks`. A second run does only what has changed."""
    workspace, tasks = Workspace(out / "workspace"), out / "tasks"
    _refuse_foreign_tasks(tasks)
    _fill(workspace, origin)
    report = index_workspace(workspace)
    with open_registry(workspace.registry) as registry:
        documents = registry.documents()
        rows = [*origin.questions, *generate_questions(registry, count, seed)][:count]

    titles = {document.path: document.title for document in documents}
    papers = tuple(
        paper.model_copy(update={"title": titles.get(paper.path, paper.title)})
        for paper in read_catalogue(workspace.catalogue).papers
    )
    write_catalogue(workspace.catalogue, Catalogue(source=origin.name, papers=papers))

    _write_rows(rows, tasks, workspace)
    manifest = Manifest(
        version=MANIFEST_VERSION,
        source=origin.name,
        seed=seed,
        questions=dict(Counter(str(row.info.kind) for row in rows)),
        documents=[asdict(document) for document in documents],
        skipped=report.text.skipped,
        dataset_sha256=sha256_of(tasks / DATASET_FILE),
    )
    write_atomically(tasks / MANIFEST_FILE, json.dumps(asdict(manifest), indent=2).encode())
    return manifest


def _refuse_foreign_tasks(tasks: Path) -> None:
    ours = read_manifest(tasks / MANIFEST_FILE).get("dataset_sha256")
    dataset = tasks / DATASET_FILE
    edited = dataset.exists() and sha256_of(dataset) != ours
    if edited or (ours is None and any(tasks.glob("*"))):
        raise DatasetError(
            f"{tasks} is not as a build left it, and would be overwritten: "
            "move it away, or choose another output folder"
        )


def _fill(workspace: Workspace, origin: Origin) -> None:
    """Make the workspace hold the origin's papers, removing only what an earlier build put in."""
    earlier = read_catalogue(workspace.catalogue)
    if earlier.source != origin.name:
        if workspace.pdfs() or earlier.papers:
            raise DatasetError(
                f"{workspace.root} already holds papers from {earlier.source or 'elsewhere'}: "
                "choose another output folder, or delete this one"
            )
        # Claimed before the first download, so that an interrupted build can resume.
        write_catalogue(workspace.catalogue, Catalogue(source=origin.name, papers=()))
    papers = tuple(origin.fetch(workspace))
    gone = {paper.path for paper in earlier.papers} - {paper.path for paper in papers}
    for path in workspace.pdfs():
        if workspace.name(path) in gone:
            path.unlink()
    write_catalogue(workspace.catalogue, Catalogue(source=origin.name, papers=papers))


def _write_rows(rows: Sequence[Row], tasks: Path, workspace: Workspace) -> None:
    # A loaded Dataset does not know where it was stored, so its path has to be absolute.
    records = [row.at(workspace.root).model_dump(mode="json") for row in rows]
    shutil.rmtree(tasks / "hf", ignore_errors=True)
    datasets.Dataset.from_list(records).save_to_disk(str(tasks / "hf"))
    movable = (row.at(Path("../workspace")) for row in rows)
    write_atomically(tasks / DATASET_FILE, to_json_lines(movable))
