"""The forms of a question: a measure by a dimension, as a total, share, rank, change or cohort."""

from collections.abc import Callable
from dataclasses import replace

from sql_env.datatools.generate.draw import Condition, TaskDraft
from sql_env.datatools.generate.entities import Role, listed
from sql_env.datatools.generate.query import SCOPE, Query
from sql_env.datatools.generate.star import PARTY, Dimension, Measure, names_of
from sql_env.vocabulary import Difficulty

Form = Callable[[Query], TaskDraft]

_MAX_LISTED = 30


def _is_short(by: Dimension) -> bool:
    return by.size <= _MAX_LISTED


def _is_long(by: Dimension) -> bool:
    return by.size > 5


def _is_population(by: Dimension) -> bool:
    """Whether its members come and go, as customers do."""
    return bool(by.key and PARTY.search(by.noun.one)) and by.size > 5


def _most(measure: Measure) -> str:
    counted = measure.phrase.removeprefix("number of ")
    return f"the highest {measure}" if counted == measure.phrase else f"the most {counted}"


def _sum_during(when: Condition, summand: str = "1") -> str:
    return f"SUM(CASE WHEN {when.sql} THEN {summand} ELSE 0 END)"


def _outputs(q: Query, by: Dimension) -> tuple[str, str]:
    """Write a dimension's columns as a WITH query names them, and as they are then read."""
    names = [q.name(f"{by.noun} {field.noun}" if by.key else field.noun) for field in by.shown]
    columns = [f"{field.sql} AS {name}" for field, name in zip(by.shown, names, strict=True)]
    for n, field in enumerate(by.shown):
        if names[n] == f"{field.name}_value":  # The column has that name already.
            columns[n], names[n] = field.sql, replace(field, alias="").sql
    return ", ".join(columns), ", ".join(names)


def figure(q: Query) -> TaskDraft:
    measure = q.measure()
    is_count = measure.sql == "COUNT(*)"
    is_lookup = not q.star.time and len(q.draw.model.entities) > 1  # Its size tells nothing.
    q.narrow(1 if is_count and is_lookup else 0.4)
    question = f"how many {q.facts} are there{SCOPE}?" if is_count else f"what is the {measure}?"
    return q.ask(question, q.select(measure.sql), "Apply any filter, then aggregate the rows.")


def top_rows(q: Query) -> TaskDraft:
    names, number = names_of(q.star.own.plain), q.draw.one(q.star.numbers)
    q.draw.require(any(field.role is not Role.ID for field in names))
    q.use(shown := (*names, number))
    q.narrow()
    count, extreme = q.draw.one([3, 5, 10]), q.draw.extreme(number)
    return q.ask(
        f"which {count} {q.facts}{SCOPE} have the {extreme.word} {number.noun}? "
        f"Give the {listed([field.noun for field in shown])}, {extreme.word} first.",
        f"{q.select(*(field.sql for field in shown))} ORDER BY {extreme.order_by} LIMIT {count}",
        "Sort the rows, and keep only the first of them.",
        count,
    )


def breakdown(q: Query) -> TaskDraft:
    drawn = (q.measure() for _ in range(q.draw.one([1, 1, 2])))
    measures = sorted({str(measure): measure for measure in drawn}.values(), key=str)
    by = q.dimension(_is_short)
    q.narrow()
    q.only_with_facts(by)
    return q.ask(
        f"show each {by} with {listed([f'the {measure}' for measure in measures])}.",
        q.select(by.sql, *map(q.named, measures), by=by.keys),
        "Form one group for each, and aggregate within it.",
        2,
    )


def top_groups(q: Query) -> TaskDraft:
    measure, by = q.measure(), q.dimension(_is_long)
    q.narrow(0.5)
    count = q.draw.one(n for n in (3, 5, 5, 10) if n < by.size)
    groups, among = q.select(by.sql, q.named(measure), by=by.keys), ""
    if not measure.summand and "DISTINCT" not in measure.sql:
        least = q.draw.one([3, 5, 10])  # An average of a row or two would win by chance.
        groups += f" HAVING COUNT(*) >= {least}"
        among = f" with at least {least} {q.such_facts}"
    return q.ask(
        f"which {count} {by.noun.many}{among} have {_most(measure)}? "
        f"Give the {by} and that figure, highest first.",
        f"{groups} ORDER BY {q.name(measure)} DESC LIMIT {count}",
        "Group the rows, then sort the groups.",
        count,
    )


