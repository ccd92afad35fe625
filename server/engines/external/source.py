"""What an import needs of a database whose tables it copies one by one."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Protocol

from sql_env.server.engines.external.flows import Flow
from sql_env.server.engines.schema import Table


class SourceDatabase(Protocol):
    """A database that is open for reading. Its errors are DataErrors."""

    other_engine: str | None
    """The engine's name, unless it is the snapshot's own."""
    default_schema: str

    def schemas(self) -> Sequence[str]: ...

    def own_schemas(self) -> Sequence[str]:
        """Those that hold the data of this database: not the system's, nor another's."""

    def tables(self, schema: str) -> Sequence[str]: ...

    def views(self, schema: str) -> Sequence[str]:
        """All that can be read like a table, but whose rows are kept elsewhere."""

    def partitions(self, schema: str) -> Collection[str]:
        """The tables whose rows are also read through their parent."""

    def reflect(self, schema: str, name: str) -> Table:
        """Its columns have the types that they get in the snapshot."""

    def flows(self, schema: str, names: Collection[str]) -> Iterable[Flow]:
        """Tell what the columns of these tables and views are made from."""

    def comment(self, schema: str, name: str) -> str | None: ...

    def case_blind(self, schema: str, table: Table) -> Collection[str]:
        """The columns in which 'a' equals 'A'."""

    def batches(self, schema: str, table: Table, size: int) -> Iterator[Sequence[Sequence[object]]]:
        """The rows of a reflected table, as the driver gives them."""
