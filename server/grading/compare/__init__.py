"""When two results match, what a wrong one earns, and why it is wrong."""
