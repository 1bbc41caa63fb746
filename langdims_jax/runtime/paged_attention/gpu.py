"""Paged attention for Hopper GPUs, as a Mosaic GPU kernel that reads the cache in place.

One thread block takes a tile of one run's tokens, with all query heads of one key head as its 64
rows. Pages are copied into shared memory a chunk ahead of the products, and only the live ones.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from langdims_jax.models.layers import soft_cap
from langdims_jax.runtime.paged_attention.layout import Layout, Queries, Stored, cut_into_tiles

ROWS = 64  # of a tensor core's product
_BAND = 8  # rows that are copied together, as shared memory is swizzled in such bands
_CHUNK, _BUFFERS = 64, 2
_MASKED = -1e30  # finite, so that a row may see nothing of a chunk


def attend(
    queries: Queries, stored: Stored, layout: Layout, window: int | None, cap: float | None
) -> Queries:
    (tokens, heads, head_dim), kv_heads = queries.shape, stored.shape[1] // 2
    group, runs = heads // kv_heads, len(layout.lengths)
    # A step of few tokens has fewer tiles than it has runs plus full tiles.
    total = min(tokens, tokens // (ROWS // group) + runs)
    tiles = cut_into_tiles(layout, layout.counts, ROWS // group, total)
    bands = -(-tiles.counts * group // _BAND)
    starts = jnp.cumsum(bands) - bands

    # Each tile's rows start a band. `places` has the row of each token's each head.
    own = (tiles.firsts + tiles.counts <= jnp.arange(tokens)[:, None]).sum(1).clip(max=total - 1)
    first_rows = starts[own] * _BAND + (jnp.arange(tokens) - tiles.firsts[own]) * group
    places = first_rows[:, None] + jnp.arange(group)
    length = _BAND * (tokens * group // _BAND + total)
    real = jnp.where(jnp.arange(tokens)[:, None] < layout.firsts[-1], places, length)
    sources = jnp.zeros(length, int).at[real.ravel()].set(jnp.arange(tokens * group), mode="drop")
    by_head = queries.astype(stored.dtype).reshape(tokens, kv_heads, group, head_dim)
    rows = by_head[sources // group, jnp.arange(kv_heads)[:, None], sources % group]

    swizzled = plgpu.TilingTransform((_BAND, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    buffers = plgpu.SMEM((_BUFFERS * _CHUNK, head_dim), stored.dtype, transforms=swizzled)
    facts = tiles.runs, starts, bands, tiles.counts, layout.positions[tiles.firsts]
    attended = plgpu.kernel(
        functools.partial(_kernel, group, layout.page, window, cap),
        out_type=jax.ShapeDtypeStruct(rows.shape, rows.dtype),
        scratch_types=[
            plgpu.SMEM((ROWS, head_dim), stored.dtype, transforms=swizzled),
            buffers,
            buffers,
            plgpu.Barrier(num_barriers=ROWS // _BAND),
            plgpu.Barrier(num_arrivals=2, num_barriers=_BUFFERS * _CHUNK // layout.page),
        ],
        grid=(total, kv_heads),
        grid_names=("tile", "head"),
        compiler_params=plgpu.CompilerParams(
            approx_math=cap is None,  # its tanh is too rough
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(jnp.stack(facts, axis=1), layout.tables, rows, stored)
    return attended[jnp.arange(kv_heads)[:, None], places[:, None]].reshape(queries.shape)


def _kernel(group: int, page: int, window: int | None, cap: float | None, *refs: Any) -> None:
    tiles, tables, all_queries, stored, out, queries, keys, values, asked, fetched = refs
    head, tile = jax.lax.axis_index("head"), jax.lax.axis_index("tile")
    run, start, bands, count, position = (tiles[tile, field] for field in range(5))
    pages, head_dim = _CHUNK // page, queries.shape[1]
    lowest = jax.lax.div(jnp.maximum(position + 1 - window, 0), page) if window else 0
    live = jax.lax.div(position + count + page - 1, page) - lowest

    def for_live_pages(chunk: Array, action: Callable[[Array, Array], None]) -> None:
        """The action gets a page's place in the run's table, and its place in the buffers."""

        @pl.loop(chunk * pages, jnp.minimum(live, (chunk + 1) * pages))
        def _(number: Array) -> None:
            action(lowest + number, jax.lax.rem(number, _BUFFERS * pages))

    def fetch(entry: Array, place: Array) -> None:
        slots = pl.ds(tables[run, entry] * page, page)
        for half, into in enumerate((keys, values)):
            source = stored.at[slots, 2 * head + half]
            plgpu.copy_gmem_to_smem(source, _part(into, place, page), fetched.at[place])

    def add_chunk(chunk: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, weighted = state
        own_keys, own_values = (
            _part(x, jax.lax.rem(chunk, _BUFFERS), _CHUNK) for x in (keys, values)
        )
        for_live_pages(chunk, lambda _, place: plgpu.barrier_wait(fetched.at[place]))

        def multiply(product: Any) -> Array:
            plgpu.wgmma(product, queries, own_keys.transpose((1, 0)))
            return product[...]

        scores = soft_cap(pl.run_scoped(multiply, plgpu.ACC((ROWS, _CHUNK), jnp.float32)), cap)
        row, column = (
            plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=plgpu.Layout.WGMMA)
            for axis in (0, 1)
        )
        # Row r is of the token r // group, so this is the first row that may see each key.
        seer = (column + (lowest * page + chunk * _CHUNK - position)) * group
        visible = (seer <= row) & (row < seer + window * group) if window else seer <= row
        scores = jnp.where(visible, scores, _MASKED)
        higher = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp(scores - _across(higher, scores)), jnp.exp(peak - higher)
        weighted = pl.run_state(
            lambda sums: plgpu.wgmma(sums, weights.astype(values.dtype), own_values)
        )(plgpu.ACC.init(weighted * _across(decay, weighted)))
        for_live_pages(chunk + _BUFFERS, fetch)
        return higher, total * decay + weights.sum(axis=1), weighted

    @pl.when(count > 0)
    def _() -> None:
        each_band, given, found = pl.loop(0, bands), all_queries.at[head], out.at[head]
        each_band(
            lambda n: plgpu.copy_gmem_to_smem(
                _part(given, start + n), _part(queries, n), asked.at[n]
            )
        )
        # Where no page arrives, a stray NaN would survive its mask.
        values[...] = _filled(values.shape, 0).astype(values.dtype)
        plgpu.commit_smem()
        pl.loop(0, _BUFFERS)(lambda chunk: for_live_pages(chunk, fetch))
        each_band(lambda n: plgpu.barrier_wait(asked.at[n]))
        state = _filled((ROWS,), _MASKED), _filled((ROWS,), 0), _filled((ROWS, head_dim), 0)
        chunks = jax.lax.div(live + pages - 1, pages)
        _, total, weighted = jax.lax.fori_loop(0, chunks, add_chunk, state)
        queries[...] = (weighted * _across(1 / total, weighted)).astype(queries.dtype)
        plgpu.commit_smem()
        each_band(lambda n: plgpu.copy_smem_to_gmem(_part(queries, n), _part(found, start + n)))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _part(rows: Any, number: Array, size: int = _BAND) -> Any:
    return rows.at[pl.ds(number * size, size)]


def _filled(shape: tuple[int, ...], value: float) -> Array:
    layout = plgpu.Layout.WGMMA if shape[1:] else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _across(by_row: Array, like: Array) -> Array:
    return jax.lax.broadcast_in_dim(by_row, like.shape, [0])
