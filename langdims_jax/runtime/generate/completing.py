"""Completes requests on every copy of a model."""

from collections.abc import Iterator, Sequence

from langdims_jax.errors import require_range
from langdims_jax.hardware import hosts
from langdims_jax.models.sites import Intervention
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.branching import scheduler_for
from langdims_jax.runtime.generate.requests import Completion, Request, by_prompt
from langdims_jax.runtime.generate.scheduler import TextScheduler
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.replicas import copies_for, everywhere, schedule


def complete(
    model: LanguageModel,
    requests: Sequence[Request],
    decoding: Decoding,
    edit: Intervention | None = None,
    batch_size: int | None = None,
    own_only: bool = False,
) -> Iterator[Completion]:
    """Yields each request's completion as it finishes. Prompts start in order.

    Those of other hosts come last, or with `own_only` not at all.
    """
    if batch_size is not None:
        require_range("batch_size", batch_size, 1)
    if not requests:
        return
    hosts.require_same("their prompts", lambda: [(r.prompt, r.edit_ids, r.seed) for r in requests])

    def scheduler(replica: LanguageModel) -> TextScheduler:
        stops, rows = StopStrings(model.tokenizer, decoding.stop), len(requests)
        share = rows // copies_for(model, rows)
        return scheduler_for(replica.runner, requests, decoding, stops, edit, batch_size, share)

    own = schedule(model, requests, by_prompt(requests, range(len(requests))), scheduler)
    yield from own if own_only else map(Completion._make, everywhere(own))
