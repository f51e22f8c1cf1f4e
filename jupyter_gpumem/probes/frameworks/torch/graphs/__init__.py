"""Reads autograd graphs, and cuts them when the user asks for that."""
