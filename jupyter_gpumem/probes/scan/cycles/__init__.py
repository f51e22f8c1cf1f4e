"""The search for memory that only a circle of references keeps."""
