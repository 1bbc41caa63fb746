"""Chooses each row's next token on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.guard import Guard

Logits = Float[Array, "rows vocab"]
_GROUP = 64  # logits, of which only the best is looked at first
NOT_FINITE = -2
"""Stands for the token of a row whose logits hold NaN."""


class Sampler(NamedTuple):
    """Decoding settings as data, so that changing them compiles nothing. None drops a step."""

    penalty: np.float32 | None
    temperature: np.float32 | None  # None is greedy
    top_k: np.float32
    top_p: np.float32
    scores: np.bool | None = None  # whether log-probabilities are wanted
    guard: Guard | None = None

    @classmethod
    def of(cls, decoding: Decoding, scores: bool = False, guard: Guard | None = None) -> Sampler:
        return cls(
            None if decoding.repetition_penalty == 1 else np.float32(decoding.repetition_penalty),
            np.float32(decoding.temperature) if decoding.temperature else None,
            np.float32(decoding.top_k),
            np.float32(decoding.top_p),
            np.True_ if scores else None,
            guard,
        )

    def choose(
        self, logits: Logits, history: Int[Array, "rows positions"], keys: UInt32[Array, "rows 2"]
    ) -> Int[Array, " rows"]:
        if self.penalty is not None:
            cells = jnp.arange(len(logits))[:, None], history
            if jax.default_backend() == "cpu":
                logits = logits.at[cells].set(_lowered(logits[cells], self.penalty))
            else:  # so that devices which share the vocabulary exchange no logits
                seen = jnp.zeros_like(logits, bool).at[cells].set(True)
                logits = jnp.where(seen, _lowered(logits, self.penalty), logits)
        best, chosen = (x[:, 0] for x in likeliest(logits, 1))
        if self.temperature is not None:
            chosen = jax.vmap(jax.random.categorical)(
                jax.random.wrap_key_data(keys, impl="threefry2x32"),
                self.restrict(logits / self.temperature),
            )
        return jnp.where(jnp.isfinite(best), chosen, NOT_FINITE)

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


def log_probs_of(logits: Logits, tokens: Int[Array, "rows each"]) -> Float[Array, "rows each"]:
    total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return jnp.take_along_axis(logits, tokens, axis=-1, mode="clip") - total


def _lowered(logits: Array, penalty: np.float32) -> Array:
    return jnp.where(logits < 0, logits * penalty, logits / penalty)


def likeliest(logits: Float[Array, "*rows vocab"], count: int) -> tuple[Array, Array]:
    """As `top_k`, which on a CPU is slow over a vocabulary. The best lie in the best groups."""
    *rows, vocab = logits.shape
    if jax.default_backend() != "cpu" or vocab % _GROUP or vocab < 4 * _GROUP * count:
        return _top(logits, count)
    groups = logits.reshape(*rows, -1, _GROUP)
    chosen = jnp.sort(_top(groups.max(-1), count)[1])
    members = jnp.take_along_axis(groups, chosen[..., None], axis=-2).reshape(*rows, -1)
    best, places = _top(members, count)
    return best, jnp.take_along_axis(chosen, places // _GROUP, axis=-1) * _GROUP + places % _GROUP


def _top(x: Array, count: int) -> tuple[Array, Array]:
    """`argmax` needs no gathering of its input over devices."""
    if count == 1:
        return x.max(-1, keepdims=True), x.argmax(-1, keepdims=True)
    return jax.lax.top_k(x, count)  # type: ignore[return-value]


def _keep_top(logits: Logits, mass: Logits, wanted: np.float32) -> Logits:
    """Keeps the fewest best tokens whose mass reaches `wanted`, and always the best one.

    Floats of one sign order as their bits do, so the cut is found by its bits, without a sort.
    """
    gaps = jax.lax.bitcast_convert_type(jnp.abs(logits.max(-1, keepdims=True) - logits), jnp.int32)

    bits = 1 if jax.default_backend() == "cpu" else 4  # an accelerator is limited by the passes

    def try_bits(index: Array, cut: Array) -> Array:
        unit = 1 << jnp.maximum(31 - bits * (index + 1), 0)
        found = cut
        for wider in (cut | unit * n for n in range(1, 1 << bits)):
            short = jnp.where(gaps < wider, mass, 0).sum(-1, keepdims=True) < wanted
            found = jnp.where(short, jnp.maximum(found, wider), found)
        return found

    cut = jax.lax.fori_loop(0, -(-31 // bits), try_bits, jnp.zeros_like(gaps[:, :1]))
    return jnp.where(gaps <= cut, logits, -jnp.inf)
