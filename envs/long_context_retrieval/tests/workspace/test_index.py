import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from rich.progress import Progress
from support import encrypted_pdf, image_only_pdf, write_pdf

from long_context_retrieval.errors import WorkspaceError
from long_context_retrieval.workspace import index
from long_context_retrieval.workspace.extraction import extract_text
from long_context_retrieval.workspace.index import ensure_indexed, index_workspace
from long_context_retrieval.workspace.layout import Workspace
from long_context_retrieval.workspace.registry import open_registry
from long_context_retrieval.workspace.vectors import PAGES, collection, embed_pages


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "my papers #1?"
    write_pdf(root / "a.pdf", "Apples ripen.", "Apricots dry.")
    write_pdf(root / "sub/B.PDF", "Bananas bend.")
    return Workspace(root)


class Interrupting(Progress):
    """Ctrl-C, at the given report of progress."""

    def __init__(self, at):
        super().__init__(disable=True)
        self.left = at

    def advance(self, *args):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def passages(workspace):
    found = collection(workspace.vectors, PAGES).get()["documents"]
    return sorted(text.split()[1] for text in found)


def test_only_changed_files_are_read_and_embedded_again(folder):
    first = index_workspace(folder)
    assert (first.text.extracted, first.embedded_pages) == (["a.pdf", "sub/B.PDF"], 3)
    (folder.root / "a.pdf").touch()
    second = index_workspace(folder)
    assert (second.text.extracted, second.embedded_pages) == ([], 0)

    write_pdf(folder.root / "a.pdf", "Cherries split.")
    third = index_workspace(folder)
    assert (third.text.extracted, third.embedded_pages) == (["a.pdf"], 1)
    assert passages(folder) == ["Bananas", "Cherries"]

    (folder.root / "sub/B.PDF").unlink()
    assert index_workspace(folder).text.removed == ["sub/B.PDF"]
    assert passages(folder) == ["Cherries"]
    with open_registry(folder.registry) as registry:
        assert [hit.path for hit in registry.search("apples bananas cherries", 9)] == ["a.pdf"]
        assert registry.pages_with("apples") == []


def test_a_process_indexes_for_its_first_rollout_only(folder):
    ensure_indexed(folder)
    (folder.root / "a.pdf").unlink()
    ensure_indexed(folder)
    assert passages(folder) == ["Apples", "Apricots", "Bananas"]


def test_interrupted_extraction_resumes_at_the_unfinished_file(folder):
    folder.state.mkdir()
    with pytest.raises(KeyboardInterrupt):
        extract_text(folder, Interrupting(at=2))
    with open_registry(folder.registry) as registry:
        assert [document.path for document in registry.documents()] == ["a.pdf"]
    assert index_workspace(folder).text.extracted == ["sub/B.PDF"]


def test_interrupted_embedding_resumes_inside_a_file(tmp_path):
    write_pdf(tmp_path / "long.pdf", *(f"Page{number} text." for number in range(11)))
    workspace = Workspace(tmp_path)
    workspace.state.mkdir()
    extract_text(workspace, Progress(disable=True))
    with pytest.raises(KeyboardInterrupt):
        embed_pages(workspace, Interrupting(at=1))
    assert index_workspace(workspace).embedded_pages == 3
    assert len(passages(workspace)) == 11


def test_each_unreadable_pdf_is_named_and_skipped_on_every_run(folder, tmp_path, caplog):
    (folder.root / "cut.pdf").write_bytes((folder.root / "a.pdf").read_bytes()[:300])
    (folder.root / "empty.pdf").touch()
    (folder.root / "locked.pdf").write_bytes(encrypted_pdf())
    (folder.root / "scan.pdf").write_bytes(image_only_pdf())
    (folder.root / "link.pdf").symlink_to(write_pdf(tmp_path / "outside.pdf", "Private."))
    os.mkfifo(folder.root / "pipe.pdf")
    for _ in range(2):
        caplog.clear()
        assert len(index_workspace(folder).text.skipped) == 6
        for line in [
            "cut.pdf (corrupt",
            "empty.pdf (corrupt",
            "locked.pdf (encrypted",
            "scan.pdf (image-only",
            "link.pdf (it links out",
            "pipe.pdf (not a regular file",
        ]:
            assert f"Skipped {line}" in caplog.text
        assert passages(folder) == ["Apples", "Apricots", "Bananas"]


def test_a_workspace_with_nothing_to_read_says_why(tmp_path):
    with pytest.raises(WorkspaceError, match="is not a folder"):
        index_workspace(Workspace(tmp_path / "absent"))
    with pytest.raises(WorkspaceError, match="holds no PDF"):
        index_workspace(Workspace(tmp_path))
    (tmp_path / "locked.pdf").write_bytes(encrypted_pdf())
    with pytest.raises(WorkspaceError, match=r"no readable PDF .* locked.pdf \(encrypted"):
        index_workspace(Workspace(tmp_path))


def test_a_title_in_papers_json_applies_without_reading_the_pdf_again(folder):
    index_workspace(folder)
    folder.catalogue.write_text(json.dumps({"papers": [{"path": "a.pdf", "title": "On Fruit"}]}))
    assert index_workspace(folder).text.extracted == []
    with open_registry(folder.registry) as registry:
        assert [document.title for document in registry.documents()] == ["On Fruit", "B"]


def test_a_copied_workspace_keeps_its_index(workspace, tmp_path):
    report = index_workspace(Workspace(shutil.copytree(workspace.root, tmp_path / "copy")))
    assert (report.text.extracted, report.embedded_pages) == ([], 0)


def test_state_that_is_newer_or_damaged_is_refused_with_the_remedy(folder):
    index_workspace(folder)
    (folder.vectors / "checkpoint.json").write_text('{"version": 2}')
    with pytest.raises(WorkspaceError, match=r"checkpoint.json has format version 2.*upgrade"):
        index_workspace(folder)
    with closing(sqlite3.connect(folder.registry)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(WorkspaceError, match=r"registry.sqlite has format version 2"):
        index_workspace(folder)
    folder.registry.write_text("not a database" * 20)
    with pytest.raises(WorkspaceError, match=r"Delete .*\.workspace_state"):
        index_workspace(folder)
    folder.catalogue.write_text('{"version": 2}')
    with pytest.raises(WorkspaceError, match=r"papers.json has format version 2"):
        index_workspace(folder)


def test_progress_is_shown_in_a_log(folder, monkeypatch, capsys):
    monkeypatch.setattr(index, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    index_workspace(folder)
    assert "Embedding pages: 2/3\nEmbedding pages: 3/3\n" in capsys.readouterr().err
