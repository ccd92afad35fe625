"""Templates with a subquery, a set operation, or a join that is grouped."""

from sql_env.datatools.generate.draw import (
    MAX_ROWS,
    Condition,
    Draw,
    TaskDraft,
    average_of,
    can_count,
    equals,
    have,
    quotable_values,
    references,
)
from sql_env.datatools.generate.entities import NUMBERS, ORDERED, Relationship, Role


def beyond_average(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.field(entity, *NUMBERS)
    columns, average = draw.columns(entity), average_of(field)
    operator, word = draw.one([(">", "greater"), ("<", "less")])
    test = f"{field.operand} {operator} (SELECT {average.sql} FROM {entity.sql})"
    whose = f"whose {field.noun} {field.noun.be} {word} than the overall average"
    hint = "Work out the average in a subquery."
    if entity.row_count > MAX_ROWS or draw.dice.chance(0.2):
        question = f"How many {entity.noun.many} are there {whose}?"
        return TaskDraft(question, f"SELECT COUNT(*) FROM {entity.sql} WHERE {test}", hint)
    question = f"{draw.verb()} the {columns} of each {entity.noun} {whose}."
    return TaskDraft(question, f"SELECT {columns.sql} FROM {entity.sql} WHERE {test}", hint)


def beyond_all_others(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.field(entity, *ORDERED, complete=True)
    other = draw.field(entity, Role.CATEGORY, Role.NAME)
    value = draw.one(quotable_values(other))
    condition, columns = equals(other, value), draw.identity(entity)
    is_one_row = other.values.count(value) == 1 and len(other.values) == entity.row_count
    more, less = ("greater", "less") if field.role in NUMBERS else ("later", "earlier")
    operator, function, word = draw.one([(">", "MAX", more), ("<", "MIN", less)])
    return TaskDraft(
        f"{draw.verb()} the {columns} of each {entity.noun} whose {field.noun} {field.noun.be} "
        f"{word} than that of {'the' if is_one_row else 'every'} {entity.noun} {condition}.",
        f"SELECT {columns.sql} FROM {entity.sql} WHERE {field.operand} {operator} "
        f"(SELECT {function}({field.operand}) FROM {entity.sql} WHERE {condition.sql})",
        "To pass all of some values is to pass the most extreme of them.",
    )


def childless(draw: Draw) -> TaskDraft:
    link = draw.link()
    columns = draw.columns(link.parent)
    select = f"SELECT {columns.sql} FROM {link.parent.sql}"
    return TaskDraft(
        f"Which {link.parent.noun.many} {have(link, 'no')}? Give the {columns} of each.",
        f"{select} WHERE {link.key.sql} NOT IN ({references(link)})",
        "Look for rows that have no match in the other table.",
        foils=(select,),
    )


def with_matching_child(draw: Draw) -> TaskDraft:
    link = draw.link()
    hint = "A row with several matches should still appear once."
    return _parents_of(draw, link, draw.condition(link.child), link.child.sql, hint)


def across_three_tables(draw: Draw) -> TaskDraft:
    link = draw.link()
    onward = draw.link(lambda other: other.child == link.child and other != link)
    hint = "Three tables are involved, and the one in the middle refers to both others."
    return _parents_of(draw, link, draw.condition_on(draw.parent_field(onward)), onward.join, hint)


def _parents_of(
    draw: Draw, link: Relationship, condition: Condition, source: str, hint: str
) -> TaskDraft:
    columns = draw.columns(link.parent)
    select = f"SELECT {columns.sql} FROM {link.parent.sql} WHERE {link.key.sql} IN"
    return TaskDraft(
        f"Which {link.parent.noun.many} {have(link, 'at least one', one=True)} {condition}? "
        f"Give the {columns} of each.",
        f"{select} ({references(link, condition, source)})",
        hint,
        foils=(f"{select} ({references(link)})",),
    )


def many_children(draw: Draw) -> TaskDraft:
    link = draw.link(lambda link: link.fans_out)
    least, columns = draw.group_size(link.child, link.reference), draw.columns(link.parent)
    select = f"SELECT {columns.sql} FROM {link.join} GROUP BY {link.key.sql}"
    return TaskDraft(
        f"Which {link.parent.noun.many} {have(link, f'at least {least}')}? "
        f"Give the {columns} of each.",
        f"{select} HAVING COUNT(*) >= {least}",
        "Join the tables, group by the key, and test each group's size.",
        foils=(select,),
    )


def children_counted(draw: Draw) -> TaskDraft:
    link = draw.link(lambda link: can_count(link) and link.parent.row_count <= MAX_ROWS)
    columns = draw.identity(link.parent)
    return TaskDraft(
        f"For every {link.parent.noun}, show the {columns} and the number of "
        f"{link.child.noun.many}, which is 0 if there are none.",
        f"SELECT {columns.sql}, COUNT({link.reference.sql}) FROM {link.parent.sql} "
        f"LEFT JOIN {link.child.sql} ON {link.on} GROUP BY {link.key.sql}",
        "An outer join keeps the rows that have no match.",
        min_rows=2,
    )


def most_children(draw: Draw) -> TaskDraft:
    link = draw.link(can_count)
    columns = draw.columns(link.parent)
    return TaskDraft(
        f"Which {link.parent.noun} has the most {link.child.noun.many}? Give the {columns}.",
        f"SELECT {columns.sql} FROM {link.join} GROUP BY {link.key.sql} "
        "ORDER BY COUNT(*) DESC LIMIT 1",
        "Join the tables, group by the key, and sort the groups by size.",
    )


def aggregate_per_parent_group(draw: Draw) -> TaskDraft:
    link = draw.link(lambda link: link.complete)
    group = draw.group(link.parent, besides=[link.key])
    _, aggregate = draw.aggregate(link.child, complete=True)
    return TaskDraft(
        f"Group the {link.child.noun.many} by their {link.role}'s {group.noun}. Show each "
        f"{group.noun} with the {aggregate} of the {link.child.noun.many} in its group.",
        f"SELECT {group.sql}, {aggregate.sql} FROM {link.join} GROUP BY {group.sql}",
        "The column to group by and the column to aggregate are in different tables.",
        min_rows=2,
    )


def set_operation(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    group = draw.group(entity)
    first, second = draw.contrast(draw.field(entity, Role.CATEGORY, *ORDERED, besides=[group]))
    left, right = (f"SELECT {group.sql} FROM {entity.sql} WHERE {c.sql}" for c in (first, second))
    things = entity.noun.many
    operator, relation = draw.one(
        [
            ("INTERSECT", f"both among the {things} {first} and among those {second}"),
            ("EXCEPT", f"among the {things} {first}, but not among those {second}"),
        ]
    )
    return TaskDraft(
        f"Which {group.noun.many} occur {relation}? List each once.",
        f"{left} {operator} {right}",
        "Make two sets of values, then compare them.",
        foils=(f"{left} GROUP BY 1", f"{right} GROUP BY 1"),
    )


def either_table(draw: Draw) -> TaskDraft:
    link = draw.link(lambda link: link.is_plain)
    own, theirs = draw.condition(link.parent, broad=True), draw.condition(link.child)
    key, parents = link.key, link.parent.noun.many
    left = f"SELECT {key.sql} FROM {link.parent.sql} WHERE {own.sql}"
    right = f"SELECT {key.sql} FROM {link.join} WHERE {theirs.sql}"
    return TaskDraft(
        f"Take the {parents} {own}, together with the {parents} that "
        f"{have(link, 'at least one', one=True)} {theirs}. List the {key.noun} of each once.",
        f"{left} UNION {right}",
        "Make two sets of keys, and merge them without repeats.",
        foils=(left, f"{right} GROUP BY 1"),
    )
