"""A folder of PDFs and the indexes kept beside it."""
