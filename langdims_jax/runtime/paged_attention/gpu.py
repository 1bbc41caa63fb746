"""Paged attention for Hopper GPUs, as a Mosaic GPU kernel that reads the cache in place.

One thread block takes a tile of one run's tokens, with all query heads of one key head as its 64
rows. Pages are copied into shared memory a chunk ahead of the products, and only the live ones.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from langdims_jax.models.layers import soft_cap
from langdims_jax.runtime.paged_attention.layout import Layout, Queries, Stored, cut_into_tiles

ROWS = 64  # of a tensor core's product
_CHUNK, _BUFFERS = 64, 2
_MASKED = -1e30  # finite, so that a row may see nothing of a chunk


def attend(
    queries: Queries, stored: Stored, layout: Layout, window: int | None, cap: float | None
) -> Queries:
    (tokens, heads, head_dim), kv_heads = queries.shape, stored.shape[1] // 2
    group, runs = heads // kv_heads, len(layout.lengths)
    tiles = cut_into_tiles(layout, layout.counts, ROWS // group, tokens // (ROWS // group) + runs)
    rows = queries.astype(stored.dtype).reshape(tokens, kv_heads, -1).swapaxes(0, 1)
    rows = jnp.pad(rows.reshape(kv_heads, -1, head_dim), ((0, 0), (0, ROWS), (0, 0)))

    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    buffers = plgpu.SMEM((_BUFFERS, _CHUNK, head_dim), stored.dtype, transforms=swizzled)
    attended = plgpu.kernel(
        functools.partial(_kernel, group, layout.page, window, cap),
        out_type=jax.ShapeDtypeStruct(rows.shape, rows.dtype),
        scratch_types=[
            plgpu.SMEM((ROWS, head_dim), stored.dtype, transforms=swizzled),
            buffers,
            buffers,
            plgpu.SMEM((ROWS, head_dim), stored.dtype),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=_BUFFERS * _CHUNK // layout.page),
        ],
        grid=(kv_heads, len(tiles.runs)),
        grid_names=("head", "tile"),
        compiler_params=plgpu.CompilerParams(approx_math=cap is None),  # its tanh is too rough
    )(jnp.stack([*tiles, layout.positions[tiles.firsts]]), layout.tables, rows, stored)
    attended = attended[:, :-ROWS].reshape(kv_heads, tokens, -1).swapaxes(0, 1)
    return attended.reshape(queries.shape)


def _kernel(group: int, page: int, window: int | None, cap: float | None, *refs: Any) -> None:
    tiles, tables, all_queries, stored, out, queries, keys, values, result, asked, fetched = refs
    head, tile = jax.lax.axis_index("head"), jax.lax.axis_index("tile")
    run, first, count, position = (tiles[field, tile] for field in range(4))
    pages, head_dim = _CHUNK // page, queries.shape[1]
    lowest = jax.lax.div(jnp.maximum(position + 1 - window, 0), page) if window else 0
    live = jax.lax.div(position + count + page - 1, page) - lowest

    def for_live_pages(chunk: int | Array, action: Any) -> None:
        for offset in range(pages):
            number, buffer = chunk * pages + offset, jax.lax.rem(jnp.int32(chunk), _BUFFERS)
            barrier = fetched.at[buffer * pages + offset]
            pl.when(number < live)(functools.partial(action, number, buffer, offset, barrier))

    def fetch(number: Array, buffer: Array, offset: int, barrier: Any) -> None:
        slots = pl.ds(tables[run, lowest + number] * page, page)
        for half, into in enumerate((keys, values)):
            target = into.at[buffer, pl.ds(offset * page, page)]
            plgpu.copy_gmem_to_smem(stored.at[slots, 2 * head + half], target, barrier)

    def add_chunk(chunk: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peak, total, weighted), buffer = state, jax.lax.rem(chunk, _BUFFERS)
        for_live_pages(chunk, lambda *place: plgpu.barrier_wait(place[-1]))

        def multiply(product: Any) -> Array:
            plgpu.wgmma(product, queries, keys.at[buffer].transpose((1, 0)))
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
            lambda sums: plgpu.wgmma(sums, weights.astype(values.dtype), values.at[buffer])
        )(plgpu.ACC.init(weighted * _across(decay, weighted)))
        for_live_pages(chunk + _BUFFERS, fetch)
        return higher, total * decay + weights.sum(axis=1), weighted

    @pl.when(count > 0)
    def _() -> None:
        plgpu.copy_gmem_to_smem(all_queries.at[head, pl.ds(first * group, ROWS)], queries, asked)
        for buffer in range(_BUFFERS):  # where no page arrives, a stray NaN would survive its mask
            values[buffer] = _filled((_CHUNK, head_dim), 0).astype(values.dtype)
        plgpu.commit_smem()
        for chunk in range(_BUFFERS):
            for_live_pages(chunk, fetch)
        plgpu.barrier_wait(asked)
        state = _filled((ROWS,), _MASKED), _filled((ROWS,), 0), _filled((ROWS, head_dim), 0)
        chunks = jax.lax.div(live + pages - 1, pages)
        _, total, weighted = jax.lax.fori_loop(0, chunks, add_chunk, state)
        result[...] = (weighted / _across(total, weighted)).astype(result.dtype)
        plgpu.commit_smem()
        _write_rows(result, out.at[head], first * group, count, group)


def _write_rows(result: Any, out: Any, start: Array, count: Array, group: int) -> None:
    """A copy's size is fixed when it is compiled, so there is one for each bit of `count`."""
    for bit in range((ROWS // group).bit_length()):

        @pl.when(count & (1 << bit) != 0)
        def _(size: int = group << bit, higher: int = -2 << bit) -> None:
            done = (count & higher) * group
            plgpu.copy_smem_to_gmem(result.at[pl.ds(done, size)], out.at[pl.ds(start + done, size)])

    plgpu.wait_smem_to_gmem(0)


def _filled(shape: tuple[int, ...], value: float) -> Array:
    layout = plgpu.Layout.WGMMA if shape[1:] else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _across(by_row: Array, like: Array) -> Array:
    return jax.lax.broadcast_in_dim(by_row, like.shape, [0])
