"""A frame is a table joined to its ancestors, so that each row stands beside all it refers to."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from random import Random

from sql_env.server.engines.lexer import quote
from sql_env.server.engines.profile import VALUE_CHARS, Link
from sql_env.server.engines.result import QueryError, Result, Value
from sql_env.server.grading.hidden.draft import Plan, Record
from sql_env.server.grading.hidden.facts import Facts
from sql_env.server.grading.hidden.terms import Term

ROWS_SCANNED = 200_000
"""A frame has only this many of its table's rows, so that its cost has a bound."""
ROW_NUMBER = quote("sql-env row")
_MOST_JOINS, _MOST_PATHS = 3, 8
_FOUND_ROWS, _OTHER_ROWS = 24, 12

Path = tuple[Link, ...]
"""The links that lead from a table to one of its ancestors."""


class Frame:
    """Writes queries of one table, joined to those of its ancestors that are among some tables."""

    def __init__(
        self, facts: Facts, table: str, joins: Iterable[Link], among: Collection[str]
    ) -> None:
        self.table, self._facts = table, facts
        joins = [link for link in joins if link.parent in among]
        paths: list[Path] = [()]
        for path in islice(paths, _MOST_PATHS):  # The list grows as it is read.
            *passed, last = table, *(link.parent for link in path)
            onward = (link for link in joins if link.child == last and link.parent not in passed)
            paths += [(*path, link) for link in onward if len(path) < _MOST_JOINS]
        self.ends = {path: path[-1].parent if path else table for path in paths[:_MOST_PATHS]}
        self._aliases = {path: f"t{number}" for number, path in enumerate(self.ends)}

    def placings(self, term: Term) -> Iterator[tuple[Path, ...]]:
        """Yield each way to compute a term here, as a path to each of its tables."""
        options = ([path for path in self.ends if self.ends[path] == t] for t in term.tables)
        return (paths for paths in product(*options) if len(set(paths)) == len(paths))

    def sql(self, term: Term, paths: Sequence[Path]) -> str:
        return term.sql([self._aliases[path] for path in paths])

    def cells(self, path: Path = ()) -> list[str]:
        """Name each stored column of the table at the end of a path."""
        table, alias = self._facts.tables[self.ends[path]], self._aliases[path]
        return [f"{alias}.{quote(column.name)}" for column in table.columns.values()]

    def query(self, outputs: Iterable[str], ending: str = "", *, numbered: bool = False) -> str:
        """Select from the frame. If it is `numbered`, its rows have a `ROW_NUMBER`."""
        facts, aliases = self._facts, self._aliases
        rows = f"({facts.tables[self.table].all_rows_sql} LIMIT {ROWS_SCANNED})"
        if numbered:
            rows = f"(SELECT t.*, row_number() OVER () AS {ROW_NUMBER} FROM {rows} t)"
        joins = (
            f"LEFT JOIN {quote(facts.tables[path[-1].parent].name)} {alias}"
            f" ON {facts.join_sql(path[-1], aliases[path[:-1]], alias)}"
            for path, alias in aliases.items()
            if path
        )
        return f"SELECT {', '.join(outputs)} FROM {rows} t0 {' '.join(joins)} {ending}"


_Family = list[tuple[str, Record]]
"""A real row and those that it refers to, each with its table."""


class RealFamilies:
    """Real rows with their ancestors. They keep every fact of the data, mined or not."""

    def __init__(
        self, plan: Plan, joins: Sequence[Link], terms: Sequence[Term], run: Callable[[str], Result]
    ) -> None:
        """Half of the rows are those that meet the most conditions among these terms."""
        self._plan, self._run = plan, run
        self._pools: list[list[_Family]] = []
        for table in plan.gold_tables:
            frame = Frame(plan.facts, table, joins, plan.tables_needed)
            met = [frame.sql(t, at) for t in terms if t.is_condition for at in frame.placings(t)]
            self._pools.append(self._fetch(frame, f"LIMIT {_OTHER_ROWS}"))
            order = f"ORDER BY {' + '.join(met)} DESC" if met else ""
            skipped = "" if met else f" OFFSET {_OTHER_ROWS}"
            self._pools.append(self._fetch(frame, f"{order} LIMIT {_FOUND_ROWS}{skipped}"))

    def draw(self, size: int, random: Random) -> dict[str, list[Record]]:
        """Pick up to `size` families from each pool. A table that none reaches is left out."""
        tables: dict[str, list[Record]] = {}
        for pool in self._pools:
            for family in random.sample(pool, min(len(pool), random.randint(1, size))):
                for table, record in family:
                    if record not in tables.setdefault(table, []):
                        tables[table].append(record)
        return tables

    def _fetch(self, frame: Frame, ending: str) -> list[_Family]:
        families = []
        with suppress(QueryError):
            outputs = (cell for path in frame.ends for cell in frame.cells(path))
            for row in self._run(frame.query(outputs, ending)).rows:
                cells = iter(row)
                family = [(table, self._record(table, cells)) for table in frame.ends.values()]
                family = [(t, r) for t, r in family if any(v is not None for v in r.values())]
                if not any(self._has_unexpected_null(*member) for member in family):
                    families.append(family)
        return families

    def _record(self, table: str, cells: Iterator[Value]) -> Record:
        columns = self._plan.facts.tables[table].columns
        most = max(self._plan.facts.longest_value, VALUE_CHARS)
        own = zip(columns, cells, strict=False)
        return {c: value[:most] if isinstance(value, (str, bytes)) else value for c, value in own}

    def _has_unexpected_null(self, table: str, record: Record) -> bool:
        empty = ((table, column) for column, value in record.items() if value is None)
        return any(p in self._plan.reads and not self._plan.may_be_null(p) for p in empty)
