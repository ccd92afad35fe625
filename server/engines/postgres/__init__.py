"""PostgreSQL, in a private cluster that starts itself. docs/postgres.md describes it."""
