"""Bootstrap intervals. The unit is a source sentence, with all of its outputs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from langdims_jax.metrics.scores import Counts, headline

DRAWS = 1000
_DRAWS_AT_ONCE = 100


class Estimate(NamedTuple):
    """A value and its 95% percentile interval."""

    value: float
    low: float
    high: float


class Bootstrap:
    """Resamples (source, counts) rows. Sets with the same sources get the same draws."""

    def __init__(self, rows: Iterable[tuple[str, Counts]]) -> None:
        by_source: dict[str, Counts] = {}
        for source, counts in rows:
            by_source[source] = by_source.get(source, 0) + counts
        self.sources = sorted(by_source)
        table = np.stack([by_source[source] for source in self.sources])
        self.totals = table.sum(0)
        rng, size = np.random.default_rng(0), len(table)
        sums = [
            rng.multinomial(size, np.full(size, 1 / size), _DRAWS_AT_ONCE) @ table
            for _ in range(DRAWS // _DRAWS_AT_ONCE)
        ]
        # The sample itself comes first.
        self._scores = headline(np.concatenate([self.totals[None], *sums]))

    def estimate(self, name: str) -> Estimate:
        return _summarise(self._scores[name])

    def lead_over(self, other: "Bootstrap", name: str) -> Estimate:
        """The paired difference from another set of outputs for the same sources."""
        assert self.sources == other.sources
        return _summarise(self._scores[name] - other._scores[name])


def _summarise(scores: Float[np.ndarray, " 1+draws"]) -> Estimate:
    return Estimate(float(scores[0]), *np.percentile(scores[1:], [2.5, 97.5]).tolist())
