"""How work is cut into steps on each kind of device."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class StepSizes:
    """How work is cut into steps. Each size is a compiled shape."""

    decode: tuple[int, ...]  # rows of a step that only decodes; the last is the default batch size
    prefill: tuple[int, ...]  # tokens of a step that reads prompts too
    step_cost: int  # tokens that take as long as one more step does
    page: int  # slots of the cache that are handed out together
    tile: int  # prompt tokens that attend together, in plain XLA
    key_chunk: int  # keys that it gathers at a time
    gather_bytes: int  # limit on those gathered keys
    layers_per_call: int
    lookahead: int  # steps launched before the host reads a result
    burst: int  # decode steps of one dispatch, where the host would be the limit
    compiles_ahead: bool  # all of a job's shapes, side by side
    encoder: tuple[int, ...]  # tokens of an encoder's step
    scored: int  # tokens of given text whose logits are taken together
    compiler_options: dict[str, bool] | None = None


# Every padded row costs arithmetic, so sizes are dense; one block compiles quickly.
CPU = StepSizes(
    decode=(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256),
    prefill=(32, 64, 128, 256, 512),
    step_cost=8,
    page=1,
    tile=16,
    key_chunk=32,
    gather_bytes=1 << 20,
    layers_per_call=1,
    lookahead=0,
    burst=1,
    compiles_ahead=False,
    encoder=(32, 64, 128, 256, 512),
    scored=64,
)
ACCELERATOR = StepSizes(
    decode=(8, 32, 64, 128, 192, 256),
    prefill=(64, 128, 192, 256, 512, 1024, 2048),
    step_cost=64,
    page=16,
    tile=32,
    key_chunk=512,
    gather_bytes=1 << 30,
    layers_per_call=8,
    lookahead=1,
    burst=4,
    compiles_ahead=True,
    encoder=(8192,),
    scored=256,
)


def step_sizes_for(dtype: jnp.dtype, backend: str | None = None) -> StepSizes:
    match backend or jax.default_backend(), dtype == jnp.float32:
        case "cpu", True:
            return CPU
        case "cpu", False:  # a bfloat16 product with one row is ten times slower than with two
            return dataclasses.replace(CPU, decode=tuple(n for n in CPU.decode if n > 1))
        case "gpu", True:  # left to tune float32 products, the compiler takes half a minute
            options = {"xla_gpu_enable_triton_gemm": False}
            return dataclasses.replace(ACCELERATOR, compiler_options=options)
    return ACCELERATOR


def fit_step(wanted: int, sizes: Sequence[int], padding: int, above: int = 0) -> int:
    """The size that holds `wanted` tokens. If that adds more than `padding` and a tenth, it is the
    one before, as long as that is `above` so many; the rest waits for the next step."""
    size = round_up(min(wanted, sizes[-1]), sizes)
    smaller = [each for each in sizes if above < each <= wanted]
    return smaller[-1] if smaller and size - wanted > max(padding, size // 10) else size


def round_up(size: int, sizes: Sequence[int] = ()) -> int:
    """The first of `sizes` that holds `size`; past them, the next power of two."""
    return next((bound for bound in sizes if bound >= size), 1 << (size - 1).bit_length())
