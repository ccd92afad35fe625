"""The CPU cost of a transcript's segments, beside that of encoding their text with the backend.

python benchmarks/tokens.py path/to/spider [tokenizer]
"""

import json
import sqlite3
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from transformers import AutoTokenizer

from sql_env.server.chat.tokenizers import load_chat


def texts(spider: Path) -> tuple[list[str], list[str], list[str]]:
    """A question, a query and a result for each dev task, numbered so that no two are equal."""
    questions, queries, results = [], [], []
    for n, task in enumerate(json.loads((spider / "dev.json").read_text("utf-8"))):
        path = spider.resolve() / "database" / task["db_id"] / f"{task['db_id']}.sqlite"
        if not path.exists():
            continue
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            database.text_factory = lambda raw: raw.decode(errors="replace")
            tables = database.execute("SELECT sql FROM sqlite_master WHERE type = 'table'")
            schema = "\n".join(sql for (sql,) in tables)
            rows = database.execute(task["query"]).fetchmany(20)
        questions.append(f"{schema}\n\nQuestion {n}: {task['question']}")
        queries.append(f"QUERY {task['query']} -- {n}")
        results.append("\n".join([f"Result {n}", *(" | ".join(map(repr, row)) for row in rows)]))
    return questions, queries, results


def microseconds(work: Callable[[str], object], inputs: Sequence[str]) -> float:
    start = time.process_time()
    for text in inputs:
        work(text)
    return (time.process_time() - start) / len(inputs) * 1e6


def main(spider: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    backend, chat = tokenizer.backend_tokenizer, load_chat(tokenizer)
    questions, queries, results = texts(Path(spider))
    reply = chat.reply_from_text("")
    segments: list[tuple[str, list[str], Callable[[str], object]]] = [
        ("opening", questions, lambda text: chat.opening("", text)),
        ("query", queries, chat.reply_from_text),
        ("result", results, lambda text: chat.observation(reply, text, final=False)),
    ]
    for label, inputs, write in segments:
        tokens = sum(len(backend.encode(text)) for text in inputs) / len(inputs)
        baseline = microseconds(lambda text: backend.encode(text).ids, inputs)
        first, repeat = microseconds(write, inputs), microseconds(write, inputs)
        print(
            f"{label:8} {tokens:4.0f} tokens  backend {baseline:5.0f} µs  "
            f"first pass {first:3.0f} µs ({baseline / first:.1f}x)  repeat {repeat:3.0f} µs"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
