"""torch: its allocators' counters, its objects and its autograd graphs."""
