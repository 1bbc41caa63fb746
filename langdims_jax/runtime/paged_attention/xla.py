"""Paged attention in plain XLA, for CPUs, float32, T5, and wherever a kernel cannot run.

A block of tiles meets a chunk of keys at a time, few enough to stay in a CPU's cache.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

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

Tiled = Float[Array, "tiles queries kv_heads group head_dim"]
Gathered = Float[Array, "tiles keys kv_heads head_dim"]
Scores = Float[Array, "tiles queries kv_heads group keys"]


class _Softmax(NamedTuple):
    """A softmax-weighted sum over the keys seen so far."""

    peak: Float[Array, "tiles queries kv_heads group 1"]
    total: Float[Array, "tiles queries kv_heads group 1"]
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
        chunk = min(
            max(sizes.key_chunk, 4 * size * (size > sizes.tile)),
            layout.tables.shape[1] * layout.page,
        )
        block = max(1, sizes.gather_bytes // (chunk * stored[0].nbytes // 2))
        block = min(block, total if size == 1 or even else max(1, tokens // size // 4))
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
) -> tuple[Int[Array, "tiles queries"], Tiled]:
    """The tokens of some tiles, out of range where there is none, and what they attend to."""
    offsets, last = jnp.arange(size), jnp.maximum(tiles.counts - 1, 0)[:, None]
    rows = jnp.minimum(tiles.firsts[:, None] + jnp.minimum(offsets, last), len(grouped) - 1)
    queries, positions, page = grouped[rows], layout.positions[rows], layout.page
    reach = (positions[:, -1:] + 1) * (tiles.counts[:, None] > 0)
    start = jnp.maximum(positions[:, :1] + 1 - window, 0) if window else 0
    by_head = stored.reshape(len(stored), -1, 2, stored.shape[2])

    def add_chunk(index: int | Array, state: _Softmax) -> _Softmax:
        at = start + index * chunk + jnp.arange(chunk)[None]
        pages = layout.tables.at[tiles.runs[:, None], at // page].get(mode="clip")
        slots = jnp.where(at < reach, pages * page + at % page, SCRATCH)
        distance = positions[..., None] - at[:, None]
        visible = (distance >= 0) & (True if window is None else distance < window)
        keys, values = (
            as_numbers(by_head.at[slots, :, n].get(mode="promise_in_bounds")) for n in (0, 1)
        )
        scores = soft_cap(_scores(queries, keys), cap)
        if bias is not None:
            added = jnp.moveaxis(bias[jnp.clip(distance, 0, len(bias) - 1)], -1, 2)
            scores += added.reshape(scores.shape)
        return _accumulate(state, scores, values, visible)

    zeros = jnp.zeros_like(queries[..., :1])
    state = _Softmax(zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(queries))
    if chunk == layout.tables.shape[1] * page:
        state = add_chunk(0, state)
    else:
        state = jax.lax.fori_loop(0, -(-(reach - start).max() // chunk), add_chunk, state)
    found = state.weighted / jnp.maximum(state.total, 1.0)  # only padding has a total below 1
    return jnp.where(offsets < tiles.counts[:, None], rows, len(grouped)), found


def _accumulate(
    state: _Softmax,
    scores: Scores,
    values: Gathered,
    visible: Bool[Array, "tiles queries keys"],
) -> _Softmax:
    scores = jnp.where(visible[:, :, None, None], scores, -jnp.inf)
    peak = jnp.maximum(state.peak, scores.max(-1, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(state.peak - peak)
    total = state.total * decay + weights.sum(-1, keepdims=True)
    return _Softmax(peak, total, state.weighted * decay + _mix(weights, values))


# With one query a tile, the matrix products are thin and need the gathered keys copied out first.
# Elementwise products fuse with the gather instead, and where chosen below take half the time.


def _scores(queries: Tiled, keys: Gathered) -> Scores:
    _, count, _, group, _ = queries.shape
    if count == 1 and jax.default_backend() == ("cpu" if group > 1 else "gpu"):
        scores = jax.lax.optimization_barrier((queries * keys[:, :, :, None]).sum(-1))
        return jnp.moveaxis(scores, 1, -1)[:, None]
    return contract("tqhgd,tkhd->tqhgk", queries, keys)


def _mix(weights: Scores, values: Gathered) -> Tiled:
    _, count, _, group, _ = weights.shape
    if count == 1 and jax.default_backend() in (("cpu",) if group > 1 else ("cpu", "gpu")):
        by_key = jax.lax.optimization_barrier(jnp.moveaxis(weights[:, 0], -1, 1))[..., None]
        # A written-out sum vectorises; XLA's own reduction over a middle axis does not.
        terms = 32 if jax.default_backend() == "cpu" else 16  # a CPU's whole chunk of keys
        partial = sum(by_key[:, n::terms] * values[:, n::terms, :, None] for n in range(terms))
        return jax.lax.optimization_barrier(partial).sum(1, keepdims=True)
    return contract("tqhgk,tkhd->tqhgd", weights, values)
