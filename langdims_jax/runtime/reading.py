"""Runs whole texts through a model, packed, and hands out the states step by step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from langdims_jax.models.sites import UNEDITED, Site
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.programs import States
from langdims_jax.runtime.steps import PrefillBatch, Track

PADDING = -1


class Reading(NamedTuple):
    """One step's states, and the sequence and position that each row of them belongs to."""

    states: States
    owners: Int[np.ndarray, " tokens"]  # PADDING past the last token
    positions: Int[np.ndarray, " tokens"]


def read(model: LanguageModel, sequences: Sequence[Sequence[int]]) -> Iterator[Reading]:
    """Memory holds one step, however many sequences there are."""
    programs = model.programs
    # Slots are used in a ring: a step and the sequence that it continues never overlap in it.
    ring = programs.plan.prefill_sizes[-1] + 2 * max(map(len, sequences))
    pool = programs.borrow_pool(wanted=ring + 1, needed=ring + 1)
    batch, owners, used = PrefillBatch(programs.plan), list[int](), 0

    def flush() -> Reading:
        step, states = batch.pack(programs.key_bytes), States()
        programs.forward(pool, programs.put(step), None, states)
        rows = np.full(len(step.tokens), PADDING)
        counts = [count for _, count in batch.runs]
        rows[: sum(counts)] = np.repeat(owners, counts)
        return Reading(states, rows, np.asarray(step.layout.positions))

    for index, tokens in enumerate(sequences):
        slots = 1 + (used + np.arange(len(tokens))) % ring
        track = Track(np.array(tokens), np.full(len(tokens), UNEDITED), slots, position=0)
        used += len(tokens)
        whole = False
        while not whole:
            whole = batch.add(track, stop=len(tokens))
            owners.append(index)
            if not batch.room:
                yield flush()
                batch, owners = PrefillBatch(programs.plan), []
    if batch.runs:
        yield flush()
    programs.return_pool(pool)


def hidden_states(
    model: LanguageModel, text: str | Sequence[int]
) -> Float[np.ndarray, "layers+1 tokens width"]:
    """The residual stream of a text or its token ids, from layer 0 on. None is normalised."""
    layers = range(model.config.layers + 1)
    steps = [
        np.stack([step.states[Site.RESIDUAL, layer] for layer in layers])[:, step.owners != PADDING]
        for step in _read_one(model, text)
    ]
    return np.concatenate(steps, axis=1)


def logits(model: LanguageModel, text: str | Sequence[int]) -> Float[np.ndarray, "tokens vocab"]:
    """The next-token logits after each token of a text, or after each of some token ids."""
    last = (Site.RESIDUAL, model.config.layers)
    steps = [
        np.asarray(model.programs.logits(step.states[last]))[step.owners != PADDING]
        for step in _read_one(model, text)
    ]
    return np.concatenate(steps)


def _read_one(model: LanguageModel, text: str | Sequence[int]) -> Iterator[Reading]:
    tokens = model.tokenizer.encode([text])[0] if isinstance(text, str) else text
    model.require_readable(tokens, "The text")
    return read(model, [tokens])
