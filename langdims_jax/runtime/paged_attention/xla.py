"""Paged attention in plain XLA, for CPUs, float32, T5, and wherever a kernel cannot run.

A block of tiles meets a chunk of keys at a time, few enough to stay in a CPU's cache.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from langdims_jax.hardware.step_sizes import StepSizes
from langdims_jax.models.layers import contract, soft_cap
from langdims_jax.runtime.paged_attention.layout import (
    SCRATCH,
    Layout,
    Queries,
    Stored,
    Tiles,
    as_numbers,
    cut_into_tiles,
)

_WIDE = 64  # tokens of a tile, from which on a CPU's bfloat16 products beat its float32 ones
_READ_TOGETHER = 8  # tiles of the usual size, whose scores still fit a CPU's cache
# The rows of a tile are its tokens' queries that share a key head.
Tiled = Float[Array, "tiles kv_heads rows head_dim"]
Scores = Float[Array, "tiles kv_heads rows keys"]
Places = Int[Array, "tiles keys kv_heads"]
Fetch = Callable[[Array], Array]
_kept_apart = jax.lax.optimization_barrier


class _Softmax(NamedTuple):
    """A softmax-weighted sum over the keys seen so far."""

    peak: Float[Array, "tiles kv_heads rows 1"]
    total: Float[Array, "tiles kv_heads rows 1"]
    weighted: Tiled


def attend(
    sizes: StepSizes,
    queries: Queries,
    stored: Stored,
    layout: Layout,
    window: int | None = None,
    cap: float | None = None,
    bias: Float[Array, "distances heads"] | None = None,
    even: bool = False,
) -> Queries:
    """The last row of `bias` serves all greater distances. If `even`, each run fills one tile."""
    tokens, runs, counts = len(queries), len(layout.lengths), layout.counts
    grouped = queries.reshape(tokens, stored.shape[1] // 2, -1, stored.shape[2])
    attended = jnp.zeros_like(grouped)
    # A run of one token gets a tile of its own size, and the others long ones.
    kinds = [(layout.tile, counts, runs)]
    if layout.tile > 1 and not even:
        longer = layout.tile, counts * (counts > 1), tokens // layout.tile + min(runs, tokens // 2)
        kinds = [(1, counts * (counts == 1), runs), longer]
    for size, own, total in kinds:
        reads = size > 1 and not even  # prompts, whose products gain from more keys at a time
        chunk = sizes.key_chunk * ((4 if size > sizes.tile else 2) if reads else 1)
        chunk = min(chunk, layout.tables.shape[1] * layout.page)
        block = min(sizes.gather_bytes // (chunk * stored[0].nbytes // 2), total)
        block = max(
            1,
            min(block, tokens // size // 2, _READ_TOGETHER * sizes.tile // size)
            if reads
            else block,
        )
        tiles = cut_into_tiles(layout, own, size, -(-total // block) * block)
        work = functools.partial(
            _attend_block, grouped, stored, layout, size, chunk, window, cap, bias
        )

        def add_block(
            index: int | Array,
            attended: Array,
            tiles: Tiles = tiles,
            block: int = block,
            work: Callable = work,
        ) -> Array:
            rows, found = work(Tiles(*(x.reshape(-1, block)[index] for x in tiles)))
            return attended.at[rows].set(found, mode="drop")

        if block >= total:  # a loop of unknown length would make a GPU wait for the host
            attended = add_block(0, attended)
        else:
            blocks = -(-(tiles.counts > 0).sum() // block)
            attended = jax.lax.fori_loop(0, blocks, add_block, attended)
    return attended.reshape(queries.shape)


def _attend_block(
    grouped: Float[Array, "tokens kv_heads group head_dim"],
    stored: Stored,
    layout: Layout,
    size: int,
    chunk: int,
    window: int | None,
    cap: float | None,
    bias: Float[Array, "distances heads"] | None,
    tiles: Tiles,
) -> tuple[Int[Array, "tiles size"], Float[Array, "tiles size kv_heads group head_dim"]]:
    """The tokens of some tiles, out of range where there is none, and what they attend to."""
    (tokens, kv_heads, group, head_dim), page = grouped.shape, layout.page
    offsets, last = jnp.arange(size), jnp.maximum(tiles.counts - 1, 0)[:, None]
    rows = jnp.minimum(tiles.firsts[:, None] + jnp.minimum(offsets, last), tokens - 1)
    queries = grouped[rows].swapaxes(1, 2).reshape(len(rows), kv_heads, -1, head_dim)
    positions = layout.positions[rows].repeat(group, axis=1)
    reach = (positions[:, -1:] + 1) * (tiles.counts[:, None] > 0)
    start = jnp.maximum(positions[:, :1] + 1 - window, 0) if window else 0

    def fetch(places: Array) -> Array:
        """XLA gathers whole rows of a matrix twice as fast as slices of more dimensions."""
        found = stored.reshape(-1, head_dim).at[places].get(mode="promise_in_bounds")
        return as_numbers(found, widen=size < _WIDE)

    def add_chunk(index: int | Array, state: _Softmax) -> _Softmax:
        at = start + index * chunk + jnp.arange(chunk)[None]
        pages = layout.tables.at[tiles.runs[:, None], at // page].get(mode="clip")
        slots = _kept_apart(jnp.where(at < reach, pages * page + at % page, SCRATCH))
        places = 2 * (slots[..., None] * kv_heads + jnp.arange(kv_heads))
        distance = positions[..., None] - at[:, None]
        visible = (distance >= 0) & (True if window is None else distance < window)
        scores = soft_cap(_scores(queries, fetch, places, size), cap)
        if bias is not None:  # which only T5 has, whose heads are not grouped
            scores += jnp.moveaxis(bias[jnp.clip(distance, 0, len(bias) - 1)], -1, 1)
        scores += jnp.where(visible, 0.0, -jnp.inf)[:, None]
        peak = jnp.maximum(state.peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(state.peak - peak)
        mixed = _mix(weights, fetch, places + 1, size)
        return _Softmax(
            peak,
            state.total * decay + weights.sum(-1, keepdims=True),
            state.weighted * decay + mixed,
        )

    zeros = jnp.zeros_like(queries[..., :1])
    state = _Softmax(zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(queries))
    if chunk == layout.tables.shape[1] * page:
        state = add_chunk(0, state)
    else:
        state = jax.lax.fori_loop(0, -(-(reach - start).max() // chunk), add_chunk, state)
    found = state.weighted / jnp.maximum(state.total, 1.0)  # only padding has a total below 1
    found = found.reshape(-1, kv_heads, size, group, head_dim).swapaxes(1, 2)
    return jnp.where(offsets < tiles.counts[:, None], rows, tokens), found


# With one token a tile, the matrix products are thin and need the gathered keys copied out first.
# Elementwise products fuse with the gather instead, and where chosen below take half the time.


def _scores(queries: Tiled, fetch: Fetch, places: Places, size: int) -> Scores:
    if size == 1 and (jax.default_backend() == "cpu" or queries.shape[2] == 1):
        scores = _kept_apart((queries[:, None] * fetch(places)[:, :, :, None]).sum(-1))
        return jnp.moveaxis(scores, 1, -1)
    return contract("thrd,thkd->thrk", queries, fetch(places.swapaxes(1, 2)))


def _mix(weights: Scores, fetch: Fetch, places: Places, size: int) -> Tiled:
    if size == 1 and (jax.default_backend() == "cpu" or weights.shape[2] == 1):
        by_key = _kept_apart(jnp.moveaxis(weights, -1, 1))[..., None]
        values = fetch(places).astype(weights.dtype)
        # A written-out sum vectorises; XLA's own reduction over a middle axis does not.
        terms = min(32 if jax.default_backend() == "cpu" else 16, places.shape[1])
        factors = (jnp.split(x, terms, axis=1) for x in (by_key, values[:, :, :, None]))
        partial = functools.reduce(jax.lax.add, map(jax.lax.mul, *factors, strict=True))
        return _kept_apart(partial).sum(1)
    return contract("thrk,thkd->thrd", weights, fetch(places.swapaxes(1, 2)))
