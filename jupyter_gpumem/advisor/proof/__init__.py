"""Checks whether a fix keeps results. The flow analysis only proposes, and the run can only say no."""
