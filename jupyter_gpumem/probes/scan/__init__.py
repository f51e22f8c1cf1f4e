"""The walk from variables to memory, and who keeps which bytes. It knows no framework: see `reader.py`."""
