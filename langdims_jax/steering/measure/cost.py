"""What an edit costs: how much worse the model predicts ordinary text, and how far it moves.

The edit acts on every token of the text, whatever positions it has in generation. All edits share
the unedited pass, and each starts from its states at the last stage that it leaves alone.
"""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langdims_jax.models.decoder.network import DecoderEnds
from langdims_jax.models.sites import UNEDITED, Hidden
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.model_runner import Graft
from langdims_jax.runtime.packed_batch import PADDING
from langdims_jax.runtime.replicas import Copy, SharedJob, everywhere
from langdims_jax.runtime.states.reading import lay_out
from langdims_jax.runtime.steps import Step
from langdims_jax.steering.edits import EditSpec, build_edit

COST_MEASURES = ("perplexity", "unsteered_perplexity", "kl")
_LONGEST_TEXT, _STEP_TOKENS = 64, 256
_MOST_NATS = 700  # whose exponential still is a float


def measure_costs(
    model: LanguageModel, specs: Sequence[EditSpec], texts: Sequence[str]
) -> list[dict[str, float | None]]:
    """Each spec's `COST_MEASURES`, over the texts' tokens after their first. The KL divergence is
    from the unsteered model, in nats a token. What has no text or is not finite is None."""
    room = min(_STEP_TOKENS, model.runner.sizes.prefill[-1])
    longest, pieces = min(_LONGEST_TEXT, room, model.longest_input), list[list[list[int]]]()
    for tokens in sorted((x[:longest] for x in model.tokenizer.encode(texts) if x[1:]), key=len)[
        ::-1
    ]:
        fitting = (each for each in pieces if sum(map(len, each)) + len(tokens) <= room)
        if (piece := next(fitting, None)) is None:
            pieces.append(piece := [])
        piece.append(tokens)
    if not pieces:
        return [dict.fromkeys(COST_MEASURES) for _ in specs]

    def work(copy: Copy) -> Iterator[tuple[int, np.ndarray]]:
        while (number := copy.take()) is not None:
            yield number, _sums(copy.model, specs, pieces[number])

    sums = dict(everywhere(SharedJob(model, len(pieces), len(texts) * len(specs)).run(work)))
    count = sum(len(tokens) - 1 for piece in pieces for tokens in piece)
    (usual, _), *means = (np.sum([sums[n] for n in sorted(sums)], axis=0) / count).tolist()
    return [
        {
            name: value if math.isfinite(value) else None
            for name, value in zip(COST_MEASURES, (_exp(loss), _exp(usual), kl), strict=True)
        }
        for loss, kl in means
    ]


def _exp(nats: float) -> float:
    return math.exp(min(nats, _MOST_NATS))


def _sums(
    model: LanguageModel, specs: Sequence[EditSpec], texts: Sequence[list[int]]
) -> Float[np.ndarray, "1+specs 2"]:
    """The loss and the divergence, first without an edit."""
    runner, editing = model.runner, [spec for spec in specs if len(spec.language.indices)]
    cache, ((step, owners, positions),) = lay_out(model, texts, one_step=True)
    tables, entries = build_edit(model.config, editing)
    is_followed = np.append((owners[1:] == owners[:-1]) & (owners[1:] != PADDING), False)
    edit, targets, origins = runner.put(
        (
            tables,
            np.where(is_followed, np.roll(step.parts.tokens, -1), -1),
            np.stack([np.arange(len(owners), dtype=np.int32), step.parts.slots[0]]),
        )
    )
    passed = runner.forward(cache, runner.put(step), edit)
    usual = runner.with_ends(_predict, passed[-1])
    found: dict[EditSpec | None, np.ndarray] = {None: np.asarray(_compare(usual, usual, targets))}
    # The highest first, so that the keys below each edit are still the unedited ones.
    for spec, (number, fork) in sorted(entries.items(), key=lambda each: -each[1].fork):
        own, stage = Step(step.data.copy(), step.shape), fork // runner.span
        own.parts.edit_ids[:] = np.where((positions > 0) | spec.first_token, number, UNEDITED)
        graft = Graft(stage, passed[stage], origins) if stage else None
        hidden = runner.forward(cache, runner.put(own), edit, None, graft)[-1]
        found[spec] = np.asarray(_compare(usual, runner.with_ends(_predict, hidden), targets))
    runner.return_cache(cache)
    return np.array([found.get(spec, found[None]) for spec in (None, *specs)], np.float64)


def _predict(ends: DecoderEnds, hidden: Hidden) -> Float[Array, "tokens vocab"]:
    return jax.nn.log_softmax(ends.logits(hidden))


@jax.jit
def _compare(
    usual: Float[Array, "tokens vocab"],
    steered: Float[Array, "tokens vocab"],
    targets: Int[Array, " tokens"],
) -> Float[Array, "2"]:
    losses = -jnp.take_along_axis(steered, targets[:, None], axis=1)[:, 0]
    divergences = (jnp.exp(usual) * (usual - steered)).sum(-1)
    return jnp.where(targets >= 0, jnp.stack([losses, divergences]), 0).sum(1)
