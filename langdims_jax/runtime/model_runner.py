"""The compiled programs of a decoder.

A step is one call to embed, one call for each few layers and one call to sample. Layers differ only
in their weights, so they share a program, and compile time does not grow with depth.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from langdims_jax.hardware.compilation import compile_module, into_stages
from langdims_jax.models.attention import KeyValues, Window
from langdims_jax.models.decoder.network import Block, Decoder, DecoderEnds, reach_of, rotations
from langdims_jax.models.layers import Rotation
from langdims_jax.models.sites import Hidden, Intervention, Site, Units
from langdims_jax.runtime.kv_cache import CachingRunner, KVCache
from langdims_jax.runtime.paged_attention import paged_attention, store
from langdims_jax.runtime.sampling import Sampler
from langdims_jax.runtime.steps import ON_DEVICE, Step

States = dict[tuple[Site, int], Units]


class Draw(NamedTuple):
    """For each row of a decode step, where its new token goes and its random key."""

    slots: Int[np.ndarray, " rows"]
    keys: UInt32[np.ndarray, "rows 2"]


class Graft(NamedTuple):
    """Lets a step skip its first stages, by taking over what another step computed in them."""

    stage: int  # the first that runs
    hidden: Hidden  # the other step's input to that stage
    rows: Int[np.ndarray, " tokens"]  # each token's row in `hidden`
    slots: Int[np.ndarray, " tokens"]  # and its slot there


class ModelRunner(CachingRunner):
    def __init__(self, decoder: Decoder, mesh: Mesh, dtype: jnp.dtype) -> None:
        self.config = config = decoder.config
        super().__init__(
            config.layers, config.stored_heads(mesh.size), config.head_dim, mesh, dtype
        )
        stages = into_stages(list(decoder.blocks), self.sizes)
        self.span = len(stages[0])
        self._stages = [jax.tree.leaves(stage) for stage in stages]
        self._layers_below = self.put([np.int32(n * self.span) for n in range(len(stages) + 1)])
        self._ends = jax.tree.leaves(decoder.ends)

        same, by_head = self._everywhere, self._by_head
        jit = functools.partial(compile_module, compiler_options=self.sizes.compiler_options)
        self._embed = jit(_embed, decoder.ends, same, donate_argnums=1)
        self._sample = jit(_sample, decoder.ends, same, donate_argnums=1)
        self._logits = jit(DecoderEnds.logits, decoder.ends, same)
        self._stage = jit(
            _stage, stages[0], (same, by_head, same), donate_argnums=1, static_argnums=7
        )
        self._copy = jax.jit(_copy, out_shardings=by_head, donate_argnums=0)
        self._resume = jax.jit(_resume, out_shardings=same)

    def embed(
        self, cache: KVCache, step: Step, edit: Intervention | None
    ) -> tuple[Hidden, list[Rotation]]:
        hidden, angles, cache.tokens = self._embed(self._ends, cache.tokens, step, edit)
        return hidden, angles

    def run_stage(
        self,
        index: int,
        cache: KVCache,
        step: Step,
        edit: Intervention | None,
        hidden: Hidden,
        angles: list[Rotation],
        sites: tuple[Site, ...] = (),
    ) -> tuple[Hidden, States]:
        """Runs `span` layers, and also returns their states at `sites`."""
        weights, below = self._stages[index], self._layers_below[index]
        layers = self._layers_of(index)
        hidden, cache.layers[layers], seen = self._stage(
            weights, cache.layers[layers], hidden, angles, step, edit, below, sites
        )
        return hidden, {(site, index * self.span + 1 + n): x for (site, n), x in seen.items()}

    def forward(
        self, cache: KVCache, step: Step, edit: Intervention | None, graft: Graft | None = None
    ) -> list[Hidden]:
        """Runs a step to the last layer. Returns each stage's input, and the last one's output."""
        hidden, angles = self.embed(cache, step, edit)
        first = graft.stage if graft else 0
        if graft:
            rows, slots = self.put((graft.rows, graft.slots))
            for layers in map(self._layers_of, range(first)):
                cache.layers[layers] = self._copy(cache.layers[layers], slots, step.layout.slots)
            below = self._layers_below[first]
            hidden = self._resume(graft.hidden, rows, below, step.edit_ids, edit)
        passed = [hidden]
        for index in range(first, len(self._stages)):
            passed.append(self.run_stage(index, cache, step, edit, passed[-1], angles)[0])
        return passed

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return self._logits(self._ends, hidden)

    def sample(
        self, cache: KVCache, step: Step, hidden: Hidden, sampler: Sampler, draw: Draw
    ) -> Int[Array, " rows"]:
        chosen, cache.tokens = self._sample(self._ends, cache.tokens, step, hidden, sampler, draw)
        return chosen


def _embed(
    ends: DecoderEnds, stored: Int[Array, " slots"], step: Step, edit: Intervention | None
) -> tuple[Hidden, list[Rotation], Int[Array, " slots"]]:
    config, layout = ends.config, step.layout
    tokens = jnp.where(step.tokens == ON_DEVICE, stored[layout.slots], step.tokens)
    hidden = ends.embed(tokens)
    if edit is not None:
        hidden = edit(Site.RESIDUAL, jnp.int32(0), hidden, step.edit_ids)
    angles = rotations(config, layout.positions)
    return hidden, angles, stored.at[layout.slots].set(tokens)


def _stage(
    blocks: list[Block],
    caches: list[KeyValues],
    hidden: Hidden,
    angles: list[Rotation],
    step: Step,
    edit: Intervention | None,
    layers_below: Int[Array, ""],
    sites: tuple[Site, ...],
) -> tuple[Hidden, list[KeyValues], States]:
    seen: States = {}
    config = blocks[0].attention.config

    def tap(offset: int, site: Site, x: Units) -> Units:
        if edit is not None:
            x = edit(site, layers_below + 1 + offset, x, step.edit_ids)
        if site in sites:
            seen[site, offset] = x
        return x

    def attend(offset: int, window: Window, queries: Array, new: KeyValues) -> Units:
        caches[offset] = store(caches[offset], step.layout.slots, new)
        return paged_attention(
            queries, caches[offset], step.layout, window, cap=config.attention_cap
        )

    for offset, block in enumerate(blocks):
        turned, window = reach_of(config, layers_below + 1 + offset, angles)
        hidden = block(
            hidden,
            functools.partial(attend, offset, window),
            turned,
            functools.partial(tap, offset),
        )
    return hidden, caches, seen


def _copy(
    caches: list[KeyValues], sources: Int[Array, " tokens"], targets: Int[Array, " tokens"]
) -> list[KeyValues]:
    return jax.tree.map(lambda stored: stored.at[targets].set(stored[sources]), caches)


def _resume(
    hidden: Hidden,
    rows: Int[Array, " tokens"],
    layer: Int[Array, ""],
    edit_ids: Int[Array, " tokens"],
    edit: Intervention,
) -> Hidden:
    return edit(Site.RESIDUAL, layer, hidden[rows], edit_ids)


def _sample(
    ends: DecoderEnds,
    stored: Int[Array, " slots"],
    step: Step,
    hidden: Hidden,
    sampler: Sampler,
    draw: Draw,
) -> tuple[Int[Array, " rows"], Int[Array, " slots"]]:
    tables, reach = step.layout.tables, step.layout.reach
    written = jnp.arange(tables.shape[1]) < reach[:, None]
    history = stored[jnp.where(written, tables, tables[:, :1])]
    chosen = sampler.choose(ends.logits(hidden), history, jnp.asarray(draw.keys))
    return chosen, stored.at[draw.slots].set(chosen)
