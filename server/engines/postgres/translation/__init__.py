"""From SQLite's SQL to PostgreSQL's: what sqlglot, which cannot see the data, leaves undone."""
