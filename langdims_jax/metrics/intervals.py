"""Bootstrap intervals. The unit is a source sentence, with all of its outputs."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8

from langdims_jax.metrics.scores import Counts, headline

DRAWS = 1000
_SHARES = ("acc", "terms", "correct", "both_right")
_Z = 1.96


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


class Bootstrap:
    """Resamples (source, counts) rows. Sets with the same sources get the same draws."""

    def __init__(
        self,
        rows: Iterable[tuple[str, Counts]],
        score: Callable[[Counts], dict[str, np.ndarray]] = headline,
    ) -> None:
        by_source: dict[str, Counts] = {}
        for source, counts in rows:
            by_source[source] = by_source.get(source, 0) + counts
        self.sources = sorted(by_source)
        table = np.stack([by_source[source] for source in self.sources])
        self.totals = table.sum(0)
        sums = [draws @ table for draws in np.split(_draws(len(table)), 10)]
        # The sample itself comes first.
        self._scores = score(np.concatenate([self.totals[None], *sums]))

    def estimate(self, name: str) -> Estimate:
        if name in _SHARES:
            return _wilson(self._scores[name], len(self.sources))
        return _summarise(self._scores[name], len(self.sources), lowest=0)

    def lead_over(self, other: Bootstrap, name: str) -> Estimate:
        """The paired difference from another set of outputs for the same sources."""
        assert self.sources == other.sources
        return _summarise(self._scores[name] - other._scores[name], len(self.sources), -100)


def standard_error(values: Float[np.ndarray, " n"]) -> float:
    """Of their mean. One value gives 0."""
    return float(values.std() / np.sqrt(max(len(values) - 1, 1)))


@functools.lru_cache(maxsize=8)
def _draws(size: int) -> UInt8[np.ndarray, "draws size"]:
    """How often each draw takes each sentence."""
    rng, chances = np.random.default_rng(0), np.full(size, 1 / size)
    return np.stack([rng.multinomial(size, chances).astype(np.uint8) for _ in range(DRAWS)])


def _summarise(scores: Float[np.ndarray, " 1+draws"], sources: int, lowest: float) -> Estimate:
    value = float(scores[0])
    if sources == 1:  # every draw is the sample itself, which shows nothing of the doubt
        return Estimate(value, min(lowest, value), max(100, value))
    return Estimate(value, *np.percentile(scores[1:], [2.5, 97.5]).tolist())


def _wilson(percentages: Float[np.ndarray, " 1+draws"], sources: int) -> Estimate:
    """Percentiles would give 4 successes of 4 the interval 100 to 100. The draws only say how many
    independent outputs the sample is worth (Korn and Graubard 1998)."""
    share, variance = percentages[0] / 100, np.var(percentages[1:] / 100)
    n = share * (1 - share) / variance if variance > 1e-12 else sources
    middle, reach = (
        share + _Z**2 / (2 * n),
        _Z * np.sqrt(share * (1 - share) / n + (_Z / 2 / n) ** 2),
    )
    ends = np.clip(100 * (middle + np.array([-reach, reach])) / (1 + _Z**2 / n), 0, 100)
    return Estimate(float(percentages[0]), *ends.round(9).tolist())
