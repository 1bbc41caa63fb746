"""Paged attention for TPUs, by JAX's ragged kernel."""

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from langdims_jax.runtime.paged_attention.layout import Layout, Queries, Stored

QUERIES = 32  # that meet a block of pages together


def pages_per_block(width: int, page: int) -> int:
    """The kernel reads whole blocks, and needs 128 keys to fill a TPU's lanes."""
    return min(width, (128 if width * page <= 4096 else 512) // page)


def attend(
    queries: Queries, stored: Stored, layout: Layout, window: int | None, cap: float | None
) -> Queries:
    tables, lengths, page = layout.tables, layout.lengths, layout.page
    if window:  # the kernel would read the pages before the window, and then mask them
        passed = jnp.maximum(lengths - layout.counts + 1 - window, 0) // page
        kept = passed[:, None] + jnp.arange(tables.shape[1])
        tables = jnp.take_along_axis(tables, kept, axis=1, mode="clip")
        lengths -= passed * page
    return ragged_paged_attention(
        queries.astype(stored.dtype),
        stored.reshape(-1, page, *stored.shape[1:]),
        lengths,
        tables,
        layout.firsts,
        (lengths > 0).sum(keepdims=True),
        sliding_window=window,
        soft_cap=cap,
        num_kv_pages_per_block=pages_per_block(tables.shape[1], page),
        num_queries_per_block=min(QUERIES, len(queries)),
    )
