"""Errors, named for whose mistake they are. An agent's mistake is never one: it is observed."""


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
