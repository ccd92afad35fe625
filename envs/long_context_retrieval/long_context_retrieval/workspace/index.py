"""Index a workspace: page text first, then embeddings."""

import logging
import threading
import time
from dataclasses import dataclass

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from long_context_retrieval.errors import WorkspaceError
from long_context_retrieval.workspace.extraction import Extraction, extract_text
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import open_registry
from long_context_retrieval.workspace.vectors import embed_pages

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0

_indexed: set[Workspace] = set()
_first_use = threading.Lock()


@dataclass(frozen=True)
class IndexReport:
    text: Extraction
    embedded_pages: int


class IndexProgress(Progress):
    """Bars on a terminal. In a log, where bars cannot be redrawn, a line now and then."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        super().__init__(
            TextColumn("{task.description}", markup=False),  # A file name is not markup.
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._last_line = time.monotonic()

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        if self.disable and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            task = next(task for task in self.tasks if task.id == task_id)
            self.console.out(f"{task.description}: {task.completed:.0f}/{task.total:.0f}")

    def stop(self) -> None:
        if not self.disable:
            super().stop()


def index_workspace(workspace: Workspace) -> IndexReport:
    """Do whatever indexing is outstanding, which is none if no PDF has changed."""
    if not workspace.root.is_dir():
        raise WorkspaceError(f"the workspace {workspace.root} is not a folder")
    if not workspace.pdfs():
        raise WorkspaceError(f"the workspace {workspace.root} holds no PDF")
    try:
        workspace.state.mkdir(exist_ok=True)
    except OSError as error:
        raise WorkspaceError(
            f"cannot create {workspace.state} ({error.strerror}). "
            "Pass the folder as pdf_dir to index a copy of it"
        ) from None
    with workspace.lock(), IndexProgress() as progress:
        text = extract_text(workspace, progress)
        skipped = [f"{name} ({reason})" for name, reason in text.skipped.items()]
        with open_registry(workspace.registry) as registry:
            if not registry.documents():
                raise WorkspaceError(f"no readable PDF in {workspace.root}: {'; '.join(skipped)}")
        for line in skipped:
            logger.warning("Skipped %s", line)
        embedded_pages = embed_pages(workspace, progress)
    _indexed.add(workspace)
    return IndexReport(text, embedded_pages)


def ensure_indexed(workspace: Workspace) -> None:
    """Index the workspace unless this process already has. Cheap enough for every rollout."""
    with _first_use:
        if workspace not in _indexed:
            index_workspace(workspace)
