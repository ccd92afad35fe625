"""What is kept for a task, and its one cache."""
