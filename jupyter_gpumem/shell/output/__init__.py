"""What appears under a cell."""
