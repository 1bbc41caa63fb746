"""Chooses the best of some cells on held-out sentences, dropping poor ones early.

A cell's quality is the mean chrF of its outputs, in which an output counts as zero if it is in
another language, loops, copies its source, is far too short or does not end.
"""

import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from langdims_jax.metrics.scores import sentence_chrf
from langdims_jax.steering.search.grid import Cell
from langdims_jax.store.files import Fields

Quality = Callable[[Mapping[Cell, int]], Mapping[Cell, float]]
"""The quality of each cell on that many of its first examples."""

# Each round: the share of the sentences that has been seen, and the share of cells that go on.
_ROUNDS = ((0.2, 0.45), (0.45, 0.4), (1.0, 1.0))
_WORKING_SHARE = 50  # percent of outputs that must be usable
_WORKING_MARGIN = 2  # chrF points above chance

logger = logging.getLogger(__name__)


def successive_halving(
    contests: Sequence[tuple[Sequence[Cell], int]], quality: Quality, adaptive: bool = True
) -> tuple[list[Cell], dict[Cell, int]]:
    """The winner of each (cells, number of examples), and how many examples each cell saw."""
    alive, seen = [list(cells) for cells, _ in contests], dict[Cell, int]()
    for share, kept in _ROUNDS if adaptive else _ROUNDS[-1:]:
        wanted = {
            cell: math.ceil(share * size)
            for cells, (_, size) in zip(alive, contests, strict=True)
            for cell in cells
        }
        logger.info("Trying %d settings on %d sentences", len(wanted), max(wanted.values()))
        found, seen = quality(wanted), seen | wanted
        ranked = (sorted(cells, key=lambda cell: -found[cell]) for cells in alive)
        alive = [cells[: math.ceil(kept * len(cells))] for cells in ranked]
    return [cells[0] for cells in alive], seen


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
    error = margins.std(ddof=1) / math.sqrt(len(margins))
    beaten = bool(margins.mean() > max(_WORKING_MARGIN, 2 * error))
    works = beaten and verdict(rows)["usable"] >= _WORKING_SHARE
    return {"chance": float(chances.mean()), "works": works}
