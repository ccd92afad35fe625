"""Which statements are sent to the server at all.

The server refuses a write or a locked function by itself. But any role may COMMIT, SET, LISTEN or
PREPARE, so those are stopped here, by their first word.
"""

import re

from sql_env.server.engines.postgres.statements import from_first_word, statements_in, verb_of
from sql_env.server.engines.result import NO_QUERY, NO_WRITE, ONLY_ROWS, READ_ONLY, QueryError

_READS = frozenset({"select", "with", "values", "table", "("})
_WRITES = frozenset({"insert", "update", "delete", "merge"})
# The words that start PostgreSQL's other statements. Any word but these is a syntax error.
_COMMANDS = """abort alter analyse analyze begin call checkpoint close cluster comment commit copy
create deallocate declare discard do drop end execute explain fetch grant import listen load lock
move notify prepare reassign refresh reindex release reset revoke rollback savepoint security set
show start truncate unlisten vacuum"""
_KNOWN = _WRITES | frozenset(_COMMANDS.split())
_WRITE_WORD = re.compile(r"[()] ?(insert into|update|delete from|merge into)\b")
# A script is often wrapped in these, which ask for what is so already.
_WRAPPER = re.compile(r"(begin|commit|end)( transaction| work)?|start transaction")


def as_query(sql: str) -> bytes:
    """Raises QueryError unless it starts as a query does."""
    text = from_first_word(sql)
    if not text:
        raise QueryError("sql", NO_QUERY)
    if verb_of(text) not in _READS:
        raise _refusal(text, READ_ONLY)
    return _encoded(text)


def as_writes(sql: str) -> list[bytes]:
    """Raises QueryError unless its statements only read and write rows, and one of them writes."""
    statements = [each for each in statements_in(sql) if not _WRAPPER.fullmatch(each.code)]
    for statement in statements:
        if statement.verb not in _READS and statement.verb not in _WRITES:
            raise _refusal(statement.text, ONLY_ROWS)
    if not any(each.verb in _WRITES or _WRITE_WORD.search(each.code) for each in statements):
        raise QueryError("forbidden", NO_WRITE)
    return [_encoded(statement.text) for statement in statements]


def _refusal(text: str, reason: str) -> QueryError:
    if (verb := verb_of(text)) in ("explain", "show"):
        return QueryError("forbidden", f"{verb.upper()} is not available.")
    if verb in _KNOWN:
        return QueryError("forbidden", reason)
    return QueryError("sql", f'syntax error at or near "{text[: len(verb) or 1]}"')


def _encoded(text: str) -> bytes:
    if "\0" in text:  # libpq would send only what comes before it.
        raise QueryError("sql", "null character in query")
    return text.encode(errors="replace")
