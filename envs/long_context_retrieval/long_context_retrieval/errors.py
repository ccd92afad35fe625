"""Errors, named for where they arise."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Every worker process imports this module, and most need no pydantic.
    from pydantic import ValidationError


class RetrievalError(ValueError):
    """Input that cannot be used. The message names the cause."""


class ConfigError(RetrievalError):
    """An option is unknown, out of range, or in conflict with another."""


class DatasetError(RetrievalError):
    """Questions cannot be read, fetched or built."""


class WorkspaceError(RetrievalError):
    """A folder of PDFs cannot be indexed or opened."""


class ToolError(RetrievalError):
    """A tool refused a call. The model sees the message and may try again."""


def explain(error: "ValidationError") -> str:
    """One line naming the fields at fault, without echoing values of unknown size."""
    problems = []
    for problem in error.errors(include_input=False)[:5]:
        where = ".".join(map(str, problem["loc"]))[:80]
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{where}: {message}" if where else message)
    return "; ".join(problems)


def refuse_newer(what: object, found: object, supported: int, error: type[RetrievalError]) -> None:
    """Stop before misreading a stored format that a later release wrote."""
    if isinstance(found, int) and found > supported:
        raise error(
            f"{what} has format version {found}, and this release reads up to {supported}: "
            "upgrade long-context-retrieval"
        )
