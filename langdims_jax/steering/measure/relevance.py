"""Whether answers to open prompts are about them, as a multilingual sentence encoder judges it."""

import functools
import os
import statistics
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from langdims_jax.data.text import without_reasoning
from langdims_jax.errors import InputError
from langdims_jax.metrics.failures import failures
from langdims_jax.runtime.states.embedding import embed
from langdims_jax.runtime.states.encoder_model import EncoderModel
from langdims_jax.steering.recipe import JUDGE

_LONGEST_TEXT, _TEXTS_AT_ONCE = 120, 4096  # such encoders are trained on up to 128 tokens
_last_judge = functools.lru_cache(1)(EncoderModel)  # loading takes longer than a hundred outputs do


def relevance(
    outputs: Sequence[str],
    prompts: Sequence[str],
    judge: EncoderModel | str | os.PathLike[str] = JUDGE,
) -> Float[np.ndarray, " outputs"]:
    """From 0 to 100: the cosine between each output's vector and its prompt's.

    An output that is empty, loops or repeats its prompt gets 0. The judge reads the start of a long
    output, and the end of a long prompt.
    """
    if len(outputs) != len(prompts):
        raise InputError(f"There are {len(outputs)} outputs but {len(prompts)} prompts.")
    encoder = judge if isinstance(judge, EncoderModel) else _last_judge(os.fspath(judge))
    answers, found = list(map(without_reasoning, outputs)), np.zeros(len(outputs))
    pairs = enumerate(zip(answers, prompts, strict=True))
    kept = [n for n, (x, prompt) in pairs if prompt.strip() and not failures(x, None, None, prompt)]
    most = min(_LONGEST_TEXT, encoder.longest_input // 2)

    def directions(texts: Sequence[str], from_end: bool) -> Float[np.ndarray, "texts width"]:
        pieces = encoder.tokenizer.pipeline.encode_batch(list(texts), add_special_tokens=False)  # type: ignore[union-attr]
        spans = (x.offsets[-most:] if from_end else x.offsets[:most] for x in pieces)
        cut = [
            text[own[0][0] : own[-1][1]] if own else "."
            for text, own in zip(texts, spans, strict=True)
        ]
        vectors = embed(encoder, cut)[-1]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    for some in (kept[n : n + _TEXTS_AT_ONCE] for n in range(0, len(kept), _TEXTS_AT_ONCE)):
        said, asked = (
            directions([answers[n] for n in some], False),
            directions([prompts[n] for n in some], True),
        )
        found[some] = 100 * np.clip((said * asked).sum(1), 0, 1)
    return found


def with_language_success(success: float, relevances: Sequence[float]) -> dict[str, float]:
    """The steering score is the harmonic mean of the two, as in CLaS-Bench."""
    mean = statistics.fmean(relevances)
    return {"relevance": mean, "steering_score": float(statistics.harmonic_mean([success, mean]))}
