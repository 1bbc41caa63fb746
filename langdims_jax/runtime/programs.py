"""The compiled programs of a decoder, and the pool of key-value slots that they work on.

A step is one call to embed, one call for each few layers and one call to sample. Layers differ only
in their weights, so they share a program, and compile time does not grow with depth.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, UInt32

from langdims_jax.errors import InputError
from langdims_jax.models.attention import KeyValues, Window, recall, storage_type, store
from langdims_jax.models.decoder import Block, Decoder, Vocabulary, reach_of, rotations
from langdims_jax.models.layers import Rotation
from langdims_jax.models.sites import Hidden, Intervention, Site, Units
from langdims_jax.models.weights import MODEL_AXIS
from langdims_jax.runtime.devices import (
    Plan,
    cache_share,
    free_bytes,
    plan_for,
    put,
    replicated,
    round_up,
)
from langdims_jax.runtime.sampling import Sampler
from langdims_jax.runtime.steps import ON_DEVICE, Step

States = dict[tuple[Site, int], Units]


@dataclasses.dataclass
class Pool:
    """What each slot holds: a token, and its keys and values at every layer."""

    tokens: Int[Array, " slots"]
    stages: list[list[KeyValues]]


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


class Programs:
    def __init__(self, decoder: Decoder, mesh: Mesh, dtype: jnp.dtype) -> None:
        self.config, self.plan = decoder.config, plan_for(dtype)
        self._heads = self.config.stored_heads(mesh.size)
        self.key_bytes = self._heads * self.config.head_dim * dtype.itemsize
        self._mesh, self._dtype = mesh, storage_type(dtype)
        self._everywhere = replicated(mesh)
        self._by_head = NamedSharding(mesh, PartitionSpec(None, MODEL_AXIS, None))
        self._spare: Pool | None = None

        stages = into_stages(list(decoder.blocks), self.plan)
        self.span = len(stages[0])
        self._stages = [jax.tree.leaves(stage) for stage in stages]
        self._layers_below = self.put([np.int32(n * self.span) for n in range(len(stages) + 1)])
        self._vocabulary = jax.tree.leaves(decoder.vocabulary)

        same, by_head = self._everywhere, self._by_head
        jit = functools.partial(compile_module, compiler_options=self.plan.compiler_options)
        self._embed = jit(_embed, decoder.vocabulary, same, donate_argnums=1)
        self._sample = jit(_sample, decoder.vocabulary, same, donate_argnums=1)
        self._logits = jit(Vocabulary.logits, decoder.vocabulary, same)
        self._stage = jit(
            _stage, stages[0], (same, by_head, same), donate_argnums=1, static_argnums=7
        )
        self._copy = jax.jit(_copy, out_shardings=by_head, donate_argnums=0)
        self._resume = jax.jit(_resume, out_shardings=same)

    def put(self, tree: Any) -> Any:
        return put(tree, self._everywhere)

    def embed(
        self, pool: Pool, step: Step, edit: Intervention | None
    ) -> tuple[Hidden, list[Rotation]]:
        hidden, angles, pool.tokens = self._embed(self._vocabulary, pool.tokens, step, edit)
        return hidden, angles

    def run_stage(
        self,
        index: int,
        pool: Pool,
        step: Step,
        edit: Intervention | None,
        hidden: Hidden,
        angles: list[Rotation],
        sites: tuple[Site, ...] = (),
    ) -> tuple[Hidden, States]:
        """Runs `span` layers, and also returns their states at `sites`."""
        weights, below = self._stages[index], self._layers_below[index]
        hidden, pool.stages[index], seen = self._stage(
            weights, pool.stages[index], hidden, angles, step, edit, below, sites
        )
        return hidden, {(site, index * self.span + 1 + n): x for (site, n), x in seen.items()}

    def forward(
        self, pool: Pool, step: Step, edit: Intervention | None, graft: Graft | None = None
    ) -> list[Hidden]:
        """Runs a step to the last layer. Returns each stage's input, and the last one's output."""
        hidden, angles = self.embed(pool, step, edit)
        first = graft.stage if graft else 0
        if graft:
            rows, slots = self.put((graft.rows, graft.slots))
            for index in range(first):
                pool.stages[index] = self._copy(pool.stages[index], slots, step.layout.slots)
            below = self._layers_below[first]
            hidden = self._resume(graft.hidden, rows, below, step.settings, edit)
        passed = [hidden]
        for index in range(first, len(self._stages)):
            passed.append(self.run_stage(index, pool, step, edit, passed[-1], angles)[0])
        return passed

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return self._logits(self._vocabulary, hidden)

    def sample(
        self, pool: Pool, step: Step, hidden: Hidden, sampler: Sampler, draw: Draw
    ) -> Int[Array, " rows"]:
        chosen, pool.tokens = self._sample(
            self._vocabulary, pool.tokens, step, hidden, sampler, draw
        )
        return chosen

    def borrow_pool(self, wanted: int, needed: int) -> Pool:
        """A pool of `wanted` slots, or as many as fit in memory but at least `needed`."""
        pool, self._spare = self._spare, None
        if pool is not None and len(pool.tokens) >= wanted:
            return pool
        del pool
        slot_bytes = 2 * self.config.layers * self.key_bytes
        fitting = int(cache_share(jax.default_backend()) * free_bytes(self._mesh)) // slot_bytes
        if fitting < needed:
            raise InputError(
                f"The longest sequence needs {needed * slot_bytes / 1e9:.1f} GB of cache, which "
                "does not fit in memory. Shorten it or lower max_new_tokens."
            )
        # Sizes are rounded, since the pool's size is part of each compiled shape.
        grain = round_up(max(wanted, 2048)) // 4
        slots = -(-wanted // grain) * grain
        if slots > fitting:
            slots = max(needed, fitting - fitting % max(1, round_up(fitting) // 8))
        shape = (slots, self._heads, self.config.head_dim)
        zeros = jax.jit(
            functools.partial(jnp.zeros, shape, self._dtype), out_shardings=self._by_head
        )
        stages = [[KeyValues(zeros(), zeros()) for _ in range(self.span)] for _ in self._stages]
        return Pool(self.put(np.zeros(slots, np.int32)), stages)

    def return_pool(self, pool: Pool) -> None:
        """Keeps the pool for the next job, which then needs no new memory and no new shapes."""
        self._spare = pool


def into_stages(blocks: list[Any], plan: Plan) -> list[list[Any]]:
    """Equal runs of blocks, so that one program serves them all."""
    span = max(n for n in range(1, plan.layers_per_call + 1) if len(blocks) % n == 0)
    return [blocks[start : start + span] for start in range(0, len(blocks), span)]


def compile_module(function: Callable, module: Any, out_shardings: Any, **options: Any) -> Callable:
    """Jits a function of a module as one of its bare arrays, which are far quicker to pass."""
    structure = jax.tree.structure(module)

    def program(arrays: list[Array], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, arrays), *arguments)

    program.__name__ = function.__name__
    return jax.jit(program, out_shardings=out_shardings, **options)


def _embed(
    vocabulary: Vocabulary, stored: Int[Array, " slots"], step: Step, edit: Intervention | None
) -> tuple[Hidden, list[Rotation], Int[Array, " slots"]]:
    config, layout = vocabulary.config, step.layout
    tokens = jnp.where(step.tokens == ON_DEVICE, stored[layout.slots], step.tokens)
    hidden = vocabulary.embed(tokens)
    if edit is not None:
        hidden = edit(Site.RESIDUAL, jnp.int32(0), hidden, step.settings)
    angles = rotations(config, layout.positions)
    return hidden, angles, stored.at[layout.slots].set(tokens)


def _stage(
    blocks: list[Block],
    pools: list[KeyValues],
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
            x = edit(site, layers_below + 1 + offset, x, step.settings)
        if site in sites:
            seen[site, offset] = x
        return x

    def attend(offset: int, window: Window, queries: Array, new: KeyValues) -> Units:
        pools[offset] = store(pools[offset], step.layout.slots, new)
        return recall(queries, pools[offset], step.layout, window, cap=config.attention_cap)

    for offset, block in enumerate(blocks):
        turned, window = reach_of(config, layers_below + 1 + offset, angles)
        hidden = block(
            hidden,
            functools.partial(attend, offset, window),
            turned,
            functools.partial(tap, offset),
        )
    return hidden, pools, seen


def _copy(
    pools: list[KeyValues], sources: Int[Array, " tokens"], targets: Int[Array, " tokens"]
) -> list[KeyValues]:
    return jax.tree.map(lambda stored: stored.at[targets].set(stored[sources]), pools)


def _resume(
    hidden: Hidden,
    rows: Int[Array, " tokens"],
    layer: Int[Array, ""],
    settings: Int[Array, " tokens"],
    edit: Intervention,
) -> Hidden:
    return edit(Site.RESIDUAL, layer, hidden[rows], settings)


def _sample(
    vocabulary: Vocabulary,
    stored: Int[Array, " slots"],
    step: Step,
    hidden: Hidden,
    sampler: Sampler,
    draw: Draw,
) -> tuple[Int[Array, " rows"], Int[Array, " slots"]]:
    tables, reach = step.layout.tables, step.layout.reach
    written = jnp.arange(tables.shape[1]) < reach[:, None]
    history = stored[jnp.where(written, tables, tables[:, :1])]
    chosen = sampler.choose(vocabulary.logits(hidden), history, jnp.asarray(draw.keys))
    return chosen, stored.at[draw.slots].set(chosen)
