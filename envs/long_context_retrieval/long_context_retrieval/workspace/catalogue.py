"""`papers.json`: what is known about each PDF besides its text."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from long_context_retrieval.errors import WorkspaceError, explain, refuse_newer
from long_context_retrieval.storage import read_text, write_atomically

VERSION = 1


class Paper(BaseModel, frozen=True):
    path: str
    title: str | None = None
    authors: tuple[str, ...] = ()
    abstract: str | None = None
    published: str | None = None
    url: str | None = None


class Catalogue(BaseModel, frozen=True):
    version: int = VERSION
    source: str | None = None
    papers: tuple[Paper, ...]


def read_catalogue(path: Path) -> Catalogue:
    """An absent file reads as an empty catalogue: a bare folder of PDFs is a workspace too."""
    if not path.exists():
        return Catalogue(papers=())
    try:
        stored = json.loads(read_text(path))
    except ValueError as error:
        raise WorkspaceError(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(stored, dict):
        raise WorkspaceError(f'{path} must be an object such as {{"papers": [...]}}')
    refuse_newer(path, stored.get("version"), VERSION, WorkspaceError)
    try:
        return Catalogue.model_validate(stored)
    except ValidationError as error:
        raise WorkspaceError(f"{path}: {explain(error)}") from None


def write_catalogue(path: Path, catalogue: Catalogue) -> None:
    write_atomically(path, catalogue.model_dump_json(indent=2, exclude_none=True).encode())
