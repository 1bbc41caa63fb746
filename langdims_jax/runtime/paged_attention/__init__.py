"""Causal attention over the KV cache: a kernel for each accelerator, and a form in plain XLA."""
