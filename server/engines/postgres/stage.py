"""Fitting out a copy for writes, which are always undone.

Each table gets a trigger that tells the client of every row that changes.
"""

from collections.abc import Iterator, Sequence

from sql_env.server.engines.postgres.cluster import AGENT, Session
from sql_env.server.engines.postgres.relations import OURS, Relation
from sql_env.server.engines.quoting import quote, quote_all, sql_literal

CHANGED = "SE001"
"""The code of a notice whose message is a table's number, and whose detail and hint are rows."""
WORN = "SE002"
"""The code of the error that asks for `CLEAR`."""

REWIND = f"SELECT {OURS}.rewind()".encode()
"""Sets the sequences back, which a rollback does not."""
CLEAR = (f"SELECT {OURS}.clear()".encode(), b"COMMIT")
"""Rids the empty tables of the space that undone rows have left."""

# Its name sorts first, so it fires before any other trigger.
_LOG = """
CREATE FUNCTION {ours}.log_{number}() RETURNS trigger LANGUAGE plpgsql AS {body};
CREATE TRIGGER "!" AFTER INSERT OR UPDATE OR DELETE ON {table}
    FOR EACH ROW EXECUTE FUNCTION {ours}.log_{number}();
GRANT SELECT (ctid), INSERT, UPDATE, DELETE ON {table} TO {agent}
"""
_LOG_BODY = """
BEGIN
    RAISE INFO '{number}' USING ERRCODE = '{code}',
        DETAIL = CASE WHEN TG_OP = 'INSERT' THEN '' ELSE ROW({old})::text END,
        HINT = CASE WHEN TG_OP = 'DELETE' THEN '' ELSE ROW({new})::text END;
    RETURN NULL;
END
"""
# As a replica, a session fires no trigger and checks no foreign key.
_HOLD = """
CREATE FUNCTION {ours}.hold_{number}(given text[], is_clear boolean) RETURNS SETOF text
    LANGUAGE plpgsql SECURITY DEFINER SET session_replication_role = replica AS {body}
"""
# Rows must lie in the order given, and in under ten pages, which the planner takes as all alike.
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


def holding(number: int, rows: str, *, is_clear: bool) -> bytes:
    """The query that inserts an array of rows into a table, and gives those that it took."""
    return f"SELECT {OURS}.hold_{number}({sql_literal(rows)}, {is_clear})".encode()


def install(
    owner: Session, admin: Session, relations: Sequence[Relation], *, is_blank: bool
) -> None:
    """Tables are numbered by their position among `relations`."""
    admin.execute(f"GRANT EXECUTE ON FUNCTION nextval, currval, lastval TO {AGENT}")
    commands = [f"CREATE SCHEMA {OURS}", f"GRANT USAGE ON SCHEMA {OURS} TO {AGENT}"]
    for schema in {relation.schema for relation in relations}:
        commands.append(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA {quote(schema)} TO {AGENT}")
    for number, relation in enumerate(relations):
        if relation.is_table:
            commands += [_log(number, relation)] + [_hold(number, relation)] * is_blank
        elif relation.kind == "v":
            commands.append(f"GRANT INSERT, UPDATE, DELETE ON {relation.full_name} TO {AGENT}")
    commands.append(_procedure("rewind", "".join(_rewinding(owner, is_blank))))
    if is_blank:
        tables = ", ".join(relation.full_name for relation in relations if relation.is_table)
        commands.append(_procedure("clear", f"TRUNCATE {tables};" if tables else ""))
        commands.append(CLEAR[0].decode())
    owner.execute(";".join(commands).encode())


def _log(number: int, table: Relation) -> str:
    old, new = (", ".join(f"{row}.{quote(f.name)}" for f in table.fields) for row in ("OLD", "NEW"))
    body = sql_literal(_LOG_BODY.format(number=number, code=CHANGED, old=old, new=new))
    return _LOG.format(ours=OURS, number=number, body=body, table=table.full_name, agent=AGENT)


def _hold(number: int, table: Relation) -> str:
    names = quote_all(field.name for field in table.fields)
    values = (f"cells.{quote(f.name)}" if not f.is_generated else "DEFAULT" for f in table.fields)
    body = _HOLD_BODY.format(
        table=table.full_name, names=names, values=", ".join(values), code=WORN
    )
    return _HOLD.format(ours=OURS, number=number, body=sql_literal(body))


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
