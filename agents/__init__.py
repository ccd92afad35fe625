"""Policies, the episode runner and reports."""
