"""Finds the table that a name or a sentence means, and the columns that are like a name."""

import re
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from functools import lru_cache

from inflection import pluralize, singularize

from sql_env.server.engines.schema import Column, Table

# A request for a table is a line or so. Reading no further bounds the work on a runaway reply.
_MAX_CHARS = 2000
_MAX_NAME_WORDS = 8
_MAX_SEARCH_CHARS = 200

_WORD = re.compile(r"\w+(?:[-$]\w+)*")
_QUALIFIED = re.compile(r'\w+"?\."?(\w+)')  # After its schema's name.
_PART_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])")

# The words with which one asks about a table, as opposed to those that name it.
_FILLER = frozenset(
    """a about all an and any are at available can column columns contain contains content contents
    could data database db definition describe details display do does each entire entries every
    everything example examples exist exists few fields first for from full get give has have how i
    in info information inside is it its know let like limit list ll look looks main many me my need
    now of on our overview please preview print record records row rows s sample samples schema
    schemas see show some structure table tables tell that the there this to top type types us view
    want we what which whole will with would you""".split()  # noqa: SIM905
)
_BEFORE_A_NAME = frozenset({"from", "of", "in", "does", "table", "describe"})


def find_table(text: str, tables: Sequence[str]) -> str | None:
    """Find the table that `text` names, whatever its case, quotes, plural or word breaks.

    In a sentence, the longest name wins. Part of a longer unknown name is no match.
    """
    if text in tables:
        return text
    name = text[:_MAX_CHARS].strip().rstrip(";").strip("\"'`[]")
    for spelling in (str, str.casefold, _squashed, _singular):
        wanted = spelling(name)
        for table in tables:
            if wanted and spelling(table) == wanted:
                return table
    mentioned = max(_mentions(_WORD.findall(name), tables), key=len, default=None)
    qualified = _QUALIFIED.fullmatch(name)
    return mentioned or (qualified and find_table(qualified[1], tables))


def nearest_table(text: str, tables: Sequence[str]) -> str | None:
    """Suggest a table where `find_table` finds none, if any is close."""
    words = [word for word in _WORD.findall(text[:_MAX_CHARS]) if not _is_filler(word)]
    wanted = _singular(" ".join(words[:_MAX_NAME_WORDS]))[:100]
    by_key = {_singular(table): table for table in reversed(tables)}
    close = get_close_matches(wanted, by_key, n=1)
    close += [key for key in sorted(by_key, key=len) if len(wanted) > 2 and wanted in key]
    return by_key[close[0]] if close else None


def nearest_column(name: str, tables: Collection[Table]) -> tuple[Table, Column] | None:
    """Suggest a column for a name that a query could not use, if any is close."""
    wanted = _singular(name[:_MAX_SEARCH_CHARS])
    columns = [(table, column) for table in tables for column in table.columns]
    by_key = {_singular(column.name): (table, column) for table, column in reversed(columns)}
    with_table = (
        pair for pair in columns if _singular(pair[0].name) + _singular(pair[1].name) == wanted
    )
    if found := by_key.get(wanted) or next(with_table, None):
        return found
    close = get_close_matches(wanted, by_key, n=1, cutoff=0.7)
    words = name_words(name[:_MAX_SEARCH_CHARS]) if len(wanted) > 2 else None
    close += [key for key in sorted(by_key, key=len) if words and all(w in key for w in words)]
    return by_key[close[0]] if close else None


def asks_for_all(text: str) -> bool:
    """Tell whether `text` means no table in particular, as "show me the schema" does."""
    return len(text) <= _MAX_CHARS and all(map(_is_filler, _WORD.findall(text)))


def find_columns(text: str, tables: Collection[Table]) -> list[tuple[Table, Column]]:
    """Find the columns that `text` may mean, the likeliest first.

    Case, plurals and word breaks do not matter, and some of the words may be the table's.
    """
    words = name_words(text[:_MAX_SEARCH_CHARS])
    if not (wanted := "".join(words)):
        return []
    columns = [(table, column) for table in tables for column in table.columns]
    ranked = [(rank, pair) for pair in columns if (rank := _rank(words, *pair)) is not None]
    if ranked:
        return [pair for _, pair in sorted(ranked, key=lambda found: found[0])]
    close = get_close_matches(
        wanted, {_singular(column.name) for _, column in columns}, cutoff=0.75
    )
    # With nothing close to the whole text, a column may be named by one of its words.
    return [
        pair
        for key in close or dict.fromkeys(words)
        for pair in columns
        if _singular(pair[1].name) == key
    ]


def _rank(words: tuple[str, ...], table: Table, column: Column) -> int | None:
    wanted, name, table_name = "".join(words), _singular(column.name), _singular(table.name)
    description = (column.description or "").casefold()
    likenesses = (
        wanted in (name, table_name + name),
        wanted in name,
        all(word in name or word in table_name for word in words),
        all(word in description for word in words),
    )
    return likenesses.index(True) if any(likenesses) else None


def _mentions(words: list[str], tables: Sequence[str]) -> Iterator[str]:
    keys = {key for table in tables for key in (_squashed(table), _singular(table))}
    for start in range(len(words)):
        squashed = singular = ""
        for end in range(start + 1, min(start + _MAX_NAME_WORDS, len(words)) + 1):
            squashed += _squashed(words[end - 1])
            singular += _singular(words[end - 1])
            if (squashed in keys or singular in keys) and _is_whole_name(words, start, end):
                exact = [table for table in tables if _squashed(table) == squashed]
                yield from exact or [table for table in tables if _singular(table) == singular]


def _is_whole_name(words: list[str], start: int, end: int) -> bool:
    before = words[start - 1].casefold() if start else ""
    after = words[end].casefold() if end < len(words) else ""
    if all(map(_is_filler, words[start:end])):  # "Show me" does not mean a table called `show`.
        return after == "table" or before in _BEFORE_A_NAME
    # "The student grades table" names a table of its own, which is not `students`.
    if after and not _is_filler(after):
        beyond = words[end + 1].casefold() if end + 1 < len(words) else "table"
        return beyond != "table"
    if before and not _is_filler(before):
        return start > 1 and words[start - 2].casefold() != "the" and after != "table"
    return True


def _is_filler(word: str) -> bool:
    return word.casefold() in _FILLER or word.isdigit()


def _squashed(name: str) -> str:
    return _PART_BREAK.sub("", name).casefold()


def _singular(name: str) -> str:
    return "".join(name_words(name))


@lru_cache(maxsize=16_384)
def name_words(name: str) -> tuple[str, ...]:
    """Give each word of a name a key that its plural shares: "cookie" gives "cooky"."""
    return tuple(_stem(part.casefold()) for part in _PART_BREAK.split(name) if part)


@lru_cache(maxsize=8192)
def _stem(word: str) -> str:
    # `inflection` misreads some words. Pluralizing first gives "campus" and "campuses" one key.
    return re.sub(r"(?<=u)se?$|(?<=[cs]h)e$", "", singularize(pluralize(word)))
