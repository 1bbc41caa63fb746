"""What the neuron methods measure: how each neuron fires, and how well it detects a language.

A neuron's number counts through the layers, and within a layer through the sites in their order.
"""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.layers import contract
from langdims_jax.models.sites import LINEAR_SITES, Site, Units
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.packed_batch import PADDING
from langdims_jax.runtime.states.reading import Reading, read_by_stage
from langdims_jax.steering.control import NO_EDIT, LanguageControl

PerNeuron = Float[np.ndarray, " neurons"]
LAPE_SITES = (Site.ACTIVATION,)
logger = logging.getLogger(__name__)


def neuron_count(config: DecoderConfig, sites: Sequence[Site]) -> int:
    return config.layers * sum(site.size(config) for site in sites)


def fixing(
    values: PerNeuron, neurons: Int[np.ndarray, " k"], config: DecoderConfig, sites: Sequence[Site]
) -> LanguageControl:
    """The edit that holds these neurons at their values."""
    starts = np.cumsum([0, *(site.size(config) for site in sites)])
    blocks, offsets = np.divmod(neurons, starts[-1])
    which = np.searchsorted(starts, offsets, side="right") - 1
    places = np.stack([np.array(sites)[which], blocks + 1], axis=1, dtype=np.int32)
    indices = (offsets - starts[which]).astype(np.int32)
    return NO_EDIT.having(indices=indices, values=values[neurons].astype(np.float32), places=places)


def measure_neurons(
    model: LanguageModel,
    samples: Mapping[str, Sequence[Sequence[int]]],
    ranked: Mapping[str, Sequence[str]],
    pool_first_token: bool,
) -> dict[str, PerNeuron]:
    """One pass over the sentences for both methods. Memory holds one stage's neurons.

    Returns:
        For LAPE, each language's "<lang>.firing" share and "<lang>.mean" of act(gate). For Kojima,
        "<lang>.precision" and "<lang>.median" of each language in `ranked`, against those it lists.
    """
    sentences = [tokens for sample in samples.values() for tokens in sample]
    labels = np.repeat(np.arange(len(samples)), [len(sample) for sample in samples.values()])
    lengths = np.array([len(tokens) - (not pool_first_token) for tokens in sentences], np.float32)
    tokens = np.bincount(labels, lengths)
    rows = {code: np.flatnonzero(labels == label) for label, code in enumerate(samples)}
    sites = (*LINEAR_SITES, *LAPE_SITES) if ranked else LAPE_SITES

    found: dict[str, list[np.ndarray]] = {}
    for stage in read_by_stage(model, sentences, sites):
        sums = _sum_stage(model, stage, labels, len(samples), pool_first_token, bool(ranked))
        for layer, (by_sentence, by_language) in sorted(sums.items()):
            logger.info("Measuring neurons: layer %d of %d", layer, model.config.layers)
            fired, total = np.asarray(by_language, np.float64)
            for label, code in enumerate(samples):
                found.setdefault(f"{code}.firing", []).append(fired[label] / tokens[label])
                found.setdefault(f"{code}.mean", []).append(total[label] / tokens[label])
            for code, others in ranked.items():
                negatives = np.concatenate([rows[other] for other in others])
                precision, median = _rank(by_sentence, lengths, rows[code], negatives)
                found.setdefault(f"{code}.precision", []).append(precision)
                found.setdefault(f"{code}.median", []).append(median)
    return {name: np.concatenate(layers) for name, layers in found.items()}


def _sum_stage(
    model: LanguageModel,
    stage: Iterable[Reading],
    labels: Int[np.ndarray, " sentences"],
    languages: int,
    pool_first_token: bool,
    rank: bool,
) -> dict[int, tuple[Float[Array, "sentences units"], Float[Array, "2 languages mlp_width"]]]:
    config, sums = model.config, {}
    linear = LINEAR_SITES if rank else ()
    for step in stage:
        counted = (step.owners != PADDING) & (step.positions >= (not pool_first_token))
        most = round_up(int(step.owners.max() - step.owners[0]) + 1, [32])  # sentences in a step
        owners = step.owners[0] + np.arange(most)
        of_sentence = counted & (step.owners == owners[:, None])
        of_language = counted & (labels[step.owners] == np.arange(languages)[:, None])
        for layer in {layer for _, layer in step.states}:
            if layer not in sums:
                units = sum(site.size(config) for site in linear)
                shapes = (len(labels), units), (2, languages, config.mlp_width)
                sums[layer] = model.runner.put(tuple(np.zeros(s, np.float32) for s in shapes))
            states = [step.states[site, layer] for site in (*linear, *LAPE_SITES)]
            sums[layer] = _add(sums[layer], states, owners, of_sentence, of_language)
    return sums


@functools.partial(jax.jit, donate_argnums=0)
def _add(
    sums: tuple[Array, Array],
    states: list[Units],
    owners: Int[Array, " owners"],
    of_sentence: Float[Array, "owners tokens"],
    of_language: Float[Array, "languages tokens"],
) -> tuple[Array, Array]:
    (by_sentence, by_language), (*linear, activation) = sums, states
    if linear:
        added = jnp.concatenate([contract("st,tu->su", of_sentence, x) for x in linear], axis=1)
        by_sentence = by_sentence.at[owners].add(added, mode="drop")
    both = jnp.stack([activation > 0, activation])
    return by_sentence, by_language + contract("lt,ntu->nlu", of_language, both)


def _rank(
    sums: Float[Array, "sentences units"],
    lengths: Float[np.ndarray, " sentences"],
    positives: Int[np.ndarray, " positives"],
    negatives: Int[np.ndarray, " negatives"],
) -> tuple[PerNeuron, PerNeuron]:
    size = 512 if jax.default_backend() == "cpu" else 4096
    means = (
        sums[:, start : start + size] / lengths[:, None] for start in range(0, sums.shape[1], size)
    )
    chunks = [_rank_chunk(x, positives, negatives) for x in means]
    precision, median = (np.concatenate(parts) for parts in zip(*chunks, strict=True))
    return precision, median


@jax.jit
def _rank_chunk(means: Array, positives: Array, negatives: Array) -> tuple[Array, Array]:
    return precision_and_median(means[positives], means[negatives])


def precision_and_median(
    positives: Float[Array, "positives units"], negatives: Float[Array, "negatives units"]
) -> tuple[Float[Array, " units"], Float[Array, " units"]]:
    """Each unit's average precision as a detector of the positives, and its median over them.

    AP is the mean, over positives, of the positives' share of what scores at least as high.
    Counting treats ties as scikit-learn does, and at 3,000 sentences is quicker than a sort.
    """

    def at_least_as_high(scores: Array) -> Float[Array, "positives units"]:
        zeros = jnp.zeros_like(positives)
        return jax.lax.scan(
            lambda n, row: (n + (row >= positives), None), zeros, scores, unroll=16
        )[0]

    hits, false_alarms = at_least_as_high(positives), at_least_as_high(negatives)
    ranks = ((len(positives) + 1) // 2, len(positives) // 2 + 1)
    upper, lower = (jnp.where(hits >= rank, positives, -jnp.inf).max(0) for rank in ranks)
    return (hits / (hits + false_alarms)).mean(0), (upper + lower) / 2
