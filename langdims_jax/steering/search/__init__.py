"""Trying cells on validation sentences, for `find` and for sweeps."""
