"""Errors, named for whose mistake they are. An agent's mistake is never one: it is observed."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel

M = TypeVar("M", bound="BaseModel")

_PROBLEMS_SHOWN = 3
_NAME_CHARS = 80


class _InputError(ValueError):
    item: int | None = None
    """The position of the item at fault, if the input was a batch."""

    def __str__(self) -> str:
        cause = super().__str__()
        return cause if self.item is None else f"Item {self.item}: {cause}"


class UsageError(_InputError):
    """The caller asked for something that cannot be done. The episode is as it was."""


class NotFoundError(UsageError):
    """The caller named a task, split or episode that does not exist."""


class DataError(_InputError):
    """A data set, task file or database cannot be used. The message says which, and why."""


class TokenizerError(ValueError):
    """A tokenizer cannot be loaded, or cannot give exact tokens."""


class ServerError(RuntimeError):
    """A server answered with an error. `code` is its code on the wire."""

    def __init__(self, message: str, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code


class RefusedError(ServerError, UsageError):
    """A server found the caller at fault, so one handler serves remote and local episodes."""


class ReplayError(RuntimeError):
    """After a reconnection, the server did not reproduce the episode. Call reset."""


def validated(model: type[M], data: object) -> M:
    """Return the data as a model, or raise a UsageError that says in one line why it is not one."""
    from pydantic import ValidationError  # `sql-env --help` must not wait for pydantic.

    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
        message = summary(problems)
        if any(problem["type"] == "extra_forbidden" for problem in problems):
            message += f". Known names: {', '.join(model.model_fields)}"
        raise UsageError(message) from None


def summary(problems: Iterable[Mapping[str, Any]]) -> str:
    """Put pydantic's problems in one line. The input is left out, since it may be huge."""
    lines = []
    for problem in list(problems)[:_PROBLEMS_SHOWN]:
        name = ".".join(map(str, problem["loc"]))[:_NAME_CHARS]
        name = name.encode(errors="backslashreplace").decode()
        cause = "unknown name" if problem["type"] == "extra_forbidden" else problem["msg"]
        cause = cause.removeprefix("Value error, ")
        lines.append(f"{name}: {cause}" if name else cause)
    return "; ".join(lines)
