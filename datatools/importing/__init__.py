"""Makes a snapshot of files or of another database."""
