"""Results worth keeping, each with a record of what it was made from."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from long_context_retrieval.errors import ToolError
from long_context_retrieval.tools.arguments import Label, Passage
from long_context_retrieval.tools.files import FileTools, RelativePath
from long_context_retrieval.tools.sql import SqlTools
from long_context_retrieval.tools.sqlite_guard import Params

MAX_ARTIFACTS = 200


class Source(BaseModel, frozen=True):
    """Other keys are ignored, so that a search hit can be passed as it is."""

    document_id: Label | None = None
    page: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    artifact_id: Label | None = None

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if (self.document_id is None) == (self.artifact_id is None):
            raise ValueError("a source is {document_id, page} or {artifact_id}")
        return self


class Artifact(BaseModel, frozen=True):
    artifact_id: str
    kind: str
    name: str
    path: str | None
    content: str | None
    sources: list[Source]
    method: str


class ArtifactTools:
    def __init__(self, sql: SqlTools, files: FileTools) -> None:
        self._sql = sql
        self._files = files
        self.registered: list[Artifact] = []

    def register_artifact(
        self,
        name: Label,
        sources: Annotated[list[Source], Field(min_length=1, max_length=100)],
        content: Passage | None = None,
        path: RelativePath | None = None,
        kind: Label = "note",
        method: Label = "repl",
    ) -> str:
        """Record a result, given as content or as the path of a file, and return its
        artifact_id. sources is what it came from: [{document_id, page} or {artifact_id}]."""
        if (content is None) == (path is None):
            raise ToolError("give either content or path")
        if len(self.registered) == MAX_ARTIFACTS:
            raise ToolError(f"a rollout may register {MAX_ARTIFACTS} artifacts")
        for source in sources:
            self._check(source)
        artifact = Artifact(
            artifact_id=f"artifact-{len(self.registered) + 1}",
            kind=kind,
            name=name,
            path=None if path is None else self._files.existing(path),
            content=content,
            sources=sources,
            method=method,
        )
        self._sql.record(_statements(artifact))
        self.registered.append(artifact)
        return artifact.artifact_id

    def _check(self, source: Source) -> None:
        if source.artifact_id is not None:
            query = "SELECT 1 FROM artifacts WHERE artifact_id = ?"
            found = self._sql.sql_query(query, [source.artifact_id])
        else:
            query = "SELECT 1 FROM corpus.pages WHERE document_id = ? AND page = ?"
            found = self._sql.sql_query(query, [source.document_id, source.page or 1])
        if not found:
            raise ToolError(f"the source {source.model_dump(exclude_none=True)} does not exist")


def _statements(artifact: Artifact) -> list[tuple[str, Params]]:
    key = artifact.artifact_id
    row = (key, artifact.kind, artifact.name, artifact.path, artifact.content)
    links = [
        (key, source.document_id or source.artifact_id, source.page, artifact.method)
        for source in artifact.sources
    ]
    return [
        ("INSERT INTO artifacts VALUES (?, ?, ?, ?, ?)", row),
        *(("INSERT INTO provenance VALUES (?, ?, ?, ?)", link) for link in links),
    ]
