"""Equips a copy for writes, which are always undone, and gathers the rows that they change.

Each table gets a trigger that tells the client of every row that changes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGresult

from sql_env.server.engines.lexer import quote, quote_all, sql_literal
from sql_env.server.engines.limits import Limits, check_size
from sql_env.server.engines.postgres.cluster import AGENT, Session
from sql_env.server.engines.postgres.relations import OURS, Relation, tag_of
from sql_env.server.engines.postgres.wire import decoder_of, field_of, read_record
from sql_env.server.engines.result import Change, Changes, QueryError, joined

_WRITING = "SE000"
"""The code of a notice whose message is the size of a row that is about to be stored."""
_CHANGED = "SE001"
"""The code of a notice whose message is a table's tag, and whose detail and hint are rows."""
NEEDS_CLEARING = "SE002"
"""The code of the error that asks for `CLEAR`."""

REWIND = f"SELECT {OURS}.rewind()".encode()
"""Sets the sequences back, as a rollback does not, and fills a variant's materialized views."""
CLEAR = (f"SELECT {OURS}.clear()".encode(), b"COMMIT")
"""Rids the empty tables of the space that undone rows have left."""

_MAKERS_OF_IDS = """
SELECT oid::regprocedure::text FROM pg_proc WHERE provolatile = 'v' AND prorettype = 'uuid'::regtype
    AND pronargs = 0 AND proowner = current_user::regrole
"""
# New ids start far beyond those that the dump has made, which a variant's rows may hold too.
_RIGHTS = """
GRANT EXECUTE ON FUNCTION nextval, currval, lastval, {makers} TO {agent};
GRANT USAGE ON SCHEMA {ours} TO {agent};
GRANT CREATE ON SCHEMA {ours} TO loaders;
SELECT setval('{ours}.ids', 1000000000000)
"""
# These names sort first, so these triggers fire before the dump's own.
_LOG = """
CREATE FUNCTION {ours}.log_{tag}() RETURNS trigger LANGUAGE plpgsql AS {body};
CREATE TRIGGER "!" AFTER INSERT OR UPDATE OR DELETE ON {table}
    FOR EACH ROW EXECUTE FUNCTION {ours}.log_{tag}();
CREATE TRIGGER "!!" BEFORE INSERT OR UPDATE ON {table}
    FOR EACH ROW EXECUTE FUNCTION {ours}.log_{tag}();
GRANT SELECT (ctid), INSERT, UPDATE, DELETE ON {table} TO {agent}
"""
_LOG_BODY = """
BEGIN
    IF TG_WHEN = 'BEFORE' THEN
        RAISE INFO '%', octet_length(NEW::text) USING ERRCODE = '{writing}';
        RETURN NEW;
    END IF;
    RAISE INFO '{tag}' USING ERRCODE = '{code}',
        DETAIL = CASE WHEN TG_OP = 'INSERT' THEN '' ELSE ROW({old})::text END,
        HINT = CASE WHEN TG_OP = 'DELETE' THEN '' ELSE ROW({new})::text END;
    RETURN NULL;
END
"""
# As a replica, a session fires no trigger and checks no foreign key.
_HOLD = """
CREATE FUNCTION {ours}.hold_{tag}(given text[], is_clear boolean) RETURNS SETOF text
    LANGUAGE plpgsql SECURITY DEFINER SET session_replication_role = replica AS {body}
"""
# Undone rows must not sway a result. So new rows have to lie in the order given, and the table has
# to stay under ten pages, which the planner assumes of any smaller one that was never vacuumed.
_HOLD_BODY = """
#variable_conflict use_variable
DECLARE
    one text; cells {table}; held text; place tid; previous tid;
BEGIN
    FOREACH one IN ARRAY given LOOP
        BEGIN
            cells := one::{table};
            INSERT INTO {table} AS t ({names}) OVERRIDING SYSTEM VALUE VALUES ({values})
                RETURNING t.ctid, ROW(t.*)::text INTO place, held;
        EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error
            OR program_limit_exceeded OR plpgsql_error THEN CONTINUE;
        END;
        IF NOT is_clear AND (place < previous OR place >= '(9,0)') THEN
            RAISE SQLSTATE '{code}';
        END IF;
        previous := place;
        RETURN NEXT held;
    END LOOP;
END
"""
_REFRESH = "BEGIN REFRESH MATERIALIZED VIEW {}; EXCEPTION WHEN OTHERS THEN END;"
# Each sequence with its state, and with a column that takes its numbers.
_SEQUENCES = """
SELECT DISTINCT ON (seqrelid) seqrelid::regclass::text, pg_sequence_last_value(seqrelid),
    seqstart, seqmin, attrelid::regclass::text, attname
FROM pg_sequence LEFT JOIN (
    SELECT refobjid, adrelid, adnum FROM pg_depend JOIN pg_attrdef d ON d.oid = objid
    WHERE classid = 'pg_attrdef'::regclass
    UNION SELECT objid, refobjid, refobjsubid FROM pg_depend
    WHERE classid = 'pg_class'::regclass AND deptype = 'i'
) AS uses (sequence, relation, number) ON sequence = seqrelid
LEFT JOIN pg_attribute ON attrelid = relation AND attnum = number
    AND atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype)
ORDER BY seqrelid, attrelid
"""

_DISK_MULTIPLE = 4
_ROW_OVERHEAD_BYTES = 100


