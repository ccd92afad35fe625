"""What is kept of an evaluation or a training: the records, their file and their figures."""
