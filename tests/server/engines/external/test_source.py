"""What drivers other than PostgreSQL's hand over. That one is tested against a real server."""

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from sqlalchemy.dialects import mssql, mysql

from sql_env.server.engines.external.source import Converter, snapshot_type

NOON_IN_PARIS = datetime(2024, 1, 2, 12, tzinfo=timezone(timedelta(hours=1)))


@pytest.mark.parametrize(
    ("source", "value", "expected"),
    [
        (mysql.DECIMAL(10, 2), Decimal("10.00"), ("REAL", 10.0)),
        (mysql.DECIMAL(18, 0), Decimal(10**17 + 1), ("INTEGER", 10**17 + 1)),
        (mysql.DOUBLE(), 0.5, ("REAL", 0.5)),
        (mysql.BIT(1), 1, ("BOOLEAN", 1)),
        (mysql.BIT(8), 5, ("INTEGER", 5)),
        (mysql.YEAR(), 2024, ("INTEGER", 2024)),
        (mysql.LONGBLOB(), bytearray(b"\xff"), ("BLOB", b"\xff")),
        (mysql.DATE(), date(2024, 1, 2), ("DATE", "2024-01-02")),
        (mysql.TIME(), timedelta(hours=3, minutes=4), ("TIME", "03:04:00")),
        (mysql.JSON(), {"é": [1]}, ("TEXT", '{"é": [1]}')),
        (mssql.TIME(), time(3, 4), ("TIME", "03:04:00")),
        (mssql.MONEY(), Decimal("1.5"), ("REAL", 1.5)),
        (mssql.DATETIMEOFFSET(), NOON_IN_PARIS, ("DATETIME", "2024-01-02 11:00:00")),
        (mssql.UNIQUEIDENTIFIER(), UUID(int=1), ("TEXT", str(UUID(int=1)))),
    ],
)
def test_a_value_keeps_its_meaning(source, value, expected):
    kind = snapshot_type(source, "other")
    assert (kind, Converter("t.c", kind)(value)) == expected
