"""The arithmetic of shapes, weights and steps. It needs no framework, and runs no model."""
