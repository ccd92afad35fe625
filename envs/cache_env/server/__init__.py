"""The simulated cache, its graders and its routes."""
