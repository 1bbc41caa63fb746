"""The pure functions that a decoder's step is made of, which `ModelRunner` compiles."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from langdims_jax.models.attention import KeyValues
from langdims_jax.models.decoder.blocks import Block, TokenInputs
from langdims_jax.models.decoder.network import DecoderEnds
from langdims_jax.models.sites import PAUSED, Hidden, Intervention, Site, Units
from langdims_jax.runtime.generate.guard import Marks
from langdims_jax.runtime.paged_attention.kernels import Kernel
from langdims_jax.runtime.paged_attention.layout import Stored, store, with_heads
from langdims_jax.runtime.sampling import Sampler, log_probs_of
from langdims_jax.runtime.steps import Step

States = dict[tuple[Site, int], Units]
Latest = Int[Array, "seats *own"]  # the token that each was last given, and then any marks


def with_marks(step: Step, latest: Latest) -> Step:
    """Under a guard, a token that is still on the device brings its marks, and may be paused."""
    parts, runs = step.parts, step.shape.runs
    pending, own = parts.tokens < 0, latest[jnp.maximum(~parts.tokens, 0)]
    paused = PAUSED * Marks(*own[:, 1:].T).paused
    parts = parts._replace(
        tokens=jnp.where(pending, own[:, 0], parts.tokens),
        edit_ids=jnp.where(pending, parts.edit_ids | paused, parts.edit_ids),
        marks=jnp.where(pending[:runs, None], own[:runs, 1:], parts.marks),
    )
    return Step(jnp.concatenate([part.ravel() for part in parts]), step.shape)


def embed(
    ends: DecoderEnds,
    stored: Int[Array, " slots"],
    step: Step,
    edit: Intervention | None,
    latest: Latest | None,
) -> tuple[Hidden, TokenInputs, Int[Array, " slots"]]:
    parts = step.parts
    tokens = (
        parts.tokens
        if latest is None
        else jnp.where(parts.tokens < 0, latest[~parts.tokens], parts.tokens)
    )
    hidden, inputs, _ = ends.embed(tokens, parts.positions)
    if edit is not None:
        hidden = edit(Site.RESIDUAL, jnp.int32(0), hidden, parts.edit_ids)
    return hidden, inputs, stored.at[parts.slots[0]].set(tokens)


class LayerPlan(NamedTuple):
    """What a layer's program depends on, beside the shapes of its arrays."""

    kind: int  # of block
    cache: int  # among its stage's
    window: int | None


def stage_program(kinds: Sequence[tuple[Any, Kernel]]) -> Callable:
    """A kind is a block's structure and kernel. The inner program is traced once for each."""

    @functools.partial(jax.jit, static_argnums=(0, 8, 9))
    def layer(kind: int, arrays: list[Array], *arguments: Any) -> Any:
        structure, kernel = kinds[kind]
        return _layer(kernel, jax.tree.unflatten(structure, arrays), *arguments)

    def stage(
        arrays: list[Array],
        caches: list[Stored],
        hidden: Hidden,
        inputs: TokenInputs,
        step: Step,
        edit: Intervention | None,
        layers_below: Int[Array, ""],
        plans: tuple[LayerPlan, ...],
        sites: tuple[Site, ...],
    ) -> tuple[Hidden, list[Stored], States]:
        states, weights = States(), iter(arrays)
        for n, (kind, cache, window) in enumerate(plans):
            own, number = (
                [*itertools.islice(weights, kinds[kind][0].num_leaves)],
                layers_below + 1 + n,
            )
            hidden, caches[cache], seen = layer(
                kind, own, caches[cache], hidden, inputs, step, edit, number, window, sites
            )
            states |= {(site, n): x for site, x in seen.items()}
        return hidden, caches, states

    return stage


def _layer(
    kernel: Kernel,
    block: Block,
    stored: Stored,
    hidden: Hidden,
    inputs: TokenInputs,
    step: Step,
    edit: Intervention | None,
    number: Int[Array, ""],
    window: int | None,
    sites: tuple[Site, ...],
) -> tuple[Hidden, Stored, dict[Site, Units]]:
    config, parts, pool, seen = block.attention.config, step.parts, -bool(window), {}

    def tap(site: Site, x: Units) -> Units:
        if edit is not None:
            x = edit(site, number, x, parts.edit_ids)
        if site in sites:
            seen[site] = x
        return x

    def attend(queries: Array, new: KeyValues | None) -> Units:
        nonlocal stored
        shards, cached = block.attention.qkv.shards, stored.shape[1] // 2
        if new:
            padded = KeyValues(*(with_heads(x, cached, shards) for x in new))
            stored = store(stored, parts.slots[pool], padded)
        group = config.heads // config.stored_heads(shards)
        scaled = with_heads(queries / config.head_dim**0.5, group * cached, shards)
        attended = kernel.attend(scaled, stored, step.layout(pool), window, config.attention_cap)
        return with_heads(attended, config.heads, shards).reshape(len(queries), -1)

    hidden = block(hidden, attend, inputs.at(config, number), tap)
    return hidden, stored, seen


def copy(caches: list[Stored], origins: Int[Array, "2 tokens"], step: Step) -> list[Stored]:
    return [stored.at[step.parts.slots[0]].set(stored[origins[1]]) for stored in caches]


def resume(
    hidden: Hidden,
    origins: Int[Array, "2 tokens"],
    layer: Int[Array, ""],
    step: Step,
    edit: Intervention,
) -> Hidden:
    return edit(Site.RESIDUAL, layer, hidden[origins[0]], step.parts.edit_ids)


def sample(
    ends: DecoderEnds,
    latest: Latest,
    stored: Int[Array, " slots"],
    step: Step,
    hidden: Hidden,
    sampler: Sampler,
    rows: int,
) -> tuple[Int[Array, "1 rows *own"], Latest]:
    """Each token is followed by any marks, and then by any log-probability, as bits."""
    parts, page = step.parts, step.shape.page
    history = stored.reshape(-1, page)[parts.tables[0, :rows]].reshape(rows, -1)
    written = jnp.arange(history.shape[1]) < parts.lengths[:rows, None]
    history = jnp.where(written, history, history[:, :1])
    logits = ends.logits(hidden[:rows])
    chosen = sampler.choose(logits, history, parts.seeds[:rows].view(jnp.uint32))
    found = kept = chosen
    if sampler.guard:
        marks = sampler.guard.advance(parts.marks[:rows], chosen, history)
        found = kept = jnp.column_stack([chosen, marks])
    if sampler.scores is not None:
        found = jnp.column_stack([kept, log_probs_of(logits, chosen[:, None]).view(jnp.int32)])
    return found[None], latest.at[parts.seats[:rows]].set(kept, mode="drop")
