"""Playing a policy over many tasks, and reporting on the run."""
