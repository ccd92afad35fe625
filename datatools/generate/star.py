"""A table as an analyst sees it: facts with measures, a date, and dimensions some joins away."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, pairwise, product

from sqlglot import exp

from sql_env.datatools.generate.entities import (
    NUMBERS,
    Entity,
    EntityModel,
    Field,
    Noun,
    Relationship,
    Role,
    identifier,
    listed,
    record_noun,
    words_of,
)
from sql_env.datatools.generate.notes import Note
from sql_env.datatools.generate.survey import names_a_number
from sql_env.server.engines import syntax
from sql_env.server.engines.profile import SAMPLE_ROWS

PARTY = re.compile(r"(customer|client|user|member|account|subscriber|buyer|patient|guest|donor)$")
"""Those who come and go, and so are counted and put into cohorts."""
_MAX_SOURCES = 16
_NAMES = (
    ("first name", "last name"),
    ("given name", "family name"),
    ("name first", "name last"),
    *((name,) for name in ("name", "full name", "company name", "title", "description")),
)
# Nobody groups by a part of a person's name, or takes a birthday for the date of an event.
_PERSONAL = re.compile(r"\b(first|last|middle|given|family|suffix|courtesy|contact|title)\b")
_LIFE = re.compile("birth|born|death")
_ARRIVAL = re.compile("creat|sign|join|regist|hire|open|releas|launch")
_DEADLINE = frozenset({"due", "required", "deadline", "promised", "expected", "scheduled"})
_QUANTITY = re.compile(r"(.* )?quantity( ordered| sold)?|units( sold)?|(units in )?stock|shares")


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """A table in a query, with its alias. Its fields are named as the facts would name them."""

    entity: Entity
    plain: Entity
    """The same table with the fields' own nouns."""
    path: tuple[Relationship, ...] = ()
    """The joins that lead here from the facts, with their aliases."""
    prefix: str = ""
    """Whose the tables beyond this one are: "customer" in "customer city"."""

    def named(self, field: Field) -> Field:
        return self.entity.field(field.name) or field

    def as_dimension(self) -> "Dimension":
        link = self.path[-1]
        size = min(self.entity.row_count, link.reference.variety)
        return Dimension(self.entity.noun, names_of(self.plain), size, link.key.sql)


@dataclass(frozen=True, slots=True, eq=False)
class Measure:
    """A figure for a group of facts, or a test of one fact."""

    phrase: str
    sql: str
    fields: tuple[Field, ...] = ()
    summand: str = ""
    """What each fact adds, if the figures of the parts add up to that of the whole."""
    evidence: str = ""
    needs_values: bool = True
    """Facts that lack a value in one of the fields are left out."""

    def __str__(self) -> str:
        return self.phrase


@dataclass(frozen=True, slots=True, eq=False)
class Dimension:
    """What facts are grouped by: a column's values, or the rows of another table."""

    noun: Noun
    shown: tuple[Field, ...]
    size: int
    key: str | None = None
    """The table's key, if its rows are the groups."""

    def __str__(self) -> str:
        """Say which columns stand for a group: "customer's ID and name"."""
        return (
            f"{self.noun}'s {listed([f.noun for f in self.shown])}" if self.key else self.noun.one
        )

    @property
    def keys(self) -> str:
        keys = (self.key, *(field.sql for field in self.shown))
        return ", ".join(dict.fromkeys(filter(None, keys)))

    @property
    def sql(self) -> str:
        return ", ".join(field.sql for field in self.shown)


