"""Tasks: their files, their catalogue and their audit."""
