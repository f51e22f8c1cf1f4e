"""The conditions of the edits that store plain data in another type or form."""
