"""One question while its parts are drawn: the joins, filters and caveats that they need."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, count

from sql_env.datatools.generate.draw import Condition, Draw, TaskDraft, period
from sql_env.datatools.generate.entities import Field, Noun, Role, identifier
from sql_env.datatools.generate.star import Dimension, Measure, Star, names_of

SCOPE = "\0"
"""In a question, this marks the place for the words of its filters."""
_YEAR, _MONTH = Noun("year", "years"), Noun("month", "months")
_ENOUGH_FACTS = 60
_OUTCOMES = frozenset({"status", "outcome", "result"})
_PLACES = frozenset({"city", "state", "province", "region", "country"})


class Query:
    """A form draws its parts from this, and then has it write the SQL and finish the words."""

    def __init__(self, draw: Draw, stars: Sequence[Star]) -> None:
        self.draw, self.star = draw, draw.one(stars)
        self.facts = "sales" if self.star.is_lines else self.star.fact.noun.many
        self.where: list[str] = []
        self.evidence: list[str] = []
        self._filters: list[str] = []
        # The filters' words: "in 2024", "for the brand 'X'", " whose status is 'Y'", " Go by...".
        self._period = self._owner = self._whose = self._dated = ""
        self._used: list[Field] = []
        self._names: dict[str, str] = {}

    @property
    def such_facts(self) -> str:
        return f"such {self.facts}" if self._filters else self.facts

    def use(self, fields: Iterable[Field], *, needs_values: bool = True) -> None:
        """Join the fields' tables. Nobody agrees how a NULL counts, so such rows are left out."""
        for field in fields:
            self._used.append(field)
            source = self.star.source_of(field)
            lacking = [link.parent.noun for link in source.path if not link.complete]
            if needs_values and not field.complete:
                lacking.append(source.named(field).noun)
                self.where.append(field.sql + (" <> ''" if field.has_blanks else " IS NOT NULL"))
            if needs_values:
                self.evidence += [f"Leave out {self.facts} with no {noun}." for noun in lacking]

    def _is_new(self, *fields: Field) -> bool:
        """Nobody asks twice about one column, or about one place within another."""
        places = (any(f.words & _PLACES for f in each) for each in (fields, self._used))
        return not all(places) and {f.sql for f in fields}.isdisjoint(f.sql for f in self._used)

    def measure(self, *, additive: bool = False) -> Measure:
        """Draw a measure, or the rate of lateness, of an outcome or of one of the owner's terms."""
        outcomes = [f for f in self._labels() if f in self.star.fact.fields and f.words & _OUTCOMES]
        if not additive and (self.star.tests or outcomes) and self.draw.dice.chance(0.25):
            test = self.draw.one([*self.star.tests, *map(self._common_value, outcomes[:1])])
            sql = f"100.0 * SUM(CASE WHEN {test.sql} THEN 1 ELSE 0 END) / COUNT(*)"
            measure = replace(test, phrase=f"percentage of {self.facts} {test}", sql=sql)
        else:
            measure = self.draw.one(m for m in self.star.measures if m.summand or not additive)
        self.use(measure.fields, needs_values=measure.needs_values)
        self.evidence.append(measure.evidence)
        return measure

    def _labels(self) -> list[Field]:
        """List the unused columns whose values name a segment, such as a country or a category."""
        short = (by for by in self.star.dimensions if len(by.shown) == 1 and by.size <= 40)
        return [by.shown[0] for by in short if self._is_free(by)]

    def _common_value(self, field: Field) -> Measure:
        test = self.draw.common_value(self.star.source_of(field).plain.field(field.name) or field)
        return Measure(str(test), test.sql, (field,))

    def _is_free(self, by: Dimension) -> bool:
        """Nobody asks for each product's revenue per product."""
        links = self.star.source_of(by.shown[0]).path[-1:] if by.key else ()
        return self._is_new(*by.shown, *(link.reference for link in links))

    def dimension(self, fits: Callable[[Dimension], bool]) -> Dimension:
        found = self.draw.one(by for by in self.star.dimensions if fits(by) and self._is_free(by))
        self.use(found.shown)
        return found

    def time(self, *, needs_values: bool = True) -> Field:
        time = self.draw.one(filter(None, [self.star.time]))
        self.use([time], needs_values=needs_values)
        source = self.star.source_of(time)
        if any(field.role is Role.NAME for field in names_of(source.plain)):
            self._dated = f" Go by the {time.noun}."  # Nobody is "in 2024" but by some date.
        elif sum(field.role in (Role.DATE, Role.YEAR) for field in source.plain.fields) > 1:
            self.evidence.append(f"Periods go by {time.name}.")
        return time

    def periods(self, count: int, months: int = 0) -> list[Condition]:
        """Draw periods that follow each other and are as full. A long history has only years."""
        time, years = self.time(needs_values=False), self.star.years
        lengths = [12] if years > 4 else [12, 12, 3] if years > 1 else [3, 1]
        months = 12 if time.role is Role.YEAR else months or self.draw.one(lengths)
        filled = Counter(month // months * months for month in self.star.months)
        self.draw.require(len(filled) > 1)
        starts = sorted(filled)[: -1 if months == 1 else None]  # The last month may not be over.
        runs = (starts[n : n + count] for n in range(len(starts) - count + 1))
        run = self.draw.one(run for run in runs if filled[run[0]] == filled[run[-1]])
        return [period(time, n // 12, n % 12 + 1, months) for n in run]

    def bucket(self, sql: str, unit: Noun) -> str:
        """Write the year or the month of one of the facts' dates."""
        time = self.time()
        self.evidence.append("Write a month as YYYY-MM." * (unit == _MONTH))
        if time.role is Role.YEAR:
            return sql
        if time.engine.has_date_types:
            return f"to_char({sql}, '{'YYYY' if unit == _YEAR else 'YYYY-MM'}')"
        return f"strftime('{'%Y' if unit == _YEAR else '%Y-%m'}', {sql})"

    def unit(self) -> Noun:
        """Choose between years and months, for grouping the whole history."""
        return _YEAR if self.time().role is Role.YEAR or self.star.years > 3 else _MONTH

    def timeline(self) -> tuple[Noun, str]:
        """Draw years or months to group by, with their SQL. A long history has a year's months."""
        time, unit = self.time(), self.unit()
        if time.role is Role.DATE and self.star.years > 2 and self.draw.dice.chance(0.6):
            unit = _MONTH
            self._keep_to_period(12)
        self.narrow(in_time=False)
        return unit, self.bucket(time.operand, unit)

    def narrow(self, chance: float = 0.3, *, in_time: bool = True) -> None:
        """Perhaps keep to a period, and with this chance to a segment or an owner's term."""
        if in_time and self.star.time and self.draw.dice.chance(0.5):
            self._keep_to_period()
        if not self.draw.dice.chance(chance):
            return
        terms = [test for test in self.star.tests if test.evidence and self._is_new(*test.fields)]
        options: list[Measure | Field] = [*terms, *self._labels()]
        drawn = self.draw.one(options)
        test = self._common_value(drawn) if isinstance(drawn, Field) else drawn
        self.use(test.fields, needs_values=False)
        self.evidence.append(test.evidence)
        self._filters.append(test.sql)
        source = self.star.source_of(test.fields[0])
        if test is drawn or not source.path:
            self._whose = f" {test}"
        elif drawn in names_of(source.plain):
            self._owner = f"for the {source.entity.noun} {test.phrase.split(' is ', 1)[-1]}"
        else:
            self._owner = f"for {source.entity.noun.many} {test}"

    def _keep_to_period(self, months: int = 0) -> None:
        [when] = self.periods(1, months)
        self._filters.append(when.sql)
        self._period = when.predicate

    def joins(self) -> dict[str, str]:
        """Return each JOIN, by its alias."""
        links = (link for field in self._used for link in self.star.source_of(field).path)
        return {
            link.parent.alias: f" JOIN {link.parent.sql} ON {link.key.sql} = {link.reference.sql}"
            for link in links
        }

    def select(self, *columns: str, by: str = "", test: str = "") -> str:
        """Write the query as far as GROUP BY. Every part must have been drawn by now."""
        tests = " AND ".join(dict.fromkeys(filter(None, [*self.where, *self._filters, test])))
        sql = f"SELECT {', '.join(columns)} FROM {self.star.fact.sql}"
        sql += "".join(self.joins().values())
        return sql + f" WHERE {tests}" * bool(tests) + f" GROUP BY {by}" * bool(by)

    def name(self, phrase: object) -> str:
        """Name an output by the start of its phrase, unlike any column or other output."""
        words = re.split(r" (?:whose|that|from) ", str(phrase).lower())[0]
        stem = "_".join(re.findall("[a-z][a-z0-9]*", words)[:5]) or "figure"
        taken = {f.name.lower() for source in self.star.sources for f in source.entity.fields}
        taken.update(self._names.values())
        options = chain([stem, f"{stem}_value"], (f"{stem}_{n}" for n in count(2)))
        free = (n for n in options if n not in taken and identifier(n, self.star.engine) == n)
        return self._names.setdefault(str(phrase), next(free))

    def named(self, measure: Measure) -> str:
        return f"{measure.sql} AS {self.name(measure)}"

    def only_with_facts(self, by: Dimension) -> None:
        """Say that a group with no facts is not listed, where the database could have one."""
        if by.key and (
            self._filters or by.size < self.star.source_of(by.shown[0]).entity.row_count
        ):
            self.evidence.append(f"Leave out {by.noun.many} with no {self.such_facts}.")

    def ask(
        self, question: str, sql: str, hint: str, min_rows: int = 1, foil: str = ""
    ) -> TaskDraft:
        """Finish the task. The filters' words go before a question that has no place for them."""
        if SCOPE in question:
            question = question.replace(SCOPE, f" {self._period}".rstrip() + self._whose)
            opening = self._owner
        else:
            is_plain = self.facts in question or self.star.is_sales
            subject = f"for {self.facts}{self._whose}" if self._whose else self._owner
            opening = ", ".join(filter(None, [self._period, subject]))
            if not (is_plain or subject):
                opening = f"{opening}, across all {self.facts}".removeprefix(", ")
        question = f"{opening}, {question}".removeprefix(", ") + self._dated
        told = " ".join(filter(None, dict.fromkeys(self.evidence))) or None
        foils = (*(sql.replace(test, "1 = 1") for test in self._filters), *filter(None, [foil]))
        least = min(_ENOUGH_FACTS, max(4, self.star.fact.row_count // 8))
        support = f"{self.select('1')} LIMIT 1 OFFSET {least}" if self._filters else ""
        return TaskDraft(
            question[0].upper() + question[1:], sql, hint, foils, min_rows, told, support
        )
