"""Per-layer means of a language's sentences, streamed in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from langdims_jax.models.layers import contract
from langdims_jax.models.sites import Hidden, Site
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.packed_batch import PADDING
from langdims_jax.runtime.states.reading import read


class Statistics(NamedTuple):
    """Means over sentences. The first token is the attention sink, and by default kept apart."""

    means: Float[np.ndarray, "layers+1 width"]  # of each sentence's mean over its tokens
    final: Float[np.ndarray, " width"]  # the same before the last MLP: the authors' "layer L"
    first_token: Float[np.ndarray, " width"]  # its absolute state at mid depth


def measure(
    model: LanguageModel, sentences: Sequence[Sequence[int]], pool_first_token: bool = False
) -> Statistics:
    """Each sentence needs at least two tokens."""
    depth = model.config.layers
    final = (Site.RESIDUAL if model.config.parallel_block else Site.PRE_MLP, depth)
    pooled = [(Site.RESIDUAL, layer) for layer in range(depth + 1)] + [final]
    share = np.array(
        [1 / (len(tokens) - (not pool_first_token)) for tokens in sentences], np.float32
    )
    totals = np.zeros((len(pooled) + 1, model.config.width), np.float32)
    for step in read(model, sentences):
        real = step.owners != PADDING
        first = real & (step.positions == 0)
        weights = share[step.owners] * (real if pool_first_token else real & ~first)
        states = [step.states[key] for key in pooled]
        totals += np.asarray(_weighted_sums(states, weights, states[depth // 2], first))
    means = totals / len(sentences)
    return Statistics(means[:-2], means[-2], means[-1])


@jax.jit
def _weighted_sums(
    states: list[Hidden], weights: Float[Array, " tokens"], middle: Hidden, first: Array
) -> Float[Array, "states+1 width"]:
    sums = [contract("t,tw->w", weights, hidden) for hidden in states]
    return jnp.stack([*sums, contract("t,tw->w", first, jnp.abs(middle))])
