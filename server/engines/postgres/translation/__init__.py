"""From SQLite's SQL to PostgreSQL's: what sqlglot leaves undone, as it knows nothing of the data."""
