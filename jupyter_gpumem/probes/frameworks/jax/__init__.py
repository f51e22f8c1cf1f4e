"""JAX's arrays and counters."""
