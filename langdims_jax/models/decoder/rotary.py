"""Rotary positions."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langdims_jax.models.decoder.config import Rope

Rotation = tuple[Float[Array, "tokens 1 half"], Float[Array, "tokens 1 half"]]


def rotation(positions: Int[Array, " tokens"], rope: Rope, head_dim: int) -> Rotation:
    """The cosine and sine of each position's rotary angles."""
    angles = positions[:, None, None] * _frequencies(rope, head_dim).astype(np.float32)
    return jnp.cos(angles) * rope.attention_factor, jnp.sin(angles) * rope.attention_factor


def _frequencies(rope: Rope, head_dim: int) -> Float[np.ndarray, " half"]:
    """Slow rotations are stretched by `factor`, fast ones are `kept`, and those between blended."""
    pairs, context = np.arange(head_dim // 2), rope.original_max_position_embeddings
    frequencies, kept = rope.theta ** -(2 * pairs / head_dim), np.zeros(len(pairs))
    if rope.kind == "llama3":
        turns = context * frequencies / (2 * math.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    elif rope.kind == "yarn":  # between the pairs that make so many turns in the original context
        fast, slow = (
            head_dim / 2 * math.log(context / (2 * math.pi * turns), rope.theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        fast, slow = (math.floor(fast), math.ceil(slow)) if rope.truncate else (fast, slow)
        fast, slow = max(fast, 0), min(slow, head_dim - 1)
        kept = 1 - np.clip((pairs - fast) / (slow - fast or 1e-3), 0, 1)
    turning = pairs < rope.partial_rotary_factor * head_dim // 2
    return frequencies * (kept + (1 - kept) / rope.factor) * turning


def rotate(
    x: Float[Array, "tokens heads head_dim"], by: Rotation, interleaved: bool
) -> Float[Array, "tokens heads head_dim"]:
    """Interleaved pairs come out as two halves, which a query-key product cannot tell."""
    cos, sin = by
    real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, axis=-1)
    return jnp.concatenate([real * cos - imaginary * sin, imaginary * cos + real * sin], axis=-1)
