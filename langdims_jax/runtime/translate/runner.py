"""The compiled programs that translate. Sources and outputs share one KV cache."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.hardware.compilation import compile_module, into_stages
from langdims_jax.models.attention import KeyValues
from langdims_jax.models.sites import Hidden
from langdims_jax.models.t5.network import T5, Attended, Heads, T5Block, T5Ends, TokenGrid
from langdims_jax.runtime.kv_cache import CachingRunner, KVCache
from langdims_jax.runtime.packed_batch import PackedBatch
from langdims_jax.runtime.paged_attention import Layout, paged_attention, store
from langdims_jax.runtime.steps import Step

Likeliest = tuple[Float[np.ndarray, "rows count"], Int[np.ndarray, "rows count"]]


class T5Runner(CachingRunner):
    def __init__(
        self, t5: T5, barred: Bool[np.ndarray, " vocab"], mesh: Mesh, dtype: jnp.dtype
    ) -> None:
        self.config = config = t5.ends.config
        super().__init__(config.decoder_layers, config.heads, config.head_dim, mesh, dtype)
        same, by_head = self._everywhere, self._by_head
        # A decode step that scanned over stacked weights would spend its time copying them.
        blocks = [
            jax.tree.map(lambda x, n=n: x[n], t5.decoder) for n in range(config.decoder_layers)
        ]
        stages = into_stages(blocks, self.sizes)
        self.span, self._stages = len(stages[0]), [jax.tree.leaves(stage) for stage in stages]
        self._whole, self._ends = jax.tree.leaves(t5), jax.tree.leaves(t5.ends)
        self._barred = jax.device_put(barred, same)
        self._bias = t5.ends.bias(np.arange(config.max_distance + 1), causal=True)

        jit = functools.partial(compile_module, compiler_options=self.sizes.compiler_options)
        self._encode = jit(_encode, t5, by_head, donate_argnums=1)
        self._embed = jit(T5Ends.embed, t5.ends, same)
        self._stage = jit(_stage, stages[0], (same, by_head), donate_argnums=1)
        self._choose = jit(_choose, t5.ends, same, static_argnums=3)

    def encode(self, cache: KVCache, rows: PackedBatch, slots: Int[np.ndarray, " tokens"]) -> None:
        """Stores, in `slots`, what each decoder layer reads from the sources."""
        cache.layers = self._encode(self._whole, cache.layers, rows, slots)

    def decode(self, cache: KVCache, step: Step, sources: Layout, count: int) -> Likeliest:
        """Each row's `count` likeliest next tokens, with their log-probabilities."""
        hidden = self._embed(self._ends, step.tokens)
        layouts = self.put((step.layout, sources))
        for index, weights in enumerate(self._stages):
            layers = self._layers_of(index)
            hidden, cache.layers[layers] = self._stage(
                weights, cache.layers[layers], hidden, *layouts, self._bias
            )
        return jax.device_get(self._choose(self._ends, hidden, self._barred, count))


def _encode(
    t5: T5, caches: list[KeyValues], rows: PackedBatch, slots: Int[Array, " tokens"]
) -> list[KeyValues]:
    encoded = t5.encode(TokenGrid.of(rows.tokens, rows.owners))
    keys, values = jax.lax.map(lambda block: block.read_source(encoded), t5.decoder)
    return [store(cache, slots, KeyValues(keys[n], values[n])) for n, cache in enumerate(caches)]


def _stage(
    blocks: list[T5Block],
    caches: list[KeyValues],
    hidden: Hidden,
    own: Layout,
    sources: Layout,
    bias: Float[Array, "distances heads"],
) -> tuple[Hidden, list[KeyValues]]:
    unscaled = math.sqrt(blocks[0].config.head_dim)  # T5 does not scale its queries

    def attend_own(layer: int, queries: Heads, new: KeyValues) -> Attended:
        caches[layer] = store(caches[layer], own.slots, new)
        return paged_attention(queries * unscaled, caches[layer], own, bias=bias)

    def attend_source(layer: int, queries: Heads) -> Attended:
        return paged_attention(queries * unscaled, caches[layer], sources)

    for layer, block in enumerate(blocks):
        hidden = block(
            hidden, functools.partial(attend_own, layer), functools.partial(attend_source, layer)
        )
    return hidden, caches


def _choose(
    ends: T5Ends, hidden: Hidden, barred: Bool[Array, " vocab"], count: int
) -> tuple[Array, Array]:
    logits = ends.logits(ends.decoder_norm(hidden))
    best, tokens = jax.lax.top_k(jnp.where(barred, -jnp.inf, logits), count)
    if count == 1:  # greedy search needs no probabilities
        return best, tokens
    return best - jax.nn.logsumexp(logits, axis=1, keepdims=True), tokens
