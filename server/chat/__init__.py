"""Tokenizers and the append-only transcript."""