class ChangeCollector:
    """The changes of one write."""

    def __init__(self, relations: Sequence[Relation], limits: Limits) -> None:
        self._tables = {tag_of(table.name): table for table in relations}
        self._limits = limits
        self.begin()

    def begin(self) -> None:
        """Forget what was noted, as a write starts again if its connection is lost."""
        self._noted: dict[str, list[tuple[str | None, str | None]]] = defaultdict(list)
        self._count = self._bytes = self._bytes_written = self.rows_written = 0

    def note(self, notice: PGresult) -> None:
        """Record a trigger's notice. Raises QueryError past a limit."""
        code = field_of(notice, DiagnosticField.SQLSTATE)
        message = field_of(notice, DiagnosticField.MESSAGE_PRIMARY)
        if code == _WRITING:
            self._spend_disk(int(message))
        elif code == _CHANGED:
            before = field_of(notice, DiagnosticField.MESSAGE_DETAIL)
            after = field_of(notice, DiagnosticField.MESSAGE_HINT)
            if before != after:
                self._count, self._bytes = self._count + 1, self._bytes + len(before) + len(after)
                check_size(self._count, self._bytes, self._limits)
                self._noted[message].append((before or None, after or None))

    def _spend_disk(self, size: int) -> None:
        """Changes are told only at a statement's end, by when it could have filled the disk."""
        self.rows_written += 1
        self._bytes_written += size + _ROW_OVERHEAD_BYTES
        if self._bytes_written > (most := _DISK_MULTIPLE * self._limits.max_result_bytes):
            raise QueryError("limit", f"The write stores over {most:,} bytes.")

    def changes(self, seconds: float) -> Changes:
        tables = {}
        for tag, table in self._tables.items():
            decoders = [decoder_of(field.type_id) for field in table.fields]
            changes = (
                cast(Change, tuple(row and read_record(row, decoders) for row in change))
                for change in joined(self._noted.get(tag, ()))
            )
            # The order in which they came depends on what earlier writes have left on the disk.
            if differing := sorted((c for c in changes if c[0] != c[1]), key=_sort_key):
                tables[table.name] = differing
        return Changes(tables, seconds=seconds)


def insert_command(table: str, rows: str, *, is_clear: bool, shows: bool) -> bytes:
    """Write the query that inserts an array of rows. It `shows` those taken, or counts them."""
    call = f"{OURS}.hold_{tag_of(table)}({sql_literal(rows)}, {is_clear})"
    return f"SELECT {'*' if shows else 'count(*)'} FROM {call}".encode()


def install(
    owner: Session, admin: Session, relations: Sequence[Relation], *, is_blank: bool
) -> None:
    """Add the triggers, functions and rights that writes need. A blank copy takes variants."""
    makers = ", ".join(name for (name,) in admin.execute(_MAKERS_OF_IDS))
    admin.execute(_RIGHTS.format(makers=makers, ours=OURS, agent=AGENT).encode())
    commands: list[str] = []
    for schema in {relation.schema for relation in relations}:
        commands.append(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA {quote(schema)} TO {AGENT}")
    for relation in relations:
        if relation.is_table:
            commands += [_log(relation)] + [_hold(relation)] * is_blank
        elif relation.kind == "v":
            commands.append(f"GRANT INSERT, UPDATE, DELETE ON {relation.full_name} TO {AGENT}")
    stale = [each.full_name for each in relations if each.kind == "m" and is_blank]
    refreshing = (_REFRESH.format(name) for name in stale)
    commands.append(_procedure("rewind", "".join([*_rewinding(owner, is_blank), *refreshing])))
    if is_blank:
        tables = ", ".join(relation.full_name for relation in relations if relation.is_table)
        commands.append(_procedure("clear", f"TRUNCATE {tables};" if tables else ""))
        commands.append(CLEAR[0].decode())
    owner.execute(";".join(commands).encode())


def _log(table: Relation) -> str:
    old, new = (", ".join(f"{row}.{quote(f.name)}" for f in table.fields) for row in ("OLD", "NEW"))
    body = sql_literal(
        _LOG_BODY.format(tag=tag_of(table.name), code=_CHANGED, writing=_WRITING, old=old, new=new)
    )
    return _LOG.format(
        ours=OURS, tag=tag_of(table.name), body=body, table=table.full_name, agent=AGENT
    )


def _hold(table: Relation) -> str:
    names = quote_all(field.name for field in table.fields)
    values = (f"cells.{quote(f.name)}" if not f.is_generated else "DEFAULT" for f in table.fields)
    body = _HOLD_BODY.format(
        table=table.full_name, names=names, values=", ".join(values), code=NEEDS_CLEARING
    )
    return _HOLD.format(ours=OURS, tag=tag_of(table.name), body=sql_literal(body))


def _rewinding(owner: Session, is_blank: bool) -> Iterator[str]:
    """The real data's sequences go on from where the dump left them, a variant's from its rows."""
    for name, last, start, least, table, column in owner.execute(_SEQUENCES).fetchall():
        if is_blank and column:
            state = (
                f"(SELECT greatest(max({quote(column)})::int8 + 1, {least}) FROM {table}), false"
            )
        else:
            state = f"{start}, false" if last is None else f"{last}, true"
        yield f"PERFORM setval({sql_literal(name)}, {state});"


def _procedure(name: str, statements: str) -> str:
    body = sql_literal(f"BEGIN {statements} END")
    return (
        f"CREATE FUNCTION {OURS}.{name}() RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS {body}"
    )


def _sort_key(change: Change) -> list[tuple[bool, float, str]]:
    cells = (*(change[0] or ()), *(change[1] or ()))
    return [
        (change[0] is None, cell if isinstance(cell, int | float) else 0, repr(cell))
        for cell in cells
    ]
