"""The logit lens: what each layer would predict, if the model's last norm and head read it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langdims_jax.data.conversations import GivenPrompt
from langdims_jax.errors import require_range
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.sites import Site
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.packed_batch import PADDING
from langdims_jax.runtime.states.reading import read, require_finite
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import EditSpec, Steering
from langdims_jax.steering.interventions.tables import Edits
from langdims_jax.steering.requests import steer_prompts, steered_requests


class Lens(NamedTuple):
    """Lists by [layer][position], from layer 0 on. A prediction is of the next token."""

    positions: list[int]
    inputs: list[str]  # by position
    tokens: list[list[str]]
    token_ids: list[list[int]]
    probabilities: list[list[float]]


def logit_lens(
    model: LanguageModel,
    prompt: GivenPrompt,
    control: Control | None = None,
    lang: str | Steering | None = None,
    *,
    edits: Edits = None,
    chat: bool | None = None,
    last: int | None = None,
    allow_other_weights: bool = False,
) -> Lens:
    """The top token and its probability at every layer, for all positions or the `last` few."""
    if last is not None:
        require_range("last", last, 1)
    asked, (spec,), chat = steer_prompts(model, [prompt], control, lang, chat, allow_other_weights)
    (tokens,) = model.encode(asked, chat)
    return look_through(model, tokens, spec, last, edits)


def look_through(
    model: LanguageModel,
    tokens: list[int],
    spec: EditSpec | None,
    last: int | None,
    edits: Edits = None,
) -> Lens:
    edit, (request,) = steered_requests(model.config, [tokens], [spec], [0], edits)
    positions = range(len(tokens))[-(last or 0) :]
    steps = []
    for step in read(model, [tokens], edit, [request.edit_ids]):
        (rows,) = np.nonzero((step.owners != PADDING) & (step.positions >= positions[0]))
        if len(rows):
            padded = np.resize(rows, round_up(len(rows), [16]))
            states = (step.states[Site.RESIDUAL, n] for n in range(model.config.layers + 1))
            tops = [_top(model.runner.logits(hidden[padded])) for hidden in states]
            steps.append([np.stack(part)[:, : len(rows)] for part in zip(*tops, strict=True)])
    ids, probabilities = (
        require_finite(np.concatenate(part, axis=1)).tolist() for part in zip(*steps, strict=True)
    )

    piece = model.tokenizer.piece
    return Lens(
        list(positions),
        [piece(tokens[n], tokens[:n]) for n in positions],
        [
            [piece(top, tokens[: n + 1]) for top, n in zip(row, positions, strict=True)]
            for row in ids
        ],
        ids,
        probabilities,
    )


@jax.jit
def _top(logits: Float[Array, "rows vocab"]) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    return logits.argmax(-1), jnp.max(jax.nn.softmax(logits), axis=-1)
