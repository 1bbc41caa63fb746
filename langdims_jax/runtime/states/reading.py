"""Runs whole texts through a model, packed, and hands out the states step by step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from langdims_jax.errors import NOT_FINITE_STATES, InputError
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.models.sites import STREAM_SITES, EditIds, Intervention, Site, by_position
from langdims_jax.runtime.decoder_programs import States
from langdims_jax.runtime.kv_cache import KVCache
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.packed_batch import PADDING, pack_rows
from langdims_jax.runtime.states.encoder_model import AnyModel, EncoderModel
from langdims_jax.runtime.steps import Runs, Step, in_steps

Owners = Int[np.ndarray, " tokens"]


class Reading(NamedTuple):
    """One step's states, and the sequence and position that each row of them belongs to."""

    states: States
    owners: Owners  # PADDING where there is no token
    positions: Int[np.ndarray, " tokens"]


def read(
    model: LanguageModel,
    sequences: Sequence[Sequence[int]],
    edit: Intervention | None = None,
    edit_ids: Sequence[EditIds] | None = None,
    sites: tuple[Site, ...] = STREAM_SITES,
    depth: int | None = None,
) -> Iterator[Reading]:
    """States at every layer, or up to `depth`. Memory holds one step, however many there are."""
    runner = model.runner
    cache, steps = lay_out(model, sequences, edit_ids)
    edit, stages = runner.put(edit), runner.stages if depth is None else -(-depth // runner.span)
    for step, owners, positions in steps:
        step = runner.put(step)
        hidden, inputs = runner.embed(cache, step, edit)
        states: States = {(Site.RESIDUAL, 0): hidden}
        for stage in range(stages):
            hidden, seen = runner.run_stage(stage, cache, step, edit, hidden, inputs, sites)
            states |= seen
        yield Reading(states, owners, positions)
    runner.return_cache(cache)


def read_sentences(model: AnyModel, sentences: TokenizedTexts) -> Iterator[Reading]:
    """As `read`, unedited, for an encoder too."""
    if not isinstance(model, EncoderModel):
        yield from read(model, [tokens.tolist() for tokens in sentences.split()])
        return
    for rows in pack_rows(sentences, model.sizes.encoder):
        states = {(Site.RESIDUAL, layer): x for layer, x in enumerate(model.forward(rows))}
        yield Reading(states, rows.owners.ravel(), rows.positions.ravel())


def read_by_stage(
    model: LanguageModel, sequences: Sequence[Sequence[int]], sites: tuple[Site, ...]
) -> Iterator[Iterator[Reading]]:
    """Takes all sequences through a few layers before the next few. Exhaust each stage in turn.

    A caller can then compare sentences unit by unit, and hold only one stage's units for them.
    """
    runner = model.runner
    cache, laid_out = lay_out(model, sequences)
    steps = [(runner.put(step), owners, positions) for step, owners, positions in laid_out]
    inputs = [runner.embed(cache, step, None) for step, _, _ in steps]

    def read_stage(stage: int) -> Iterator[Reading]:
        for index, (step, owners, positions) in enumerate(steps):
            hidden, given = inputs[index]
            hidden, seen = runner.run_stage(stage, cache, step, None, hidden, given, sites)
            # Without the wait, steps would queue up with all their states in memory.
            inputs[index] = hidden.block_until_ready(), given
            yield Reading(seen, owners, positions)

    yield from map(read_stage, range(runner.stages))
    runner.return_cache(cache)


def lay_out(
    model: LanguageModel,
    sequences: Sequence[Sequence[int]],
    edit_ids: Sequence[EditIds] | None = None,
    one_step: bool = False,
) -> tuple[KVCache, Iterator[tuple[Step, Owners, Owners]]]:
    """With `one_step`, the sequences are few enough for that, and none is cut."""
    runner = model.runner
    sizes, lengths = runner.sizes, np.array([len(tokens) for tokens in sequences])
    # Pages are used in a ring: a step and the sequence that it continues never overlap in it.
    spare = sizes.prefill[-1] // sizes.page + sizes.decode[-1] + 2
    cache, pages = runner.borrow_cache([int(lengths.max())], spare), -(-lengths // sizes.page)
    before, rings = np.cumsum(pages) - pages, np.array([[[pool.pages - 1]] for pool in cache.pools])
    tokens, starts = np.concatenate(sequences), np.cumsum(lengths) - lengths
    ids = (
        np.concatenate([*map(by_position, edit_ids, lengths.tolist(), strict=True)])
        if edit_ids
        else 0 * tokens
    )
    whole = Runs(np.arange(len(lengths)), 0 * lengths, lengths)
    cuts = [(round_up(len(tokens), sizes.prefill), whole)] if one_step else in_steps(whole, sizes)

    def steps() -> Iterator[tuple[Step, Owners, Owners]]:
        for size, runs in cuts:
            shape = runner.shape_of(cache, size, prompt=int(lengths.mean()))
            step = Step.of(
                shape, runs, 1 + (before[runs.seats, None] + np.arange(cache.width)) % rings
            )
            parts, (real, at), owners = step.parts, runs.cells(), np.full(size, PADDING)
            owners[: len(at)], parts.tokens[: len(at)] = real, tokens[starts[real] + at]
            parts.edit_ids[: len(at)] = ids[starts[real] + at]
            yield step, owners, parts.positions

    return cache, steps()


def hidden_states(
    model: AnyModel, text: str | Sequence[int], lang: str | None = None
) -> Float[np.ndarray, "layers+1 tokens width"]:
    """The residual stream of a text or its token ids, from layer 0 on.

    None has passed the model's final norm. M2M100 and NLLB need the text's `lang`.
    """
    if not isinstance(lang, str | None):
        raise InputError("hidden_states reads unsteered states; `lang` is the text's language.")
    layers = range(model.config.layers + 1)
    steps = [
        np.stack([step.states[Site.RESIDUAL, layer] for layer in layers])[:, step.owners != PADDING]
        for step in _read_one(model, text, lang)
    ]
    return require_finite(np.concatenate(steps, axis=1))


def logits(model: LanguageModel, text: str | Sequence[int]) -> Float[np.ndarray, "tokens vocab"]:
    """The next-token logits after each token of a text, or after each of some token ids."""
    last = (Site.RESIDUAL, model.config.layers)
    steps = [
        np.asarray(model.runner.logits(step.states[last]))[step.owners != PADDING]
        for step in _read_one(model, text)
    ]
    return require_finite(np.concatenate(steps))


def require_finite(array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise InputError(NOT_FINITE_STATES)
    return array


def _read_one(
    model: AnyModel, text: str | Sequence[int], lang: str | None = None
) -> Iterator[Reading]:
    tokens = model.tokens_of(text, lang) if isinstance(text, str) else text
    model.require_readable(tokens, "The text")
    return read_sentences(model, TokenizedTexts.of([tokens]))
