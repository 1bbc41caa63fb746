"""How work is kept: atomic files, identity, records, journals, locks and buckets. No JAX."""