def trend(q: Query) -> TaskDraft:
    measure, (unit, bucket) = q.measure(), q.timeline()
    question = f"show each {unit} with the {measure}, earliest first."
    groups = q.select(f"{bucket} AS {q.name(unit)}", q.named(measure), by="1")
    return q.ask(question, f"{groups} ORDER BY 1", f"Group the dates by their {unit}.", 3)


def change(q: Query) -> TaskDraft:
    measure, (unit, bucket) = q.measure(additive=True), q.timeline()
    name, when = q.name(measure), q.name(unit)
    last = f"LAG({name}) OVER (ORDER BY {when})"
    since = f"change from the {unit} listed before it (NULL for the first)"
    windows = {
        "running total": f"SUM({name}) OVER (ORDER BY {when})",
        since: f"{name} - {last}",
        f"percentage {since}": f"100.0 * ({name} - {last}) / NULLIF({last}, 0)",
    }
    words, window = q.draw.one(windows.items())
    totals = q.select(f"{bucket} AS {when}", q.named(measure), by="1")
    return q.ask(
        f"show each {unit}, earliest first, with the {measure} and its {words}.",
        f"WITH totals AS ({totals}) SELECT {when}, {name}, {window} FROM totals ORDER BY {when}",
        f"Work out each {unit}'s figure first. A window function can then look back.",
        3,
    )


def comparison(q: Query) -> TaskDraft:
    measure, by = q.measure(additive=True), q.dimension(lambda _: True)
    first, second = q.periods(2)
    q.where.append(f"(({first.sql}) OR ({second.sql}))")
    q.evidence.append(
        f"Take the {by.noun.many} with {q.such_facts} in either period, and 0 for none."
    )
    old, new = (_sum_during(when, measure.summand) for when in (first, second))
    hint = "A CASE inside a sum picks out one period."
    if _is_short(by) and q.draw.dice.chance(0.6):
        question = f"show each {by} with the {measure} {first.predicate} and {second.predicate}"
        return q.ask(f"{question}, side by side.", q.select(by.sql, old, new, by=by.keys), hint, 2)
    count, growth = q.draw.one(n for n in (3, 5) if 2 * n < by.size), q.name("growth")
    q.evidence.append("Growth is the later figure minus the earlier.")
    return q.ask(
        f"which {count} {by.noun.many} had the highest growth in {measure} {second.predicate}, "
        f"against {first.predicate.removeprefix('in ')}? "
        f"Give the {by} and the growth, highest first.",
        f"{q.select(by.sql, f'{new} - {old} AS {growth}', by=by.keys)} "
        f"ORDER BY {growth} DESC LIMIT {count}",
        hint,
        count,
    )


def share(q: Query) -> TaskDraft:
    measure, by = q.measure(additive=True), q.dimension(_is_short)
    q.narrow()
    q.only_with_facts(by)
    whole = f"SUM({measure.sql}) OVER ()"
    whole = f"NULLIF({whole}, 0)" if measure.fields else whole
    return q.ask(
        f"what percentage of the {measure.phrase.removeprefix('number of ')} does each {by.noun} "
        f"account for? Give the {by} and the percentage.",
        q.select(by.sql, f"100.0 * {measure.sql} / {whole} AS percentage", by=by.keys),
        "A window can put the overall total beside each group's. Beware of integer division.",
        2,
    )


