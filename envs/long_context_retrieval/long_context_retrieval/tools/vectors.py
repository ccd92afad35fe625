"""Search by meaning, over the shared pages or over texts that the rollout stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any
from uuid import uuid4

from chromadb.api.models.Collection import Collection
from chromadb.errors import InvalidArgumentError
from pydantic import BaseModel, Field

from long_context_retrieval.errors import ToolError
from long_context_retrieval.tools.arguments import Attributes, HitCount, Label, Name, Passage
from long_context_retrieval.tools.sql import SqlTools
from long_context_retrieval.workspace.embedding import embedder
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.vectors import PAGES, chroma, collection

MAX_ITEMS_PER_CALL = 64
MAX_ITEMS = 5_000
MAX_NAMESPACES = 16
# Chroma turns a filter into SQL, and fails as if it were broken on one of 1,000 terms.
MAX_FILTER_CHARACTERS = 4_000

Ids = Annotated[list[Label], Field(min_length=1, max_length=1_000)]


class Item(BaseModel, extra="forbid"):
    id: Label
    text: Passage
    metadata: Attributes = {}


class VectorTools:
    def __init__(self, workspace: Workspace, sql: SqlTools) -> None:
        self._workspace = workspace
        self._sql = sql
        self._own: dict[str, Collection] = {}

    def vector_search(
        self,
        query: Passage,
        k: HitCount = 5,
        namespace: Name = PAGES,
        where: dict[str, Any] | None = None,
    ) -> list[dict[str, object]]:
        """The passages nearest in meaning: [{id, text, score, metadata}]. In "pages", metadata
        is {document_id, path, page}. where is a Chroma filter, such as {"document_id": ...}."""
        with _chroma_refusals():
            if len(repr(where)) > MAX_FILTER_CHARACTERS:
                raise ToolError(f"a filter may have {MAX_FILTER_CHARACTERS:,} characters")
            found = self._readable(namespace).query(
                query_embeddings=embedder().embed([query]), n_results=k, where=where or None
            )
        columns: list[Any] = [found["documents"], found["distances"], found["metadatas"]]
        hits = zip(found["ids"][0], *(column[0] for column in columns), strict=True)
        return [
            {"id": key, "text": text, "score": 1 - distance, "metadata": metadata or {}}
            for key, text, distance, metadata in hits
        ]

    def vector_get(self, ids: Ids, namespace: Name = PAGES) -> list[dict[str, object]]:
        """The items that have these ids: [{id, text, metadata}]."""
        found = self._readable(namespace).get(ids=list(dict.fromkeys(ids)))
        items = zip(found["ids"], found["documents"] or (), found["metadatas"] or (), strict=True)
        return [{"id": key, "text": text, "metadata": meta or {}} for key, text, meta in items]

    def vector_upsert(
        self,
        items: Annotated[list[Item], Field(min_length=1, max_length=MAX_ITEMS_PER_CALL)],
        namespace: Name = "scratch",
    ) -> int:
        """Embed and store up to 64 of [{id, text, metadata}] in a namespace of your own, and
        return how many. Metadata is optional, and is merged into what an id already has."""
        target = self._writable(namespace)
        ids = [item.id for item in items]
        if len(set(ids)) < len(ids):
            raise ToolError("each item in a call needs its own id")
        added = len(ids) - len(target.get(ids=ids, include=[])["ids"])
        if added + sum(own.count() for own in self._own.values()) > MAX_ITEMS:
            raise ToolError(f"a rollout may store {MAX_ITEMS:,} items: delete some first")
        texts = [item.text for item in items]
        metadatas: Any = [item.metadata or None for item in items]  # Chroma refuses an empty dict.
        with _chroma_refusals():
            target.upsert(ids, embedder().embed(texts), metadatas, texts)
        return len(items)

    def vector_delete(self, ids: Ids, namespace: Name = "scratch") -> int:
        """Remove items from a namespace of your own, and return how many were there."""
        _refuse_shared(namespace)
        target = self._readable(namespace)
        before = target.count()
        target.delete(ids=list(dict.fromkeys(ids)))
        return before - target.count()

    def close(self) -> None:
        while self._own:
            chroma(None).delete_collection(self._own.popitem()[1].name)

    def _readable(self, namespace: str) -> Collection:
        if namespace == PAGES:
            return collection(self._workspace.vectors, PAGES)
        if namespace not in self._own:
            raise ToolError(f"no namespace is named {namespace!r}; there are {[PAGES, *self._own]}")
        return self._own[namespace]

    def _writable(self, namespace: str) -> Collection:
        _refuse_shared(namespace)
        if namespace not in self._own:
            if len(self._own) == MAX_NAMESPACES:
                raise ToolError(f"a rollout may create {MAX_NAMESPACES} namespaces")
            self._sql.record_namespace("vector", namespace)
            # Chroma's memory is one store for the process: a random name keeps this private.
            self._own[namespace] = collection(None, uuid4().hex)
        return self._own[namespace]


def _refuse_shared(namespace: str) -> None:
    if namespace == PAGES:
        raise ToolError(f"the namespace {PAGES!r} is read-only: name one of your own")


@contextmanager
def _chroma_refusals() -> Iterator[None]:
    try:
        yield
    except (InvalidArgumentError, ValueError, TypeError) as error:
        raise ToolError(str(error)) from None
