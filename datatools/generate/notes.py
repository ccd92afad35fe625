"""The owner's notes on a database: prose, and definitions such as `revenue = price * quantity`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlglot import exp

from sql_env.datatools.generate.entities import Entity, Field
from sql_env.errors import DataError
from sql_env.server.engines import syntax
from sql_env.server.files import open_text

MAX_NOTES_CHARS = 20_000
_BULLET = re.compile(r"^([-*•]|\d+[.)])\s+")
_DEFINITION = re.compile(r"\**(\w[\w %'-]{0,60}?)\**\s*(?::=|=|:| means )\**\s*(.+?)[.;]?")


@dataclass(frozen=True, slots=True)
class Note:
    """One line of the notes. Only a definition has a name and a meaning."""

    line: int
    text: str
    name: str = ""
    meaning: str = ""

    def bears_on(self, question: str) -> bool:
        """Whether it is prose, or defines something that the question has a word of."""
        stems = [word[:5] for word in re.findall(r"\w+", self.name.lower())]
        return not stems or len(stems) > 3 or any(stem in question.lower() for stem in stems)

    def as_sql(self, tables: Sequence[Entity]) -> tuple[exp.Expr, tuple[Field, ...]] | None:
        """Read the meaning as SQL on these tables, and list its fields.

        A bare name is the first table's column, or else must belong to just one other.
        """
        engine = tables[0].fields[0].engine
        query = syntax.parse(f"SELECT {self.meaning}", engine)
        if not query or len(query.selects) != 1 or query.find(exp.Table, exp.Alias, exp.Window):
            return None
        fields = []
        for column in list(query.find_all(exp.Column)):
            owners = (each for each in tables if column.table.lower() in ("", each.name.lower()))
            found = [field for each in owners if (field := each.field(column.name))]
            if not found or (len(found) > 1 and found[0].alias != tables[0].alias):
                return None
            fields.append(found[0])
            column.replace(exp.maybe_parse(found[0].operand, dialect=engine.dialect))
        return (query.selects[0], tuple(fields)) if fields else None


def read_notes(path: Path) -> list[Note]:
    """Read a file of text or Markdown, less its headings."""
    with open_text(path) as file:
        text = file.read(MAX_NOTES_CHARS + 1)
    if len(text) > MAX_NOTES_CHARS:
        raise DataError(f"{path} is too long: notes may have {MAX_NOTES_CHARS:,} characters")
    notes = []
    for number, line in enumerate(text.split("\n"), start=1):
        line = _BULLET.sub("", line.replace("\ufeff", "").replace("\xa0", " ").strip())
        if re.search(r"\w", line) and not line.startswith(("#", "```")):
            defined = _DEFINITION.fullmatch(line.replace("`", ""))
            notes.append(Note(number, line, *(defined.groups() if defined else ())))
    if not notes:
        raise DataError(f"{path} holds no notes")
    return notes
