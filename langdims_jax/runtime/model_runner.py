"""The compiled programs of a decoder.

A step is one call to embed, one call for each few layers and one call to sample. Layers differ only
in their weights, so they share a program, and compile time does not grow with depth.
"""

import concurrent.futures
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from langdims_jax.hardware.compilation import compile_module, into_stages
from langdims_jax.hardware.step_sizes import round_up, step_sizes_for
from langdims_jax.models.decoder.blocks import TokenInputs
from langdims_jax.models.decoder.network import Decoder, DecoderEnds
from langdims_jax.models.sites import Hidden, Intervention, Site
from langdims_jax.runtime import decoder_programs as programs
from langdims_jax.runtime.decoder_programs import Latest, LayerPlan, States
from langdims_jax.runtime.kv_cache import CachingRunner, KVCache
from langdims_jax.runtime.paged_attention.kernels import cached_heads, choose_kernel
from langdims_jax.runtime.sampling import Sampler
from langdims_jax.runtime.steps import Step, StepShape

_READ_IN_A_MILLISECOND = 3e9  # bytes of weights, on an H100; the host needs as long for a step


@dataclasses.dataclass
class Choosing:
    """A job's sampler, and the token that each seat was last given, which stays on the device."""

    sampler: Sampler
    latest: Latest


class Graft(NamedTuple):
    """Lets a step skip its first stages, by taking over what another step computed in them."""

    stage: int  # the first that runs
    hidden: Hidden  # the other step's input to that stage
    origins: Int[Array, "2 tokens"]  # each token's row in `hidden`, and its slot there


class _Weights(NamedTuple):
    ends: list[Array]
    stages: list[list[Array]]


