"""A control for use outside JAX."""
