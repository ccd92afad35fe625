"""A graded query as bars that point at what is wrong, for a person who plays.

The score's own parts cannot do that: wrong values scale all three down. The bars are made from an
observation alone, so they tell nothing that an agent is not told.
"""

from dataclasses import dataclass
from typing import Literal

from sql_env.models import SQLObservation
from sql_env.server.grading.compare.credit import FULL_MARKS

_NAMES = ("Columns", "Rows", "Values")


@dataclass(frozen=True, slots=True)
class Check:
    """One bar. Its state is `wrong` if it shows the fault that `miss` names."""

    name: str
    share: float
    remark: str
    state: Literal["right", "partial", "wrong"]


_COLUMNS = Check("Columns", 1.0, "right number", "right")
_ROWS = Check("Rows", 1.0, "right number", "right")
_VALUES = Check("Values", 1.0, "right", "right")


def checks_of(step: SQLObservation) -> list[Check]:
    """Make a graded step's bars. What its `miss` shows to be right on the real data is green."""
    miss, kind = step.miss, step.kind
    if miss is None:
        if step.correct:
            return [Check(name, 1.0, "right", "right") for name in _NAMES]
        return [Check(name, 0.0, "did not run", "partial") for name in _NAMES]

    columns, rows, values = _measured(step)
    # A write may change as many rows as it should in other columns, or change other rows.
    sure_columns, sure_rows = (columns, rows) if kind == "write" else (_COLUMNS, _ROWS)
    match miss:
        case "hidden_data":
            return [_COLUMNS, _ROWS, _VALUES, Check("Hidden data", 0.0, "wrong", "wrong")]
        case "table" | "change_kind":
            name = "Table" if miss == "table" else "Kind of change"
            return [columns, rows, values, Check(name, 0.0, "wrong", "wrong")]
        case "order":
            return [_COLUMNS, _ROWS, _VALUES, Check("Order", 0.0, "wrong", "wrong")]
        case "column_order":
            return [_blamed(columns, "in another order"), _ROWS, _VALUES]
        case "duplicates":
            return [_COLUMNS, _blamed(rows, "wrong repeats"), _VALUES]
        case "extra_columns" | "missing_columns":
            remark = "too many" if miss == "extra_columns" else "too few"
            return [_blamed(columns, remark), _ROWS if kind == "write" else rows, values]
        case "row_count":
            return [sure_columns, _blamed(rows, "wrong number"), values]
        case "rounding":
            return [_COLUMNS, _ROWS, _blamed(values, "wrong rounding")]
        case "values":
            remark = values.remark if 0 < values.share < 1 else "wrong"
            return [sure_columns, sure_rows, _blamed(values, remark)]


def _measured(step: SQLObservation) -> list[Check]:
    """Show how much of each part matches.

    A repair's score is scaled by the faulty query's, which an agent is not told. So its bars show
    how much of each part's credit was earned.
    """
    if step.faulty_query is not None and (score := step.reward_breakdown):
        columns, rows = score.column_score / FULL_MARKS.column, score.row_score / FULL_MARKS.row
        shares, word = (columns, rows, score.value_score / FULL_MARKS.value), "credit"
    else:
        shares, word = step.overlap or (0.0, 0.0, 0.0), "match"
    # A copied answer, and any wrong one under a binary reward, scores 0 whatever it matches.
    return [
        Check(name, share, f"{share:.0%} {word}" if share else "no credit", "partial")
        for name, share in zip(_NAMES, (min(round(s, 2), 1.0) for s in shares), strict=True)
    ]


def _blamed(check: Check, remark: str) -> Check:
    return Check(check.name, check.share, remark, "wrong")
