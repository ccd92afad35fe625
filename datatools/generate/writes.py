"""Templates for writes. Most are an action, such as a deletion, on the rows of a pick."""

from collections.abc import Callable, Sequence

from sql_env.datatools.generate import picks
from sql_env.datatools.generate.draw import can_count, equals, quotable_values, spoken
from sql_env.datatools.generate.entities import (
    NUMBERS,
    ORDERED,
    Entity,
    Field,
    Relationship,
    Role,
    listed,
)
from sql_env.datatools.generate.picks import Cell, Pick, WriteDraft, WriteDraw
from sql_env.vocabulary import Difficulty

Template = Callable[[WriteDraw], WriteDraft]

_SETTABLE = (Role.CATEGORY, *ORDERED)


def _update(pick: Pick, words: str, assignments: str, hint: str = "") -> WriteDraft:
    sql = f"UPDATE {pick.entity.sql} SET {assignments} {pick.where}"
    return pick.draft(f"For {pick}, {words}.", sql, hint)


def _set(pick: Pick, cells: Sequence[Cell], hint: str = "") -> WriteDraft:
    words = listed([f"the {cell.field.noun} to {cell.words}" for cell in cells])
    assignments = ", ".join(f"{cell.field.sql} = {cell.sql}" for cell in cells)
    return _update(pick, f"set {words}", assignments, hint)


def _number(draw: WriteDraw, entity: Entity, besides: Sequence[Field] = ()) -> Field:
    """Pick a field to do arithmetic on. Nobody agrees what that does to a NULL, or to text."""
    field = draw.attribute(entity, *NUMBERS, besides=besides)
    draw.require(field.complete and not field.cast)
    return field


def _into(entity: Entity, cells: Sequence[Cell]) -> tuple[str, str]:
    """An INSERT's head and its values, in the table's order."""
    ordered = sorted(cells, key=lambda cell: entity.fields.index(cell.field))
    names = ", ".join(cell.field.sql for cell in ordered)
    return f"INSERT INTO {entity.sql} ({names})", ", ".join(cell.sql for cell in ordered)


def _unset(draw: WriteDraw, entity: Entity, cells: Sequence[Cell]) -> str:
    return " Give no value for any other column." if len(cells) < draw.width(entity) else ""


def _parent(draw: WriteDraw, link: Relationship) -> Cell:
    """A reference to a parent that is known by name."""
    label = draw.label(link.parent)
    draw.require(label != link.key)
    known = equals(label, draw.one(quotable_values(label)))
    lookup = f"(SELECT {link.key.sql} FROM {link.parent.sql} WHERE {known.sql})"
    return Cell(link.reference, f"the {link.parent.noun} {known}", lookup)


# Actions on a pick.


def set_value(draw: WriteDraw, pick: Pick) -> WriteDraft:
    return _set(pick, [draw.value(draw.attribute(pick.entity, *_SETTABLE, besides=pick.tested))])


def set_two_values(draw: WriteDraw, pick: Pick) -> WriteDraft:
    first = draw.attribute(pick.entity, *_SETTABLE, besides=pick.tested)
    second = draw.attribute(pick.entity, *_SETTABLE, besides=[*pick.tested, first])
    hint = "One statement can set several columns."
    return _set(pick, [draw.value(first), draw.value(second)], hint)


def clear_value(draw: WriteDraw, pick: Pick) -> WriteDraft:
    field = draw.attribute(pick.entity, *_SETTABLE, Role.OTHER, besides=pick.tested)
    draw.require(not field.complete and draw.is_nullable(pick.entity, field))
    return _set(pick, [Cell(field, "NULL", "NULL")])


def add_amount(draw: WriteDraw, pick: Pick) -> WriteDraft:
    field = _number(draw, pick.entity)
    verb, sign = draw.one([("increase", "+"), ("increase", "+"), ("decrease", "-")])
    step = draw.step(field)
    draw.require(sign == "+" or all(float(str(value)) > float(step) for value in field.values))
    words = f"{verb} the {field.noun} by {step}"
    return _update(pick, words, f"{field.sql} = {field.sql} {sign} {step}")


def scale(draw: WriteDraw, pick: Pick) -> WriteDraft:
    """Nothing is rounded, as two right ways to a product may fall on either side of a half."""
    field = _number(draw, pick.entity)
    words, factor = f"double the {field.noun}", 2.0
    if any(isinstance(value, float) for value in field.values):
        percent = draw.one([-25, -20, -10, 5, 10, 20, 50])
        verb = "increase" if percent > 0 else "decrease"
        words = f"{verb} the {field.noun} by {abs(percent)}% of its value, with no rounding"
        factor = (100 + percent) / 100
    hint = "A new value can be computed from the old one."
    return _update(pick, words, f"{field.sql} = {field.sql} * {factor:g}", hint)


