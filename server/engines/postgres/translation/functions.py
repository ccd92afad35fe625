"""SQLite's functions and clauses that sqlglot would pass on unchanged, or with another meaning."""

from sqlglot import exp

from sql_env.server.engines.postgres.translation.dates import date_replacement
from sql_env.server.engines.postgres.translation.scope import Scope, options_of


def replace_functions(tree: exp.Expr, scope: Scope) -> None:
    for node in reversed(list(tree.walk())):
        if (replacement := _replacement(node, scope)) is not None:
            node.replace(replacement)


def _replacement(node: exp.Expr, scope: Scope) -> exp.Expr | None:
    match node:
        case exp.Like():
            return exp.ILike(**node.args)
        case exp.Div() | exp.Mod() if node.right.is_number:
            node.set("safe", None)  # A guard against dividing by zero would only be in the way.
        case exp.Substring() if isinstance(start := node.args.get("start"), exp.Neg):
            tail = exp.Right(this=node.this, expression=start.this)
            length = node.args.get("length")
            return (
                exp.Substring(this=tail, start=exp.Literal.number(1), length=length)
                if length
                else tail
            )
        case exp.Collate() if node.expression.name.lower() == "nocase":
            _ignore_case(node)
        case exp.Insert() if node.args.get("alternative"):
            _settle_conflicts(node, scope)
        case exp.Anonymous() if node.name.lower() == "total" and node.expressions:
            total = exp.Sum(this=node.expressions[0])
            return exp.Coalesce(this=total, expressions=[exp.Literal.number("0.0")])
    return date_replacement(node)


def _ignore_case(collate: exp.Collate) -> None:
    """A collation on either side of a comparison holds for all of it."""
    comparison = collate.parent
    collate.replace(bare := collate.this)
    sides = comparison.iter_expressions() if isinstance(comparison, exp.Predicate) else [bare]
    for side in list(sides):
        for value in list(options_of(side)) if isinstance(side, exp.Query) else [side]:
            value.unalias().replace(exp.Lower(this=value.unalias().copy()))


def _settle_conflicts(insert: exp.Insert, scope: Scope) -> None:
    """INSERT OR IGNORE, and INSERT OR REPLACE as far as the primary key goes."""
    way, target = str(insert.args.pop("alternative")).lower(), insert.this.find(exp.Table)
    table = scope.schema.tables.get(target.name)
    if way == "ignore":
        insert.set("conflict", exp.OnConflict(action=exp.var("DO NOTHING")))
    elif way == "replace" and table and table.primary_key:
        names = [column.name.lower() for column in table.stored_columns]
        conflict = exp.OnConflict(
            conflict_keys=[exp.column(name.lower()) for name in table.primary_key],
            action=exp.var("DO UPDATE"),
            expressions=[exp.column(name).eq(exp.column(name, "excluded")) for name in names],
        )
        insert.set("conflict", conflict)
