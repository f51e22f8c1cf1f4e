"""`plan()`: a prediction for a transformers model that exists only as its config."""
