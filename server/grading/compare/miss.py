"""Why a result is not the gold's, in one word and in a sentence. Neither gives the gold away."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from sql_env.server.engines.result import Result
from sql_env.server.grading.compare.columns import spider_accepts
from sql_env.server.grading.compare.expected import Expected
from sql_env.server.grading.compare.values import rounded_alike
from sql_env.vocabulary import Miss, Rule, TaskKind


def find_miss(
    expected: Expected, answer: Result, places: Collection[int] = (), rule: Rule = "robust"
) -> Miss:
    """Name the first difference that the rule counts, for an answer that it finds wrong here.

    `places` are those to which only one of the two queries rounds.
    """
    gold = expected.gold
    if len(answer.columns) != len(gold.columns):
        return "extra_columns" if len(answer.columns) > len(gold.columns) else "missing_columns"
    if rule == "bird":  # It counts neither the order of rows nor their repeats.
        gold, answer = _distinct(gold), _distinct(answer)
        if _has_same_rows(Expected(gold), answer, rule):
            return "column_order"
    elif _has_same_rows(replace(expected, ordered=False), answer, rule):
        return "order"
    elif _has_same_rows(Expected(_distinct(gold)), _distinct(answer), rule):
        return "duplicates"
    if len(answer.rows) != len(gold.rows):
        return "row_count"
    alike = rounded_alike(gold, answer, places)
    return "rounding" if alike and Expected(alike[0]).accepts(alike[1]) else "values"


def _has_same_rows(expected: Expected, answer: Result, rule: Rule) -> bool:
    """Compare in any order of rows and columns. The published rules compare cells exactly."""
    if rule == "robust":
        return expected.accepts(answer)
    return spider_accepts("", expected.gold, answer)


def _distinct(result: Result) -> Result:
    return replace(result, rows=list(dict.fromkeys(result.rows)))


@dataclass(frozen=True, slots=True)
class Explanation:
    """Why a query is wrong, for its author or for whoever reads a model's answers."""

    title: str
    """A few words with no full stop, for a heading or a filter."""
    text: str


EXPLANATIONS: Mapping[Miss, Explanation] = {
    "hidden_data": Explanation(
        "Right on this data only",
        "The result is right here, but a query is also run on hidden databases: small ones with "
        "the same tables and other rows. On one of them this query goes wrong. That happens when "
        "it copies a value instead of computing it, or when a filter, a join or a boundary is off "
        "in a way that these rows do not show.",
    ),
    "table": Explanation(
        "Wrong table",
        "A table that should change is left as it is, or one that should stay is changed. Check "
        "which table each statement names, and whether the request needs more than one.",
    ),
    "change_kind": Explanation(
        "Wrong kind of change",
        "The right table is changed, but in another way than the request asks for. INSERT adds "
        "rows, UPDATE alters them, and DELETE removes them.",
    ),
    "order": Explanation(
        "Wrong order",
        "The rows are right, but they come in another order than the question asks for. Check "
        "what ORDER BY sorts on, its direction, and how it breaks ties.",
    ),
    "column_order": Explanation(
        "Columns in another order",
        "The values are right, but the columns are in another order than the gold's. The bird "
        "rule counts that as wrong, though the other two do not.",
    ),
    "duplicates": Explanation(
        "Wrong repeats",
        "The rows are right, but some appear too often or too seldom. Check whether DISTINCT is "
        "needed, and whether a join repeats rows.",
    ),
    "extra_columns": Explanation(
        "Too many columns",
        "The result has more columns than the question asks for. Select only those; their names "
        "do not matter.",
    ),
    "missing_columns": Explanation(
        "Too few columns",
        "The result has fewer columns than the question asks for. Each thing that it asks for "
        "needs a column of its own.",
    ),
    "rounding": Explanation(
        "Wrong rounding",
        "The result differs only in how far its numbers are rounded. Round as the question says, "
        "and not at all if it does not say.",
    ),
    "row_count": Explanation(
        "Wrong number of rows",
        "The result has the right number of columns, but too many rows or too few. Check the "
        "filters, the joins, GROUP BY and LIMIT.",
    ),
    "values": Explanation(
        "Wrong values",
        "The result has the right number of columns and rows, but some or all of its values are "
        "wrong. Check the filters, which columns are used, and what is computed from them.",
    ),
}

_OF_WRITES: Mapping[Miss, Explanation] = {
    "hidden_data": Explanation(
        "Right on this data only",
        "The changes are right here, but the SQL is also run on hidden databases: small ones with "
        "the same tables and other rows. On one of them it goes wrong. That happens when it "
        "copies an id or a value instead of finding it, or when a condition or a boundary is off "
        "in a way that these rows do not show.",
    ),
    "extra_columns": Explanation(
        "Too many columns",
        "The right rows are changed, but in more columns than the request asks for. Set only "
        "those, and leave the others as they are.",
    ),
    "missing_columns": Explanation(
        "Too few columns",
        "The right rows are changed, but in fewer columns than the request asks for. Check that "
        "each value that it names is set.",
    ),
    "rounding": Explanation(
        "Wrong rounding",
        "The changes differ only in how far their numbers are rounded. Round as the request "
        "says, and not at all if it does not say.",
    ),
    "row_count": Explanation(
        "Wrong number of rows",
        "Too many rows are changed, or too few. Check the conditions, and whether each change "
        "that the request names is made.",
    ),
    "values": Explanation(
        "Wrong values",
        "The right number of rows is changed, but they are other rows or get wrong values. Check "
        "the conditions, which columns are set, and what is computed for them.",
    ),
}


def explanation_of(miss: Miss, kind: TaskKind = "question") -> Explanation:
    """Explain a miss: by a write's changes, or by any other kind's result."""
    return _OF_WRITES.get(miss, EXPLANATIONS[miss]) if kind == "write" else EXPLANATIONS[miss]
