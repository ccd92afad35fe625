"""Chooses which columns of a snapshot get stand-ins in place of their values."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import inflection

from sql_env.datatools.importing.inputs import is_named
from sql_env.errors import UsageError
from sql_env.server.engines.external.stand_ins import Flow
from sql_env.server.engines.schema import Column, ColumnRef, Table

# A name ends with what the column holds: a `reset_token` is a token, and a `token_count` is not.
_SECRET = re.compile(
    r"""(pass_?(words?|wd|phrase|code|hash) | (user|admin|db|smtp|hashed|encrypted)_?pass
    | (user|login|admin|hashed)pwd? | secrets? | token | credentials? | (access|refresh|api)_?tokens
    | (api|access|auth|private|secret|session|signing|encryption|licen[cs]e|activation)_?keys?
    | (?<![a-z])(stripe|aws|openai|ssh|gpg|hmac)_?keys?
    | (secret|security)_?(answer|code) | (backup|recovery|reset|otp)_?codes?
    | (card|(?<![a-z])cc)_?(number|num|no) | credit_?card | social_?security(_?(number|num|no))?
    | (?<![a-z])(pwd?|salt|ssn|cvv|cvc|pin|t?otp|jwt|iban)
    )(_?(hash(ed)?|digest|salt|enc|encrypted|cipher(text)?|plain(text)?|raw|text|value|json|hex
        |base|md5|sha|bcrypt|old|new|confirm(ation)?|number|\d))*$""",
    re.VERBOSE,
)
_ABOUT_A_SECRET = re.compile(r"(^|_)(has|is|can|must|needs?|requires?|uses?|show|num|count|per)_")
_FLAG_OR_TIME = re.compile(r"BOOL|DATE|TIME", re.IGNORECASE)
_FRACTIONAL = re.compile(r"REAL|FLOAT|DOUBLE|NUMERIC|DECIMAL", re.IGNORECASE)


def is_secret(name: str) -> bool:
    """Tell whether a column is named like a password, a key or a personal number."""
    words = "_".join(re.findall(r"[^\W_]+", inflection.underscore(name)))
    return bool(_SECRET.search(words)) and not _ABOUT_A_SECRET.search(words)


@dataclass(frozen=True, slots=True)
class Secrets:
    """The columns that the user keeps or hides, each as COLUMN or TABLE.COLUMN."""

    keep: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()

    def covers(self, table: str, column: str) -> bool:
        """Tell whether a column's name alone is a reason to hide it."""
        choice = self._choice(table, column)
        return is_secret(column) if choice is None else choice

    def choose(self, tables: Sequence[Table], flows: Collection[Flow]) -> set[ColumnRef]:
        """Return the columns to hide, with those that join them or are made from them."""
        columns = {(t.name.lower(), c.name.lower()): c for t in tables for c in t.columns}
        for option, names in (("--keep", self.keep), ("--hide", self.hide)):
            for name in names:
                if not any(is_named(name, *ref) for ref in columns):
                    raise UsageError(f"{option} names the column {name!r}, which no table has")
        choices = {ref: self._choice(*ref) for ref in columns}
        kept = {ref for ref, choice in choices.items() if choice is False}
        harmless = {ref for ref, c in columns.items() if not choices[ref] and _is_harmless(c)}
        hidden = {ref for ref, c in columns.items() if self.covers(ref[0], c.name)} - harmless
        # A generated column cannot be written, so it is hidden through what it is made from.
        hidden |= {
            source
            for source, target in flows
            if target in hidden and columns[target].generated and source not in kept
        }
        hidden |= {ref for ref, _ in flows if ref not in columns and self.covers(*ref)}
        joins = _joins(tables)
        spread = [*joins, *(flow for flow in flows if flow[1] not in kept | harmless)]
        while reached := {target for source, target in spread if source in hidden} - hidden:
            hidden |= reached
        for one, other in joins:
            if one in kept and other in hidden - kept:
                raise UsageError(
                    f"A foreign key joins {'.'.join(one)}, which is kept, to {'.'.join(other)}, "
                    "which is hidden. Keep both, or neither"
                )
        return hidden & columns.keys()

    def _choice(self, table: str, column: str) -> bool | None:
        """Say whether the user hides a column. A name with its table outranks one without."""
        for name in (f"{table}.{column}".lower(), column.lower()):
            is_kept, is_hidden = (name in map(str.lower, each) for each in (self.keep, self.hide))
            if is_kept and is_hidden:
                raise UsageError(f"--keep and --hide both name {name}")
            if is_kept or is_hidden:
                return is_hidden
        return None


def _is_harmless(column: Column) -> bool:
    """Tell whether a column is a flag, a date or the salt in a recipe, and so no secret."""
    is_amount = column.name.lower().endswith("salt") and _FRACTIONAL.match(column.type)
    return bool(is_amount or _FLAG_OR_TIME.match(column.type))


def _joins(tables: Sequence[Table]) -> list[Flow]:
    """List the pairs of columns that a foreign key joins, in both directions."""
    pairs = [
        ((table.name.lower(), own.lower()), (key.table.lower(), referred.lower()))
        for table in tables
        for key in table.foreign_keys
        for own, referred in zip(key.columns, key.referred, strict=False)
    ]
    return pairs + [(parent, child) for child, parent in pairs]
