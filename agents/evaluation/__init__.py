"""Playing a policy over many tasks, keeping the episodes, and reporting on them."""
