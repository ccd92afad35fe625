"""The functions a model calls from the REPL."""
