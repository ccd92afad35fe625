import os
import shutil

import pytest

from long_context_retrieval.errors import ToolError
from long_context_retrieval.workspace.layout import Workspace


@pytest.fixture
def cluttered(tmp_path, contexts):
    """A workspace with answers around it and in it, and links that lead to them."""
    root = tmp_path / "workspace"
    shutil.copytree(contexts / "tasks", tmp_path / "tasks")
    shutil.copytree(contexts / "tasks", root / "bundle")
    shutil.copytree(contexts / "tasks/hf", root / "saved")
    shutil.copy(contexts / "tasks/dataset.jsonl", root)
    (root / ".env").write_text("KEY=1")
    (root / "notes.txt").write_text("shared notes")
    (root / "alias.txt").symlink_to("notes.txt")
    (root / "file-link.txt").symlink_to(tmp_path / "tasks/manifest.json")
    (root / "folder-link").symlink_to(tmp_path / "tasks")
    (root / "inner-link.txt").symlink_to("bundle/manifest.json")
    os.mkfifo(root / "pipe")
    return Workspace(root)


async def test_only_the_workspaces_own_files_are_listed_and_read(open_tools, cluttered):
    tools = open_tools(cluttered)
    assert await tools.list_files() == [
        {"path": "alias.txt", "size": 12},
        {"path": "notes.txt", "size": 12},
    ]
    assert await tools.read_file("./alias.txt", offset=7, limit=4) == "note"


async def test_answers_and_state_are_out_of_reach_by_any_route(open_tools, cluttered, tmp_path):
    tools = open_tools(cluttered)
    for path in [
        "../tasks/manifest.json",
        "bundle/../../tasks/manifest.json",
        str(tmp_path / "tasks/manifest.json"),
        "file-link.txt",
        "folder-link/manifest.json",
        "inner-link.txt",
        "bundle/manifest.json",
        "saved/state.json",
        "dataset.jsonl",
        ".env",
        ".workspace_state/registry.sqlite",
    ]:
        with pytest.raises(ToolError, match="out of reach"):
            await tools.read_file(path)
        with pytest.raises(ToolError, match="out of reach"):
            await tools.write_file(path, "x")


async def test_a_written_file_exists_for_its_rollout_alone(open_tools, cluttered):
    mine, other = open_tools(cluttered), open_tools(cluttered)
    await mine.write_file("notes.txt", "mine")
    await mine.write_file("drafts/a.md", "draft")
    assert await mine.read_file("notes.txt") == "mine"
    assert await mine.list_files("drafts") == [{"path": "drafts/a.md", "size": 5}]
    assert await other.read_file("notes.txt") == "shared notes"
    with pytest.raises(ToolError, match="no folder 'drafts'"):
        await other.list_files("drafts")


async def test_a_file_that_is_not_text_is_explained(open_tools, cluttered, tools):
    with pytest.raises(ToolError, match="from the pages table"):
        await tools.read_file("heron.pdf")
    with pytest.raises(ToolError, match="no file 'pipe'"):
        await open_tools(cluttered).read_file("pipe")


async def test_a_write_over_the_quota_is_refused_and_changes_nothing(tools):
    await tools.write_file("a", "kept")
    with pytest.raises(ToolError, match="16,000,000 characters"):
        await tools.write_file("a", "x" * 16_000_001)
    assert await tools.read_file("a") == "kept"
