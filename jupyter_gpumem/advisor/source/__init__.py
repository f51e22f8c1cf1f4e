"""Parses and rewrites the notebook's source. Nothing here runs it."""
