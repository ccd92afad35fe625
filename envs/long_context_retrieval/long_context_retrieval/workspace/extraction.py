"""Bring the registry up to date with the PDFs.

Each file is one transaction, so an interrupted run keeps every file it finished.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rich.progress import Progress

from long_context_retrieval.storage import sha256_of
from long_context_retrieval.worker import Worker, WorkerStopped
from long_context_retrieval.workspace import pdf
from long_context_retrieval.workspace.catalogue import read_catalogue
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import BUSY_SECONDS, VERSION, stored_version

# PDFium keeps what it parsed until the file is closed, so reopening it bounds the memory.
PAGES_PER_CALL = 100
SECONDS_PER_CALL = 120


@dataclass
class Extraction:
    """What one pass did, by path."""

    extracted: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


def extract_text(workspace: Workspace, progress: Progress) -> Extraction:
    papers = read_catalogue(workspace.catalogue).papers
    files = {workspace.name(path): path for path in workspace.pdfs()}
    report = Extraction()
    with _open_for_writing(workspace.registry) as db, Worker(SECONDS_PER_CALL) as worker:
        extractor = _Extractor(workspace, db, worker, progress, report)
        for (name,) in db.execute("SELECT path FROM files").fetchall():
            if name not in files:
                extractor.remove(name)
        for name, path in progress.track(files.items(), description="Reading PDFs"):
            extractor.refresh(name, path)
        with db:
            db.execute("UPDATE documents SET title = pdf_title WHERE title != pdf_title")
            db.executemany(
                "UPDATE documents SET title = ? WHERE path = ?",
                [(paper.title, paper.path) for paper in papers if paper.title],
            )
    return report


@dataclass(frozen=True)
class _Extractor:
    workspace: Workspace
    db: sqlite3.Connection
    worker: Worker
    progress: Progress
    report: Extraction

    def remove(self, name: str) -> None:
        with self.db:
            self._forget(name)
        self.report.removed.append(name)

    def refresh(self, name: str, path: Path) -> None:
        try:
            reason = self._update(name, path)
        except (OSError, MemoryError, WorkerStopped, pdf.UnreadablePdf) as error:
            # Not remembered: the cause may lie outside the file, and be gone next time.
            reason = _describe(error)
            with self.db:
                self._forget(name)
        if reason is not None:
            self.report.skipped[name] = reason

    def _update(self, name: str, path: Path) -> str | None:
        """Read the file if it changed. Returns the reason it is skipped, if it is."""
        if not self.workspace.shows(path):
            raise pdf.UnreadablePdf("it links out of the workspace, or lies beside answers")
        if not path.is_file():
            raise pdf.UnreadablePdf("not a regular file")
        status = path.stat()
        # The change time catches a replacement that kept the size and modification time.
        stamp = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        known = self.db.execute("SELECT stamp, sha256, skipped FROM files WHERE path = ?", (name,))
        reason: str | None
        old_stamp, old_sha256, reason = known.fetchone() or (None, None, None)
        if stamp == old_stamp:
            return reason
        sha256 = sha256_of(path)
        with self.db:
            if sha256 != old_sha256:
                reason = self._replace(name, path, sha256)
            self.db.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", (name, stamp, sha256, reason))
        return reason

    def _replace(self, name: str, path: Path, sha256: str) -> str | None:
        self._forget(name)
        try:
            self._insert(name, path, sha256)
        except pdf.UnreadablePdf as error:
            self._forget(name)
            return str(error)
        self.report.extracted.append(name)
        return None

    def _insert(self, name: str, path: Path, sha256: str) -> None:
        document_id = _document_id(name)
        outline = self.worker.call(pdf.outline, path)
        title = outline.title or name
        self.db.execute(
            "INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?)",
            (document_id, name, title, title, outline.page_count, sha256),
        )
        has_text = False
        for page, text in enumerate(self._pages(name, path, outline.page_count), start=1):
            has_text = has_text or bool(text)
            self.db.execute("INSERT INTO pages VALUES (NULL, ?, ?, ?)", (document_id, page, text))
        if not has_text:
            raise pdf.UnreadablePdf("image-only: no page has text, so it needs OCR first")
        artifact_id = _text_artifact_id(name)
        self.db.execute(
            "INSERT INTO artifacts VALUES (?, 'page_text', ?, NULL, NULL)", (artifact_id, name)
        )
        self.db.execute(
            "INSERT INTO provenance VALUES (?, ?, NULL, ?)",
            (artifact_id, document_id, pdf.EXTRACTOR),
        )

    def _pages(self, name: str, path: Path, count: int) -> Iterator[str]:
        bar = self.progress.add_task(name, total=count)
        try:
            for start in range(0, count, PAGES_PER_CALL):
                batch = range(start, min(start + PAGES_PER_CALL, count))
                yield from self.worker.call(pdf.page_texts, path, batch)
                self.progress.advance(bar, len(batch))
        finally:
            self.progress.remove_task(bar)

    def _forget(self, name: str) -> None:
        self.db.execute("DELETE FROM files WHERE path = ?", (name,))
        self.db.execute("DELETE FROM documents WHERE path = ?", (name,))
        self.db.execute("DELETE FROM artifacts WHERE artifact_id = ?", (_text_artifact_id(name),))


def _describe(error: Exception) -> str:
    match error:
        case WorkerStopped():
            return f"the PDF reader {error}"
        case MemoryError():
            return "the PDF reader ran out of memory"
        case OSError():
            return f"cannot be read: {error.strerror or error}"
    return str(error)


def _document_id(name: str) -> str:
    """Made from the path, so it is the same on every machine and survives an edit."""
    return "doc-" + hashlib.sha256(name.encode()).hexdigest()[:12]


def _text_artifact_id(name: str) -> str:
    return f"text-{_document_id(name)}"


@contextmanager
def _open_for_writing(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=BUSY_SECONDS)) as db:
        if stored_version(db, path) == 0:
            schema = Path(__file__).with_name("schema.sql").read_text()
            db.executescript(f"BEGIN; {schema} PRAGMA user_version = {VERSION}; COMMIT;")
        db.execute("PRAGMA foreign_keys = ON")
        yield db
