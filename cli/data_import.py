"""`sql-env data import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sql_env.cli.data_rules import carry_rules
from sql_env.cli.options import ForceOption
from sql_env.cli.terminal import progress_bar
from sql_env.errors import UsageError
from sql_env.vocabulary import ENGINE_NAMES, EngineName

if TYPE_CHECKING:
    from sql_env.server.engines.contract import Database
    from sql_env.server.engines.schema import ColumnRef


def data_import(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE",
            help="CSV, Parquet or Excel files, or their folder; a SQLite file or its dump; "
            "a DuckDB file; or a SQLAlchemy URL.",
        ),
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The snapshot to write, such as shop.sqlite.")
    ],
    force: ForceOption = False,
    engine: Annotated[
        EngineName,
        typer.Option(
            help="The snapshot's format. With postgres, the source is a PostgreSQL URL, and "
            "--out is a .sql dump."
        ),
    ] = ENGINE_NAMES[0],
    table: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Copy only this table, view or sheet. May be repeated."),
    ] = None,
    schema: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Copy this schema, not the default one. May be repeated."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Keep the real values of this secret column. May be repeated."
        ),
    ] = None,
    hide: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Give this column made-up values, as for a secret. Takes COLUMN or "
            "TABLE.COLUMN. May be repeated.",
        ),
    ] = None,
    delimiter: Annotated[
        str | None,
        typer.Option(
            metavar="CHAR", help="The CSV delimiter, such as ; or `tab`. Default: detected."
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The CSV files' encoding, such as cp1251. Default: UTF-8 or UTF-16, or else "
            "Windows-1252.",
        ),
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None,
        typer.Option(help="The decimal mark in the CSV files' numbers. Default: detected."),
    ] = None,
    date_format: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FORMAT",
            help="The strptime format of CSV dates, such as %d/%m/%Y. May be repeated. "
            "Default: detected.",
        ),
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Keep this CSV column as text. May be repeated."),
    ] = None,
    null: Annotated[
        list[str] | None,
        typer.Option(metavar="WORD", help="A CSV cell that means NULL. May be repeated."),
    ] = None,
    latest_year: Annotated[
        int | None,
        typer.Option(
            metavar="YEAR",
            min=100,
            max=9999,
            help="The latest year that a two-digit year (%y) may mean. Needed if some would "
            "otherwise lie in the future.",
        ),
    ] = None,
    quotes: Annotated[
        Literal["double", "backslash", "none"] | None,
        typer.Option(
            help='How CSV escapes a quote: double ("", the default), backslash (\\"), or none '
            "if quotes are ordinary characters."
        ),
    ] = None,
    skip_lines: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=10**9,
            help="Skip this many lines above the header. Default: detected.",
        ),
    ] = None,
    no_header: Annotated[
        bool, typer.Option("--no-header", help="The first row holds values, not names.")
    ] = False,
    header_rows: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=10, help="Join the column names from this many header rows."
        ),
    ] = None,
    drop_nul: Annotated[
        bool, typer.Option("--drop-nul", help="Leave out the NUL bytes in CSV files.")
    ] = False,
) -> None:
    """Copy files or a database into one SQLite file.

    Tasks run on this snapshot, and the source is only read. Columns named like secrets, such as
    password_hash, get made-up values. Use --hide for any other secret.

    \b
    Example:
      sql-env data import customers.csv orders.csv --out shop.sqlite
    """
    from sql_env.datatools.importing.from_sql import TableChoice, import_as_dump
    from sql_env.datatools.importing.secrets import Secrets
    from sql_env.datatools.importing.sources import import_data
    from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
    from sql_env.server.settings import Settings
    from sql_env.server.tasks.csv_file import CsvOptions

    out = out.expanduser()
    csv_options = CsvOptions(
        delimiter="\t" if delimiter in ("tab", "\\t") else delimiter,
        encoding=encoding,
        decimal=decimal,
        date_formats=tuple(date_format or ()),
        text_columns=tuple(text or ()),
        nulls=tuple(null or ()),
        latest_year=latest_year,
        quotes=quotes,
        skip_lines=skip_lines,
        has_header=not no_header,
        header_rows=header_rows,
        drop_nul=drop_nul,
    )
    selection, limits = TableChoice(tuple(schema or ()), tuple(table or ())), None
    secrets = Secrets(tuple(keep or ()), tuple(hide or ()))
    with progress_bar("Reading") as bar:
        if ENGINES[engine] is DEFAULT_ENGINE:
            hidden = import_data(
                sources,
                out,
                force=force,
                csv_options=csv_options,
                selection=selection,
                secrets=secrets,
                on_rows=lambda name, rows: bar.update(rows, description=name),
            )
        elif csv_options != CsvOptions():
            raise UsageError("The options that say how to read cells are for CSV, not for a server")
        else:
            limits = Settings.load(port=0).limits
            hidden = import_as_dump(
                sources, out, ENGINES[engine], selection, limits, force=force, secrets=secrets
            )
    _show_tables(ENGINES[engine].open(out, limits), hidden)
    if hidden:
        typer.echo(
            f"Replaced the values of {', '.join(sorted(map('.'.join, hidden)))} by stand-ins. "
            "To keep a column's real values, add --keep COLUMN"
        )
    typer.echo(f"Wrote {out}")
    carry_rules(sources, out)


def _show_tables(snapshot: "Database", hidden: "set[ColumnRef]") -> None:
    """Show what was written, so that a column of the wrong type is seen at once."""
    for table in snapshot.read_schema():
        if table.row_count is None:
            continue
        typer.echo(f"{table.name}: {table.row_count:,} row{'s' * (table.row_count != 1)}")
        parents = {name: key.table for key in table.foreign_keys for name in key.columns}
        for column in table.stored_columns:
            key = ", primary key" if column.name in table.primary_key else ""
            parent = f", references {parents[column.name]}" if column.name in parents else ""
            note = ", hidden" * ((table.name.lower(), column.name.lower()) in hidden)
            typer.echo(f"  {column.name} {column.type}{key}{parent}{note}")
