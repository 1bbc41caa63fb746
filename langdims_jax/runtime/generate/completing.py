"""Completes requests on every copy of a model."""

import itertools
from collections.abc import Iterator, Sequence

from langdims_jax.errors import require_range
from langdims_jax.hardware import hosts
from langdims_jax.models.sites import Intervention
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.branching import scheduler_for
from langdims_jax.runtime.generate.requests import Completion, Request, by_prompt
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.replicas import deal, spread


def complete(
    model: LanguageModel,
    requests: Sequence[Request],
    decoding: Decoding,
    edit: Intervention | None = None,
    batch_size: int | None = None,
) -> Iterator[Completion]:
    """Yields each request's completion as it finishes. Prompts start in order."""
    if batch_size is not None:
        require_range("batch_size", batch_size, 1)
    if not requests:
        return
    hosts.require_same("their prompts", lambda: [(r.prompt, r.edit_id, r.seed) for r in requests])

    def run(replica: LanguageModel, share: Sequence[int]) -> Iterator[Completion]:
        own, stops = [requests[n] for n in share], StopStrings(model.tokenizer, decoding.stop)
        for done in scheduler_for(replica.runner, own, decoding, stops, edit, batch_size).run():
            yield done._replace(request=share[done.request])

    shares = [list(range(len(requests)))]
    if model.shape.data > 1:  # a prompt's edits go to one copy, which reads the prompt once
        groups = by_prompt(requests, shares[0])
        shares = deal(list(itertools.chain(*groups)), model, run=len(requests) // len(groups))
    yield from map(Completion._make, spread(model, shares, run))
