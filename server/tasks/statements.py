"""Reads a gold's text without parsing it: its statements, its alternatives and its difficulty.

Spider's rules of difficulty only count clauses, so a token scan is enough. Parsing all of Spider
would add seconds to every start.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from itertools import combinations, product
from math import prod

from sql_env.errors import DataError
from sql_env.server.engines.lexer import code_of, masked, statement_spans, statements_in
from sql_env.vocabulary import DIFFICULTIES, Difficulty

MAX_GOLDS = 64

_QUERY = re.compile(r"[\s(]*(select|with|values)\b", re.IGNORECASE)
_BRACES = re.compile(r"\{[^{}]*\}")

_CLAUSES = frozenset({"select", "from", "where", "group", "having", "order", "limit"})
_SET_OPERATIONS = frozenset({"union", "intersect", "except"})
_AGGREGATES = frozenset({"count", "sum", "avg", "min", "max", "group_concat"})
_OTHER_TOKENS = frozenset({"(", ")", ",", "join", "over", "and", "or", "not", "like", "between"})
_TOKENS = _CLAUSES | _SET_OPERATIONS | _AGGREGATES | _OTHER_TOKENS

_Counts = Counter[tuple[str, str]]
"""How often each token occurs in each clause."""


def as_script(texts: Iterable[str]) -> str:
    """Join texts into one that runs each in turn."""
    *earlier, last = [text.strip() for text in texts if text.strip()] or [""]
    return "\n".join([*map(_closed, earlier), last])


def _closed(text: str) -> str:
    """End a text with a semicolon, before any closing comment, which would swallow it."""
    end = len(masked(text).rstrip())
    return text if text[:end].endswith(";") else f"{text[:end]};{text[end:]}"


def golds_in(text: str) -> list[str]:
    """List the queries that a text stands for. One plain query comes back exactly as it is.

    Semicolons separate queries. `{a, b}` stands for any one or more of those columns, and a later
    `{}` repeats the choice, as in `GROUP BY {}`.
    """
    if "{" not in text and ";" not in text.rstrip(";"):
        return [text]
    mask = masked(text)
    spans = statement_spans(mask)
    is_plain = len(spans) < 2 and not _BRACES.search(mask)
    # A script that does more than query is no list of golds. The audit reports it as it is.
    if is_plain or not all(_QUERY.match(mask, start) for start, _ in spans):
        return [text]
    golds: list[str] = []
    for start, end in spans:
        golds += _expanded(text[start:end], mask[start:end], room=MAX_GOLDS - len(golds))
    return list(dict.fromkeys(golds))


def _expanded(query: str, mask: str, room: int) -> list[str]:
    braces = [found.span() for found in _BRACES.finditer(mask)]
    lists = [_items(query[a + 1 : b - 1], mask[a + 1 : b - 1]) for a, b in braces]
    if prod(2 ** len(items) - 1 for items in lists if items) > room:
        raise DataError(f"the gold stands for more than {MAX_GOLDS} queries, which is the limit")
    queries = []
    for choices in product(*map(_subsets, lists)):
        pieces, position, latest = [], 0, "{}"
        for (start, end), choice in zip(braces, choices, strict=True):
            latest = choice or latest
            pieces += [query[position:start], latest]
            position = end
        queries.append("".join([*pieces, query[position:]]).strip())
    return queries


def _items(text: str, mask: str) -> list[str]:
    """Split at the commas that are outside parentheses."""
    items, start, depth = [], 0, 0
    for position, character in enumerate(f"{mask},"):
        depth += (character == "(") - (character == ")")
        if character == "," and (depth <= 0 or position == len(mask)):
            items.append(text[start:position].strip())
            start = position + 1
    return list(filter(None, items))


def _subsets(items: list[str]) -> list[str]:
    sizes = range(1, len(items) + 1)
    return [", ".join(subset) for size in sizes for subset in combinations(items, size)] or [""]


def derive_difficulty(gold: str) -> Difficulty:
    """Rate a query by Spider's hardness rules."""
    return _rate(_skeleton(gold))


def hardest(difficulties: Iterable[Difficulty]) -> Difficulty:
    return max(difficulties, key=DIFFICULTIES.index)


def write_difficulty(gold: str) -> Difficulty:
    """Rate a write as its hardest statement, and one level harder if it has several."""
    statements = statements_in(gold)
    level = DIFFICULTIES.index(hardest(map(derive_difficulty, statements))) + (len(statements) > 1)
    return DIFFICULTIES[min(level, len(DIFFICULTIES) - 1)]


def _skeleton(gold: str) -> tuple[str, ...]:
    """Keep only the tokens that the rules count."""
    text = code_of(gold).lower()
    for mark in "(),":
        text = text.replace(mark, f" {mark} ")
    return tuple(filter(_TOKENS.__contains__, text.split()))


@lru_cache(maxsize=4096)  # Spider's 9,693 golds have fewer than 800 skeletons.
def _rate(skeleton: tuple[str, ...]) -> Difficulty:
    counts, nested = _scan(skeleton)
    clauses, extras = _count_clauses(counts), _count_extras(counts)
    if nested:
        return "hard" if nested == 1 and clauses <= 1 and not extras else "expert"
    if clauses <= 1 and not extras:
        return "easy"
    if (clauses <= 1 and extras <= 2) or (clauses <= 2 and extras < 2):
        return "medium"
    if (clauses <= 2 and extras > 2) or (clauses == 3 and extras <= 2):
        return "hard"
    return "expert"


def _scan(skeleton: tuple[str, ...]) -> tuple[_Counts, int]:
    """Count the outermost SELECT's tokens, and the queries and windows that hang from it."""
    tokens: list[tuple[str, str]] = []
    clause, depth, nested = "", 0, 0
    subquery_depth: int | None = None
    for token in skeleton:
        if token == "(":
            depth += 1
        elif token == ")":
            if depth == subquery_depth:
                subquery_depth = None
            depth -= 1
        elif token == "over":  # Spider has no windows. One weighs as much as a subquery.
            nested += 1
        elif subquery_depth is not None:
            continue
        elif token == "select" and depth:
            subquery_depth = depth
            nested += 1
        elif token in _SET_OPERATIONS:
            nested += 1
            break
        elif not depth or not (token == "," or token in _CLAUSES):
            clause = token if token in _CLAUSES else clause
            tokens.append((clause, token))
    return Counter(tokens), nested


def _count_clauses(counts: _Counts) -> int:
    present = sum((clause, clause) in counts for clause in ("where", "group", "order", "limit"))
    joins = counts["from", "join"] + counts["from", ","]
    return present + joins + sum(n for (_, token), n in counts.items() if token in ("or", "like"))


def _count_extras(counts: _Counts) -> int:
    """Count the parts that hold more than one item."""
    aggregates = sum(
        n
        for (clause, token), n in counts.items()
        # Spider's script counts a negated condition as an aggregate, and none in HAVING.
        if (token in _AGGREGATES and clause != "having") or token == "not"
    )
    conditions = counts["where", "and"] + counts["where", "or"] - counts["where", "between"]
    return (
        (aggregates > 1)
        + (counts["select", ","] > 0)
        + (conditions > 0)
        + (counts["group", ","] > 0)
    )
