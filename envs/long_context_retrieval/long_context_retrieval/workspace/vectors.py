"""The Chroma collection of page passages that every rollout shares."""

import json
import threading
from pathlib import Path

import chromadb
from chromadb.api import ClientAPI
from chromadb.api.models.Collection import Collection
from chromadb.config import Settings
from pydantic import BaseModel, ValidationError
from rich.progress import Progress

from long_context_retrieval.errors import WorkspaceError, refuse_newer
from long_context_retrieval.storage import write_atomically
from long_context_retrieval.workspace.embedding import MODEL, embedder
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import Document, Registry, open_registry

VERSION = 1
PAGES = "pages"
PAGES_PER_CHECKPOINT = 8

_opening = threading.Lock()  # Chroma's table of clients is not safe across threads.
_clients: dict[Path | None, ClientAPI] = {}


class _Embedded(BaseModel):
    fingerprint: str
    pages: int = 0


class _Checkpoint(BaseModel):
    """How far each document has got. Kept among Chroma's files, so they are deleted together."""

    version: int = VERSION
    documents: dict[str, _Embedded] = {}


def chroma(folder: Path | None) -> ClientAPI:
    """This process's client for `folder`, or for its memory."""
    with _opening:
        if folder not in _clients:
            settings = Settings(anonymized_telemetry=False)
            _clients[folder] = (
                chromadb.PersistentClient(folder, settings)
                if folder is not None
                else chromadb.EphemeralClient(settings)
            )
        return _clients[folder]


def collection(folder: Path | None, name: str) -> Collection:
    # Without `embedding_function=None`, Chroma would download a model of its own.
    return chroma(folder).get_or_create_collection(
        name, configuration={"hnsw": {"space": "cosine"}}, embedding_function=None
    )


def embed_pages(workspace: Workspace, progress: Progress) -> int:
    """Embed the pages that the collection lacks, and return how many there were."""
    checkpoint_path = workspace.vectors / "checkpoint.json"
    checkpoint = _read_checkpoint(checkpoint_path)
    passages = collection(workspace.vectors, PAGES)

    def save() -> None:
        write_atomically(checkpoint_path, checkpoint.model_dump_json().encode())

    with open_registry(workspace.registry) as registry:
        documents = registry.documents()
        current = {document.document_id: f"{document.sha256} {MODEL}" for document in documents}
        for document_id, embedded in list(checkpoint.documents.items()):
            if embedded.fingerprint != current.get(document_id):
                passages.delete(where={"document_id": document_id})
                del checkpoint.documents[document_id]
        for document_id, fingerprint in current.items():
            checkpoint.documents.setdefault(document_id, _Embedded(fingerprint=fingerprint))
        save()

        total = sum(document.page_count for document in documents)
        done = sum(embedded.pages for embedded in checkpoint.documents.values())
        bar = progress.add_task("Embedding pages", total=total, completed=done)
        for document in documents:
            embedded = checkpoint.documents[document.document_id]
            while embedded.pages < document.page_count:
                last = min(embedded.pages + PAGES_PER_CHECKPOINT, document.page_count)
                pages = range(embedded.pages + 1, last + 1)
                for page in pages:
                    _embed_page(passages, registry, document, page)
                embedded.pages = last
                save()
                progress.advance(bar, len(pages))
    return total - done


def _embed_page(passages: Collection, registry: Registry, document: Document, page: int) -> None:
    texts = embedder().passages(registry.page_text(document, page) or "")
    if texts:
        place = {"document_id": document.document_id, "path": document.path, "page": page}
        passages.upsert(
            ids=[f"{document.document_id}:{page}:{index}" for index in range(len(texts))],
            embeddings=embedder().embed(texts),
            documents=texts,
            metadatas=[place] * len(texts),  # type: ignore[list-item]
        )


def _read_checkpoint(path: Path) -> _Checkpoint:
    if not path.exists():
        return _Checkpoint()
    try:
        refuse_newer(path, json.loads(path.read_bytes())["version"], VERSION, WorkspaceError)
        return _Checkpoint.model_validate_json(path.read_bytes())
    except (json.JSONDecodeError, KeyError, TypeError, ValidationError):
        raise WorkspaceError(f"{path} is damaged. Delete {path.parent} to embed again") from None
