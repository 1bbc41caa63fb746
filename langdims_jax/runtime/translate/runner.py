"""The compiled programs that translate. Sources and outputs share one KV cache."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.hardware.compilation import compile_module, into_stages
from langdims_jax.hardware.step_sizes import StepSizes, round_up, step_sizes_for
from langdims_jax.models.attention import KeyValues
from langdims_jax.models.sites import Hidden
from langdims_jax.models.t5.network import T5, Attended, Heads, T5Block, T5Ends, TokenGrid
from langdims_jax.runtime.kv_cache import CachingRunner, KVCache
from langdims_jax.runtime.packed_batch import PackedBatch
from langdims_jax.runtime.paged_attention import xla
from langdims_jax.runtime.paged_attention.layout import Layout, Stored, store
from langdims_jax.runtime.steps import Step
from langdims_jax.runtime.translate.beams import Beams

Rules = tuple[Int[Array, ""], Float[Array, ""]]  # the token limit and the length penalty


class _Places(NamedTuple):
    slots: Int[Array, " tokens"]
    own: Layout  # a run for each beam
    sources: Layout  # a run for each sentence, whose beams read its source together


class T5Runner(CachingRunner):
    def __init__(
        self, t5: T5, barred: Bool[np.ndarray, " vocab"], mesh: Mesh, dtype: jnp.dtype
    ) -> None:
        self.config = config = t5.ends.config
        # Beams share their past slot by slot, so a page is one slot on every device. A T5's steps
        # are short, and sizes between the powers of two would not repay their programs.
        sizes = step_sizes_for(dtype)
        decode = tuple(size for size in sizes.decode if size == round_up(size))
        sizes, windows = (
            dataclasses.replace(sizes, page=1, decode=decode),
            [None] * config.decoder_layers,
        )
        super().__init__(
            windows, [(config.heads, config.head_dim)] * len(windows), mesh, dtype, sizes
        )
        same, by_head = self._everywhere, self._by_head
        # A decode step that scanned over stacked weights would spend its time copying them.
        blocks = [
            jax.tree.map(lambda x, n=n: x[n], t5.decoder) for n in range(config.decoder_layers)
        ]
        stages = into_stages(blocks, self.sizes)
        self.span, self._stages = len(stages[0]), [jax.tree.leaves(stage) for stage in stages]
        self._whole, self._ends = jax.tree.leaves(t5), jax.tree.leaves(t5.ends)
        self._barred = jax.device_put(np.flatnonzero(barred), same)
        self._bias = t5.ends.bias(np.arange(config.max_distance + 1), causal=True)

        jit = functools.partial(compile_module, compiler_options=self.sizes.compiler_options)
        self._encode = jit(_encode, t5, by_head, donate_argnums=1)
        self._embed = jit(_embed, t5.ends, same)
        self._stage = jit(
            functools.update_wrapper(functools.partial(_stage, sizes), _stage),
            stages[0],
            (same, by_head),
            donate_argnums=1,
        )
        self._choose = jit(_choose, t5.ends, same, donate_argnums=1)

    def encode(self, cache: KVCache, rows: PackedBatch, slots: Int[np.ndarray, " tokens"]) -> None:
        """Stores, in `slots`, what each decoder layer reads from the sources."""
        cache.layers = self._encode(self._whole, cache.layers, rows, slots)

    def fresh_beams(self, *shape: int) -> Beams:
        return jax.jit(Beams.fresh, static_argnums=(0, 1, 2), out_shardings=self._everywhere)(
            *shape
        )

    def decode(
        self, cache: KVCache, step: Step, seats: Beams, rules: Rules
    ) -> tuple[Beams, Int[Array, "1 rows 1+length"]]:
        """Takes the searches of a step's sentences one token further."""
        hidden, beams, places = self._embed(self._ends, seats, step := self.put(step))
        for index, weights in enumerate(self._stages):
            layers = self._layers_of(index)
            hidden, cache.layers[layers] = self._stage(
                weights, cache.layers[layers], hidden, places, self._bias
            )
        return self._choose(self._ends, seats, step, hidden, beams, self._barred, rules)


def _encode(
    t5: T5, caches: list[Stored], rows: PackedBatch, slots: Int[Array, " tokens"]
) -> list[Stored]:
    encoded = t5.encode(TokenGrid.of(rows.tokens, rows.owners))
    keys, values = jax.lax.map(lambda block: block.read_source(encoded), t5.decoder)
    return [store(cache, slots, KeyValues(keys[n], values[n])) for n, cache in enumerate(caches)]


def _written(step: Step) -> Int[Array, " rows"]:
    """The tokens that each sentence's beams have so far."""
    parts = step.parts
    return jnp.maximum((parts.lengths - parts.seeds[:, 0]) // step.shape.tile - 1, 0)


def _embed(ends: T5Ends, seats: Beams, step: Step) -> tuple[Hidden, Beams, _Places]:
    parts, written, (_, width, length) = step.parts, _written(step), seats.tokens.shape
    rows, sources, slots = len(written), parts.seeds[:, 0], parts.slots[0]
    beams = jax.tree.map(
        lambda new, old: jnp.where(
            (written == 0).reshape(-1, *[1] * (new.ndim - 1)), new, old[parts.seats]
        ),
        Beams.fresh(rows, width, length),
        seats,
    )
    is_next = jnp.arange(length) == written[:, None, None]
    beams = beams._replace(slots=jnp.where(is_next, slots.reshape(rows, width, 1), beams.slots))
    last = beams.tokens[jnp.arange(rows), :, jnp.maximum(written - 1, 0)]
    tokens = jnp.where(written[:, None] == 0, ends.config.start_token, last)

    positions, firsts = (
        written.repeat(width),
        jnp.minimum(jnp.arange(rows * width + 1), parts.firsts[-1]),
    )
    own = Layout(positions, firsts, positions + 1, beams.slots.reshape(-1, length), 1, 1)
    # A query that stands at a source's last position sees all of it.
    read = Layout((sources - 1).repeat(width), parts.firsts, sources, parts.tables[0], 1, width)
    return ends.embed(tokens.ravel()), beams, _Places(slots, own, read)


def _stage(
    sizes: StepSizes,
    blocks: list[T5Block],
    caches: list[Stored],
    hidden: Hidden,
    places: _Places,
    bias: Float[Array, "distances heads"],
) -> tuple[Hidden, list[Stored]]:
    def attend_own(layer: int, queries: Heads, new: KeyValues) -> Attended:
        caches[layer] = store(caches[layer], places.slots, new)
        return xla.attend(sizes, queries, caches[layer], places.own, bias=bias).reshape(
            len(hidden), -1
        )

    def attend_source(layer: int, queries: Heads) -> Attended:
        return xla.attend(sizes, queries, caches[layer], places.sources, even=True).reshape(
            len(hidden), -1
        )

    for layer, block in enumerate(blocks):
        hidden = block(
            hidden, functools.partial(attend_own, layer), functools.partial(attend_source, layer)
        )
    return hidden, caches


def _choose(
    ends: T5Ends,
    seats: Beams,
    step: Step,
    hidden: Hidden,
    beams: Beams,
    barred: Int[Array, " n"],
    rules: Rules,
) -> tuple[Beams, Int[Array, "1 rows 1+length"]]:
    logits = ends.logits(ends.decoder_norm(hidden)).reshape(*beams.scores.shape, -1)
    beams, results = beams.advance(logits, barred, _written(step), ends.config.end_token, *rules)
    seats = jax.tree.map(lambda x, new: x.at[step.parts.seats].set(new, mode="drop"), seats, beams)
    return seats, results[None]
