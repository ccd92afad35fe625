"""The built-in databases and their tasks."""
