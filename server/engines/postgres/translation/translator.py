"""Translating a script, or one expression of a table's definition."""

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from sql_env.server.engines import syntax
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.postgres.translation.coercion import Coercion
from sql_env.server.engines.postgres.translation.functions import replace_functions
from sql_env.server.engines.postgres.translation.scope import Schema, Scope
from sql_env.server.engines.postgres.translation.structure import restructure
from sql_env.server.engines.sqlite.engine import SQLite


def parse(sql: str) -> list[exp.Expr]:
    """SQLite's statements, or none if sqlglot cannot read them all."""
    try:
        return list(filter(None, sqlglot.parse(sql, SQLite.dialect)))
    except (SqlglotError, RecursionError):
        return []


class Translator:
    """For SQL on one database. One thread uses it."""

    def __init__(self, schema: Schema, target: Engine) -> None:
        self._scope, self._target = Scope(schema), target

    def script(self, sql: str) -> str:
        """What cannot be read is left as it is, for the server to judge."""
        try:
            trees = [self._translated(tree) for tree in parse(sql)]
            return ";\n".join(syntax.text(tree, self._target) for tree in trees) or sql
        except (SqlglotError, RecursionError):
            return sql

    def expression(self, node: exp.Expr, table: str) -> str:
        query = exp.select(node.copy()).from_(exp.table_(table, quoted=True))
        return syntax.text(self._translated(query).expressions[0], self._target)

    def _translated(self, tree: exp.Expr) -> exp.Expr:
        self._lower_names(tree)
        restructure(tree, self._scope)
        replace_functions(tree, self._scope)
        Coercion(self._scope).apply(tree)
        for name in tree.find_all(exp.Identifier):
            name.set("quoted", self._target.name_text(name.name) != name.name)
        return tree

    def _lower_names(self, tree: exp.Expr) -> None:
        """To SQLite, a double-quoted name that matches no column is a string."""
        maybe_strings = [
            (column, column.name)
            for column in tree.find_all(exp.Column)
            if column.this.args.get("quoted") and not column.table
        ]
        for name in tree.find_all(exp.Identifier):
            name.set("this", name.name.lower())
        for column, spelling in maybe_strings:
            is_sort_key = isinstance(
                column.parent, exp.Ordered
            )  # That of a UNION is not looked up.
            if not (self._scope.find(column) or self._scope.alias_named(column) or is_sort_key):
                column.replace(exp.Literal.string(spelling))
