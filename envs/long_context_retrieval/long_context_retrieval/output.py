"""Keeping what leaves the sandbox to a size the host and the model can take."""

from collections import deque
from collections.abc import Collection, Iterator

from pydantic_monty import MontyClassProxy

from long_context_retrieval.errors import ToolError

MAX_VALUE_SIZE = 8_000_000
MAX_VALUE_DEPTH = 32
_ITEM_SIZE = 64  # What an item of a list or dict counts as. This keeps the walk to a moment.
_PLAIN_TYPES = {type(None), bool, int, float, str, bytes, list, tuple, set, frozenset, dict}


class Output:
    """The start and the end of a stream. The end matters, because a traceback comes last."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._head = ""
        self._tail = ""
        self._length = 0

    def write(self, text: str) -> None:
        self._head += text[: self._limit - len(self._head)]
        self._tail = (self._tail + text[-self._limit :])[-self._limit :]
        self._length += len(text)

    def write_line(self, text: str) -> None:
        """Write `text` from the start of a line."""
        self.write(text if self._tail[-1:] in ("", "\n") else f"\n{text}")

    def __str__(self) -> str:
        if self._length <= self._limit:
            return self._head
        notice = f"\n[... cut: the output was {self._length:,} characters ...]\n"
        room = self._limit - len(notice)
        return self._head[: room - room // 3] + notice + self._tail[-(room // 3) :]


def check_plain(value: object) -> None:
    """Raise `ToolError` unless `value` is data of a modest size, fit to give to a tool."""
    for part in _parts(value):
        if type(part) not in _PLAIN_TYPES:
            raise ToolError("arguments must be made of numbers, strings, lists and dicts")


def show(value: object) -> str:
    try:
        deque(_parts(value), maxlen=0)
        return repr(value)
    except ValueError:  # Also an integer with more digits than Python will print.
        return "[the value is too large to show: print a part of it]"


def _parts(value: object) -> Iterator[object]:
    """`value` and everything in it, until that proves too much.

    Forty rounds of `x = [x, x]` cost the sandbox nothing, and `repr` or a validator 2**40 steps.
    So a shared part is counted each time it is reached.
    """
    size = 0
    pending = [(value, 0)]
    while pending:
        item, depth = pending.pop()
        inside = _contents(item)
        size += _ITEM_SIZE * len(inside)
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3
        if size > MAX_VALUE_SIZE or depth > MAX_VALUE_DEPTH:
            raise ToolError(
                f"a value may have {MAX_VALUE_SIZE:,} characters and {MAX_VALUE_DEPTH} levels"
            )
        pending.extend((part, depth + 1) for part in inside)
        yield item


def _contents(value: object) -> Collection[object]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, MontyClassProxy):  # An instance of a class defined in the sandbox.
        return [value.attributes]
    return ()
