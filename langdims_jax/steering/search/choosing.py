"""Chooses the best of some cells on held-out sentences, dropping poor ones early.

A cell's quality is the mean chrF of its outputs, in which an output counts as zero if it is in
another language, loops, copies its source, is far too short or does not end.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from langdims_jax.metrics.intervals import standard_error
from langdims_jax.metrics.scores import sentence_chrf
from langdims_jax.steering.search.grid import Cell
from langdims_jax.store.files import Fields

TEST, VALIDATION = "test", "validation"
type Totals = Mapping[int, int]  # of the qualities of cells, which go by their numbers

# Each round: the share of the sentences that has been seen, and the share of cells that go on.
# One always does.
_ROUNDS = ((0.2, 0.45), (0.45, 0.4), (1.0, 0.0))
_WORKING_SHARE = 50  # percent of outputs that must be usable
_WORKING_MARGIN = 2  # chrF points above chance
_UNIT = 1 << 40  # qualities are summed as whole numbers, so that the order does not matter


class Heat(NamedTuple):
    """Some cells on a range of their examples."""

    split: str
    numbers: range
    cells: Sequence[int]  # that may take part
    size: int  # how many do
    after: Sequence[int] = ()  # the heats whose winners they are; without any, all take part
    kept: int = 0  # how many of them win


class Bracket:
    """The heats of a search, in their order of starting. How many cells a heat has is known at
    once, and which they are once the heats before it are decided."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self.cells = list(dict.fromkeys(cells))
        self._numbers = {cell: number for number, cell in enumerate(self.cells)}
        self.heats: list[Heat] = []
        self.winners: dict[int, Totals] = {}  # by heat, the best first

    def add_halving(
        self, contests: Sequence[tuple[Sequence[Cell], int]], adaptive: bool
    ) -> list[int]:
        """Successive halving of each (cells, number of examples). Returns the heats that decide."""
        rounds, lasts = _ROUNDS if adaptive else _ROUNDS[-1:], dict[int, int]()
        for share, kept in rounds:
            for contest, (cells, examples) in enumerate(contests):
                after = [lasts[contest]] if contest in lasts else []
                start, size = 0, len(set(cells))
                if after:
                    start, size = self.heats[after[0]].numbers.stop, self.heats[after[0]].kept
                numbers, lasts[contest] = range(start, math.ceil(share * examples)), len(self.heats)
                own, going_on = self._number(cells), max(1, math.ceil(kept * size))
                self.heats.append(Heat(VALIDATION, numbers, own, size, after, going_on))
        return list(lasts.values())

    def add_test(self, cells: Sequence[Cell], examples: int) -> None:
        self.heats.append(Heat(TEST, range(examples), self._number(cells), len(set(cells))))

    def add_winners_test(self, after: Sequence[int], examples: int) -> None:
        cells = [cell for heat in after for cell in self.heats[heat].cells]
        self.heats.append(Heat(TEST, range(examples), cells, len(after), after))

    def entrants(self, heat: int) -> Totals | None:
        """With their totals so far, or None while that is open."""
        _, _, cells, _, after, _ = self.heats[heat]
        if not all(each in self.winners for each in after):
            return None
        winners = {cell: total for each in after for cell, total in self.winners[each].items()}
        return winners or dict.fromkeys(cells, 0)

    def decide(self, heat: int, gains: Iterable[tuple[int, int]]) -> None:
        """`gains` are cells with their `points` in this heat. A tie keeps the former order."""
        totals = dict(self.entrants(heat) or {})
        for cell, gain in gains:
            totals[cell] += gain
        ranked = sorted(totals.items(), key=lambda each: -each[1])
        self.winners[heat] = dict(ranked[: self.heats[heat].kept])

    def winner(self, heat: int) -> Cell:
        return self.cells[next(iter(self.winners[heat]))]

    def seen(self) -> dict[Cell, int]:
        """How many validation examples each cell saw."""
        return {
            self.cells[cell]: heat.numbers.stop
            for number, heat in enumerate(self.heats)
            for cell in (self.entrants(number) or () if heat.kept else ())
        }

    def _number(self, cells: Iterable[Cell]) -> list[int]:
        return list(dict.fromkeys(self._numbers[cell] for cell in cells))


def points(row: Fields) -> int:
    return round(row["quality"] * _UNIT)


def verdict(rows: Sequence[Fields]) -> Fields:
    """A cell's figures, from its judged rows."""
    quality, usable = (statistics.fmean(row[key] for row in rows) for key in ("quality", "usable"))
    return {"quality": quality, "usable": 100 * usable, "sentences": len(rows)}


def against_chance(rows: Sequence[Fields]) -> Fields:
    """The quality against other sentences' references, and whether the results clearly beat it.

    Fluent text about something else earns a fair chrF, as does gibberish of the right syllables.
    """
    if len(rows) < 2:
        return {"chance": 0.0, "works": False}
    references, (chances, margins) = [row["reference"] for row in rows], np.zeros((2, len(rows)))
    for index, row in enumerate(rows):
        if row["usable"]:
            others = [*references[index + 1 :], *references[:index]][:8]
            chances[index] = statistics.fmean(sentence_chrf(row["output"], x) for x in others)
            margins[index] = row["quality"] - chances[index]
    beaten = bool(margins.mean() > max(_WORKING_MARGIN, 2 * standard_error(margins)))
    works = beaten and verdict(rows)["usable"] >= _WORKING_SHARE
    return {"chance": float(chances.mean()), "works": works}
