"""Predicts the peak of a training step without allocating it."""
