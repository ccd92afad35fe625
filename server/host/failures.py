"""The errors that a server adds to an environment's, and how each is told to a client."""

from dataclasses import dataclass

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


def failure_of(error: Exception) -> Failure:
    for kind, status, code in _CALLERS_ERRORS:
        if isinstance(error, kind):
            return Failure(status, code, str(error))
    # The message of an unexpected error might quote a gold query or a path.
    cause = str(error) if isinstance(error, DataError) else type(error).__name__
    return Failure(500, "EXECUTION_ERROR", f"The server failed: {cause}. Its log has more")
