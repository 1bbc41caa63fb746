"""How work is cut into steps on each kind of device."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class StepSizes:
    """How work is cut into steps. Each size is a compiled shape."""

    decode: tuple[int, ...]  # rows of a decode step; the last is the default batch size
    prefill: tuple[int, ...]  # prompt tokens of a prefill step
    tile: int  # prompt tokens that attend together
    min_keys: int  # the narrowest slot table
    key_chunk: int  # keys gathered at a time
    gather_bytes: int  # limit on those gathered keys
    layers_per_call: int
    lookahead: int  # decode steps launched before the host reads a result
    encoder: tuple[int, ...]  # tokens of an encoder's step
    compiler_options: Mapping[str, bool] | None = None


def step_sizes_for(dtype: jnp.dtype, backend: str | None = None) -> StepSizes:
    backend = backend or jax.default_backend()
    if backend == "cpu":
        # Every padded row costs arithmetic, so sizes are dense; one block compiles quickly.
        # A bfloat16 product with one row is ten times slower than one with two.
        small, large = ((1,), ()) if dtype == jnp.float32 else ((), (96, 128))
        return StepSizes(
            decode=(*small, 2, 4, 8, 16, 24, 32, 48, 64, *large),
            prefill=(32, 64, 128, 256),
            tile=16,
            min_keys=256,
            key_chunk=32,
            gather_bytes=1 << 20,
            layers_per_call=1,
            lookahead=0,
            encoder=(32, 64, 128, 256, 512),
        )
    # Left to tune its own float32 products, the compiler takes half a minute on a 7B model.
    slow_tuning = backend == "gpu" and dtype == jnp.float32
    return StepSizes(
        decode=(4, 16, 64, 128, 256),
        prefill=(128, 2048),
        tile=32,
        min_keys=128,
        key_chunk=512,
        gather_bytes=1 << 30,
        layers_per_call=4,
        lookahead=1,
        encoder=(8192,),
        compiler_options={"xla_gpu_enable_triton_gemm": False} if slow_tuning else None,
    )


def round_up(size: int, sizes: Sequence[int] = ()) -> int:
    """The first of `sizes` that holds `size`; past them, the next power of two."""
    return next((bound for bound in sizes if bound >= size), 1 << (size - 1).bit_length())
