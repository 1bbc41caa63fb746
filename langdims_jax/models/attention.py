"""Attention without a cache, over rows of whole sequences."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from langdims_jax.hardware.self_check import agrees
from langdims_jax.models.layers import Dropout, contract, soft_cap

Window = int | Int[Array, ""] | None


class KeyValues(NamedTuple):
    keys: Float[Array, "*tokens kv_heads head_dim"]
    values: Float[Array, "*tokens kv_heads head_dim"]


def as_rows(
    tokens: Int[ArrayLike, "*batch length"], mask: ArrayLike | None
) -> tuple[Int[Array, "rows length"], Int[Array, "rows length"], Int[Array, "rows length"]]:
    """Tokens, positions and owners. Padding, where `mask` is false, has the owner -1."""
    rows = jnp.asarray(tokens).reshape(-1, np.shape(tokens)[-1])
    real = jnp.ones_like(rows) if mask is None else jnp.asarray(mask, int).reshape(rows.shape)
    return rows, jnp.maximum(real.cumsum(1) - 1, 0), real - 1


def attend_densely(
    queries: Float[Array, "rows queries heads head_dim"],
    seen: KeyValues,
    visible: Bool[Any, "rows #queries keys"],
    dtype: jnp.dtype,
    scale: float = 1.0,
    bias: Float[Array, "heads queries keys"] | None = None,
    cap: float | None = None,
    drop: Dropout | None = None,
) -> Float[Array, "rows*queries heads*head_dim"]:
    """For encoders, T5 and fits. `dtype` is the model's.

    cuDNN takes neither float32, a cap nor our dropout. A split model stays with plain XLA too.
    """
    shapes = queries.shape[1:], seen.keys.shape[1:], bias is not None
    is_simple = dtype == jnp.bfloat16 and not cap and not (drop and drop.is_active)
    kernel = is_simple and jax.typeof(queries).sharding.mesh.size <= 1 and _dense_kernel()
    if kernel and _works(kernel, *shapes):
        attended = _fused(kernel, queries, seen, bias, visible, scale)
    else:
        attended = _plain(queries, seen, bias, visible, scale, cap, drop)
    return attended.reshape(math.prod(attended.shape[:2]), -1)


def _dense_kernel() -> Literal["cudnn", "xla"] | None:
    return "cudnn" if jax.default_backend() == "gpu" else None


def _plain(
    queries: Array,
    seen: KeyValues,
    bias: Array | None,
    visible: Array,
    scale: float,
    cap: float | None = None,
    drop: Dropout | None = None,
) -> Array:
    """On a CPU this takes half the time of the library's version, which keeps the heads inside."""
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, *seen))
    scores = soft_cap(contract("rhqd,rhkd->rhqk", queries, keys) * scale, cap)
    scores += jnp.where(visible[:, None], 0.0 if bias is None else bias, -1e30)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    attended = contract("rhqk,rhkd->rhqd", drop(weights) if drop else weights, values)
    return (attended / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


def _fused(
    kernel: Any, queries: Array, seen: KeyValues, bias: Array | None, visible: Array, scale: float
) -> Array:
    queries, keys, values, bias = jax.tree.map(
        lambda x: x.astype(jnp.bfloat16), (queries, *seen, bias)
    )
    mask = jnp.broadcast_to(visible, (*queries.shape[:2], keys.shape[1]))[:, None]
    attend = functools.partial(jax.nn.dot_product_attention, scale=scale, implementation=kernel)
    return attend(queries, keys, values, bias, mask).astype(jnp.float32)


@functools.cache
def _works(kernel: str, asking: tuple[int, ...], asked: tuple[int, ...], has_bias: bool) -> bool:
    """Tries two rows of these shapes, with every gradient."""
    rng, (length, heads, head_dim) = np.random.default_rng(0), asking
    draws: Any = (rng.standard_normal((2, *x), np.float32) for x in (asking, asked, asked))
    queries, *seen = draws
    bias = rng.standard_normal((heads, length, asked[0]), np.float32) if has_bias else None
    visible = (rng.random((2, length, asked[0])) < 0.7) | (np.arange(asked[0]) == 0)

    @functools.partial(jax.jit, static_argnums=0)
    def trial(attend: Callable, visible: Array, *inputs: Any) -> Any:
        attended, backward = jax.vjp(lambda *x: attend(*x, visible, head_dim**-0.5), *inputs)
        return attended, backward(inputs[0])

    inputs, fused = (visible, queries, KeyValues(*seen), bias), functools.partial(_fused, kernel)
    return agrees(
        "cuDNN's attention", lambda: trial(fused, *inputs), lambda: trial(_plain, *inputs)
    )
