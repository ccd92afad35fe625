"""The workspace's files, with the rollout's own writes laid over them in memory."""

import os
import posixpath
from pathlib import Path
from typing import Annotated

from pydantic import Field

from long_context_retrieval.errors import ToolError
from long_context_retrieval.storage import read_text
from long_context_retrieval.workspace.layout import Workspace

MAX_READ_BYTES = 16 << 20
MAX_WRITTEN_CHARACTERS = 16_000_000
MAX_WRITTEN_FILES = 1_000

RelativePath = Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^\x00]+$")]


class FileTools:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._written: dict[str, str] = {}

    def list_files(self, path: RelativePath = ".") -> list[dict[str, object]]:
        """Every file below a folder of the workspace: [{path, size}]."""
        folder = self._name(path)
        sizes = {
            self._workspace.name(file): file.stat().st_size
            for file in self._workspace.walk()
            if self._workspace.shows(file) and file.is_file()
        }
        sizes |= {name: len(text.encode()) for name, text in self._written.items()}
        names = sorted(name for name in sizes if Path(name).is_relative_to(folder))
        if not names and not (self._workspace.root / folder).is_dir():
            raise ToolError(f"there is no folder {path!r}")
        return [{"path": name, "size": sizes[name]} for name in names]

    def read_file(
        self,
        path: RelativePath,
        offset: Annotated[int, Field(ge=0)] = 0,
        limit: Annotated[int, Field(ge=1)] | None = None,
    ) -> str:
        """A text file, or limit characters of it from offset. A PDF's text is in pages."""
        name = self._name(path)
        text = self._written[name] if name in self._written else self._read_shared(name)
        return text[offset:][:limit]

    def write_file(self, path: RelativePath, content: str) -> int:
        """Create or replace a text file, and return the number of characters written."""
        name = self._name(path)
        if name.lower().endswith(".pdf") or (self._workspace.root / name).is_dir():
            raise ToolError(f"{path!r} names a PDF or a folder, which cannot be written")
        after = self._written | {name: content}
        if len(after) > MAX_WRITTEN_FILES or sum(map(len, after.values())) > MAX_WRITTEN_CHARACTERS:
            raise ToolError(
                f"a rollout may write {MAX_WRITTEN_FILES:,} files "
                f"and {MAX_WRITTEN_CHARACTERS:,} characters"
            )
        self._written = after
        return len(content)

    def existing(self, path: str) -> str:
        """The usual spelling of `path`, which must be a file that this rollout can see."""
        name = self._name(path)
        if name not in self._written and not (self._workspace.root / name).is_file():
            raise ToolError(f"there is no file {path!r}")
        return name

    def _name(self, path: str) -> str:
        name = posixpath.normpath(path)
        if len(os.fsencode(name)) > 255:
            raise ToolError("a path may be 255 bytes long")
        # Refused before the disk is consulted, so an error tells nothing of what lies outside.
        leaves = name.startswith("/") or name.split("/")[0] == ".."
        if leaves or not self._workspace.shows(self._workspace.root / name):
            raise ToolError(f"{path!r} is out of reach: give a path relative to the workspace")
        return name

    def _read_shared(self, name: str) -> str:
        file = self._workspace.root / self.existing(name)
        if file.suffix.lower() == ".pdf":
            raise ToolError(f"{name!r} is a PDF: read its text from the pages table")
        if file.stat().st_size > MAX_READ_BYTES:
            raise ToolError(f"{name!r} is larger than {MAX_READ_BYTES >> 20} MB")
        try:
            return read_text(file)
        except UnicodeDecodeError:
            raise ToolError(f"{name!r} is not UTF-8 text") from None
        except PermissionError:
            raise ToolError(f"{name!r} cannot be read: permission denied") from None
