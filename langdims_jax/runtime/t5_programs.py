"""The compiled programs that translate. Sources and outputs share the engine's pool of slots."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.models.attention import KeyValues, Layout, recall, storage_type, store
from langdims_jax.models.sites import Hidden
from langdims_jax.models.t5 import T5, Attended, Grid, Heads, T5Block, T5Ends
from langdims_jax.runtime.devices import plan_for, replicated
from langdims_jax.runtime.packing import Rows
from langdims_jax.runtime.programs import compile_module, into_stages
from langdims_jax.runtime.steps import Step

Pools = list[KeyValues]  # by layer
Candidates = tuple[Float[np.ndarray, "rows count"], Int[np.ndarray, "rows count"]]


class T5Programs:
    def __init__(
        self, t5: T5, barred: Bool[np.ndarray, " vocab"], mesh: Mesh, dtype: jnp.dtype
    ) -> None:
        self.config = config = t5.ends.config
        self.plan, self._dtype = plan_for(dtype), storage_type(dtype)
        self.key_bytes = config.heads * config.head_dim * dtype.itemsize
        self._everywhere = same = replicated(mesh)
        # A decode step that scanned over stacked weights would spend its time copying them.
        blocks = [
            jax.tree.map(lambda x, n=n: x[n], t5.decoder) for n in range(config.decoder_layers)
        ]
        stages = into_stages(blocks, self.plan)
        self._span, self._stages = len(stages[0]), [jax.tree.leaves(stage) for stage in stages]
        self._whole, self._ends = jax.tree.leaves(t5), jax.tree.leaves(t5.ends)
        self._barred = jax.device_put(barred, same)
        self._bias = t5.ends.bias(np.arange(config.max_distance + 1), causal=True)

        jit = functools.partial(compile_module, compiler_options=self.plan.compiler_options)
        self._encode = jit(_encode, t5, same, donate_argnums=1)
        self._embed = jit(T5Ends.embed, t5.ends, same)
        self._stage = jit(_stage, stages[0], same, donate_argnums=1)
        self._choose = jit(_choose, t5.ends, same, static_argnums=3)

    def make_pools(self, slots: int) -> Pools:
        shape = slots, self.config.heads, self.config.head_dim
        zeros = functools.partial(jnp.zeros, shape, self._dtype, device=self._everywhere)
        return [KeyValues(zeros(), zeros()) for _ in range(self.config.decoder_layers)]

    def encode(self, pools: Pools, rows: Rows, slots: Int[np.ndarray, " tokens"]) -> None:
        """Stores, in `slots`, what each decoder layer reads from the sources."""
        pools[:] = self._encode(self._whole, pools, rows, slots)

    def decode(self, pools: Pools, step: Step, sources: Layout, count: int) -> Candidates:
        """Each row's `count` likeliest next tokens, with their log-probabilities."""
        hidden = self._embed(self._ends, step.tokens)
        layouts = jax.device_put((step.layout, sources), self._everywhere)
        for index, weights in enumerate(self._stages):
            layers = slice(index * self._span, (index + 1) * self._span)
            hidden, pools[layers] = self._stage(
                weights, pools[layers], hidden, *layouts, self._bias
            )
        return jax.device_get(self._choose(self._ends, hidden, self._barred, count))


def _encode(t5: T5, pools: Pools, rows: Rows, slots: Int[Array, " tokens"]) -> Pools:
    places = jnp.arange(rows.tokens.size)
    grid = Grid(rows.tokens.ravel(), places, places.reshape(rows.tokens.shape), rows.owners)
    encoded = t5.encode(grid)
    keys, values = jax.lax.map(lambda block: block.read_source(encoded), t5.decoder)
    return [store(pool, slots, KeyValues(keys[n], values[n])) for n, pool in enumerate(pools)]


def _stage(
    blocks: list[T5Block],
    pools: Pools,
    hidden: Hidden,
    own: Layout,
    sources: Layout,
    bias: Float[Array, "distances heads"],
) -> tuple[Hidden, Pools]:
    unscaled = math.sqrt(blocks[0].config.head_dim)  # T5 does not scale its queries

    def attend_own(layer: int, queries: Heads, new: KeyValues) -> Attended:
        pools[layer] = store(pools[layer], own.slots, new)
        return recall(queries * unscaled, pools[layer], own, bias=bias)

    def attend_source(layer: int, queries: Heads) -> Attended:
        return recall(queries * unscaled, pools[layer], sources)

    for layer, block in enumerate(blocks):
        hidden = block(
            hidden, functools.partial(attend_own, layer), functools.partial(attend_source, layer)
        )
    return hidden, pools


def _choose(
    ends: T5Ends, hidden: Hidden, barred: Bool[Array, " vocab"], count: int
) -> tuple[Array, Array]:
    logits = ends.logits(ends.decoder_norm(hidden))
    best, tokens = jax.lax.top_k(jnp.where(barred, -jnp.inf, logits), count)
    if count == 1:  # greedy search needs no probabilities
        return best, tokens
    return best - jax.nn.logsumexp(logits, axis=1, keepdims=True), tokens