def delete(draw: WriteDraw, pick: Pick) -> WriteDraft:
    draw.require_no_orphans(pick.entity)
    return pick.draft(f"Delete {pick}.", f"DELETE FROM {pick.entity.sql} {pick.where}")


def copy(draw: WriteDraw, pick: Pick) -> WriteDraft:
    entity = pick.entity
    changed = draw.value(draw.attribute(entity, *_SETTABLE))
    cells, words = [changed], f"its {changed.field.noun} {changed.field.noun.be} {changed.words}"
    for field in draw.stored(entity):
        if (field.name,) == entity.key:
            draw.require(not draw.is_reference(entity, field))
            offset = 10 ** len(str(draw.largest(entity, field)))
            cells.append(Cell(field, "", f"{field.sql} + {offset}"))
            words += f" and its {field.noun} is the original's plus {offset}"
        elif field != changed.field:
            cells.append(Cell(field, "", field.sql))
    draw.require(len(cells) == draw.width(entity))
    head, values = _into(entity, cells)
    return pick.draft(
        f"Add a copy of {pick}. A copy has the same values as its original, except that {words}.",
        f"{head} SELECT {values} FROM {entity.sql} {pick.where}",
        "An INSERT can take its rows from a query.",
    )


# Templates that pick their own rows.


def rename_value(draw: WriteDraw) -> WriteDraft:
    entity = draw.entity()
    field = draw.attribute(entity, Role.CATEGORY)
    draw.require(field.variety > 2)  # With no third value to spare, the WHERE would be needless.
    pick = picks.meeting(entity, equals(field, draw.one(quotable_values(field))))
    return _set(pick, [draw.value(field)], "The column that is tested is also the one that is set.")


def _missing(entity: Entity, field: Field) -> Pick:
    words = f"every {entity.noun} whose {field.noun} {field.noun.be} missing (NULL)"
    hint = "No comparison with NULL is ever true."
    return Pick(entity, words, (f"{field.sql} IS NULL",), (field,), hint)


def fill_missing(draw: WriteDraw) -> WriteDraft:
    entity = draw.entity()
    field = draw.attribute(entity, *_SETTABLE, Role.NAME, Role.OTHER)
    draw.require(not field.complete)
    is_text = field.role not in _SETTABLE and isinstance(field.values[0], str)
    filler = Cell(field, spoken("unknown"), "'unknown'") if is_text else draw.value(field)
    return _set(_missing(entity, field), [filler])


def fill_from_group(draw: WriteDraw) -> WriteDraft:
    entity = draw.entity()
    field = draw.attribute(entity, *ORDERED)
    draw.require(not field.complete and not field.cast)
    group, extreme = draw.group(entity, besides=[field]), draw.extreme(field)
    alias = "peer_" if entity.name.lower() == "peer" else "peer"
    peers = f"{entity.sql} {alias} WHERE {alias}.{group.sql} = {entity.sql}.{group.sql}"
    words = f"the {extreme.word} one among the {entity.noun.many} with the same {group.noun}"
    value = f"(SELECT {extreme.function}({field.sql}) FROM {peers})"
    hint = "A subquery can refer to the row that is being changed."
    return _set(_missing(entity, field), [Cell(field, f"{words}, if there is one", value)], hint)


def insert_row(draw: WriteDraw) -> WriteDraft:
    entity = draw.entity()
    cells = draw.new_row(entity)
    draw.require(bool(cells))
    head, values = _into(entity, cells)
    return WriteDraft(
        f"Add a new {entity.noun} with {listed(cells)}.{_unset(draw, entity, cells)}",
        f"{head} VALUES ({values})",
        "Name the columns that you fill.",
    )


def insert_child(draw: WriteDraw) -> WriteDraft:
    link = draw.link()
    parent = _parent(draw, link)
    cells = draw.new_row(link.child, given=[parent])
    head, values = _into(link.child, [parent, *cells])
    own = f" with {listed(cells)}" if cells else ""
    return WriteDraft(
        f"Add a new {link.child.noun}{own}. Its {link.role} is {parent.words}."
        + _unset(draw, link.child, [parent, *cells]),
        f"{head} VALUES ({values})",
        "Look the key up inside the statement.",
    )