class Star:
    """A table of facts, with the tables that it refers to through at most `depth` joins.

    Each fact has one row in each of those, so no join repeats it. In the lists of choices, what is
    more worth asking about occurs more often.
    """

    def __init__(self, model: EntityModel, fact: Entity, depth: int, notes: Sequence[Note]) -> None:
        self.sources = _sources(model, fact, depth)
        self.own = self.sources[0]
        self.fact, self.engine = self.own.entity, fact.fields[0].engine
        numbers = [f for f in self.own.plain.fields if f.role in NUMBERS and _is_filled(f, fact)]
        self.numbers = [field for field in numbers if names_a_number(field.words)] or numbers
        self.time = self._time(model)
        self.months = _busy_months(self.time) if self.time else set()
        """The months that have facts, counted from the year 0."""
        self.years = len({month // 12 for month in self.months})
        self.dimensions = list(self._dimensions(model))
        self.tests = list(self._lateness())
        owners = list(self._defined(notes))
        # Where the owner has said what revenue is, that is the only revenue.
        defined = {note.name.lower() for note in notes}
        money = list(self._money())
        self.is_sales = any(each.phrase == "revenue" for each in money)
        money = [m for m in money if defined.isdisjoint([m.phrase, *m.phrase.split()])]
        self.is_lines = self.is_sales and bool(re.search("detail|line|item", fact.noun.one))
        """Its rows are the lines of orders or the like, which nobody counts or names."""
        self.measures = [*owners * 12, *money, *self._durations(), *self._stored()]
        has_totals = any(each.summand and each.fields for each in self.measures)
        self.weight = len(str(fact.row_count)) * min(len(self.sources), 7)
        self.weight *= (3 if has_totals else 1) * (2 if self.time else 1)

    def source_of(self, field: Field) -> Source:
        return next(source for source in self.sources if source.entity.alias == field.alias)

    def _time(self, model: EntityModel) -> Field | None:
        """Find when a fact happened: by its own date, or by that of its order or the like."""

        def kinship(source: Source) -> tuple[bool, int, int]:
            shared = set(words_of(source.entity.name)) & set(words_of(self.fact.name))
            return source is self.own, len(shared), source.entity.row_count

        for source in sorted(self.sources, key=kinship, reverse=True):
            links = model.parents_of(source.entity)
            is_event = source is self.own or any(link.parent != link.child for link in links)
            # The dates of what has a name, as a product has, are seldom those of events.
            is_named = any(field.noun.one in chain(*_NAMES) for field in source.plain.fields)
            is_parent = source.entity.name in {link.parent.name for link in model.links}
            dates = [
                source.named(field)
                for field in source.plain.fields
                if field.role is Role.DATE or (field.role is Role.YEAR and not is_parent)
                if field.noun.one == "date"
                or (is_event and not is_named and not _LIFE.search(field.noun.one))
                or (source is self.own and _ARRIVAL.search(field.noun.one))
            ]
            if dates and len(source.path) < 2:
                best = min(dates, key=lambda field: (not field.complete, field.role is Role.YEAR))
                return best if best.variety > 1 else None
        return None

    def _dimensions(self, model: EntityModel) -> Iterator[Dimension]:
        for source in self.sources:
            references = {link.reference.name for link in model.parents_of(source.entity)}
            if any(link.fans_out for link in source.path):
                rows = source.as_dimension()
                is_named = any(field.role is not Role.ID for field in rows.shown)
                yield from [rows] * (5 if len(source.path) == 1 else 10) * is_named
            # A few people are told apart by their names, and not by their home towns.
            if source.path and source.entity.row_count < 20 and len(names_of(source.plain)) > 1:
                continue
            for field in source.entity.fields:
                is_name = field.role is Role.NAME and 1 < field.variety <= len(field.values) / 3
                is_group = field.role is Role.CATEGORY or (is_name and not references)
                is_word = any(re.search(r"[^\W\d]\w", str(value)) for value in field.values[:20])
                is_plain = not _PERSONAL.search(field.noun.one) and field.name not in references
                if is_group and is_word and is_plain and _is_filled(field, source.entity):
                    weight = 2 if source.path else 4
                    yield from [Dimension(field.noun, (field,), field.variety)] * weight

    def _stored(self) -> Iterator[Measure]:
        """Yield counts of the facts and their parents, and the facts' totals and averages."""
        if not (self.is_lines or (self.numbers and self.fact.noun == record_noun(self.fact.name))):
            rows = Measure(f"number of {self.fact.noun.many}", "COUNT(*)", summand="1")
            yield from [rows] * (2 + len(self.numbers))
        for source in self.sources[1:]:
            link = source.path[-1]
            is_counted = PARTY.search(link.role) or self._is_header(link)
            if is_counted and link.fans_out and len(source.path) < 3:
                phrase = f"number of different {source.entity.noun.many}"
                yield Measure(phrase, f"COUNT(DISTINCT {link.reference.sql})", (link.reference,))
        for field in self.numbers:
            if not self.is_lines and not field.words & {"rank", "position", "level"}:
                word = "mean" if "average" in field.words else "average"
                yield Measure(f"{word} {field.noun}", f"AVG({field.operand})", (field,))
            if field.role is Role.AMOUNT and not (self.is_lines and "total" in field.words):
                word = "combined" if "total" in field.words else "total"
                phrase = f"{word} {field.noun}".replace("combined total ", "total ")
                yield from [_total(phrase, field.operand, (field,))] * 3

    def _is_header(self, link: Relationship) -> bool:
        """Whether the facts are the parent's lines, as "order items" are those of an order."""
        return self.fact.noun.one.startswith(f"{link.parent.noun} ")

    def _money(self) -> Iterator[Measure]:
        """Yield what follows from a quantity, a price and perhaps a discount and a cost."""
        numbers = [f for source in self.sources for f in source.plain.fields if f.role in NUMBERS]
        quantity = next((f for f in self.numbers if _QUANTITY.fullmatch(f.noun.one)), None)
        prices = (field for field in numbers if "price" in field.words)
        price = next((f for f in prices if not f.words & {"discount", "extended", "total"}), None)
        if not (quantity and price):
            return
        if {"stock", "inventory"} & (quantity.words | set(words_of(self.fact.name))):
            yield from [self._formula("stock value", "{} * {}", price, quantity)] * 3
            return
        discounts = (field for field in self.numbers if "discount" in field.words)
        discount = next((f for f in discounts if all(float(str(n)) < 1 for n in f.values)), None)
        parts = (price, quantity, discount) if discount else (price, quantity)
        formula = "{} * {}" + " * (1 - {})" * bool(discount)
        revenue = self._formula("revenue", formula, *parts)
        yield from [revenue] * 12
        # A cost in the facts' own table may be for the whole quantity, or for shipping.
        if costs := [f for f in numbers if "cost" in f.words and f.alias != self.fact.alias]:
            profit = self._formula("profit", formula + " - {} * {}", *parts, costs[0], quantity)
            yield from [profit] * 4
        for link in filter(self._is_header, (source.path[-1] for source in self.sources[1:])):
            sql = f"1.0 * {revenue.sql} / COUNT(DISTINCT {link.reference.sql})"
            phrase, fields = f"average revenue per {link.parent.noun}", (*parts, link.reference)
            yield from [Measure(phrase, sql, fields, evidence=revenue.evidence)] * 2

    def _formula(self, name: str, formula: str, *fields: Field) -> Measure:
        tables = {s.entity.alias: f"{s.entity.name}." * bool(s.path) for s in self.sources}
        said = formula.format(*(tables[field.alias] + field.name for field in fields))
        evidence = f"{name.capitalize()} is {said}, summed over the {self.fact.noun.many}."
        return _total(name, formula.format(*(field.operand for field in fields)), fields, evidence)

    def _dates(self) -> list[Field]:
        """List the facts' own dates, from the one that starts earliest."""
        dates = (f for f in self.fact.fields if f.role is Role.DATE)
        events = (field for field in dates if not _LIFE.search(field.noun.one))
        return sorted(events, key=lambda field: min(map(str, field.values)))

    def _durations(self) -> Iterator[Measure]:
        dates = [f for f in self._dates() if not f.words & _DEADLINE and _is_filled(f, self.fact)]
        for start, end in pairwise(dates):
            phrase = f"average number of days from {start.noun} to {end.noun}"
            sql, evidence = f"AVG({days_between(start, end)})", "Count days by the calendar date."
            yield from [Measure(phrase, sql, (start, end), evidence=evidence)] * 4

    def _lateness(self) -> Iterator[Measure]:
        for done, due in product(self._dates()[1:], self._dates()):
            if due.words & _DEADLINE and not done.words & _DEADLINE:
                words = f"whose {done.noun} is after the {due.noun}"
                yield Measure(words, f"{done.sql} > {due.sql}", (done, due))
        for field in (field for field in self.numbers if "delay" in field.words):
            yield Measure(f"whose {field.noun} is above 0", f"{field.operand} > 0", (field,))

    def _defined(self, notes: Sequence[Note]) -> Iterator[Measure]:
        """Yield the owner's measures for these facts, and add the owner's terms to the tests."""
        for note in notes:
            if not (bound := note.as_sql([source.entity for source in self.sources])):
                continue
            tree, fields = bound
            sql = syntax.text(tree.copy(), self.engine)
            evidence = note.text.removesuffix(".") + "."
            own = Measure(note.name, sql, fields, evidence=evidence, needs_values=False)
            if isinstance(tree.unnest(), exp.Predicate | exp.Connector | exp.Not):
                sql = f"({sql})" if isinstance(tree, exp.Or) else sql
                self.tests += [replace(own, phrase=f'that count as "{note.name}"', sql=sql)] * 2
            elif self._is_about_facts(tree):
                if not tree.find(exp.AggFunc):
                    yield replace(own, phrase=f"total {note.name}", sql=f"SUM({sql})", summand=sql)
                elif isinstance(tree, exp.Sum) and not tree.find(exp.Distinct):
                    yield replace(own, summand=syntax.text(tree.this, self.engine))
                else:
                    yield own

    def _is_about_facts(self, tree: exp.Expr) -> bool:
        """Whether it and its sums read the facts. A join would repeat another table's number."""
        parts = (part.find_all(exp.Column) for part in (tree, *tree.find_all(exp.Sum, exp.Avg)))
        return all(any(column.table == self.fact.alias for column in part) for part in parts)


def stars_of(model: EntityModel, depth: int, notes: Sequence[Note]) -> list[Star]:
    """List each table as often as it is worth asking about. One that only links others is not."""
    stars = [Star(model, entity, depth, notes) for entity in model.entities]
    things = [s for s in stars if s.numbers or s.time or s.fact.noun != record_noun(s.fact.name)]
    return [star for star in things or stars for _ in range(star.weight)]


def _is_filled(field: Field, entity: Entity) -> bool:
    return 2 * len(field.values) > min(entity.row_count, SAMPLE_ROWS)


def _busy_months(time: Field) -> set[int]:
    """A stray date, such as 9999-12-31 or one just past midnight, makes no month to ask about."""
    counts = Counter(str(value)[:7] for value in time.values if str(value) < "3")
    usual = [text for text, count in counts.items() if 20 * count * len(counts) > counts.total()]
    return {12 * int(text[:4]) + (int(text[5:]) - 1 if "-" in text else 0) for text in usual}


def _total(phrase: str, summand: str, fields: tuple[Field, ...], evidence: str = "") -> Measure:
    return Measure(phrase, f"SUM({summand})", fields, summand, evidence)


def names_of(entity: Entity) -> tuple[Field, ...]:
    """Find the columns by which a person knows a row. The key comes too where names repeat."""
    named = {field.noun.one: field for field in entity.fields if field.complete}
    options = [[named[noun] for noun in nouns] for nouns in _NAMES if named.keys() >= set(nouns)]
    options += [[f] for f in named.values() if f.role is Role.NAME and f.variety == len(f.values)]
    short = (own for own in options if all(len(str(v)) < 80 for f in own for v in f.values))
    names = next(short, [])
    is_unique = len(set(zip(*(field.values for field in names), strict=False))) == entity.row_count
    key = [field for field in entity.fields if field.name in entity.key and field not in names]
    return (*([] if is_unique or len(key) < len(entity.key) else key), *names)


def days_between(start: Field, end: Field) -> str:
    has_times = any(re.search("[1-9]", str(v)[10:]) for v in (*start.values, *end.values))
    day = "julianday(date({}))" if has_times else "julianday({})"
    day = "{}::date" if start.engine.has_date_types else day
    return f"{day.format(end.sql)} - {day.format(start.sql)}"


def _sources(model: EntityModel, fact: Entity, depth: int) -> list[Source]:
    """Follow the foreign keys, nearest first. Of two ways to one table, the shorter is meant."""
    has_joins = bool(depth and model.parents_of(fact))
    sources = [_source(model, fact, fact.noun, _alias(fact.noun, fact, []) * has_joins, None)]
    shared = _shared_tables(model, fact)
    for child in sources:  # The list grows as tables are reached.
        nearer = {each.entity.name for each in sources if len(each.path) <= len(child.path)}
        for link in model.parents_of(child.entity) if len(child.path) < depth else ():
            is_shared = child.path and link.parent.name in shared
            prefix = child.entity.noun.one if is_shared else child.prefix
            own = link.parent.noun
            role = f"{prefix} {link.role.removesuffix(own.one)}".strip()
            noun = Noun(f"{role} {own.one}".strip(), f"{role} {own.many}".strip())
            # A table may refer to itself, but only once.
            is_own_parent = link.parent.name == child.entity.name and child.entity.noun == own
            is_known = any(noun == each.entity.noun for each in sources)
            is_new = is_own_parent or link.parent.name not in nearer
            if is_new and not is_known and len(sources) < _MAX_SOURCES:
                parent = _source(model, link.parent, noun, _alias(noun, link.parent, sources), link)
                reference = replace(link.reference, alias=child.entity.alias)
                key = replace(link.key, alias=parent.entity.alias)
                step = replace(link, reference=reference, parent=parent.entity, key=key)
                prefix = prefix if link.is_plain else noun.one
                sources.append(replace(parent, path=(*child.path, step), prefix=prefix))
    return sources


def _shared_tables(model: EntityModel, fact: Entity) -> set[str]:
    """Find the tables that the facts reach from several others, as they may reach cities."""
    pairs = {(link.child.name, link.parent.name) for link in model.links}
    reached, referrers = [fact.name], Counter[str]()
    for name in reached:
        parents = {parent for child, parent in pairs if child == name != parent}
        referrers.update(parents)
        reached += parents.difference(reached)
    return {name for name, number in referrers.items() if number > 1}


def _source(
    model: EntityModel, entity: Entity, noun: Noun, alias: str, link: Relationship | None
) -> Source:
    """Name each field with its table, as in "customer country", unless it is clear without."""

    def named(field: Field) -> Field:
        one, many = field.noun.one, field.noun.many
        if link:
            is_clear = " " in one and noun == entity.noun and model.noun_counts[one] == 1
        else:
            is_clear = " " in one or len(model.entities) == 1 or noun == record_noun(entity.name)
        is_clear |= one.startswith(noun.one)
        whose = {"bill to address": "billing", "ship to address": "shipping"}.get(noun.one, noun)
        return field if is_clear else replace(field, noun=Noun(f"{whose} {one}", f"{whose} {many}"))

    fields = tuple(replace(field, alias=alias) for field in entity.fields)
    plain = replace(entity, noun=noun, fields=fields, alias=alias)
    return Source(replace(plain, fields=tuple(map(named, fields))), plain)


def _alias(noun: Noun, entity: Entity, sources: Sequence[Source]) -> str:
    """Shorten a table's name to its initials, or else to its first letters."""
    words = re.findall("[a-z]+", noun.one.lower().removesuffix(" record")) or ["t"]
    initials = "".join(word[0] for word in words[-3:])
    options = chain([initials, words[-1][:2], words[-1][:3]], (f"{initials}{n}" for n in count(2)))
    taken, engine = {source.entity.alias for source in sources}, entity.fields[0].engine
    return next(a for a in options if a not in taken and identifier(a, engine) == a)
