"""Templates with a window function, or with several steps that build on each other."""

from sql_env.datatools.generate.draw import (
    Draw,
    TaskDraft,
    average_of,
    can_count,
    have,
    references,
    total_of,
)
from sql_env.datatools.generate.entities import NUMBERS, ORDERED, Role, unused_name

_TIES = "Ties share a rank, and leave a gap after it."


def best_of_each_group(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.field(entity, *ORDERED, complete=True)
    group, extreme = draw.group(entity, besides=[field]), draw.extreme(field)
    columns = draw.identity(entity).plus(group, field)
    place = unused_name("place", [field.name for field in columns.fields])
    return TaskDraft(
        f"For each {group.noun}, which {entity.noun} has the {extreme.word} {field.noun}? "
        f"Give the {columns}, and include every {entity.noun} that ties.",
        f"SELECT {columns.sql} FROM (SELECT {columns.sql}, RANK() OVER (PARTITION BY {group.sql} "
        f"ORDER BY {extreme.order_by}) AS {place} FROM {entity.sql}) WHERE {place} = 1",
        "Rank the rows within each group, in a way that lets ties share first place.",
        foils=(f"SELECT {columns.sql} FROM {entity.sql}",),
        min_rows=2,
    )


def best_child(draw: Draw) -> TaskDraft:
    link = draw.link(can_count)
    field = draw.field(link.child, *ORDERED, complete=True)
    parent, child = draw.identity(link.parent), draw.identity(link.child).plus(field)
    extreme = draw.extreme(field)
    draw.require(link.reference not in child.fields)
    names = ", ".join(f"c{n}" for n in range(1, len(parent.fields + child.fields) + 1))
    return TaskDraft(
        f"For each {link.parent.noun} that has {link.child.noun.many}, find the {link.child.noun} "
        f"with the {extreme.word} {field.noun}, including ties. "
        f"Give the {link.parent.noun}'s {parent}, and the {link.child.noun}'s {child}.",
        f"WITH ranked({names}, place) AS (SELECT {parent.sql}, {child.sql}, RANK() OVER "
        f"(PARTITION BY {link.key.sql} ORDER BY {extreme.order_by}) FROM {link.join}) "
        f"SELECT {names} FROM ranked WHERE place = 1",
        "Join the tables, then rank the rows that share a key.",
        min_rows=2,
    )


def ranked_rows(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.field(entity, *ORDERED, complete=True)
    condition = draw.condition(entity, besides=[field], broad=True)
    columns, extreme = draw.identity(entity), draw.extreme(field)
    draw.require("rank" not in field.noun.one)
    select = f"SELECT {columns.sql}, RANK() OVER (ORDER BY {extreme.order_by}) FROM {entity.sql}"
    return TaskDraft(
        f"Take the {entity.noun.many} {condition}, and rank them by {field.noun}, with 1 for the "
        f"{extreme.word}. {_TIES} Give the {columns} of each, with the rank.",
        f"{select} WHERE {condition.sql}",
        "A window function ranks the rows that are left after the filter.",
        foils=(select,),
        min_rows=3,
    )


def ranked_groups(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    group, things = draw.group(entity), entity.noun.many
    return TaskDraft(
        f"Rank the {group.noun.many} by how many {things} have them, with 1 for the most. {_TIES} "
        f"Give each {group.noun}, its number of {things} and its rank.",
        f"SELECT {group.sql}, COUNT(*), RANK() OVER (ORDER BY COUNT(*) DESC) FROM {entity.sql} "
        f"GROUP BY {group.sql}",
        "Count each group first. A window function can then rank the counts.",
        min_rows=3,
    )


def runner_up(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.field(entity, *ORDERED, complete=True)
    columns, extreme = draw.columns(entity), draw.extreme(field)
    number, ordinal = draw.one([(2, "second"), (3, "third")])
    place = unused_name("place", [field.name for field in columns.fields])
    return TaskDraft(
        f"Give the {columns} of each {entity.noun} that has the {ordinal} {extreme.word} "
        f"{field.noun}, counting equal values as one.",
        f"SELECT {columns.sql} FROM (SELECT {columns.sql}, DENSE_RANK() OVER (ORDER BY "
        f"{extreme.order_by}) AS {place} FROM {entity.sql}) WHERE {place} = {number}",
        "Rank the rows in a way that leaves no gap after a tie.",
    )


def above_own_group(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.field(entity, *NUMBERS, complete=True)
    group, columns = draw.group(entity, besides=[field]), draw.identity(entity).plus(field)
    operator, word = draw.one([(">", "greater"), ("<", "less")])
    mean = unused_name("group_average", [field.name for field in columns.fields])
    return TaskDraft(
        f"{draw.verb()} the {columns} of each {entity.noun} whose {field.noun} {field.noun.be} "
        f"{word} than the average for {entity.noun.many} with the same {group.noun}.",
        f"SELECT {columns.sql} FROM (SELECT {columns.sql}, {average_of(field).sql} OVER "
        f"(PARTITION BY {group.sql}) AS {mean} FROM {entity.sql}) "
        f"WHERE {field.operand} {operator} {mean}",
        "Each row is compared with the average of its own group.",
    )


def share_of_total(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    group, things = draw.group(entity), entity.noun.many
    if draw.dice.chance(0.3):
        part, share = "COUNT(*)", f"the percentage of all {things} that have it"
    else:
        total = total_of(draw.field(entity, Role.AMOUNT, complete=True))
        part, share = total.sql, f"its percentage share of the {total} of all {things}"
    return TaskDraft(
        f"Show each {group.noun} with {share}, from 0 to 100 and unrounded.",
        f"SELECT {group.sql}, 100.0 * {part} / SUM({part}) OVER () FROM {entity.sql} "
        f"GROUP BY {group.sql}",
        "A window can put the overall total beside each group's. Beware of integer division.",
        min_rows=2,
    )


def over_time(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    when = draw.field(entity, Role.DATE, Role.YEAR, complete=True)
    if when.role is Role.YEAR:
        unit, period, by = "year", when.operand, str(when.noun)
    else:
        unit, pattern, form = draw.one([("year", "%Y", ""), ("month", "%Y-%m", " (as YYYY-MM)")])
        period, by = f"strftime('{pattern}', {when.sql})", f"the {unit}{form} of their {when.noun}"
    if draw.dice.chance(0.4):
        figure, phrase = "COUNT(*)", f"number of {entity.noun.many}"
    else:
        total = total_of(draw.field(entity, Role.AMOUNT, complete=True))
        figure, phrase = total.sql, total.phrase
    window, trend = draw.one(
        [
            (f"SUM({figure})", f"the running total up to and including that {unit}"),
            (
                f"{figure} - LAG({figure})",
                f"the change from the {unit} listed before it (NULL for the first)",
            ),
        ]
    )
    return TaskDraft(
        f"Group the {entity.noun.many} by {by}. Show each {unit}, earliest first, with its "
        f"{phrase} and {trend}.",
        f"SELECT {period}, {figure}, {window} OVER (ORDER BY {period}) FROM {entity.sql} "
        "GROUP BY 1 ORDER BY 1",
        f"Work out each {unit}'s figure first. A window function can then look back over them.",
        min_rows=3,
    )


def top_parents(draw: Draw) -> TaskDraft:
    link = draw.link(can_count)
    field = draw.field(link.child, *NUMBERS, complete=True)
    aggregate = total_of(field) if field.role is Role.AMOUNT else average_of(field)
    condition = draw.condition(link.child, besides=[field], broad=True)
    columns, count = draw.identity(link.parent), draw.one([2, 3, 5])
    select = f"SELECT {columns.sql}, {aggregate.sql} FROM {link.join}"
    top = f"GROUP BY {link.key.sql} ORDER BY {aggregate.sql} DESC LIMIT {count}"
    return TaskDraft(
        f"Counting only the {link.child.noun.many} {condition}, which {count} "
        f"{link.parent.noun.many} have the largest {aggregate} across their "
        f"{link.child.noun.many}? Give the {columns} of each with that figure, largest first.",
        f"{select} WHERE {condition.sql} {top}",
        "Join and filter, group by the key, then sort the groups.",
        foils=(f"{select} {top}",),
        min_rows=count,
    )


def more_children_than_average(draw: Draw) -> TaskDraft:
    link = draw.link(lambda link: can_count(link) and link.complete)
    columns, parents, children = (
        draw.columns(link.parent),
        link.parent.noun.many,
        link.child.noun.many,
    )
    return TaskDraft(
        f"Among the {parents} that have {children}, which have more of them than the average for "
        f"those {parents}? Give the {columns} of each.",
        f"SELECT {columns.sql} FROM {link.join} GROUP BY {link.key.sql} HAVING COUNT(*) > "
        f"(SELECT 1.0 * COUNT(*) / COUNT(DISTINCT {link.reference.sql}) FROM {link.child.sql})",
        "The average is one of counts, so it needs a query of its own.",
    )


def only_matching_children(draw: Draw) -> TaskDraft:
    link = draw.link(can_count)
    field = draw.field(link.child, Role.CATEGORY, *ORDERED, complete=True)
    condition, columns = draw.condition_on(field), draw.columns(link.parent)
    children = link.child.noun.many
    select = f"SELECT {columns.sql} FROM {link.join} GROUP BY {link.key.sql}"
    return TaskDraft(
        f"Which {link.parent.noun.many} have {children}, but only {children} {condition}? "
        f"Give the {columns} of each.",
        f"{select} HAVING SUM({condition.sql}) = COUNT(*)",
        "One matching row is not enough: there must be no row that fails the condition.",
        foils=(f"{select} HAVING SUM({condition.sql}) > 0",),
    )


def two_kinds_of_children(draw: Draw) -> TaskDraft:
    link = draw.link(can_count)
    through = draw.link(lambda other: other.child == link.child)
    if through == link:
        field, source = draw.field(link.child, Role.CATEGORY, *ORDERED), link.child.sql
    else:
        field, source = draw.parent_field(through), through.join
    (first, second), columns = draw.contrast(field), draw.identity(link.parent)
    left, right = references(link, first, source), references(link, second, source)
    operator, also = draw.one([("INTERSECT", "and also at least one"), ("EXCEPT", "but none")])
    select = f"SELECT {columns.sql} FROM {link.parent.sql} WHERE {link.key.sql} IN"
    return TaskDraft(
        f"Which {link.parent.noun.many} {have(link, 'at least one', one=True)} {first}, "
        f"{also} {second}? Give the {columns} of each.",
        f"{select} ({left} {operator} {right})",
        "No single row meets both conditions. Make a set of keys for each.",
        foils=(f"{select} ({left})", f"{select} ({right})"),
    )
