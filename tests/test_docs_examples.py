"""Runs each page's examples in order, in an empty folder. docs/testing.md gives the conventions."""

import doctest
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cached_property
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parent.parent
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
UV_RUN = re.compile(r"\buv run (?:--(?:extra|group) \S+ |--all-extras )*")
SERVER = re.compile(r"((?:\w+=\S+ )*)server\b(.*)", re.DOTALL)
VLLM_CHOICE = {"token_ids": [65], "logprobs": {"token_logprobs": [-1.0]}, "finish_reason": "stop"}
SAMPLED = 200, json.dumps({"choices": [VLLM_CHOICE]}), {}
PARSERS = {"json": json.loads, "toml": tomllib.loads, "yaml": yaml.safe_load}


class Reader:
    """Does what a page says, with our own servers, data and model in place of the reader's."""

    def __init__(self, request):
        self.fixture = request.getfixturevalue
        self.names = {}
        self.url = None
        self.replies = ["ANSWER SELECT 1"]

    def follow(self, note, language, code):
        kind, _, detail = note.partition(": ")
        if kind == "file":
            Path(detail).parent.mkdir(parents=True, exist_ok=True)
            Path(detail).write_text(code)
        elif kind == "tested in":
            assert (ROOT / detail).exists()
        elif kind == "the model replies":
            self.replies = json.loads(detail)
            self.run(language, code, compares=True)
        elif kind == "not run":
            assert detail.startswith("needs ")
        else:
            assert note in ("", "with a tiny model"), note
            if note:
                code = code.replace(MODEL, self.tiny_model)
            self.run(language, code, compares=not note)

    def run(self, language, code, compares):
        if language == "python":
            self.python(code, compares)
        elif language == "sh":
            for command in code.replace("\\\n", "").splitlines():
                self.shell(command)
        elif language == "console":
            for example in re.split(r"^\$ ", code.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                command, _, shown = example.partition("\n")
                printed = self.shell(command)
                flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                is_same = doctest.OutputChecker().check_output(shown, printed, flags)
                assert is_same or not compares, f"$ {command}\n{printed}"
        elif language not in ("text", "mermaid"):
            PARSERS[language](code)

    def python(self, code, compares):
        capsys = self.fixture("capsys")
        capsys.readouterr()
        exec(self.localized(code), self.names)
        if compares:
            shown = re.findall(r"print\(.*\)  # (.*)", code)
            assert capsys.readouterr().out.splitlines() == shown

    def shell(self, command):
        command = self.localized(UV_RUN.sub("", command))
        if serving := SERVER.fullmatch(command):
            variables = dict(each.split("=", 1) for each in shlex.split(serving[1]))
            flags = shlex.split(serving[2], comments=True)
            self.url = self.fixture("start_server")(*flags, "--host=127.0.0.1", **variables).url
            return ""
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command.replace("curl ", "curl -sf ")],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, f"$ {command}\n{done.stdout}"
        return done.stdout

    def localized(self, code):
        if "localhost:7860" in code:
            url = self.url or self.fixture("server").url
            code = code.replace("localhost:7860", url.removeprefix("http://"))
        if "http://localhost:8000/v1" in code:
            endpoint = self.fixture("model_server")
            endpoint.script(*([SAMPLED] if "VLLMGenerate" in code else self.replies))
            code = code.replace("http://localhost:8000/v1", endpoint.url)
        if "path/to/" in code:
            code = code.replace("path/to/", f"{self.fixture('public_data')}/")
        return code

    @cached_property
    def tiny_model(self):
        for part in ("tiny_model", "tokenizer"):
            self.fixture(part).save_pretrained("tiny")
        return "tiny"


@pytest.mark.parametrize(
    "page", [PAGES[0], *(pytest.param(page, marks=pytest.mark.full) for page in PAGES[1:])]
)
def test_the_examples_do_what_the_page_shows(page, request, tmp_path, monkeypatch, no_variables):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Beside other tests, torch's threads would spin.
    for name in ("examples", "inference.py"):
        (tmp_path / name).symlink_to(ROOT / name)
    text = (ROOT / page).read_text()
    blocks = BLOCK.findall(text)
    assert 2 * len(blocks) == len(re.findall(r"^ *```", text, re.MULTILINE))
    reader = Reader(request)
    for block in blocks:
        reader.follow(*block)