class ModelRunner(CachingRunner):
    """`outline` is the decoder with shapes for arrays. `load` is called when they are needed."""

    def __init__(
        self, outline: Decoder, load: Callable[[], Decoder], mesh: Mesh, dtype: jnp.dtype
    ) -> None:
        self.config = config = outline.config
        layers, sizes = range(config.layers), step_sizes_for(dtype)
        blocks, backend = list(map(config.of_block, layers)), jax.default_backend()
        keyed = layers[: config.layers - config.keyless_layers]
        windows = [config.window if config.is_windowed(n) else None for n in keyed]
        heads = [(cached_heads(blocks[n], mesh.size, backend), blocks[n].head_dim) for n in keyed]
        super().__init__(windows, heads, mesh, dtype, sizes)
        self._outline, self._load = outline, load
        self.weight_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(outline))
        self.outruns_host = self.weight_bytes / mesh.size < _READ_IN_A_MILLISECOND
        kinds = list(dict.fromkeys(blocks))
        kernels = [choose_kernel(kind, mesh, dtype, sizes) for kind in kinds]
        structures = [jax.tree.structure(outline.blocks[blocks.index(kind)]) for kind in kinds]
        self.is_tiled = any(kernel.name == "xla" for kernel in kernels)
        stages = into_stages(list(layers), sizes, even=False)
        self.span, self.stages = len(stages[0]), len(stages)
        # By stage: each layer's kind, and the layer of the cache that it reads.
        self._reads = [[(kinds.index(blocks[n]), config.keys_block(n)) for n in x] for x in stages]
        self._compiled_ahead: set[Any] = set()

        same, by_head, options = self._everywhere, self._by_head, sizes.compiler_options
        jit = functools.partial(compile_module, compiler_options=options)
        self._embed = jit(programs.embed, outline.ends, same, donate_argnums=1)
        self._sample = jit(programs.sample, outline.ends, same, donate_argnums=1, static_argnums=6)
        self._on_ends = functools.cache(lambda function: jit(function, outline.ends, same))
        self._stage = jax.jit(
            programs.stage_program(list(zip(structures, kernels, strict=True))),
            out_shardings=(same, by_head, same),
            donate_argnums=1,
            static_argnums=(7, 8),
            compiler_options=options,
        )
        self._burst = jax.jit(
            self._steps,
            out_shardings=((by_head, same, same), same),
            donate_argnums=1,
            static_argnums=5,
            compiler_options=options,
        )
        self._copy = jax.jit(programs.copy, out_shardings=by_head, donate_argnums=0)
        self._with_marks = jax.jit(programs.with_marks, out_shardings=same)
        self._resume = jax.jit(programs.resume, out_shardings=same)

    @functools.cached_property
    def decoder(self) -> Decoder:
        return self._load()

    @functools.cached_property
    def _weights(self) -> _Weights:
        return self._leaves(self.decoder)

    @functools.cached_property
    def _layers_below(self) -> list[Int[Array, ""]]:
        return self.put(
            [np.int32(min(n * self.span, self.config.layers)) for n in range(self.stages + 1)]
        )

    def _leaves(self, decoder: Decoder) -> _Weights:
        stages = into_stages(list(decoder.blocks), self.sizes, even=False)
        return _Weights(jax.tree.leaves(decoder.ends), list(map(jax.tree.leaves, stages)))

    def _room(self, promised: int = 0) -> float:
        return super()._room(0 if "decoder" in vars(self) else self.weight_bytes)

    def embed(
        self, cache: KVCache, step: Step, edit: Intervention | None, latest: Latest | None = None
    ) -> tuple[Hidden, TokenInputs]:
        ends = self._weights.ends
        hidden, inputs, cache.tokens = self._embed(ends, cache.tokens, step, edit, latest)
        return hidden, inputs

    def run_stage(
        self,
        index: int,
        cache: KVCache,
        step: Step,
        edit: Intervention | None,
        hidden: Hidden,
        inputs: TokenInputs,
        sites: tuple[Site, ...] = (),
    ) -> tuple[Hidden, States]:
        """Runs `span` layers, and also returns their states at `sites`."""
        weights, below = self._weights.stages[index], self._layers_below[index]
        used = sorted({layer for _, layer in self._reads[index]})
        plans = tuple(
            LayerPlan(kind, used.index(n), cache.windows[n]) for kind, n in self._reads[index]
        )
        hidden, stored, seen = self._stage(
            weights,
            [cache.layers[n] for n in used],
            hidden,
            inputs,
            step,
            edit,
            below,
            plans,
            sites,
        )
        for layer, each in zip(used, stored, strict=True):
            cache.layers[layer] = each
        return hidden, {(site, index * self.span + 1 + n): x for (site, n), x in seen.items()}

    def forward(
        self,
        cache: KVCache,
        step: Step,
        edit: Intervention | None,
        latest: Latest | None = None,
        graft: Graft | None = None,
    ) -> list[Hidden]:
        """Runs a step to the last layer. Returns each stage's input, and the last one's output."""
        hidden, inputs = self.embed(cache, step, edit, latest)
        first = graft.stage if graft else 0
        if graft:
            for layers in map(self._layers_of, range(first)):
                cache.layers[layers] = self._copy(cache.layers[layers], graft.origins, step)
            below = self._layers_below[first]
            hidden = self._resume(graft.hidden, graft.origins, below, step, edit)
        passed = [hidden]
        for index in range(first, self.stages):
            passed.append(self.run_stage(index, cache, step, edit, passed[-1], inputs)[0])
        return passed

    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        return self.with_ends(DecoderEnds.logits, hidden)

    def with_ends(self, function: Callable, *arguments: Any) -> Any:
        """Calls a function of the `DecoderEnds` and these arguments, compiled."""
        return self._on_ends(function)(self._weights.ends, *arguments)

    def run(
        self,
        cache: KVCache,
        steps: Sequence[Step],
        edit: Intervention | None,
        choosing: Choosing,
        rows: int,
    ) -> Int[Array, "steps rows"] | None:
        """Runs steps of one shape in one upload, and chooses tokens for their first `rows`."""
        shape = steps[0].shape
        if not steps[1:]:
            # On an accelerator spare rows cost less than another program does.
            rows = rows and (
                shape.runs
                if self.sizes.compiles_ahead
                else min(round_up(rows, self.sizes.decode), shape.runs)
            )
            return self._step(cache, self.put(steps[0]), edit, choosing, rows)
        stacked = self.put(Step(np.stack([step.data for step in steps]), shape))
        state = cache.layers, cache.tokens, choosing.latest
        state, chosen = self._burst(
            self._weights, state, stacked, edit, choosing.sampler, tuple(cache.windows)
        )
        cache.layers, cache.tokens, choosing.latest = state
        return chosen

    def _step(
        self, cache: KVCache, step: Step, edit: Intervention | None, choosing: Choosing, rows: int
    ) -> Int[Array, "1 rows"] | None:
        latest: Latest | None = choosing.latest
        if choosing.sampler.guard:
            step, latest = self._with_marks(step, latest), None
        hidden = self.forward(cache, step, edit, latest)[-1]
        if not rows:
            return None
        chosen, choosing.latest = self._sample(
            self._weights.ends, choosing.latest, cache.tokens, step, hidden, choosing.sampler, rows
        )
        return chosen

    def _steps(
        self,
        weights: _Weights,
        state: Any,
        steps: Step,
        edit: Intervention | None,
        sampler: Sampler,
        windows: tuple,
    ) -> tuple[Any, Int[Array, "steps rows"]]:
        inner = self._with(weights, lambda program: program.__wrapped__)
        inner._layers_below = [jnp.int32(n * self.span) for n in range(self.stages)]

        def one(state: Any, step: Step) -> tuple[Any, Array]:
            cache, choosing = (
                KVCache([], list(windows), state[1], state[0], 0),
                Choosing(sampler, state[2]),
            )
            chosen = inner._step(cache, step, edit, choosing, step.shape.runs)
            assert chosen is not None
            return (cache.layers, cache.tokens, choosing.latest), chosen[0]

        return jax.lax.scan(one, state, steps)

    def _with(self, weights: _Weights, wrap: Callable[[Any], Any]) -> ModelRunner:
        """This runner with other weights, and with each program of a step wrapped."""
        other = copy.copy(self)
        other._weights = weights
        for name in ("_with_marks", "_embed", "_stage", "_sample"):
            setattr(other, name, wrap(getattr(self, name)))
        return other

    def trace(
        self, cache: KVCache, shape: StepShape, edit: Intervention | None, choosing: Choosing
    ) -> list[jax.stages.Traced]:
        """Each call of a step, traced and not run. It needs no weights."""
        calls = []

        def traced(program: Any, *arguments: Any) -> Any:
            calls.append(program.trace(*arguments))
            outputs = jax.tree.map(functools.partial(_placed, self._everywhere), calls[-1].out_info)
            if program is self._stage:  # the cache stays as it is
                return outputs[0], arguments[1], outputs[2]
            return outputs

        dry = self._with(self._leaves(self._outline), lambda x: functools.partial(traced, x))
        step = Step(_placed(self._everywhere, Step.empty(shape).data), shape)
        dry._step(
            dataclasses.replace(cache, layers=[*cache.layers]),
            step,
            edit,
            copy.copy(choosing),
            shape.runs,
        )
        return calls

    def compile_ahead(
        self,
        cache: KVCache,
        shapes: Iterable[StepShape],
        edit: Intervention | None,
        choosing: Choosing,
    ) -> None:
        """Compiles all shapes side by side, while the weights load."""
        arrays, structure = jax.tree.flatten((edit, choosing.sampler, choosing.latest))
        job = structure, *(x.shape for x in arrays), *cache.pools
        new = sorted(shape for shape in shapes if (job, shape) not in self._compiled_ahead)
        self._compiled_ahead.update((job, shape) for shape in new)
        _ = self._layers_below

        def compile_step(shape: StepShape) -> None:
            for call in self.trace(cache, shape, edit, choosing):
                call.lower().compile()

        pool = concurrent.futures.ThreadPoolExecutor()
        try:
            compiled = pool.map(compile_step, new)
            _ = self._weights
            list(compiled)
        finally:
            pool.shutdown(cancel_futures=True)


def _placed(sharding: NamedSharding, like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)
