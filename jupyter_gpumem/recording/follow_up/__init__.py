"""Follows each finding from the cell in which it arose to the run that ends it."""
