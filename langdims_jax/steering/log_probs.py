"""How likely given continuations are, steered or not."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from langdims_jax.data.conversations import GivenPrompt, each_prompt
from langdims_jax.errors import InputError
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.states.likelihood import likelihoods
from langdims_jax.steering.control import Control
from langdims_jax.steering.interventions.tables import Edits
from langdims_jax.steering.requests import Lang, steer_prompts, steered_requests


def log_probs(
    model: LanguageModel,
    prompts: GivenPrompt | Sequence[GivenPrompt],
    continuations: str | Sequence[str],
    control: Control | None = None,
    lang: Lang | Sequence[Lang] = None,
    *,
    edits: Edits = None,
    per_token: bool = False,
    chat: bool | None = None,
    allow_other_weights: bool = False,
) -> Any:
    """An array of each continuation's log-probability after its prompt, in nats.

    Args:
        prompts: one for each continuation, or one for all. A repeated prompt is read once. After
            an empty one, a model without BOS cannot predict the first token, which is left out.
        per_token: return a list, with an array of its tokens' log-probabilities for each.
        control, lang, edits, chat, allow_other_weights: as in `stream`. A continuation counts as
            the output.
    """
    continuations = [continuations] if isinstance(continuations, str) else list(continuations)
    if (listed := each_prompt(prompts)) is not prompts:
        prompts = [*listed] * len(continuations)
    if len(prompts) != len(continuations):
        raise InputError(
            f"There are {len(prompts)} prompts but {len(continuations)} continuations."
        )
    asked, specs, chat = steer_prompts(model, prompts, control, lang, chat, allow_other_weights)
    heads, tails = _tokenise(model, asked, continuations, chat)
    edit, requests = steered_requests(model.config, heads, specs, list(map(len, tails)), edits)
    found = [each.log_probs for each in likelihoods(model, requests, tails, edit)]
    return found if per_token else np.array([each.sum(dtype=np.float64) for each in found])


def _tokenise(
    model: LanguageModel, prompts: Sequence[Any], continuations: Sequence[str], chat: bool
) -> tuple[list[list[int]], list[list[int]]]:
    """The two are tokenised as one text, as the model met them in training. A token that spans the
    seam counts as the continuation's."""
    tokenizer, distinct = model.tokenizer, list(dict.fromkeys(prompts))
    texts = {each: tokenizer.as_chat(each) if chat else each for each in distinct}
    alone = dict(zip(texts, tokenizer.encode_whole(list(texts.values()), not chat), strict=True))
    joined = [texts[prompt] + rest for prompt, rest in zip(prompts, continuations, strict=True)]
    heads, tails = [], []
    for number, whole in enumerate(tokenizer.encode_whole(joined, not chat)):
        model.require_readable(whole, f"Prompt {number + 1} with its continuation")
        seam = max(1, len(os.path.commonprefix([alone[prompts[number]], whole])))
        heads.append(whole[:seam])
        tails.append(whole[seam:])
    return heads, tails
