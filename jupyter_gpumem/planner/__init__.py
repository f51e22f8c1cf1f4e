"""Predicts the peak of a step or a whole job without allocating it."""
