"""The English of a condition is read back here, and must pick the rows that its SQL picks."""

import re
import sqlite3
from contextlib import closing
from datetime import datetime

import pytest

from sql_env.data.dice import Dice
from sql_env.datatools.generate.draw import draw_condition, period, quotable_values
from sql_env.datatools.generate.entities import Field, Noun, Role

COLUMNS = {
    "labels": (Role.CATEGORY, ["a", "O'Hara", 'the "best"', 'it\'s "x"', "50%", "a"]),
    "labels with gaps": (Role.CATEGORY, ["a", "b", "c", None]),
    "numbers": (Role.MEASURE, [-3, 0, 0.25, 7, 7, 120, 98765.4, None]),
    "numbers as text": (Role.MEASURE, ["9", "10", "100", "25.5"]),
    "years": (Role.YEAR, [1999, 2003, 2003, 2024]),
    "dates": (
        Role.DATE,
        ["2023-12-31 23:59:59", "2024-01-01", "2024-01-01 08:00:00", "2024-02-29"],
    ),
}
READINGS = {
    r"either (.+) or (.+)": lambda v, a, b: v in (a[1:-1], b[1:-1]),
    r"not (.+)": lambda v, a: v != a[1:-1],
    r"['\"“](.+)['\"”]": lambda v, a: v == a,
    r"on or after (\S+)": lambda v, a: v[:10] >= a,
    r"before (\d+-\d+-\d+)": lambda v, a: v[:10] < a,
    r"in (\d+)": lambda v, a: v[:4] == a,
    r"in (\w+ \d+)": lambda v, a: f"{datetime.fromisoformat(v):%B %Y}" == a,
    r"between (\S+) and (\S+) inclusive": lambda v, a, b: float(a) <= float(v) <= float(b),
    r"(?:greater than|after) (\S+)": lambda v, a: float(v) > float(a),
    r"(?:less than|before) (\S+)": lambda v, a: float(v) < float(a),
    r"at least (\S+)": lambda v, a: float(v) >= float(a),
    r"(\d+) or later": lambda v, a: float(v) >= float(a),
    r"at most (\S+)": lambda v, a: float(v) <= float(a),
    r"(\d+)": lambda v, a: v == int(a),
}


def field_of(role, values):
    present = tuple(value for value in values if value is not None)
    cast = "FLOAT" if role is Role.MEASURE and isinstance(values[0], str) else ""
    variety, is_complete = len(set(present)), None not in values
    return Field("x", Noun("x", "xs"), role, present, variety, is_complete, cast=cast)


def read(predicate, values):
    if predicate == "missing (NULL)":
        return [value for value in values if value is None]
    for pattern, holds in READINGS.items():
        if match := re.fullmatch(pattern, predicate):
            return [v for v in values if v is not None and holds(v, *match.groups())]
    raise AssertionError(f"nobody could read {predicate!r}")


def select(sql, values):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE t (x)")
        db.executemany("INSERT INTO t VALUES (?)", [(value,) for value in values])
        return [value for (value,) in db.execute(f"SELECT x FROM t WHERE {sql}")]


@pytest.mark.parametrize("column", COLUMNS)
def test_a_condition_says_what_it_does(column):
    role, values = COLUMNS[column]
    dice = Dice(0)
    conditions = {draw_condition(dice, field_of(role, values)) for _ in range(200)} - {None}
    assert len(conditions) > 5
    for condition in conditions:
        assert select(condition.sql, values) == read(condition.predicate, values), condition


def test_a_quarter_holds_its_last_second_and_no_more():
    role, values = COLUMNS["dates"]
    last = period(field_of(role, values), 2023, 10, months=3)
    assert (last.predicate, select(last.sql, values)) == ("in Q4 2023", values[:1])


def test_a_value_that_a_reader_could_not_copy_is_never_quoted():
    values = ["fine", " padded", "two  spaces", "line\nbreak", "x" * 51, 0.1 + 0.2]
    assert quotable_values(field_of(Role.OTHER, values)) == ["fine"]
