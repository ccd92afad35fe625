"""Templates on one table, with at most one condition."""

from sql_env.datatools.generate.draw import Draw, TaskDraft, equals, quotable_values
from sql_env.datatools.generate.entities import ORDERED, Role


def matching_rows(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    condition = draw.condition(entity)
    columns = draw.columns(entity, besides=[condition.field])
    draw.require(condition.field not in columns.fields)
    select = f"SELECT {columns.sql} FROM {entity.sql}"
    return TaskDraft(
        f"{draw.verb()} the {columns} of each {entity.noun} {condition}.",
        f"{select} WHERE {condition.sql}",
        "One table and one condition are enough.",
        foils=(select,),
    )


def matching_count(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    condition = draw.condition(entity, broad=True)
    select = f"SELECT COUNT(*) FROM {entity.sql}"
    return TaskDraft(
        draw.one(
            [
                f"How many {entity.noun.many} are there {condition}?",
                f"Count the {entity.noun.many} {condition}.",
            ]
        ),
        f"{select} WHERE {condition.sql}",
        "Filter the rows, then count them.",
        foils=(select,),
    )


def row_count(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    return TaskDraft(
        f"How many {entity.noun.many} are there?",
        f"SELECT COUNT(*) FROM {entity.sql}",
        "Find the table that has one row for each.",
    )


def lookup(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    name = draw.one(draw.identity(entity).fields)
    draw.require(name.variety == len(name.values))
    condition = equals(name, draw.one(quotable_values(name)))
    wanted = draw.field(entity, Role.CATEGORY, Role.NAME, Role.OTHER, *ORDERED, besides=[name])
    return TaskDraft(
        f"What {wanted.noun.be} the {wanted.noun} of the {entity.noun} {condition}?",
        f"SELECT {wanted.sql} FROM {entity.sql} WHERE {condition.sql}",
        "Find the one row, and return only the column that is asked for.",
        max_rows=1,
    )


def overall_aggregate(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field, aggregate = draw.aggregate(entity)
    return TaskDraft(
        f"What {field.noun.be} the {aggregate} across all {entity.noun.many}?",
        f"SELECT {aggregate.sql} FROM {entity.sql}",
        "An aggregate function reduces a column to one value.",
    )


def filtered_aggregate(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field, aggregate = draw.aggregate(entity)
    condition = draw.condition(entity, besides=[field], broad=True)
    select = f"SELECT {aggregate.sql} FROM {entity.sql}"
    return TaskDraft(
        f"What {field.noun.be} the {aggregate} of the {entity.noun.many} {condition}?",
        f"{select} WHERE {condition.sql}",
        "Filter the rows before you aggregate them.",
        foils=(select,),
    )


def different_values(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.group(entity)
    return TaskDraft(
        f"{draw.verb()} the different {field.noun.many} of the {entity.noun.many}, each once.",
        f"SELECT DISTINCT {field.sql} FROM {entity.sql}",
        "Several rows share a value, so remove the repeats.",
        min_rows=2,
    )


def different_count(draw: Draw) -> TaskDraft:
    entity = draw.entity()
    field = draw.group(entity)
    return TaskDraft(
        f"How many different {field.noun.many} are there among the {entity.noun.many}?",
        f"SELECT COUNT(DISTINCT {field.sql}) FROM {entity.sql}",
        "A value that occurs in several rows counts once.",
    )


def sorted_rows(draw: Draw) -> TaskDraft:
    entity = draw.small_entity()
    field = draw.field(entity, *ORDERED, complete=True)
    draw.require(field.variety == len(field.values))
    columns, extreme = draw.columns(entity), draw.extreme(field)
    return TaskDraft(
        f"List the {columns} of every {entity.noun}, sorted by {field.noun}, {extreme.word} first.",
        f"SELECT {columns.sql} FROM {entity.sql} ORDER BY {extreme.order_by}",
        "The order of the rows counts here.",
    )
