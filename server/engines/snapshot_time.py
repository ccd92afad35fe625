"""The moment at which `data import` took a snapshot, for a file of any engine."""

from sql_env.server.engines.registry import ENGINES
from sql_env.server.engines.sqlite.writer import record_time

__all__ = ["record_time", "snapshot_time"]

snapshot_time = ENGINES["postgres"].snapshot_time
