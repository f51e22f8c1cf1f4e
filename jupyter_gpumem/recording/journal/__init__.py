"""The crash record: one small file for each kernel, which outlives a SIGKILL. `records.py` has its format."""
