"""Tokenizers, the append-only transcript, and the client of a model's endpoint."""
