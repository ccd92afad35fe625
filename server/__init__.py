"""The environment and the server around it."""
