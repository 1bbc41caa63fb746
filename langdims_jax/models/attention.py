"""Attention without a cache, over rows of whole sequences."""

import math
import os
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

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


def fused_kernel(dtype: jnp.dtype) -> Literal["cudnn", "xla"] | None:
    """cuDNN's attention takes no float32. It is opt-in because its gain here is unmeasured."""
    is_wanted = os.environ.get("LANGDIMS_FUSED_ATTENTION") == "1"
    return (
        "cudnn" if is_wanted and dtype != jnp.float32 and jax.default_backend() == "gpu" else None
    )


def attend_within_rows(
    queries: Float[Array, "tokens heads head_dim"],
    seen: KeyValues,
    sentences: Int[Array, "rows length"],
    dtype: jnp.dtype,
) -> Float[Array, "tokens heads*head_dim"]:
    """Lets each token attend, both ways, to the tokens of its row that are of its sentence."""
    _, heads, head_dim = queries.shape
    queries, keys, values = (
        x.reshape(*sentences.shape, heads, head_dim).astype(dtype) for x in (queries, *seen)
    )
    visible = sentences[:, None, :, None] == sentences[:, None, None, :]
    if kernel := fused_kernel(dtype):
        attended = jax.nn.dot_product_attention(
            queries, keys, values, mask=visible, implementation=kernel
        )
        return attended.reshape(sentences.size, -1)
    bias = jnp.where(visible, 0.0, -jnp.inf)
    return attend_densely(queries, KeyValues(keys, values), bias, scale=head_dim**-0.5)


def attend_densely(
    queries: Float[Array, "rows queries heads head_dim"],
    seen: KeyValues,
    bias: Float[Array, "#rows #heads #queries keys"],
    drop: Dropout | None = None,
    scale: float = 1.0,
    cap: float | None = None,
) -> Float[Array, "rows*queries heads*head_dim"]:
    """On a CPU this takes half the time of the library's version, which keeps the heads inside."""
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, *seen))
    scores = soft_cap(contract("rhqd,rhkd->rhqk", queries, keys) * scale, cap) + bias
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    attended = contract("rhqk,rhkd->rhqd", drop(weights) if drop else weights, values)
    attended = (attended / weights.sum(-1, keepdims=True)).swapaxes(1, 2)
    return attended.reshape(math.prod(attended.shape[:2]), -1)
