"""Adapters for trainers and clusters."""
