"""Sentence vectors: each layer's mean over a sentence's tokens, without the special ones."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langdims_jax.errors import NOT_FINITE_STATES, InputError
from langdims_jax.hardware import hosts
from langdims_jax.models.layers import Norm
from langdims_jax.models.loading.language_tags import MissingLanguage
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.models.sites import Hidden, Site
from langdims_jax.runtime.packed_batch import PADDING
from langdims_jax.runtime.replicas import Copy, SharedJob, everywhere
from langdims_jax.runtime.states.encoder_model import AnyModel, EncoderModel
from langdims_jax.runtime.states.pooling import MEAN, Pooling
from langdims_jax.runtime.states.reading import read_sentences

# Sentences whose sums are on the device at once. Being fixed, it is compiled for only once.
BATCH = 1024
# In FLORES, mBERT lacks at most 2% of the tokens of a language that it knows, and 17% or more
# where it lacks letters.
_MOST_UNKNOWN = 0.1
Totals = Float[Array, "layers+1 batch width"]


def embed(
    model: AnyModel, sentences: Sequence[str], lang: str | None = None, pooling: Pooling = MEAN
) -> Float[np.ndarray, "layers+1 sentences width"]:
    """Each sentence's mean vector at every layer, in float32.

    Args:
        lang: the sentences' language, which M2M100 and NLLB need for their tag.
    """
    if isinstance(sentences, str) or not len(sentences):
        raise InputError("Give a list of one or more sentences.")
    pooling = pooling_for(model, pooling)
    batches = tokenise(model, sentences, lang, pooling)
    own = ((n, finish(batches[n], totals)) for n, totals in launch(model, batches, pooling))
    vectors = dict(everywhere(own))
    return np.concatenate([vectors[n] for n in range(len(batches))], 1)


def pooling_for(model: AnyModel, pooling: Pooling) -> Pooling:
    """With its defaults filled in. A decoder without BOS makes a word its attention sink."""
    if pooling.skip_first_token is not None:
        return pooling
    is_word = not isinstance(model, EncoderModel) and not model.tokenizer.encode([""])[0]
    return dataclasses.replace(pooling, skip_first_token=is_word)


def tokenise(
    model: AnyModel,
    texts: Sequence[str],
    lang: str | None,
    pooling: Pooling,
    places: Sequence[str] | None = None,
) -> list[TokenizedTexts]:
    """Batches of tokens. Refuses what the model cannot read; `places` label the texts."""
    firsts = range(0, len(texts), BATCH)
    batches = [model.tokenizer.encode_sentences(texts[n : n + BATCH], lang) for n in firsts]
    unknown = sum(batch.unknown for batch in batches)
    total = sum(int(batch.is_text.sum()) for batch in batches)
    if unknown > _MOST_UNKNOWN * total + 3:  # a few may stand in one short text
        raise MissingLanguage(
            f"The model cannot read {lang or 'this text'}: "
            f"{unknown / total:.0%} of its tokens are unknown."
        )
    for first, batch in zip(firsts, batches, strict=True):
        if pooling.skip_first_token:
            batch.is_text[batch.starts[batch.lengths > 0]] = False
        # Only the suspects are looked at one by one.
        suspect = (batch.lengths > model.longest_input) | (batch.text_lengths == 0)
        suspect |= batch.tokens.max(initial=0) >= model.config.vocab_size
        for row in np.flatnonzero(suspect).tolist():
            place = places[first + row] if places else f"Sentence {first + row + 1}"
            label = f"{place}: the text {texts[first + row][:30]!r}"
            if not batch.text_lengths[row]:
                why = (
                    ", as skip_first_token leaves out the first" if pooling.skip_first_token else ""
                )
                raise InputError(f"{label} has no token to average{why}.")
            model.require_readable(batch.split()[row].tolist(), label)
    return batches


def launch(
    model: AnyModel, batches: Sequence[TokenizedTexts], pooling: Pooling
) -> Iterator[tuple[int, Totals]]:
    """The number and the sums of each batch that this host reads. On an accelerator they come
    before their work is done."""
    hosts.require_same("their sentences", lambda: [int(batch.tokens.sum()) for batch in batches])

    def work(copy: Copy) -> Iterator[tuple[int, Totals]]:
        while (number := copy.take()) is not None:
            copy.check()
            yield number, _sum(copy.model, batches[number], pooling)

    sentences = sum(len(batch.lengths) for batch in batches)
    return SharedJob(model, len(batches), sentences).run(work, backlog=1)


def _sum(model: AnyModel, batch: TokenizedTexts, pooling: Pooling) -> Totals:
    config, starts, counts = model.config, batch.starts, batch.text_lengths
    norm = None
    if pooling.final_norm:
        norm = (model.encoder if isinstance(model, EncoderModel) else model.decoder.ends).norm
    totals = jnp.zeros((config.layers + 1, BATCH, config.width), device=model.everywhere)
    for states, owners, positions in read_sentences(model, batch):
        pooled = (owners != PADDING) & batch.is_text[starts[owners] + positions * (owners >= 0)]
        layers = [states[Site.RESIDUAL, layer] for layer in range(config.layers + 1)]
        shares = (1 / counts[owners]).astype(np.float32)
        totals = _add(totals, layers, np.where(pooled, owners, BATCH), shares, norm)
    return totals


def finish(batch: TokenizedTexts, totals: Totals) -> Float[np.ndarray, "layers+1 sentences width"]:
    vectors = np.asarray(totals)[:, : len(batch.lengths)]
    if not np.isfinite(vectors[-1]).all():  # the residual stream carries a NaN to the last layer
        raise InputError(NOT_FINITE_STATES)
    return vectors


@functools.partial(jax.jit, donate_argnums=0)
def _add(
    totals: Totals,
    layers: list[Hidden],
    owners: Int[Array, " tokens"],
    shares: Float[Array, " tokens"],
    norm: Norm | None,
) -> Totals:
    if norm is not None:
        layers[-1] = norm(layers[-1])
    for index, states in enumerate(layers):
        totals = totals.at[index, owners].add(states * shares[:, None], mode="drop")
    return totals
