import json

import pytest

from long_context_retrieval.dataset.rows import read_rows
from long_context_retrieval.errors import DatasetError

ROW = {"prompt": "Caf\u00e9\u2028?", "answer": 11, "info": {"workspace_dir": "papers"}, "own": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "questions.jsonl"
    path.write_bytes(f"\r\n{json.dumps(ROW, ensure_ascii=False)}\r\n\r\n".encode(encoding))
    (row,) = read_rows(path)
    assert (row.prompt, row.answer) == (ROW["prompt"], "11")
    assert row.info.workspace_dir == tmp_path / "papers"


def test_info_may_be_a_json_string(tmp_path):
    (path := tmp_path / "q.jsonl").write_text(json.dumps(ROW | {"info": '{"aliases": ["XI"]}'}))
    assert read_rows(path)[0].info.aliases == ("XI",)


def test_the_three_forms_of_a_bundle_hold_the_same_rows(contexts):
    tasks = contexts / "tasks"
    assert read_rows(tasks) == read_rows(tasks / "dataset.jsonl") == read_rows(tasks / "hf")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2: .* one whole JSON object"),
        ("[1]", "line 2: expected an object"),
        ('{"prompt": "Why?"}', "line 2: answer: Field required"),
        ('{"prompt": "Why?", "answer": " "}', "line 2: answer: String should have at least"),
        ('{"prompt": "?", "answer": "1", "info": {"evidence": [{"path": "a"}]}}', "0.page"),
        ('{"prompt": "Why?", "answer": "1", "id": "first"}', "'first' is used twice"),
        ('{"version": 2}', "line 2 has format version 2.*upgrade"),
    ],
)
def test_a_bad_row_is_named_by_line_and_cause(tmp_path, line, message):
    (path := tmp_path / "q.jsonl").write_text(f"{json.dumps(ROW | {'id': 'first'})}\n{line}")
    with pytest.raises(DatasetError, match=message):
        read_rows(path)


def test_a_missing_empty_or_newer_dataset_is_refused(tmp_path):
    with pytest.raises(DatasetError, match="does not exist"):
        read_rows(tmp_path / "dataset.jsonl")
    with pytest.raises(DatasetError, match="holds neither"):
        read_rows(tmp_path)
    (tmp_path / "dataset.jsonl").touch()
    with pytest.raises(DatasetError, match="holds no questions"):
        read_rows(tmp_path)
    (tmp_path / "manifest.json").write_text('{"version": 2}')
    with pytest.raises(DatasetError, match=r"manifest.json has format version 2"):
        read_rows(tmp_path)
