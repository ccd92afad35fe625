"""Copy PDFs into a workspace, so that their own folder is never written to."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from long_context_retrieval.errors import WorkspaceError
from long_context_retrieval.workspace.layout import Workspace

logger = logging.getLogger(__name__)


def pdfs_under(folder: Path, *, leave_out: Path) -> dict[str, Path]:
    """The PDFs below `folder` by relative path, less our own copies in `leave_out`."""
    source = Workspace(folder)
    if not source.root.is_dir():
        raise WorkspaceError(f"pdf_dir {folder} is not a folder")
    copies = leave_out.resolve()
    if source.root.is_relative_to(copies):
        raise WorkspaceError(f"pdf_dir {folder} lies inside {leave_out}, where its copies would go")
    found = {source.name(path): path for path in source.pdfs() if not path.is_relative_to(copies)}
    if not found:
        raise WorkspaceError(f"pdf_dir {folder} holds no PDF")
    return found


def pdfs_by_name(paths: Sequence[Path]) -> dict[str, Path]:
    """The files by name. A second `paper.pdf` becomes `paper-2.pdf`."""
    found: dict[str, Path] = {}
    for path in dict.fromkeys(path.expanduser().absolute() for path in paths):
        if not path.is_file():
            raise WorkspaceError(f"pdf_paths: {path} is not a file")
        stem = (path.stem if path.suffix.lower() == ".pdf" else path.name).lstrip(".")
        name, count = f"{stem}.pdf", 1
        while name in found:
            count += 1
            name = f"{stem}-{count}.pdf"
        found[name] = path
    return found


def copy_changed(files: Mapping[str, Path], workspace: Workspace) -> None:
    for name, source in files.items():
        target = workspace.root / name
        if not source.is_file():
            logger.warning("Skipped %s (not a regular file)", source)
        elif not target.exists() or _stamp(source) != _stamp(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # The last copy may have come from a read-only file.
            try:
                # The time is copied last, so an interrupted copy is seen to differ and redone.
                shutil.copy2(source, target)
            except PermissionError:
                logger.warning("Skipped %s (permission denied)", source)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
