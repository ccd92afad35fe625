"""Which kind of task a record is.

`kind`, `faulty_query` and `turns` belong to version 2, so a task of version 1 may use those names
for things of its own. Such a task stays a question.
"""

from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import cached_property, lru_cache

from sql_env.server.tasks.fields import Fields, Source
from sql_env.vocabulary import TASK_KINDS, TaskKind

_KINDS: dict[str, TaskKind] = {kind: kind for kind in TASK_KINDS}
_KIND_FIELDS: dict[str, tuple[TaskKind, ...]] = {
    "turns": ("dialogue",),
    "faulty_query": ("repair", "write"),
}


class KindReader:
    """Reads the kinds of one file's records. `records` reads that file from its start."""

    def __init__(self, source: Source, records: Callable[[], Iterator[Fields]]) -> None:
        self._warn, self._records = source.warn, records

    def kind_of(self, fields: Fields) -> TaskKind:
        implied = next((kinds[0] for name, kinds in _KIND_FIELDS.items() if fields.has(name)), None)
        label = _label(fields)
        if not (label or implied):
            return "question"
        if self._keeps_its_meaning(fields, label):
            if fields.has("faulty_query"):
                self._warn('passed over \'faulty_query\'. For a repair, add "kind": "repair"')
            if fields.has("turns"):
                self._warn("passed over 'turns'. A dialogue has no question or query beside them")
            return "question"
        kind = _KINDS.get(label) if label else implied
        if kind is None:
            advice = "".join(f"Did you mean {meant}? " for meant in _nearest(label))
            raise fields.error(
                f"'kind' is {label[:40]!r}. {advice}It must be one of: {', '.join(TASK_KINDS)}"
            )
        for name, kinds in _KIND_FIELDS.items():
            if kind not in kinds and fields.has(name):
                raise fields.error(f"{name!r} is for a {' or a '.join(kinds)}, not a {kind}")
        return kind

    def _keeps_its_meaning(self, fields: Fields, label: str) -> bool:
        """Whether the record is a question of version 1 that shows no sign of another kind."""
        if fields.version() > 1 or not (fields.has("question") and fields.has("query")):
            return False
        if label in ("", "question"):
            return True
        if own := self._own_label if _nearest(label) else label:
            self._warn(
                f"passed over 'kind', since {own[:40]!r} is no kind of task. "
                "It counts in a task that has version 2",
                "kind",
            )
        return bool(own)

    @cached_property
    def _own_label(self) -> str | None:
        """A value of `kind` that is none of ours and like none, if the file has one."""
        return next((x for x in map(_label, self._records()) if x and not _nearest(x)), None)


def _label(fields: Fields) -> str:
    return fields.label("kind").lower() if fields.has("kind") else ""


@lru_cache(256)
def _nearest(label: str) -> list[str]:
    return get_close_matches(label[:40], list(_KINDS), n=1, cutoff=0.75)
