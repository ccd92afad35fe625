"""Checks of what a client sends, the errors that a server adds, and how each is reported."""

from dataclasses import dataclass

from pydantic_core import from_json

from sql_env.errors import DataError, NotFoundError, UsageError


class CapacityError(UsageError):
    """The server holds all the episodes that it may. The call can be tried again."""


class ExpiredError(UsageError):
    """The episode was dropped for being idle."""


class ConflictError(UsageError):
    """Another call stepped the episode first, or the call could mean either of two episodes."""


class MalformedError(UsageError):
    """The message is not JSON."""


class TooLargeError(UsageError):
    """The message is past `max_message_bytes`."""


class UnknownTypeError(UsageError):
    """The WebSocket message's type is none of the protocol's."""


class UnauthorizedError(UsageError):
    """The API key is missing or wrong."""


class ForeignOriginError(UsageError):
    """The request comes from a web page that may not call this server."""


_CALLERS_ERRORS = (
    (CapacityError, 503, "CAPACITY_REACHED"),
    (ExpiredError, 410, "SESSION_EXPIRED"),
    (ConflictError, 409, "CONFLICT"),
    (NotFoundError, 404, "NOT_FOUND"),
    (MalformedError, 400, "INVALID_JSON"),
    (TooLargeError, 413, "MESSAGE_TOO_LARGE"),
    (UnknownTypeError, 400, "UNKNOWN_TYPE"),
    (UnauthorizedError, 401, "UNAUTHORIZED"),
    (ForeignOriginError, 403, "FORBIDDEN_ORIGIN"),
    (UsageError, 422, "VALIDATION_ERROR"),
)


@dataclass(frozen=True, slots=True)
class Failure:
    """What a client is told of an error: the HTTP status, the code on the wire, and the cause."""

    status: int
    code: str
    message: str
    item: int | None = None
    """The position of the item at fault, if the request was a batch."""


def failure_of(error: Exception) -> Failure:
    """Decide what a client is told of an error."""
    for kind, status, code in _CALLERS_ERRORS:
        if isinstance(error, kind):
            return Failure(status, code, str(error), error.item)
    # The message of an unexpected error might quote a gold query or a path.
    cause = str(error) if isinstance(error, DataError) else type(error).__name__
    return Failure(500, "EXECUTION_ERROR", f"The server failed: {cause}. Its log has more")


def check_size(raw: bytes | bytearray, limit: int, what: str = "message") -> None:
    """Raise TooLargeError if a message is past the limit."""
    if len(raw) > limit:
        raise TooLargeError(f"The {what} is over {limit:,} bytes")


def parse_json(raw: bytes | bytearray, what: str = "message") -> object:
    """Parse strict JSON. Python's own parser would let through lone surrogates and NaN."""
    try:
        return from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        raise MalformedError(f"The {what} is not valid JSON: {error}") from None
