"""Causal attention over a pool of key-value slots, one slot a token.

Tokens of many sequences lie in one flat array, so matrix products see no padding. For attention
they are regrouped into tiles: runs of one sequence's tokens, each with a table of the slots of that
sequence's positions. Sequences share a prefix by listing the same slots.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.models.layers import contract

SCRATCH_SLOT = 0
"""Padding writes here, and masked keys are read from here."""


class KeyValues(NamedTuple):
    keys: Float[Array, "slots kv_heads head_dim"]
    values: Float[Array, "slots kv_heads head_dim"]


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


def attend(
    queries: Float[Array, "tokens heads head_dim"],
    new: KeyValues,
    pool: KeyValues,
    layout: Layout,
    window: int | None,
) -> tuple[Float[Array, "tokens heads*head_dim"], KeyValues]:
    """Stores the step's keys and values, then lets each token attend to its sequence so far."""
    pool = jax.tree.map(lambda old, x: old.at[layout.slots].set(x.astype(old.dtype)), pool, new)
    tokens, heads, head_dim = queries.shape
    grouped = queries.reshape(tokens, pool.keys.shape[1], -1, head_dim) / math.sqrt(head_dim)
    tiled = (grouped[layout.tiles], layout.positions[layout.tiles], layout.tables, layout.reach)
    blocks = [x.reshape(-1, layout.block, *x.shape[1:]) for x in tiled]
    attended = jax.lax.map(lambda block: _attend_block(pool, layout.chunk, window, *block), blocks)
    return attended.reshape(-1, heads * head_dim)[layout.places], pool


def _attend_block(
    pool: KeyValues,
    chunk: int,
    window: int | None,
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
        visible = (distance >= 0) & (distance < window if window else True)
        keys, values = (x.at[slots].get(mode="promise_in_bounds") for x in pool)
        return _accumulate(state, queries, keys, values, visible)

    zeros = jnp.zeros_like(queries[..., :1])
    state = _Softmax(zeros + jnp.finfo(jnp.float32).min, zeros, jnp.zeros_like(queries))
    if chunk == tables.shape[1]:  # a loop of unknown length would make a GPU wait for the host
        state = add_chunk(0, state)
    else:
        state = jax.lax.fori_loop(0, -(-reach.max() // chunk), add_chunk, state)
    return state.weighted / jnp.maximum(state.total, 1.0)  # only padding has a total below 1


def _accumulate(
    state: _Softmax,
    queries: Queries,
    keys: Gathered,
    values: Gathered,
    visible: Bool[Array, "tiles queries keys"],
) -> _Softmax:
    scores = jnp.where(visible[:, :, None, None], _scores(queries, keys), -jnp.inf)
    peak = jnp.maximum(state.peak, scores.max(-1, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(state.peak - peak)
    total = state.total * decay + weights.sum(-1, keepdims=True)
    return _Softmax(peak, total, state.weighted * decay + _mix(weights, values))


# With one query a tile, the matrix products are too thin to be quick. A broadcast and a sum fuse
# with the gather instead, so a decode step reads each key once and copies none.


def _scores(queries: Queries, keys: Gathered) -> Scores:
    if queries.shape[1] == 1:
        return jnp.moveaxis((queries * keys[:, :, :, None]).sum(-1), 1, -1)[:, None]
    return contract("tqhgd,tkhd->tqhgk", queries, keys)


def _mix(weights: Scores, values: Gathered) -> Queries:
    if weights.shape[1] == 1:
        by_key = jnp.moveaxis(weights[:, 0], -1, 1)[..., None]
        return (by_key * values[:, :, :, None]).sum(1, keepdims=True)
    return contract("tqhgk,tkhd->tqhgd", weights, values)
