"""Causal attention over the KV cache, which has one slot a token.

Tokens of many sequences lie in one flat array, so matrix products see no padding. For attention
they are regrouped into tiles: runs of one sequence's tokens, each with a table of the slots of that
sequence's positions. Sequences share a prefix by listing the same slots.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.models.attention import KeyValues, Window
from langdims_jax.models.layers import contract, soft_cap

SCRATCH_SLOT = 0
"""Padding writes here, and masked keys are read from here."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each token of a step stands. `block` tiles meet `chunk` keys at a time."""

    positions: Int[Array, " tokens"]
    slots: Int[Array, " tokens"]
    places: Int[Array, " tokens"]  # index into the flattened `tiles`
    tiles: Int[Array, "tiles queries"]  # index into the tokens; short tiles repeat their last
    tables: Int[Array, "tiles keys"]
    reach: Int[Array, " tiles"]  # how many keys a tile needs; 0 for padding
    block: int = dataclasses.field(metadata={"static": True})
    chunk: int = dataclasses.field(metadata={"static": True})


Queries = Float[Array, "tiles queries kv_heads group head_dim"]
Gathered = Float[Array, "tiles keys kv_heads head_dim"]
Scores = Float[Array, "tiles queries kv_heads group keys"]


class _Softmax(NamedTuple):
    """A softmax-weighted sum over the keys seen so far."""

    peak: Float[Array, "tiles queries kv_heads group 1"]
    total: Float[Array, "tiles queries kv_heads group 1"]
    weighted: Queries


def storage_type(dtype: jnp.dtype) -> jnp.dtype:
    """The cache keeps bfloat16 as bits: to update it as such, a CPU would convert all of it."""
    return jnp.dtype(jnp.uint16) if dtype == jnp.bfloat16 else dtype


def _store(stored: Array, slots: Int[Array, " tokens"], x: Array) -> Array:
    bits = x.astype(jnp.bfloat16).view(jnp.uint16) if stored.dtype == jnp.uint16 else x
    return stored.at[slots].set(bits)


def _gather(stored: Array, slots: Int[Array, "tiles keys"]) -> Gathered:
    bits = stored.at[slots].get(mode="promise_in_bounds")
    return bits.view(jnp.bfloat16) if stored.dtype == jnp.uint16 else bits


def store(cache: KeyValues, slots: Int[Array, " tokens"], new: KeyValues) -> KeyValues:
    return jax.tree.map(lambda stored, x: _store(stored, slots, x), cache, new)


def paged_attention(
    queries: Float[Array, "tokens heads head_dim"],
    cache: KeyValues,
    layout: Layout,
    window: Window = None,
    bias: Float[Array, "distances heads"] | None = None,
    cap: float | None = None,
) -> Float[Array, "tokens heads*head_dim"]:
    """Attends to what the cache holds. The last row of `bias` serves all greater distances."""
    tokens, heads, head_dim = queries.shape
    grouped = queries.reshape(tokens, cache.keys.shape[1], -1, head_dim) / math.sqrt(head_dim)
    tiled = (grouped[layout.tiles], layout.positions[layout.tiles], layout.tables, layout.reach)
    blocks = [x.reshape(-1, layout.block, *x.shape[1:]) for x in tiled]
    attend_block = functools.partial(_attend_block, cache, layout.chunk, window, bias, cap)
    attended = jax.lax.map(lambda x: attend_block(*x), blocks)
    return attended.reshape(-1, heads * head_dim)[layout.places]


def _attend_block(
    cache: KeyValues,
    chunk: int,
    window: Window,
    bias: Float[Array, "distances heads"] | None,
    cap: float | None,
    queries: Queries,
    positions: Int[Array, "tiles queries"],
    tables: Int[Array, "tiles keys"],
    reach: Int[Array, " tiles"],
) -> Queries:
    def add_chunk(index: int | Array, state: _Softmax) -> _Softmax:
        key_positions = index * chunk + jnp.arange(chunk)
        slots = jax.lax.dynamic_slice_in_dim(tables, index * chunk, chunk, axis=1)
        slots = jnp.where(key_positions < reach[:, None], slots, SCRATCH_SLOT)
        distance = positions[..., None] - key_positions
        visible = (distance >= 0) & (True if window is None else distance < window)
        keys, values = (_gather(stored, slots) for stored in cache)
        scores = soft_cap(_scores(queries, keys), cap)
        if bias is not None:
            by_head = jnp.moveaxis(bias[jnp.clip(distance, 0, len(bias) - 1)], -1, 2)
            scores += by_head.reshape(scores.shape)
        return _accumulate(state, scores, values, visible)

    zeros = jnp.zeros_like(queries[..., :1])
    state = _Softmax(zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(queries))
    if chunk == tables.shape[1]:  # a loop of unknown length would make a GPU wait for the host
        state = add_chunk(0, state)
    else:
        state = jax.lax.fori_loop(0, -(-reach.max() // chunk), add_chunk, state)
    return state.weighted / jnp.maximum(state.total, 1.0)  # only padding has a total below 1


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


def _scores(queries: Queries, keys: Gathered) -> Scores:
    _, count, _, group, _ = queries.shape
    if count == 1 and jax.default_backend() == ("cpu" if group > 1 else "gpu"):
        scores = jax.lax.optimization_barrier((queries * keys[:, :, :, None]).sum(-1))
        return jnp.moveaxis(scores, 1, -1)[:, None]
    return contract("tqhgd,tkhd->tqhgk", queries, keys)


def _mix(weights: Scores, values: Gathered) -> Queries:
    _, count, _, group, _ = weights.shape
    if count == 1 and jax.default_backend() in (("cpu",) if group > 1 else ("cpu", "gpu")):
        by_key = jax.lax.optimization_barrier(jnp.moveaxis(weights[:, 0], -1, 1))[..., None]
        # A written-out sum vectorises; XLA's own reduction over a middle axis does not.
        terms = 32 if jax.default_backend() == "cpu" else 16  # a CPU's whole chunk of keys
        partial = sum(by_key[:, n::terms] * values[:, n::terms, :, None] for n in range(terms))
        return jax.lax.optimization_barrier(partial).sum(1, keepdims=True)
    return contract("tqhgk,tkhd->tqhgd", weights, values)
