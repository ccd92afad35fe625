"""The `sql-env` command, a file per subcommand."""
