"""From a final reply to a score."""
