"""The conditions of the edits that freeze a model and close figures."""
