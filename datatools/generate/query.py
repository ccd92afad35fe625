"""One question while its parts are drawn: the joins, filters and caveats that they need."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, count

from sql_env.datatools.generate.draw import Condition, Draw, TaskDraft, period
from sql_env.datatools.generate.entities import Field, Noun, Role, identifier
from sql_env.datatools.generate.star import Dimension, Measure, Star

SCOPE = "\0"
"""In a question, this marks the place for the words of its filters."""
_YEAR, _MONTH = Noun("year", "years"), Noun("month", "months")
_COMMON_VALUES = 6


class Query:
    """A form draws its parts from this, and then has it write the SQL and finish the words."""

    def __init__(self, draw: Draw, stars: Sequence[Star]) -> None:
        self.draw, self.star = draw, draw.one(stars)
        self.facts = self.star.fact.noun.many
        self.where: list[str] = []
        self.evidence: list[str] = []
        self._filters: dict[str, str] = {}  # Their SQL, and their words.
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

    def _is_new(self, fields: Iterable[Field]) -> bool:
        return {field.sql for field in fields}.isdisjoint(field.sql for field in self._used)

    def measure(self, *, additive: bool = False) -> Measure:
        if not additive and self.draw.dice.chance(0.2):
            test = self._test(is_rate=True)
            sql = f"100.0 * SUM(CASE WHEN {test.sql} THEN 1 ELSE 0 END) / COUNT(*)"
            measure = replace(test, phrase=f"percentage of {self.facts} {test}", sql=sql)
        else:
            measure = self.draw.one(m for m in self.star.measures if m.summand or not additive)
        self.use(measure.fields, needs_values=measure.needs_values)
        self.evidence.append(measure.evidence)
        return measure

    def _test(self, *, is_rate: bool = False) -> Measure:
        """Draw a test of a fact. A rate is of something common that the fact itself records."""
        star, dice = self.star, self.draw.dice
        if star.tests and dice.chance(0.35):
            return self.draw.one(star.tests)
        labels = [
            self._after_whose(each.shown[0])
            for each in star.dimensions
            if len(each.shown) == 1
            if not is_rate or (each.size <= _COMMON_VALUES and each.shown[0] in star.fact.fields)
        ]
        flags = [f for f in star.own.plain.fields if f.role is Role.CATEGORY and f.variety == 2]
        numbers = star.numbers if dice.chance(0.3) else []
        field = self.draw.one(f for f in (*labels, *flags, *flags, *numbers) if self._is_new([f]))
        test = self.draw.condition_on(field)
        return Measure(str(test), test.sql, (field,), needs_values="IS NULL" not in test.sql)

    def _after_whose(self, field: Field) -> Field:
        """Name a field as in "orders whose status" and "orders whose customer country"."""
        source = self.star.source_of(field)
        return (source.entity if source.path else source.plain).field(field.name) or field

    def dimension(self, fits: Callable[[Dimension], bool]) -> Dimension:
        def is_new(by: Dimension) -> bool:  # Nobody asks for each product's revenue per product.
            links = self.star.source_of(by.shown[0]).path[-1:] if by.key else ()
            return self._is_new([*by.shown, *(link.reference for link in links)])

        found = self.draw.one(by for by in self.star.dimensions if fits(by) and is_new(by))
        self.use(found.shown)
        return found

    def time(self, *, needs_values: bool = True) -> Field:
        time = self.draw.one(filter(None, [self.star.time]))
        self.use([time], needs_values=needs_values)
        return time

    def periods(self, count: int, *lengths: int) -> list[Condition]:
        """Draw periods that have facts and follow each other. Each is so many months long."""
        time = self.time(needs_values=False)
        self.evidence.append(f"Periods go by the {time.noun}.")
        months = 12 if time.role is Role.YEAR else self.draw.one(lengths)
        starts = sorted({month // months * months for month in self.star.months})
        self.draw.require(len(starts) > 1)
        first = self.draw.one(range(len(starts) - count + 1))
        return [period(time, n // 12, n % 12 + 1, months) for n in starts[first : first + count]]

    def bucket(self, sql: str, unit: Noun) -> str:
        """Write the year or the month of one of the facts' dates."""
        time = self.time()
        self.evidence.append(f"Periods go by the {time.noun}.")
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
        time, is_long = self.time(), self.star.years > 2
        by_year = time.role is Role.YEAR or (is_long and self.draw.dice.chance(0.4))
        if is_long and not by_year:
            self._during(*self.periods(1, 12))
        unit = _YEAR if by_year else _MONTH
        self.evidence.append(f"Leave out {unit.many} that have no {self.facts} to count.")
        return unit, self.bucket(time.operand, unit)

    def narrow(self, chance: float = 0.5, *, in_time: bool = True) -> None:
        """Perhaps keep to a period, and with this chance to the facts that pass a test."""
        if in_time and self.star.time and self.draw.dice.chance(0.6):
            self._during(*self.periods(1, 12, 12, 12, 3, 1))
        if self.draw.dice.chance(chance):
            test = self._test()
            self.use(test.fields, needs_values=False)
            self.evidence.append(test.evidence)
            self._filters[test.sql] = test.phrase

    def _during(self, when: Condition) -> None:
        """Orders are "in 2024" by their order date, but products are not by their start date."""
        is_plain = when.field.noun.one == f"{self.star.source_of(when.field).entity.noun} date"
        whose = replace(when, field=self._after_whose(when.field))
        self._filters[when.sql] = when.predicate if is_plain else str(whose)

    def joins(self) -> dict[str, str]:
        """Return each JOIN, by its alias."""
        links = (link for field in self._used for link in self.star.source_of(field).path)
        return {
            link.parent.alias: f" JOIN {link.parent.sql} ON {link.key.sql} = {link.reference.sql}"
            for link in links
        }

    def select(self, *columns: str, by: str = "") -> str:
        """Write the query as far as GROUP BY. Every part must have been drawn by now."""
        tests = " AND ".join(dict.fromkeys([*self.where, *self._filters]))
        sql = f"SELECT {', '.join(columns)} FROM {self.star.fact.sql}"
        sql += "".join(self.joins().values())
        return sql + f" WHERE {tests}" * bool(tests) + f" GROUP BY {by}" * bool(by)

    def name(self, phrase: object) -> str:
        """Name an output by the start of its phrase, unlike any column or other output."""
        words = re.split(r" (?:whose|that|from|as a) ", str(phrase).lower())[0]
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
        if self._filters or by.shown[0].alias != self.star.fact.alias:
            self.evidence.append(f"Leave out {by.noun.many} with no {self.such_facts}.")

    def ask(
        self, question: str, sql: str, hint: str, min_rows: int = 1, foil: str = ""
    ) -> TaskDraft:
        """Finish the task. The filters' words go before a question that has no place for them."""
        scope = ""
        for words in self._filters.values():
            scope += f" {words}" if not scope or scope.startswith(" in ") else f" and {words}"
        if SCOPE in question:
            question = question.replace(SCOPE, scope)
        elif scope:
            question = f"for {self.facts}{scope}, {question}"
        elif self.facts not in question and f"over the {self.facts}" not in "".join(self.evidence):
            question = f"across all {self.facts}, {question}"
        self.evidence.append("Do not round." * bool(re.search(r"AVG\(|\* ", sql)))
        evidence = " ".join(filter(None, dict.fromkeys(self.evidence))) or None
        foils = (*(sql.replace(test, "1 = 1") for test in self._filters), *filter(None, [foil]))
        return TaskDraft(question[0].upper() + question[1:], sql, hint, foils, min_rows, evidence)
