"""A first translation from a dictionary and a few pairs, which needs no neural model."""
