"""Reading the SQLite registry. `extraction` is its only writer."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from long_context_retrieval.errors import WorkspaceError, refuse_newer
from long_context_retrieval.text import STOP_WORDS

VERSION = 1
BUSY_SECONDS = 60
MAX_SEARCH_WORDS = 64


@dataclass(frozen=True)
class Document:
    document_id: str
    path: str
    title: str
    page_count: int
    sha256: str


@dataclass(frozen=True)
class PageMatch:
    document_id: str
    path: str
    page: int
    score: float
    snippet: str


class Registry:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def documents(self) -> list[Document]:
        return self._documents("ORDER BY path")

    def document(self, document_id: str) -> Document | None:
        return next(iter(self._documents("WHERE document_id = ?", document_id)), None)

    def document_at(self, path: str) -> Document | None:
        return next(iter(self._documents("WHERE path = ?", path)), None)

    def _documents(self, clause: str, *values: str) -> list[Document]:
        query = f"SELECT document_id, path, title, page_count, sha256 FROM documents {clause}"
        return [Document(*row) for row in self._db.execute(query, values)]

    def page_text(self, document: Document, page: int) -> str | None:
        if not 1 <= page <= document.page_count:
            return None
        query = "SELECT text FROM pages WHERE document_id = ? AND page = ?"
        return str(self._db.execute(query, (document.document_id, page)).fetchone()[0])

    def pages_with(self, phrase: str, limit: int = -1) -> list[tuple[str, int]]:
        """The document and page of each page on which these words stand in this order."""
        query = "SELECT document_id, page FROM pages_fts WHERE pages_fts MATCH ? LIMIT ?"
        return self._db.execute(query, (_quoted(phrase), limit)).fetchall()

    def search(self, text: str, limit: int, document_id: str | None = None) -> list[PageMatch]:
        """The best pages by BM25 for any word of `text`, none of which is read as syntax."""
        words = list(dict.fromkeys(re.findall(r"\w+", text.lower())))
        words = [word for word in words if word not in STOP_WORDS] or words
        if not words:
            return []
        query = """
            SELECT document_id, path, page, -rank, snippet(pages_fts, 0, '', '', ' ... ', 48)
            FROM pages_fts JOIN documents USING (document_id)
            WHERE pages_fts MATCH :words AND (:document IS NULL OR document_id = :document)
            ORDER BY rank LIMIT :limit
        """
        any_word = " OR ".join(map(_quoted, words[:MAX_SEARCH_WORDS]))
        values = {"words": any_word, "document": document_id, "limit": limit}
        return [PageMatch(*row) for row in self._db.execute(query, values)]


def _quoted(phrase: str) -> str:
    return '"' + phrase.replace('"', " ").replace("\0", " ") + '"'


def read_only_uri(path: Path) -> str:
    return f"{path.as_uri()}?mode=ro"


def stored_version(connection: sqlite3.Connection, path: Path) -> int:
    try:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    except sqlite3.DatabaseError as error:
        raise WorkspaceError(
            f"{path} cannot be read ({error}). Delete {path.parent} to index the PDFs again"
        ) from None
    refuse_newer(path, version, VERSION, WorkspaceError)
    return version


@contextmanager
def open_registry(path: Path) -> Iterator[Registry]:
    if not path.is_file():
        raise WorkspaceError(f"{path} does not exist: the workspace has not been indexed")
    with closing(sqlite3.connect(read_only_uri(path), uri=True, timeout=BUSY_SECONDS)) as db:
        stored_version(db, path)
        yield Registry(db)
