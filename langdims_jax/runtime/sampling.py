"""Chooses each row's next token on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from langdims_jax.runtime.decoding import Decoding

Logits = Float[Array, "rows vocab"]
NOT_FINITE = -2
"""Stands for the token of a row whose logits hold NaN."""


class Sampler(NamedTuple):
    """Decoding settings as data, so that changing them compiles nothing."""

    penalty: np.float32
    temperature: np.float32 | None  # None is greedy: a smaller program
    top_k: np.float32
    top_p: np.float32

    @classmethod
    def of(cls, decoding: Decoding) -> Sampler:
        return cls(
            np.float32(decoding.repetition_penalty),
            np.float32(decoding.temperature) if decoding.temperature else None,
            np.float32(decoding.top_k),
            np.float32(decoding.top_p),
        )

    def choose(
        self, logits: Logits, history: Int[Array, "rows positions"], keys: UInt32[Array, "rows 2"]
    ) -> Int[Array, " rows"]:
        rows = jnp.arange(len(logits))[:, None]
        seen = logits[rows, history]
        seen = jnp.where(seen < 0, seen * self.penalty, seen / self.penalty)
        logits = logits.at[rows, history].set(seen)
        chosen = logits.argmax(-1)  # which is a NaN's place, if there is one
        is_finite = jnp.isfinite(logits[rows[:, 0], chosen])
        if self.temperature is not None:
            chosen = jax.vmap(jax.random.categorical)(
                jax.random.wrap_key_data(keys, impl="threefry2x32"),
                self.restrict(logits / self.temperature),
            )
        return jnp.where(is_finite, chosen, NOT_FINITE)

    def restrict(self, logits: Logits) -> Logits:
        """Applies top-k, then top-p."""
        logits = jax.lax.cond(
            self.top_k > 0,
            lambda x: _keep_top(x, jnp.ones_like(x), self.top_k),
            lambda x: x,
            logits,
        )
        return jax.lax.cond(
            self.top_p < 1,
            lambda x: _keep_top(x, jax.nn.softmax(x), self.top_p),
            lambda x: x,
            logits,
        )


def _keep_top(logits: Logits, mass: Logits, wanted: np.float32) -> Logits:
    """Keeps the fewest best tokens whose mass reaches `wanted`, and always the best one.

    Floats of one sign order as their bits do, so the cut is found bit by bit, without a sort.
    """
    gaps = jax.lax.bitcast_convert_type(jnp.abs(logits.max(-1, keepdims=True) - logits), jnp.int32)

    def try_bit(index: Array, cut: Array) -> Array:
        wider = cut | (1 << (30 - index))
        short = jnp.where(gaps < wider, mass, 0).sum(-1, keepdims=True) < wanted
        return jnp.where(short, wider, cut)

    cut = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(gaps[:, :1]))
    return jnp.where(gaps <= cut, logits, -jnp.inf)