def leaders(q: Query) -> TaskDraft:
    measure, by = q.measure(additive=True), q.dimension(_is_long)
    home = q.star.source_of(by.shown[0])
    q.draw.require(bool(q.star.time or measure.fields) and bool(by.key or not home.path))
    if q.star.time and q.draw.dice.chance(0.4):
        noun, keys = q.timeline()
        label, outer, outer_names = str(noun), f"{keys} AS {q.name(noun)}", q.name(noun)
    else:
        within = q.dimension(lambda other: _is_short(other) and 2 * other.size < by.size)
        # Products compete within a category, which is theirs, but not within a shipper.
        path = q.star.source_of(within.shown[0]).path
        q.draw.require(not within.key or path[: len(home.path)] == home.path)
        noun, keys, label = within.noun, within.keys, str(within)
        outer, outer_names = _outputs(q, within)
        q.narrow(0)
    q.only_with_facts(by)
    (inner, names), count = _outputs(q, by), q.draw.one([1, 1, 2, 3])
    q.draw.require({*names.split(", ")}.isdisjoint(outer_names.split(", ")))
    place = q.name("group place")
    rank = f"RANK() OVER (PARTITION BY {keys} ORDER BY {measure.sql} DESC) AS {place}"
    ranked = q.select(outer, inner, q.named(measure), rank, by=f"{keys}, {by.keys}")
    every = (
        f"WITH ranked AS ({ranked}) SELECT {outer_names}, {names}, {q.name(measure)} FROM ranked"
    )
    which = f"{by.noun} has" if count == 1 else f"{count} {by.noun.many} have"
    return q.ask(
        f"which {which} {_most(measure)} within each {noun}? Give the {label}, the {by} and that "
        "figure, and include any that tie.",
        f"{every} WHERE {place} {'=' if count == 1 else '<='} {count}",
        "Rank the groups within each larger group, in a way that lets ties share a place.",
        2,
        foil=every,
    )


def cohorts(q: Query) -> TaskDraft:
    measure, by, time = q.measure(additive=True), q.dimension(_is_population), q.time()
    cohort = q.bucket("first_seen", unit := q.unit())
    q.only_with_facts(by)
    firsts = q.select(f"MIN({time.operand}) AS first_seen", q.named(measure), by=by.key or "")
    return q.ask(
        f"put the {by.noun.many} into cohorts by the {unit} of their first {time.noun}. Show each "
        f"cohort's {unit}, its number of {by.noun.many} and their {measure} over all time.",
        f"WITH firsts AS ({firsts}) "
        f"SELECT {cohort} AS cohort, COUNT(*), SUM({q.name(measure)}) FROM firsts GROUP BY 1",
        "Find each one's first date and total, then group those.",
        3,
    )


def retention(q: Query) -> TaskDraft:
    by, (first, second) = q.dimension(_is_population), q.periods(2)
    old, new, had = _sum_during(first), _sum_during(second), f"{q.facts} {first.predicate}"
    hint = "No single row is in both periods. Count each one's rows in each."
    if q.draw.dice.chance(0.5):
        question = f"which {by.noun.many} have {had} but none {second.predicate}? Give the {by}."
        active = f"{q.select(by.sql, by=by.keys)} HAVING {old} > 0"
        return q.ask(question, f"{active} AND {new} = 0", hint, foil=active)
    activity = q.select(f"{old} AS earlier", f"{new} AS later", by=by.key or "")
    return q.ask(
        f"what percentage of the {by.noun.many} with {had} also have some {second.predicate}?",
        f"WITH activity AS ({activity}) SELECT 100.0 * SUM(CASE WHEN later > 0 THEN 1 ELSE 0 END) "
        "/ COUNT(*) FROM activity WHERE earlier > 0",
        hint,
    )


def idle(q: Query) -> TaskDraft:
    source = q.draw.one(source for source in q.star.sources if len(source.path) == 1)
    [link], by = source.path, source.as_dimension()
    q.narrow(0)
    q.draw.require(any(field.role is not Role.ID for field in by.shown))
    q.draw.require(bool(q.star.time or q.star.is_sales) and link.parent.alias not in q.joins())
    own = q.select("1", test=f"{link.reference.sql} = {link.key.sql}")
    every = f"SELECT {by.sql} FROM {link.parent.sql}"
    return q.ask(
        f"which {by.noun.many} have no {q.facts}{SCOPE}? Give the {by}.",
        f"{every} WHERE NOT EXISTS ({own})",
        "Look for rows that have no match in the other table.",
        foil=every,
    )


FORMS: dict[Difficulty, list[Form]] = {
    "easy": [figure, breakdown, top_rows, figure, top_groups],
    "medium": [top_groups, trend, breakdown, figure],
    "hard": [top_groups, comparison, breakdown, idle, trend, comparison],
    "expert": [change, leaders, share, cohorts, retention],
}
"""The order of the forms decides which tasks a seed gives."""
DEPTHS: dict[Difficulty, int] = {"easy": 0, "medium": 1, "hard": 8, "expert": 8}
"""How many joins may lie between the facts and another table."""
