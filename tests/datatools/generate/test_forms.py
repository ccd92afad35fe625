"""The grammar, on a small rental business in which two kinds of people have a city."""

import re
import sqlite3
from collections import Counter
from contextlib import closing, suppress

import pytest

from sql_env.datatools.generate.draw import Draw, UnsuitableError
from sql_env.datatools.generate.forms import FORMS, leaders
from sql_env.datatools.generate.notes import MAX_NOTES_CHARS, read_notes
from sql_env.datatools.generate.query import Query
from sql_env.datatools.generate.star import Star, stars_of
from sql_env.datatools.generate.survey import Subset, survey
from sql_env.errors import DataError
from sql_env.server.engines.registry import ENGINES
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.tasks.task import DatabaseRef

SCHEMA = """
CREATE TABLE cities (id int PRIMARY KEY, name text, country text);
CREATE TABLE customers (id int PRIMARY KEY, name text, city_id int REFERENCES cities);
CREATE TABLE clerks (id int PRIMARY KEY, name text, city_id int REFERENCES cities);
CREATE TABLE products (id int PRIMARY KEY, name text, "Kind" text, price numeric);
CREATE TABLE orders (
    id int PRIMARY KEY, customer_id int REFERENCES customers, clerk_id int REFERENCES clerks,
    order_date timestamp, shipped_date date, due_date date, freight numeric, last_update date
);
CREATE TABLE order_lines (
    order_id int REFERENCES orders, product_id int REFERENCES products, quantity int,
    discount numeric, PRIMARY KEY (order_id, product_id)
);
"""


def order(n):
    month = f"{2021 + n % 3}-{n * 5 % 12 + 1:02}"
    shipped = f"{month}-{n % 9 + 11}" if n % 10 else None
    return n, n * 7 % 20, n % 4, f"{month}-0{n % 7 + 1} 09:30:00", shipped, f"{month}-16", n + 0.5


