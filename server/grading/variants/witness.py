"""Build rows that pass all of the gold's conditions, or all but one that is being tested."""

from collections.abc import Iterator, Mapping
from random import Random

from sqlglot import exp

from sql_env.server.engines import syntax
from sql_env.server.engines.result import Value
from sql_env.server.grading.variants import cells
from sql_env.server.grading.variants.clues import Filter, Match
from sql_env.server.grading.variants.draft import Draft, Record
from sql_env.server.grading.variants.names import Mention, Names
from sql_env.server.grading.variants.scale import moved


class Route:
    """One way through the gold: which of its tables hold a row, and which conditions are true.

    With a target, every other condition is such that the target alone decides the outcome.
    """

    def __init__(
        self,
        queries: Mapping[str, exp.Query],
        names: Names,
        draft: Draft,
        target: exp.Expr | None,
    ) -> None:
        """`queries` holds the gold under "", and its WITH queries and views under their names."""
        self._queries = dict(queries)
        self._names = names
        self._random = draft.random
        self._target = target
        self._above_target = {id(node) for node in _with_ancestors(target)}
        self.sources: list[int] = []
        self.truths: dict[int, bool] = {}
        self._enter(self._queries.pop(""))

    def _holds_target(self, node: exp.Expr) -> bool:
        return id(node) in self._above_target

    def _enter(self, query: exp.Expr) -> None:
        query = query.unnest()
        if isinstance(query, exp.SetOperation):
            left, right = query.this, query.expression
            if isinstance(query, exp.Union):
                aimed = [side for side in (left, right) if self._holds_target(side)]
                self._enter(self._random.choice(aimed or [left, right]))
                return
            self._enter(left)
            if isinstance(query, exp.Intersect) or self._holds_target(right):
                self.truths[id(query)] = True
                self._enter(right)
        elif isinstance(query, exp.Select):
            self._enter_select(query)

    def _enter_select(self, select: exp.Select) -> None:
        for source in syntax.sources(select):
            if isinstance(source, exp.Subquery):
                self._enter(source)
            elif source.name.lower() in self._queries:
                self._enter(self._queries.pop(source.name.lower()))
            elif (number := self._names.source_number(source)) is not None:
                self.sources.append(number)
        for join in select.args.get("joins", []):
            self.truths[id(join)] = True
            self._want(join.args.get("on"), True)
        for clause in filter(None, map(select.args.get, ("where", "having"))):
            self._want(clause.this, True)
        for output in select.expressions:
            self._want(output, True)

    def _want(self, node: exp.Expr | None, truth: bool) -> None:
        if node is None:
            return
        if isinstance(node, (exp.Paren, exp.Not)):
            self._want(node.this, truth != isinstance(node, exp.Not))
        elif isinstance(node, exp.Connector):
            parts, needs_all = list(node.flatten()), isinstance(node, exp.And)
            if self._holds_target(node):
                truth = needs_all
            for part in parts if truth == needs_all else [self._random.choice(parts)]:
                self._want(part, truth)
        elif isinstance(node, exp.Query):
            self._enter(node)
        else:
            is_negated = isinstance(node, exp.NEQ) or bool(node.args.get("negate"))
            is_aimed = self._holds_target(node)
            self.truths[id(node)] = is_aimed or truth != is_negated
            # Rows in the subquery of NOT IN or NOT EXISTS would only get in the way.
            if truth or is_aimed or not isinstance(node, (exp.In, exp.Exists)):
                for child in node.iter_expressions():
                    if not isinstance(child, (exp.Column, exp.Literal, exp.Identifier)):
                        self._want(child, True)


def _with_ancestors(node: exp.Expr | None) -> Iterator[exp.Expr]:
    while node is not None:
        yield node
        node = node.parent


