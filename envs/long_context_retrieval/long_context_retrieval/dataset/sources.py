"""From the configured paths to checked questions over indexed workspaces."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from long_context_retrieval.config import Sources
from long_context_retrieval.dataset import sample
from long_context_retrieval.dataset.questions import DEFAULT_COUNT, generate_questions
from long_context_retrieval.dataset.rows import Row, dataset_location, read_rows
from long_context_retrieval.errors import DatasetError
from long_context_retrieval.rubric.citations import locate
from long_context_retrieval.workspace.index import index_workspace
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import open_registry
from long_context_retrieval.workspace.staging import copy_changed, pdfs_by_name, pdfs_under


def load_questions(sources: Sources) -> list[tuple[Row, Workspace]]:
    if sources.dataset_path is not None:
        return _stored_questions(sources, sources.dataset_path)
    rows: list[Row] = []
    if (workspace := _named_workspace(sources)) is None:
        workspace, rows = Workspace(sources.cache / "sample"), sample.questions()
        sample.write_papers(workspace)
    index_workspace(workspace)
    count = sources.max_examples or DEFAULT_COUNT
    with open_registry(workspace.registry) as registry:
        rows += generate_questions(registry, count)
    return [(row, workspace) for row in rows[:count]]


def _stored_questions(sources: Sources, path: Path) -> list[tuple[Row, Workspace]]:
    rows = read_rows(path)[: sources.max_examples]
    override = _named_workspace(sources)
    questions = [(row, override or _own_workspace(row, index)) for index, row in enumerate(rows)]
    for workspace in dict.fromkeys(workspace for _, workspace in questions):
        _refuse_visible_answers(dataset_location(path), workspace)
        index_workspace(workspace)
        _check_evidence(questions, workspace)
    return questions


def _own_workspace(row: Row, index: int) -> Workspace:
    if row.info.workspace_dir is None:
        raise DatasetError(
            f"question {row.id or index} has no info.workspace_dir: "
            "add it, or pass workspace_dir, pdf_dir or pdf_paths"
        )
    return Workspace(row.info.workspace_dir)


def _refuse_visible_answers(dataset: Path, workspace: Workspace) -> None:
    """A bundle or a saved dataset is withheld wherever it lies. A file of another name is not."""
    if dataset.is_file() and workspace.shows(dataset):
        raise DatasetError(
            f"{dataset} is inside the workspace {workspace.root}, where a model could read the "
            "answers: move it out, or pass the folder as pdf_dir"
        )


def _check_evidence(questions: Sequence[tuple[Row, Workspace]], workspace: Workspace) -> None:
    """Stale evidence would score a right answer as zero, so it stops the run instead."""
    with open_registry(workspace.registry) as registry:
        for index, (row, home) in enumerate(questions):
            try:
                for fact in row.info.evidence if home == workspace else ():
                    locate(fact, registry)
            except DatasetError as error:
                raise DatasetError(f"question {row.id or index}: {error}") from None


def _named_workspace(sources: Sources) -> Workspace | None:
    if sources.workspace_dir is not None:
        return Workspace(sources.workspace_dir)
    if sources.pdf_dir is not None:
        folder = Workspace(sources.pdf_dir)
        files = pdfs_under(folder.root, leave_out=sources.cache / "copies")
        if folder.catalogue.is_file():
            files[folder.catalogue.name] = folder.catalogue
        return _mirror(files, sources.cache, identity=[folder.root])
    if sources.pdf_paths is not None:
        files = pdfs_by_name(sources.pdf_paths)
        return _mirror(files, sources.cache, identity=sorted(files.values()))
    return None


def _mirror(files: dict[str, Path], cache: Path, identity: list[Path]) -> Workspace:
    """The same `identity` leads to the same copy, and so to an index that is already built."""
    key = hashlib.sha256(b"\0".join(map(bytes, identity))).hexdigest()[:16]
    workspace = Workspace(cache / "copies" / key)
    workspace.state.mkdir(parents=True, exist_ok=True)
    with workspace.lock():
        copy_changed(files, workspace)
        for path in workspace.walk():
            if workspace.name(path) not in files:
                path.unlink()
    return workspace
