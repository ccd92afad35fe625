import sqlite3
from contextlib import closing

import pytest

from sql_env.datatools.generate.entities import Role
from sql_env.datatools.generate.survey import Subset, survey
from sql_env.server.engines.profile import SAMPLE_ROWS
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import DatabaseRef


def survey_of(columns, rows):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"CREATE TABLE things ({', '.join(columns)})")
        db.executemany(f"INSERT INTO things VALUES ({', '.join('?' * len(columns))})", rows)
        db.commit()
        image = db.serialize()
    [entity] = survey(PreparedTasks().open(DatabaseRef("t", lambda: image)), Subset()).entities
    return entity


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("owner_id", [1, 2, 2], Role.ID),
        ("quantity", [1, 2, 3], Role.AMOUNT),
        ("price", [1, 2, 3], Role.MEASURE),
        ("anything", [1.5, 2.5], Role.MEASURE),
        ("advisor", [1121, 7712, 8722], Role.OTHER),
        ("zip", [1121.0, 7712.0], Role.OTHER),
        ("age", ["9", "10"], Role.MEASURE),
        ("age", ["9", "unknown"], Role.OTHER),
        ("birth_year", [1990, 2001], Role.YEAR),
        ("sold", ["2024-01-31", "2024-02-01 10:00:00"], Role.DATE),
        ("sold", ["2024-01-31", "2024-02-30"], Role.OTHER),
        ("last_update", ["2024-01-31", "2024-02-01"], Role.HOUSEKEEPING),
        ("ModifiedDate", ["2024-01-31", "2024-02-01"], Role.HOUSEKEEPING),
        ("_fivetran_synced", ["2024-01-31", "2024-02-01"], Role.HOUSEKEEPING),
        ("created_at", ["2024-01-31", "2024-02-01"], Role.DATE),
        ("colour", ["red", "red", "blue"], Role.CATEGORY),
        ("last_name", ["Kim", "Kim", "Li"], Role.NAME),
    ],
)
def test_a_role_follows_from_the_name_and_the_values(name, values, role):
    assert survey_of([name], [(value,) for value in values]).field(name).role is role


def test_a_generated_column_is_surveyed_and_a_secret_is_not(make_database):
    path = make_database("""
        CREATE TABLE t (password, price, total AS (2 * price), name);
        INSERT INTO t VALUES ('a', 1.5, 'x'), ('b', 2.5, 'y');
    """)
    [entity] = survey(PreparedTasks().open(DatabaseRef("t", path)), Subset()).entities
    values = {field.name: field.values for field in entity.fields}
    assert values == {"price": (1.5, 2.5), "total": (3, 5), "name": ("x", "y")}


def test_a_long_table_is_sampled_from_end_to_end_but_checked_for_nulls_in_full():
    rows = [
        (f"part {n // 1000}", f"turn {n % 20}", None if n == 12_345 else n) for n in range(20_000)
    ]
    part, turn, weight = survey_of(["part", "turn", "weight"], rows).fields
    assert len(part.values) <= SAMPLE_ROWS
    assert (part.variety, turn.variety) == (20, 20)
    assert (part.complete, weight.complete) == (True, False)