def plant(
    draft: Draft, route: Route, names: Names, aim: tuple[Mention, Value] | Match | None = None
) -> None:
    """Add a row for each of the route's tables, joined as the gold joins them.

    `aim` is a cell that must have a given value, or two columns that are to compare as it says.
    """
    plan, random = draft.plan, draft.random
    matches = [m for m in plan.clues.matches if route.truths.get(id(m.node))]
    if isinstance(aim, Match):
        matches = [aim, *(m for m in matches if m.node is not aim.node)]
    groups = _joined_groups(matches)
    values = _filtered_values(draft, route, groups)
    if isinstance(aim, tuple):
        values[groups.get(aim[0], aim[0])] = aim[1]

    depth = {name: n for n, name in enumerate(plan.parents_first)}
    for source in sorted(route.sources, key=lambda s: depth[names.sources[s].name.lower()]):
        table = names.sources[source].name.lower()
        if not draft.tables.get(table):
            continue
        own = {c: Mention(source, table, c) for c in plan.facts.tables[table].columns}
        own = {column: groups.get(mention, mention) for column, mention in own.items()}
        template = random.choice(draft.tables[table])
        changes = {column: values[group] for column, group in own.items() if group in values}
        for match in (m for m in matches if m.operator != "="):
            _compare(match, _distance(match, random), source, template, changes, values, groups)
        record = _row_for(draft, table, template, changes)
        for column, group in own.items():
            values.setdefault(group, record[column])


def _joined_groups(matches: list[Match]) -> dict[Mention, Mention]:
    """For each joined column, one column that stands for all that must equal it."""
    groups: dict[Mention, Mention] = {}
    for match in (m for m in matches if m.operator == "="):
        left, right = (groups.setdefault(side, side) for side in (match.left, match.right))
        groups = {mention: left if group == right else group for mention, group in groups.items()}
    return groups


def _filtered_values(
    draft: Draft, route: Route, groups: Mapping[Mention, Mention]
) -> dict[Mention, Value]:
    """A value for each filtered column. One that must pass outranks one that must miss."""
    random, values = draft.random, {}
    filters = [f for f in draft.plan.clues.filters if id(f.node) in route.truths]
    for found in sorted(filters, key=lambda f: (route.truths[id(f.node)], random.random())):
        group = groups.get(found.mention, found.mention)
        if route.truths[id(found.node)]:
            values[group] = found.sides.passing[0]
        elif options := missing_values(draft, found):
            values[group] = options[0]
    return values


def missing_values(draft: Draft, found: Filter) -> list[Value]:
    """Values that fail a filter: its near misses, or else others of the column's own."""
    plan = draft.plan
    asked = {v for sides in plan.sides[found.mention.place] for v in sides.passing}
    own = cells.distinct(plan.facts.column(found.mention.place), 2)
    return [value for value in (*found.sides.missing, *own) if value not in asked]


def _distance(match: Match, random: Random) -> int:
    """How far the left side is to be above the right."""
    if match.operator == "~":
        return random.choice([0, 0, 0, -2, -40, -365])  # The same day, month or month of the year.
    return 1 if match.operator[0] == ">" else -1


def _compare(
    match: Match,
    step: int,
    source: int,
    template: Record,
    changes: Record,
    values: Mapping[Mention, Value],
    groups: Mapping[Mention, Mention],
) -> None:
    """Put this row's side of a comparison a step from the other side, once that is known."""
    for own, other, way in ((match.left, match.right, step), (match.right, match.left, -step)):
        known = values.get(groups.get(other, other))
        if other.source == source:
            known = changes.get(other.column, template[other.column])
        if own.source == source and own.column not in changes and known is not None:
            value = moved(known, way, places=2 * isinstance(known, float))
            if value is not None or match.operator == "~":
                changes[own.column] = known if value is None else value
            return


def _row_for(draft: Draft, table: str, template: Record, changes: Record) -> Record:
    """A row with these cells: the one that a key or a name picks out, or else a new one."""
    plan, rows = draft.plan, draft.tables[table]
    keys = [key for key in plan.unique[table] if set(key) <= set(changes)]
    keys += [(c,) for c, value in changes.items() if plan.is_a_name((table, c), value)]
    for key in keys:
        for number, row in enumerate(rows):
            if all(row[column] == changes[column] is not None for column in key):
                for column, value in changes.items():
                    draft.put(table, number, column, value)
                return rows[number]
    # New rows get sort keys of their own, so that they do not tie with the row they were made from.
    sorted_by = [c for t, c in sorted(plan.clues.sorted) if t == table and c not in changes]
    linked = {column for link in plan.links if link.child == table for column in link.columns}
    fresh = {c: draft.new_value((table, c)) for c in sorted_by if c not in linked}
    return draft.add(table, template, fresh | changes)
