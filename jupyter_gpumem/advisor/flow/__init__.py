"""The abstract interpreter: which value flows where, read from the source alone."""
