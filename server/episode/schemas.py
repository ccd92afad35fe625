"""The schema that a prompt shows: all of it, or as much as fits and a note of what is left out."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from weakref import WeakKeyDictionary

from sql_env.options import ResetOptions
from sql_env.server.actions.names import name_words
from sql_env.server.blocking import may_block
from sql_env.server.engines.lexer import quote
from sql_env.server.engines.render import SchemaWriter, counted
from sql_env.server.engines.result import QueryError, Value
from sql_env.server.engines.schema import Table
from sql_env.server.grading.prepared.database import OpenDatabase
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import MAX_EXAMPLE_VALUES

# Examples come from a column's first values, so that a large table is not read to its end.
_EXAMPLE_ROWS = 10_000
_KEPT_VALUE_CHARS = 100
_QUESTION_CHARS = 2000
_NOTE_CHARS = 300
_FEWEST_COLUMNS = 20
_ADVICE = " Search for a column by its name, or describe a table."

_Examples = dict[tuple[str, str], tuple[Value, ...]]
_examples: WeakKeyDictionary[OpenDatabase, _Examples] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class ShownSchema:
    """What a prompt shows of the tables."""

    text: str
    is_wide: bool = False
    """The whole schema would not fit, so the agent is offered a search."""


def show_schema(
    opened: OpenDatabase, task: Task, options: ResetOptions, *, can_act: bool = True
) -> ShownSchema:
    """Write at most `max_schema_chars`. The question decides what is kept, never the gold."""
    limit = options.max_schema_chars
    if options.schema == "tables" and len(opened.table_names_text) <= limit:
        return ShownSchema(opened.table_names_text, len(opened.schema_text) > limit)
    if options.schema == "full" and not options.example_values and len(opened.schema_text) <= limit:
        return ShownSchema(opened.schema_text)
    fitter = _Fitter(opened, options)
    if options.schema != "tables" and (whole := fitter.whole()) is not None:
        return ShownSchema(whole)
    may_block()
    words = set(name_words(f"{task.question} {task.evidence or ''}"[:_QUESTION_CHARS]))
    return ShownSchema(fitter.part(words) + _ADVICE * can_act, is_wide=True)


class _Fitter:
    """Fits a database's tables, with any example values, into a prompt's room."""

    def __init__(self, opened: OpenDatabase, options: ResetOptions) -> None:
        self._opened = opened
        self._tables = list(opened.tables.values())
        self._options = options
        self._writer = SchemaWriter(opened.database.engine)

    def whole(self) -> str | None:
        return self._text(self._tables, self._options.max_schema_chars)

    def part(self, words: set[str]) -> str:
        """Write the likeliest tables with their columns, then others' names, then the note."""
        ranked = _by_relevance(self._tables, words)
        room = self._options.max_schema_chars - _NOTE_CHARS
        for_names = min(len(self._opened.table_names_text), room // 2)
        shown = (
            [] if self._options.schema == "tables" else self._fit(ranked, words, room - for_names)
        )
        lines = [text for _, text in shown]
        room -= sum(len(line) + 1 for line in lines)

        others = [self._writer.names([table.name]) for table in ranked[len(shown) :]]
        named = sum(end <= room for end in accumulate(len(name) + 2 for name in others))
        comment = "-- " if self._options.schema == "ddl" else ""
        if named:
            lines.append(f"{comment}{'Other tables: ' * bool(shown)}{', '.join(others[:named])}")
        cut = sum(len(self._opened.tables[t.name].columns) - len(t.columns) for t, _ in shown)
        left_out = (
            (cut, f"{counted(cut, 'column')} of the tables shown"),
            (named, f"the columns of {counted(named, 'table')} named above"),
            (len(others) - named, f"all of {counted(len(others) - named, 'more table')}"),
        )
        note = "; ".join(text for count, text in left_out if count)
        size = counted(len(ranked), "table")
        return "\n".join([*lines, f"{comment}The database has {size}. Left out here: {note}."])

    def _fit(self, ranked: list[Table], words: set[str], room: int) -> list[tuple[Table, str]]:
        shown = []
        for table in ranked:
            text = self._text([table], room - 1)
            while text is None and len(table.columns) >= 2 * _FEWEST_COLUMNS:
                table = _halved(table, words)
                text = self._text([table], room - 1)
            if text is None:
                break
            shown.append((table, text))
            room -= len(text) + 1
        return shown

    def _text(self, tables: Sequence[Table], room: int) -> str | None:
        """Write the tables if they fit. Examples are read only for tables that may fit."""
        write = self._writer.ddl if self._options.schema == "ddl" else self._writer.overview
        text = write(tables)
        if len(text) <= room and (count := self._options.example_values):
            examples = {
                (table.name, column.name): self._values(table.name, column.name)[:count]
                for table in tables
                for column in table.columns
            }
            text = write(tables, examples)
        return text if len(text) <= room else None

    def _values(self, table: str, column: str) -> tuple[Value, ...]:
        known = _examples.setdefault(self._opened, {})
        if (table, column) not in known:
            may_block()
            name = quote(column)
            first = (
                f"SELECT {name} FROM {quote(table)} WHERE {name} IS NOT NULL LIMIT {_EXAMPLE_ROWS}"
            )
            try:
                sql = f"SELECT DISTINCT {name} FROM ({first}) AS t LIMIT {MAX_EXAMPLE_VALUES}"
                values = [row[0] for row in self._opened.database.run(sql).rows]
            except QueryError:  # A costly view or a huge value goes without examples.
                values = []
            known[table, column] = tuple(
                value[:_KEPT_VALUE_CHARS] if isinstance(value, str | bytes) else value
                for value in values
            )
        return known[table, column]


def _by_relevance(tables: Collection[Table], words: set[str]) -> list[Table]:
    """Sort tables by the question's words in their names and columns. A rare word weighs more."""
    in_name = {t.name: words.intersection(name_words(t.name)) for t in tables}
    in_columns = {
        t.name: words.intersection(word for c in t.columns for word in name_words(c.name))
        for t in tables
    }
    own: Counter[str] = Counter()
    for found, weight in ((in_name, 3_000_000), (in_columns, 1_000_000)):
        holders = Counter(word for held in found.values() for word in held)
        for name, held in found.items():
            own[name.lower()] += sum(weight // holders[word] for word in held)
    # A join often passes through a table that the question does not mention.
    linked: Counter[str] = Counter()
    for table in tables:
        for key in table.foreign_keys:
            one, other = table.name.lower(), key.table.lower()
            linked[one], linked[other] = max(linked[one], own[other]), max(linked[other], own[one])
    return sorted(tables, key=lambda t: -4 * own[t.name.lower()] - linked[t.name.lower()])


def _halved(table: Table, words: set[str]) -> Table:
    """Keep half of a table's columns: first its keys, then those that the question mentions."""
    keys = {*table.primary_key, *(name for key in table.foreign_keys for name in key.columns)}
    ranked = sorted(
        table.columns,
        key=lambda c: (c.name not in keys, -len(words.intersection(name_words(c.name)))),
    )
    kept = {column.name for column in ranked[: len(ranked) // 2]}
    return replace(table, columns=tuple(c for c in table.columns if c.name in kept))
