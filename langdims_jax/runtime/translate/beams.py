"""Beam search on the device. Beams share the slots of their common past, so none is copied."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from langdims_jax.errors import require_range
from langdims_jax.runtime.sampling import NOT_FINITE, likeliest


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """With one beam it is greedy. Beams stop, and are ranked, as transformers' are by default."""

    max_new_tokens: int = 128
    num_beams: int = 1
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_range("max_new_tokens", self.max_new_tokens, 1, 1024)
        require_range("num_beams", self.num_beams, 1, 32)
        require_range("length_penalty", self.length_penalty, -10, 10)


class Beams(NamedTuple):
    """The searches of some sentences."""

    scores: Float[Array, "rows beams"]
    tokens: Int[Array, "rows beams length"]  # without the start token
    slots: Int[Array, "rows beams length"]  # with it
    finished: Float[Array, "rows beams"]  # the best scores of outputs that have ended
    best: Int[Array, "rows 1+length"]  # how many tokens the first of them has, and those

    @classmethod
    def fresh(cls, rows: int, beams: int, length: int) -> Beams:
        none, paths = jnp.full((rows, beams), -jnp.inf, jnp.float32), (rows, beams, length)
        tokens, slots, best = (jnp.zeros(x, jnp.int32) for x in (paths, paths, (rows, 1 + length)))
        return cls(none.at[:, 0].set(0), tokens, slots, none, best)

    def advance(
        self,
        logits: Float[Array, "rows beams vocab"],
        barred: Int[Array, " n"],
        written: Int[Array, " rows"],
        end_token: int,
        limit: Int[Array, ""],
        length_penalty: Float[Array, ""],
    ) -> tuple[Beams, Int[Array, "rows 1+length"]]:
        """Adds a token. Also returns `best`, with a count of 0 where the search goes on."""
        rows, beams, _ = logits.shape
        count = 1 if beams == 1 else 2 * beams  # so that enough go on even if each could end
        # Greedy search needs no probabilities. The barrier lets the logits be barred in place.
        whole = jax.nn.logsumexp(logits, axis=-1, keepdims=True) if beams > 1 else jnp.zeros(())
        logits, whole = jax.lax.optimization_barrier((logits, whole))
        scores, tokens = likeliest(logits.at[..., barred].set(-jnp.inf), count)
        scores -= whole
        totals, order = jax.lax.top_k((scores + self.scores[..., None]).reshape(rows, -1), count)
        row, length = jnp.arange(rows)[:, None], written[:, None] + 1
        parents, tokens = order // count, tokens.reshape(rows, -1)[row, order]
        is_last = jnp.arange(self.tokens.shape[2]) == written[:, None, None]
        grown = jnp.where(is_last, tokens[..., None], self.tokens[row, parents])

        ends, penalty = (tokens == end_token) | (length >= limit), length**length_penalty
        ended = jnp.where(ends, totals / penalty, -jnp.inf)[:, :beams]
        first, highest = ended.argmax(1), ended.max(1)
        newest = jnp.concatenate([length, grown[row[:, 0], first]], axis=1)
        best = jnp.where((highest > self.finished[:, 0])[:, None], newest, self.best)
        finished = jax.lax.top_k(jnp.concatenate([self.finished, ended], axis=1), beams)[0]

        going, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), beams)
        is_done = going[:, 0] / penalty[:, 0] <= finished[:, -1]
        counts = jnp.where(jnp.isnan(scores).any((1, 2)), NOT_FINITE, best[:, 0] * is_done)
        slots = self.slots[row, parents[row, kept]]
        return Beams(going, grown[row, kept], slots, finished, best), best.at[:, 0].set(counts)
