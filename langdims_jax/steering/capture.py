"""The states of many texts, under edits."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from langdims_jax.data.conversations import GivenPrompt
from langdims_jax.errors import InputError
from langdims_jax.hardware import hosts
from langdims_jax.hardware.host_memory import available_bytes
from langdims_jax.models.sites import site_named
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.replicas import Copy, SharedJob, copies_for, everywhere
from langdims_jax.runtime.states.capturing import POOLINGS, Captured, Probe, capture_states
from langdims_jax.steering.control import Control
from langdims_jax.steering.interventions.tables import Edits
from langdims_jax.steering.recipe import require_choice
from langdims_jax.steering.requests import Lang, steer_prompts, steered_requests

_PIECE_TEXTS = 256


class _Capture:
    """Making one checks everything, and reads no weights."""

    def __init__(
        self,
        model: LanguageModel,
        texts: GivenPrompt | Sequence[GivenPrompt],
        control: Control | None = None,
        lang: Lang | Sequence[Lang] = None,
        *,
        layers: int | Iterable[int] | None = None,
        site: str = "residual",
        edits: Edits = None,
        pooling: str | None = None,
        chat: bool | None = None,
        allow_other_weights: bool = False,
    ) -> None:
        config = model.config
        if layers is None:
            layers = range(str(site).lower() != "residual", config.layers + 1)
        if not (listed := list(layers) if isinstance(layers, Iterable) else [layers]):
            raise InputError("layers is empty.")
        require_choice("pooling", pooling or POOLINGS[0], POOLINGS)
        self._model, self._probe = model, Probe(site_named(site, listed, config), listed, pooling)
        asked, specs, chat = steer_prompts(model, texts, control, lang, chat, allow_other_weights)
        tokens = model.encode(asked, chat)
        self._edit, self._requests = steered_requests(
            config, tokens, specs, [0] * len(tokens), edits
        )
        rows = len(tokens) if pooling else sum(map(len, tokens))
        self.bytes = 4 * math.prod([rows, len(listed), self._probe.site.size(config)])

    def run(self) -> Iterator[tuple[int, Captured]]:
        model, count = self._model, len(self._requests)
        hosts.require_same("their texts", lambda: [each[:3] for each in self._requests])
        size = max(
            1,
            min(_PIECE_TEXTS, count // copies)
            if (copies := copies_for(model, count)) > 1
            else count,
        )

        def work(copy: Copy) -> Iterator[tuple[int, Captured]]:
            while (piece := copy.take()) is not None:
                own = self._requests[piece * size : (piece + 1) * size]
                texts, edit_ids = [x.prompt for x in own], [x.edit_ids for x in own]
                found = capture_states(copy.model, texts, self._probe, self._edit, edit_ids)
                yield from zip(itertools.count(piece * size), found)

        return SharedJob(model, -(-count // size), count).run(work, backlog=_PIECE_TEXTS)


def capture(
    model: LanguageModel,
    texts: GivenPrompt | Sequence[GivenPrompt],
    control: Control | None = None,
    lang: Lang | Sequence[Lang] = None,
    **options: Any,
) -> list[Captured]:
    """For each text, a float32 array (layers, tokens, units) of its states after any edits.

    Args:
        layers: by default all that have the site.
        site: "residual", or another named place in a block.
        pooling: "mean" over all tokens but the first, or the "last" token. It is done on the
            device, and each array is then (layers, units).
        edits, chat, allow_other_weights: as in `stream`.
    """
    job = _Capture(model, texts, control, lang, **options)
    if job.bytes > (free := min(hosts.gather(available_bytes()))):
        raise InputError(
            f"These states take {job.bytes / 1e9:.1f} GB, but {free / 1e9:.1f} GB are free. Ask "
            "for fewer layers, pool them, or take them as they come from stream_states."
        )
    found = dict(everywhere(job.run()))
    return [np.asarray(found[index]) for index in range(len(found))]


def stream_states(
    model: LanguageModel,
    texts: GivenPrompt | Sequence[GivenPrompt],
    control: Control | None = None,
    lang: Lang | Sequence[Lang] = None,
    **options: Any,
) -> Iterator[tuple[int, Captured]]:
    """As `capture`, but yields each text's index and states and keeps none. Among several hosts,
    each gets those that it read."""
    return _Capture(model, texts, control, lang, **options).run()