def insert_child_of_each(draw: WriteDraw) -> WriteDraft:
    link = draw.link(lambda link: link.fans_out)
    pick, parent = picks.by_condition(draw, link.parent), Cell(link.reference, "", link.key.sql)
    cells = draw.new_row(link.child, given=[parent], many=True)
    draw.require(not any(draw.is_identifier(link.child, cell.field) for cell in cells))
    head, values = _into(link.child, [parent, *cells])
    own = f", with {listed(cells)}" if cells else ""
    return pick.draft(
        f"For {pick}, add one new {link.child.noun} that has it as its {link.role}{own}."
        + _unset(draw, link.child, [parent, *cells]),
        f"{head} SELECT {values} FROM {link.parent.sql} {pick.where}",
        "An INSERT can take its rows from a query.",
    )


def move_children(draw: WriteDraw) -> WriteDraft:
    link = draw.link(lambda link: link.fans_out)
    pick, parent = picks.by_condition(draw, link.child), _parent(draw, link)
    words = f"change the {link.role} to {parent.words}"
    hint = "Look the new key up inside the statement."
    return _update(pick, words, f"{link.reference.sql} = {parent.sql}", hint)


def add_child_count(draw: WriteDraw) -> WriteDraft:
    link = draw.link(lambda link: can_count(link) and link.child != link.parent)
    pick, field = picks.by_condition(draw, link.parent), _number(draw, link.parent)
    draw.require(field.role is Role.AMOUNT)
    own = f"{link.child.sql}.{link.reference.sql} = {link.parent.sql}.{link.key.sql}"
    return _update(
        pick,
        f"increase the {field.noun} by the number of {link.child.noun.many} that it has",
        f"{field.sql} = {field.sql} + (SELECT COUNT(*) FROM {link.child.sql} WHERE {own})",
        "A subquery can refer to the row that is being changed.",
    )


def delete_family(draw: WriteDraw) -> WriteDraft:
    parent = draw.link().parent
    links, pick = draw.referrers(parent), picks.by_condition(draw, parent)
    draw.require(len(links) <= 3 and all(link.is_plain for link in links))
    for link in links:
        draw.require_no_orphans(link.child)
    keys = f"FROM {parent.sql} {pick.where}"
    statements = [
        f"DELETE FROM {link.child.sql} WHERE {link.reference.sql} IN (SELECT {link.key.sql} {keys})"
        for link in links
    ]
    children = listed([link.child.noun.many for link in links])
    return pick.draft(
        f"Delete {pick}, along with its {children}.",
        "; ".join([*statements, f"DELETE {keys}"]),
        "Delete the rows that refer to a row before that row itself.",
    )


def merge_parents(draw: WriteDraw) -> WriteDraft:
    link = draw.link(can_count)
    old, new = _parent(draw, link), _parent(draw, link)
    draw.require(old != new)
    draw.require_no_orphans(link.parent, besides=[link])
    reference = link.reference.sql
    return WriteDraft(
        f"Move all {link.child.noun.many} of {old.words} to {new.words}. "
        f"Then delete the first of these two {link.parent.noun.many}.",
        f"UPDATE {link.child.sql} SET {reference} = {new.sql} WHERE {reference} = {old.sql}; "
        f"DELETE FROM {link.parent.sql} WHERE {link.key.sql} = {old.sql}",
        "Look both keys up, and delete a row only once nothing refers to it.",
    )


def _each(
    pick: Callable[[WriteDraw], Pick], *actions: Callable[[WriteDraw, Pick], WriteDraft]
) -> list[Template]:
    def template(action: Callable[[WriteDraw, Pick], WriteDraft]) -> Template:
        return lambda draw: action(draw, pick(draw))

    return [template(action) for action in actions]


TEMPLATES: dict[Difficulty, list[Template]] = {
    "easy": [
        *_each(picks.by_condition, set_value, delete, add_amount),
        insert_row,
        fill_missing,
        rename_value,
    ],
    "medium": [
        insert_child,
        *_each(picks.by_two_conditions, delete, set_value, add_amount),
        *_each(picks.by_condition, scale, set_two_values, clear_value, copy),
    ],
    "hard": [
        *_each(picks.by_parent, set_value, delete, add_amount),
        insert_child_of_each,
        *_each(picks.childless, delete, set_value),
        *_each(picks.by_child, set_value, add_amount),
        *_each(picks.beyond_average, delete, set_value),
        move_children,
    ],
    "expert": [
        delete_family,
        *_each(picks.by_child_count, set_value, add_amount),
        add_child_count,
        *_each(picks.extreme_of_group, delete, set_value, copy),
        merge_parents,
        fill_from_group,
    ],
}
"""The order of the templates decides which tasks a seed gives."""
