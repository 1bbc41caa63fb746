"""A character language model, with interpolated Kneser-Ney smoothing."""

import collections
import functools
import math
from collections.abc import Iterable

EDGE = "\n"  # stands before and after every text
_DISCOUNT = 0.8


class CharacterModel:
    def __init__(self, texts: Iterable[str], order: int) -> None:
        self.start = EDGE * (order - 1)
        padded = (f"{self.start}{text}{EDGE}" for text in texts)
        level = collections.Counter(
            text[n : n + order] for text in padded for n in range(len(text) - order + 1)
        )
        self._counts: dict[str, int] = {}
        for _ in range(order):  # a shorter n-gram counts the characters that it follows
            self._counts |= level
            level = collections.Counter(gram[1:] for gram in level)
        self._totals: collections.Counter[str] = collections.Counter()
        for gram, count in self._counts.items():
            self._totals[gram[:-1]] += count
        self._kinds = collections.Counter(gram[:-1] for gram in self._counts)
        self._chance = functools.lru_cache(1 << 19)(self._compute_chance)
        self.extend = functools.lru_cache(1 << 18)(self._extend)

    def _extend(self, state: str, text: str) -> tuple[float, str]:
        """The log-probability of `text` after the characters `state`, and the new state."""
        whole, size = state + text, len(state) + 1
        chances = [self._chance(whole[n : n + size]) for n in range(len(text))]
        return sum(map(math.log, chances)), whole[len(text) :]

    def _compute_chance(self, gram: str) -> float:
        lower = self._chance(gram[1:]) if gram[1:] else 1 / (self._kinds[""] + 1)
        if not (total := self._totals.get(context := gram[:-1])):
            return lower
        seen = max(self._counts.get(gram, 0) - _DISCOUNT, 0)
        return (seen + _DISCOUNT * self._kinds[context] * lower) / total
