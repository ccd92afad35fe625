"""What a PostgreSQL database is loaded from."""

from collections.abc import Callable
from typing import Protocol

from sql_env.server.engines.postgres.cluster import Session
from sql_env.server.engines.schema import Table


class Origin(Protocol):
    """A dump, or a SQLite database. Loading it twice gives the same database."""

    name: str
    """As an error calls it."""
    size: int

    def fingerprint(self) -> str: ...

    def check_unchanged(self) -> None:
        """Raise DataError if its file is not as it was when it was opened."""

    def load(self, owner: Session, seal: Callable[[], object], *, with_rows: bool) -> None:
        """Raises DataError. `seal` takes the random functions out of a new extension."""

    def completed(self, table: Table) -> Table:
        """A reflected table, with what PostgreSQL would not hold of it."""

    def translate(self, sql: str) -> str:
        """As `Database.translate`."""
