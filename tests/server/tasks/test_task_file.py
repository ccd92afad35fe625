import csv
import io
import json
import random
import shutil
from pathlib import Path

import pytest

from sql_env.data import BUILT_IN
from sql_env.errors import DataError
from sql_env.server.tasks.catalogue import load_catalogue
from sql_env.server.tasks.task import DatabaseRef, Task

GOLD = 'SELECT a, b FROM t WHERE city = "Zürich";'
TASKS = [
    {"id": "007", "db": "school", "question": "Who; and where?", "query": GOLD, "ordered": True},
    {"id": "b", "db": "school", "question": "Café?", "query": "SELECT\n1", "ordered": False},
]
LINES = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)
ARRAY = json.dumps(TASKS, indent=2, ensure_ascii=False)
GOOD = '{"db": "school", "question": "Q?", "query": "SELECT 1"}\n'


def table(delimiter=",", tasks=TASKS):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(tasks[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(tasks)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(suffix, content):
        path = tmp_path / f"tasks.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_catalogue([path]).splits["tasks"]

    return read


def test_a_version_1_file_always_reads_the_same(tmp_path, write_database):
    """The fixture is frozen: a later format gets a file of its own."""
    path = Path(shutil.copy(Path(__file__).parent / "fixtures/version_1.jsonl", tmp_path))
    shop = write_database(tmp_path / "dbs/shop.sqlite")
    assert load_catalogue([path]).splits["version_1"][:] == (
        Task(
            id="version_1/first",
            split="version_1",
            index=0,
            database=DatabaseRef("shop", shop),
            question="Which numbers are there?",
            gold="SELECT n FROM t",
            difficulty="hard",
            hint="Look at t",
            evidence="A number is n",
            ordered=True,
        ),
        Task(
            id="version_1/1",
            split="version_1",
            index=1,
            database=DatabaseRef("ecommerce", BUILT_IN["ecommerce"]),
            question="How many orders are there?",
            gold="SELECT count(*) FROM orders",
            difficulty="easy",
        ),
    )


FORMS = {
    "lines": ("jsonl", LINES),
    "array": ("json", ARRAY),
    "wrapped array": ("json", f'{{"tasks": {ARRAY}}}'),
    "array named jsonl": ("jsonl", ARRAY),
    "lines named txt": ("txt", LINES),
    "blank lines and comments": ("jsonl", "// mine\n\n" + LINES.replace("}\n", "}\n\n")),
    "json with a BOM": ("json", ARRAY.encode("utf-8-sig")),
    "json from PowerShell": ("jsonl", LINES.replace("\n", "\r\n").encode("utf-16")),
    "SQL for query": ("jsonl", LINES.replace('"query"', '"SQL"')),
    "commas": ("csv", table()),
    "semicolons": ("csv", table(";")),
    "tabs": ("tsv", table("\t")),
    "Excel's sep line": ("csv", "sep=;\n" + table(";")),
    "csv with a BOM": ("csv", table().encode("utf-8-sig")),
    "Windows": ("csv", table(";").replace("\n", "\r\n").encode("cp1252")),
    "UTF-16 with no BOM": ("csv", table().encode("utf-16-le")),
    "header spelling": ("csv", table().replace("id,db,question,query", "ID,DB ID,Question ,sql")),
    "blank rows": ("csv", "\n" + table().replace("True\n", "TRUE\n,,,,\n\n")),
    "title": ("csv", "Our tasks,,,,\n\n" + table()),
    "trailing delimiter": ("csv", table().replace("True", "yes,").replace("False", "0,")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_usual_form_gives_the_same_tasks(read, form):
    tasks = read(*FORMS[form])
    assert [(t.id, t.database.name, t.question, t.gold, t.ordered) for t in tasks] == [
        ("tasks/007", "school", "Who; and where?", GOLD, True),
        ("tasks/b", "school", "Café?", "SELECT\n1", False),
    ]


def test_any_text_survives_any_delimiter(read):
    dice = random.Random(0)
    for _ in range(60):
        texts = ["x" + "".join(dice.choices(",;|\t\"' \né#", k=12)) + "y" for _ in range(3)]
        tasks = [{"db": "school", "question": text, "query": text[::-1]} for text in texts]
        read_back = read("csv", table(dice.choice(",;\t|"), tasks))
        assert [(t.question, t.gold) for t in read_back] == [(t, t[::-1]) for t in texts]


HEADER = "db,question,query,hint\n"
ROW = "school,Q?,SELECT 1,\n"


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("jsonl", GOOD + '{"db": "school",}', "line 2: not valid JSON"),
        ("jsonl", GOOD + '{"db": "school"\n' + GOOD, "task that starts on line 2"),
        ("jsonl", GOOD + '"text"', "line 2: expected a task"),
        ("json", "[" + GOOD, "line 2: the file ends before its closing ]"),
        ("jsonl", '{"a": ' + "[" * 100_000, "line 1: .*too deeply nested"),
        ("jsonl", GOOD + '{"db": "school", "question": "Q?"}', "line 2: a task needs a 'query'"),
        ("jsonl", GOOD.replace("Q?", " "), "line 1: 'question' is empty"),
        ("jsonl", GOOD.replace('"Q?"', '["Q?"]'), "line 1: 'question' must be text"),
        ("jsonl", GOOD.replace("Q?", r"\ud83d"), "line 1: .*surrogate"),
        ("jsonl", GOOD.replace("}", ', "sql": "SELECT 2"}'), "line 1: 'query' and 'sql' both"),
        ("jsonl", GOOD.replace("}", ', "query": "SELECT 2"}'), "line 1: 'query' and 'query' both"),
        ("jsonl", GOOD.replace("}", ', "difficulty": "tough"}'), "line 1: .*'tough'.* easy, "),
        ("jsonl", GOOD.replace("}", ', "ordered": "maybe"}'), "line 1: 'ordered' is 'maybe'"),
        ("jsonl", '{"version": 9, "ask": "Q?"}', "line 1: .*format version 9"),
        ("jsonl", LINES + LINES, "line 3: the id tasks/007 is already used on line 1"),
        ("jsonl", GOOD.replace("{", '{"id": 1, ') + GOOD, "line 2: the id tasks/1 .*position"),
        ("jsonl", "\n", "holds no tasks"),
        ("csv", "", "is empty"),
        ("csv", HEADER + ROW + "school,Q?,SELECT a, b FROM t,\n", "line 3: .*in double quotes"),
        ("csv", HEADER + "school,Q?,SELECT a, b FROM t,\n" + ROW, "line 2: .*in double quotes"),
        ("csv", HEADER + ROW + "school,Q?\n", "line 3: the header has 4 cells"),
        ("csv", HEADER + 'school,"Q?,SELECT 1,\n' + ROW, "line 2: a quoted value is not closed"),
        ("csv", (HEADER + "school,Сколько?,x,").encode("cp1251"), "line 2: this is neither"),
        ("csv", f"{HEADER}a,é,x,\n".encode() + b"a,\xe9,x,", "line 2: this is neither"),
        ("csv", HEADER + "school,Q\0,x,", "line 2: .*a NUL byte"),
        ("xlsx", b"PK\x03\x04", "Excel workbook"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, suffix, content, message):
    with pytest.raises(DataError, match=rf"tasks\.{suffix}.*{message}"):
        read(suffix, content)


def test_a_guessed_encoding_is_reported_without_a_word_of_the_file(read, caplog):
    read("csv", table().replace("Who", "pässwörd").encode("cp1252"))
    [warning] = caplog.messages
    assert warning.endswith("read as Windows-1252: line 2 has 'ä', 'ö', 'ü'")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xff"), ("utf-16", b"\0\xd8")])
def test_undecodable_bytes_are_refused_with_their_line_and_a_way_out(read, suffix, encoding, bad):
    """The bad bytes lie past the first megabyte, from which the encoding is told."""
    text = (HEADER + ROW * 999 if suffix == "csv" else GOOD * 1000).replace("Q?", "\ufffd" * 600)
    with pytest.raises(DataError, match=r"line 1001: this is not valid .* Save the file as UTF-8$"):
        read(suffix, text.encode(encoding) + bad + b"a\0")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_under_a_header_like_a_bitmap(read, encoding):
    rows = f"1,school,{'x' * 2**20},SELECT 1\n2,school,Café?,SELECT 2\n"
    assert read("csv", f"BMI,db,question,query\n{rows}".encode(encoding))[1].question == "Café?"


def test_a_misspelt_field_is_reported_and_an_extra_one_is_not(read, caplog):
    read("jsonl", GOOD.replace("}", ', "evidance": "x", "author": "me"}'))
    assert len(caplog.messages) == 1
    assert "'evidance'. Did you mean 'evidence'?" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"version https://git-lfs.github", "Git LFS"), (b"a,b\n", "data import")],
)
def test_a_database_that_is_not_sqlite_is_named(read, tmp_path, content, cause):
    (tmp_path / "shop.db").write_bytes(content)
    with pytest.raises(DataError, match=f"line 1: .*shop.db is not a SQLite database: .*{cause}"):
        read("jsonl", GOOD.replace("school", "shop.db"))


@pytest.mark.parametrize("name", ["my dbs/a?#.sqlite", r"my dbs\\a?#.sqlite"])
def test_a_database_path_is_relative_to_the_file(read, tmp_path, write_database, name):
    path = write_database(tmp_path / "my dbs/a?#.sqlite")
    assert read("jsonl", GOOD.replace("school", name))[0].database.location == path
