from collections import Counter

import pytest

from sql_env.datatools.generate.query_log import read_queries
from sql_env.errors import DataError

A, B = "SELECT a FROM t WHERE b = 'x;y?'", "select count(*) from t"
LOGS = {
    "semicolons.sql": f"-- first\nBEGIN;\n{A};\n\n{B}",
    "lines.txt": f"BEGIN\n{A}\n{B}\n",
    "paragraphs.log": f"BEGIN\n\n{A.replace(' FROM', chr(10) + 'FROM')}\n\n{B}\n",
    "export.csv": f'calls,Query Text\n1,BEGIN\n2,"{A}"\n3,{B};\n',
    "excel.csv": f'\ufeffquery;calls\r\nBEGIN;1\r\n"{A}";2\r\n{B};3\r\n',
    "server.csv": f'pid,message\n1,statement: BEGIN\n1,"duration: 0.2 ms  statement: {A}"\n1,{B}',
    "rows.jsonl": f'{{"sql": "BEGIN"}}\n{{"sql": "{A}"}}\n{{"sql": "{B}"}}\n',
}


def read(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    dropped = Counter()
    return [" ".join(sql.split()) for sql in read_queries(tmp_path / name, dropped)], dropped


@pytest.mark.parametrize("name", LOGS)
def test_each_form_of_log_gives_the_same_queries(tmp_path, name):
    assert read(tmp_path, name, LOGS[name]) == ([A, B], {"not a plain query": 1})


def test_one_query_with_a_blank_line_stays_whole(tmp_path):
    assert read(tmp_path, "a.sql", f"{B}\nunion\n\n{B};")[0] == [f"{B} union {B}"]


def test_kinds_of_query_take_turns_and_the_rest_is_counted(tmp_path):
    one, two = (f"SELECT a::text FROM t WHERE n = {n}" for n in (1, 2))
    others = [f"SELECT a FROM t WHERE n = {mark}" for mark in ("$1", "?", ":n", "%s")]
    log = [one, two, one, B, *others, "WITH x AS (SELECT 1) DELETE FROM t"]
    queries, dropped = read(tmp_path, "a.sql", ";\n".join(log))
    assert queries == [one, B, two]
    assert sorted(dropped.values()) == [1, 1, 4]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.sql", "", "it is empty"),
        ("a.sql", "DROP TABLE t;", "1 not a plain query"),
        ("a.sql", f"{B};\nSELECT 'cut;\n{B};", "line 2"),
        ("a.csv", "calls,rows\n1,2\n", "no column of queries among calls, rows"),
    ],
)
def test_a_log_that_cannot_be_used_is_refused_with_the_cause(tmp_path, name, text, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, name, text)
