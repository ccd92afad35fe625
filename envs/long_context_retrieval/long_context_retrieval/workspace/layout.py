"""Where a workspace keeps its state, and which of its files a model may see."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

# A folder with one of these holds reference answers: a task bundle, or the record of a run.
ANSWER_FILES = ("dataset.jsonl", "traces.jsonl")
SAVED_DATASET_FILE = "dataset_info.json"


@dataclass(frozen=True)
class Workspace:
    root: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "root", self.root.expanduser().resolve())

    @property
    def state(self) -> Path:
        return self.root / ".workspace_state"

    @property
    def registry(self) -> Path:
        return self.state / "registry.sqlite"

    @property
    def vectors(self) -> Path:
        return self.state / "vectors"

    @property
    def catalogue(self) -> Path:
        return self.root / "papers.json"

    def lock(self) -> FileLock:
        """Held while the state changes. A second process waits, then finds the work done."""
        return FileLock(self.state / "lock")

    def shows(self, path: Path) -> bool:
        """Whether `path`, once links are followed, is in the workspace and not withheld."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self.root):
            return False
        inside = real.relative_to(self.root)
        if any(part.startswith(".") or part.lower() in ANSWER_FILES for part in inside.parts):
            return False
        return not any(_holds_answers(self.root / folder) for folder in inside.parents[:-1])

    def walk(self) -> Iterator[Path]:
        """Every file that is not hidden, in a fixed order. Links to folders are not followed."""
        for folder, subfolders, names in os.walk(self.root):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))

    def pdfs(self) -> list[Path]:
        return [path for path in self.walk() if path.suffix.lower() == ".pdf"]

    def name(self, path: Path) -> str:
        """The path as the registry and citations spell it."""
        relative = path.relative_to(self.root).as_posix()
        return os.fsencode(relative).decode(errors="backslashreplace")


def _holds_answers(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*ANSWER_FILES, SAVED_DATASET_FILE))
