"""How strongly each token shows that an output has drifted into the source language.

It is the logarithm of the ratio of the token's mean predicted probability along text of the two
languages. Predictions cover the whole vocabulary, where counts in a few sentences would not.
"""

import functools
import weakref
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int8

from langdims_jax.data.corpus import read_corpus
from langdims_jax.data.downloads import SAMPLE
from langdims_jax.data.languages import ENGLISH, language_name
from langdims_jax.errors import InputError
from langdims_jax.models.decoder.network import DecoderEnds
from langdims_jax.models.sites import Hidden, Site
from langdims_jax.runtime.generate.guard import NAT
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.packed_batch import PADDING
from langdims_jax.runtime.states.reading import read

SENTENCES = 32
_LONGEST_TEXT, _MOST_NATS = 48, 3
_SETTLING = 3  # tokens, before which the model does not know a sentence's language


def mean_prediction(model: LanguageModel, texts: Sequence[str]) -> Float[np.ndarray, " vocab"]:
    longest, total = min(_LONGEST_TEXT, model.longest_input), np.zeros(model.config.vocab_size)
    sequences = [tokens[:longest] for tokens in model.tokenizer.encode(texts) if tokens]
    for states, owners, positions in read(model, sequences):
        counts = (owners != PADDING) & (positions >= min(_SETTLING, max(map(len, sequences)) - 1))
        last = states[Site.RESIDUAL, model.config.layers]
        total += np.asarray(model.runner.with_ends(_predicted, last, counts))
    return (total / total.sum()).astype(np.float32)


def _predicted(
    ends: DecoderEnds, hidden: Hidden, counts: Bool[Array, " tokens"]
) -> Float[Array, " vocab"]:
    return jax.nn.softmax(ends.logits(hidden)).sum(0, where=counts[:, None])


def drift_evidence(
    target: Float[np.ndarray, " vocab"], source: Float[np.ndarray, " vocab"]
) -> Int8[np.ndarray, " vocab"]:
    nats = np.log(source + 1e-12) - np.log(target + 1e-12)
    return np.round(NAT * nats.clip(-_MOST_NATS, _MOST_NATS)).astype(np.int8)


def sample_sentences(code: str) -> Sequence[str]:
    return read_corpus(SAMPLE, [ENGLISH], optional=[code]).lines.get(code, ())


@functools.lru_cache(maxsize=32)
def _on_sample(model: weakref.ref[LanguageModel], code: str) -> Float[np.ndarray, " vocab"]:
    return mean_prediction(model(), sample_sentences(code)[:SENTENCES])  # type: ignore[arg-type]


def sample_evidence(model: LanguageModel, code: str, source: str) -> Int8[np.ndarray, " vocab"]:
    """For a control that has none of its own."""
    if lacking := [each for each in (code, source) if not sample_sentences(each)]:
        raise InputError(
            f"This control cannot tell when {language_name(lacking[0])} drifts. Find it again with "
            "--steer=on_drift."
        )
    return drift_evidence(*(_on_sample(weakref.ref(model), each) for each in (code, source)))