ROWS = {
    "cities": [(n, f"City {n}", f"Land {n % 3}") for n in range(8)],
    "customers": [(n, f"Customer {n}", n % 8) for n in range(20)],
    "clerks": [(n, f"Clerk {n}", n) for n in range(4)],
    "products": [(n, f"Product {n}", f"kind {n % 3}", n + 1.25) for n in range(12)],
    "orders": [(*order(n), f"2024-01-0{n % 9 + 1}") for n in range(60)],
    "order_lines": [(n // 2, n * 5 % 12, n % 7 + 1, n % 4 / 8) for n in range(120)],
}
SCRIPT = SCHEMA + "".join(
    f"INSERT INTO {table} VALUES {str(rows)[1:-1].replace('None', 'NULL')};\n"
    for table, rows in ROWS.items()
)


@pytest.fixture(scope="module")
def path(make_database):
    return make_database(SCRIPT)


def drafts(opened, rounds, notes=()):
    """Yield each form with some of its drafts."""
    model = survey(opened, Subset())
    draw, stars = Draw(model, 0), [Star(model, each, 8, notes) for each in model.entities[-2:]]
    for form in [form for forms in FORMS.values() for form in forms] * rounds:
        with suppress(UnsuitableError):
            yield form, form(Query(draw, stars))


@pytest.fixture(scope="module")
def opened(path):
    return PreparedTasks().open(DatabaseRef("db", path))


@pytest.fixture(scope="module")
def many(opened):
    return [draft for _, draft in drafts(opened, 30)]


def rows(path, sql):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchall()


def test_every_draft_runs_and_none_is_about_housekeeping(path, many):
    assert sum(bool(rows(path, draft.query)) for draft in many) > 0.8 * len(many)
    assert not [draft for draft in many if "last_update" in draft.query]
    for feature in (r"( JOIN .*){3}", "CASE WHEN", "julianday", " OVER ", r"p\.price \* ol"):
        assert any(re.search(feature, draft.query) for draft in many), feature


def test_questions_are_about_the_business_and_filter_only_by_a_segment_or_a_period(many):
    for draft in many:
        assert "order line" not in draft.question
        assert not re.search(r"BETWEEN|<> '\w| IN \(|(freight|quantity) [<>]", draft.query)
    cohorts = [draft.question for draft in many if "cohort" in draft.question]
    assert {re.search(r"(\w+) into", question)[1] for question in cohorts} == {"customers"}


def test_a_table_that_only_links_others_is_not_asked_about_and_nouns_are_turned(make_database):
    script = """
        CREATE TABLE cars (id int PRIMARY KEY, cost_repair int, count_seats int, dep_delay int);
        CREATE TABLE tags (id int PRIMARY KEY);
        CREATE TABLE car_tags (car_id int REFERENCES cars, tag_id int REFERENCES tags);
        INSERT INTO cars VALUES (1, 5, 2, 0), (2, 7, 4, 9);
        INSERT INTO tags VALUES (1), (2);
        INSERT INTO car_tags VALUES (1, 1), (1, 2);
    """
    model = survey(PreparedTasks().open(DatabaseRef("db", make_database(script))), Subset())
    stars = {star.fact.name: star for star in stars_of(model, 1, ())}
    assert stars.keys() == {"cars", "tags"}
    expected = {"total repair cost", "total number of seats", "average departure delay"}
    assert expected <= set(map(str, stars["cars"].measures))


def test_a_question_says_whose_city_it_means(many):
    for owner in "customer", "clerk":
        joins = [d for d in many if re.search(rf"JOIN {owner}s (\w+) .* = \1\.city_id", d.query)]
        assert joins
        assert all(f"{owner} cit" in draft.question for draft in joins)


def test_revenue_by_a_distant_dimension_is_what_the_rows_add_up_to(path, opened):
    model = survey(opened, Subset())
    q = Query(Draw(model, 0), [Star(model, model.entities[-1], 8, ())])
    revenue = next(measure for measure in q.star.measures if measure.phrase == "revenue")
    q.use(revenue.fields)
    by = q.dimension(lambda by: by.noun.one == "customer city country")
    expected = Counter()
    for order_id, product, quantity, discount in ROWS["order_lines"]:
        city = ROWS["customers"][order(order_id)[1]][2]
        expected[ROWS["cities"][city][2]] += (product + 1.25) * quantity * (1 - discount)
    assert dict(rows(path, q.select(by.sql, revenue.sql, by=by.keys))) == expected
    assert "products.price * quantity * (1 - discount)" in revenue.evidence


def test_columns_with_no_english_names_never_share_an_alias(make_database):
    script = """
        CREATE TABLE 销售 AS
        WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT 60)
        SELECT '城' || (n % 7) AS 城市, '类' || (n % 2) AS 类别, n * 1.5 AS amount FROM s
    """
    path = make_database(script)
    found = drafts(PreparedTasks().open(DatabaseRef("db", path)), 10)
    results = [rows(path, draft.query) for form, draft in found if form is leaders]
    assert results
    assert {(kind[0], city[0]) for each in results for kind, city, _ in each} == {("类", "城")}


def test_the_owners_definitions_replace_ours_and_are_never_repeated_by_a_join(opened, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text(
        "* **Revenue**: `price * quantity`\n"
        "postage = SUM(freight) * 2\n"
        "rushed = orders.freight > 40 OR shipped_date IS NULL\n"
        "vague = name = 'x'\n"
    )
    found = [draft for _, draft in drafts(opened, 10, read_notes(notes))]
    for name, sql in {
        "Revenue": "p.price * ol.quantity",
        "postage": "FROM orders o",
        "rushed": "(o.freight > 40 OR o.shipped_date IS NULL)",
    }.items():
        using = [draft for draft in found if name in draft.question]
        assert using
        assert all(sql in draft.query and name in draft.evidence for draft in using)
    assert not [draft for draft in found if re.search("revenue|vague", draft.question)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("# \n", "no notes"), ("x" * MAX_NOTES_CHARS + "y", "too long")],
    ids=["empty", "long"],
)
def test_notes_that_are_empty_or_too_long_are_refused(tmp_path, text, cause):
    (tmp_path / "notes").write_text(text)
    with pytest.raises(DataError, match=cause):
        read_notes(tmp_path / "notes")


@pytest.mark.full
def test_on_a_dump_every_form_is_postgresql_and_gives_sqlites_rows(path, opened, tmp_path):
    (tmp_path / "db.sql").write_text(SCRIPT)
    dump = PreparedTasks().open(DatabaseRef("db", tmp_path / "db.sql", engine=ENGINES["postgres"]))
    twins = list(zip(drafts(opened, 4), drafts(dump, 4), strict=True))
    assert len({form for (form, _), _ in twins}) > 8

    def rounded(found):
        return Counter(tuple(round(c, 6) if isinstance(c, float) else c for c in r) for r in found)

    for (_, ours), (_, theirs) in twins:
        assert ours.question == theirs.question
        whole, twin = (re.sub(r" LIMIT \d+$", "", draft.query) for draft in (ours, theirs))
        assert rounded(rows(path, whole)) == rounded(dump.database.run(twin).rows), twin
