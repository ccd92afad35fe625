"""Templates with one more step: a second condition, a limit, a grouping or a join."""

from sql_env.datatools.generate.draw import Draw, TaskDraft
from sql_env.datatools.generate.entities import ORDERED, Role


def two_conditions(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    first = draw.condition(entity, broad=True)
    second = draw.condition(entity, besides=[first.field], broad=True)
    first, second = sorted((first, second), key=lambda condition: condition.field.name)
    columns, word = draw.columns(entity), draw.one(["and", "and", "or"])
    select = f"SELECT {columns.sql} FROM {entity.sql} WHERE"
    return TaskDraft(
        f"{draw.verb()} the {columns} of each {entity.noun} {first} {word} {second}.",
        f"{select} {first.sql} {word.upper()} {second.sql}",
        "Both conditions are on the same table.",
        foils=(f"{select} {first.sql}", f"{select} {second.sql}"),
    )


def top_rows(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.field(entity, *ORDERED, complete=True)
    columns, extreme = draw.identity(entity).plus(field), draw.extreme(field)
    count = draw.one(n for n in (1, 3, 5, 10) if n < entity.row_count)
    if count == 1:
        question = f"Which {entity.noun} has the {extreme.word} {field.noun}? Give the {columns}."
    else:
        question = (
            f"Which {count} {entity.noun.many} have the {extreme.word} {field.noun}? "
            f"Give the {columns} of each, {extreme.word} first."
        )
    return TaskDraft(
        question,
        f"SELECT {columns.sql} FROM {entity.sql} ORDER BY {extreme.order_by} LIMIT {count}",
        "Sort the rows, and keep only the first of them.",
    )


def count_per_group(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    group = draw.group(entity)
    return TaskDraft(
        f"Count the {entity.noun.many} by {group.noun}. Give each {group.noun} and its count.",
        f"SELECT {group.sql}, COUNT(*) FROM {entity.sql} GROUP BY {group.sql}",
        "Form one group for each value, and count its rows.",
        min_rows=2,
    )


def filtered_count_per_group(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    group = draw.group(entity)
    condition = draw.condition(entity, besides=[group], broad=True)
    select = f"SELECT {group.sql}, COUNT(*) FROM {entity.sql}"
    return TaskDraft(
        f"Group the {entity.noun.many} {condition} by {group.noun}. "
        f"Show each group's {group.noun} and its number of {entity.noun.many}.",
        f"{select} WHERE {condition.sql} GROUP BY {group.sql}",
        "Filter the rows before you group them.",
        foils=(f"{select} GROUP BY {group.sql}",),
        min_rows=2,
    )


def aggregate_per_group(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field, aggregate = draw.aggregate(entity, complete=True)
    group = draw.group(entity, besides=[field])
    return TaskDraft(
        f"For each {group.noun}, show the {group.noun} and "
        f"the {aggregate} of its {entity.noun.many}.",
        f"SELECT {group.sql}, {aggregate.sql} FROM {entity.sql} GROUP BY {group.sql}",
        "Form one group for each value, and aggregate within it.",
        min_rows=2,
    )


def large_groups(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    group = draw.group(entity)
    least = draw.group_size(entity, group)
    select = f"SELECT {group.sql} FROM {entity.sql} GROUP BY {group.sql}"
    return TaskDraft(
        f"Which {group.noun.many} are shared by at least {least} {entity.noun.many}?",
        f"{select} HAVING COUNT(*) >= {least}",
        "The condition is on a group, not on a row.",
        foils=(select,),
    )


def commonest_value(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    group = draw.group(entity)
    return TaskDraft(
        f"What {group.noun.be} the most common {group.noun} among the {entity.noun.many}?",
        f"SELECT {group.sql} FROM {entity.sql} GROUP BY {group.sql} ORDER BY COUNT(*) DESC LIMIT 1",
        "Count each value's rows, but return only the value.",
    )


def count_per_year(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    day = draw.field(entity, Role.DATE, complete=True)
    return TaskDraft(
        f"Group the {entity.noun.many} by the year of their {day.noun}. "
        f"Show each year and its number of {entity.noun.many}, earliest year first.",
        f"SELECT strftime('%Y', {day.sql}), COUNT(*) FROM {entity.sql} GROUP BY 1 ORDER BY 1",
        "Dates are text that starts with the year.",
        min_rows=2,
    )


def rows_by_parent(draw: Draw) -> TaskDraft:
    link = draw.link()
    condition, columns = draw.condition_on(draw.parent_field(link)), draw.columns(link.child)
    select = f"SELECT {columns.sql} FROM {link.join}"
    return TaskDraft(
        f"{draw.verb()} the {columns} of each {link.child.noun} {condition}.",
        f"{select} WHERE {condition.sql}",
        "The condition and the columns to show are in different tables.",
        foils=(select,),
    )


def count_by_parent(draw: Draw) -> TaskDraft:
    link = draw.link()
    condition = draw.condition_on(draw.parent_field(link))
    select = f"SELECT COUNT(*) FROM {link.join}"
    return TaskDraft(
        f"How many {link.child.noun.many} are there {condition}?",
        f"{select} WHERE {condition.sql}",
        "Follow the foreign key to the table that the condition is about.",
        foils=(select,),
    )


def rows_with_parent(draw: Draw) -> TaskDraft:
    link = draw.link(lambda link: link.complete)
    condition = draw.condition(link.child)
    own = draw.identity(link.child)
    theirs = draw.field(link.parent, Role.NAME, Role.CATEGORY, *ORDERED, besides=[link.key])
    draw.require(condition.field not in own.fields)
    select = f"SELECT {own.sql}, {theirs.sql} FROM {link.join}"
    return TaskDraft(
        f"For each {link.child.noun} {condition}, show the {own}, "
        f"along with the {link.role}'s {theirs.noun}.",
        f"{select} WHERE {condition.sql}",
        "The columns come from two tables, which a foreign key joins.",
        foils=(select,),
    )
