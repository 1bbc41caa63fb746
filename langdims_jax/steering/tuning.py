"""Chooses the best of some cells on held-out sentences, dropping poor ones early.

A cell's quality is the mean chrF of its outputs, in which an output counts as zero if it is in
another language, loops, copies its source, is far too short or does not end.
"""

import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from langdims_jax.data.examples import Example
from langdims_jax.metrics.scores import Judgement, sentence_chrf
from langdims_jax.steering.grid import Cell
from langdims_jax.steering.trials import Runner

Quality = Callable[[Mapping[Cell, int]], Mapping[Cell, float]]
"""The quality of each cell on that many of its first examples."""

# Each round: the share of the sentences that has been seen, and the share of settings that go on.
_ROUNDS = ((0.2, 0.45), (0.45, 0.4), (1.0, 1.0))
_WORKING_SHARE = 50  # percent of outputs that must be usable
_WORKING_MARGIN = 2  # chrF points above chance

logger = logging.getLogger(__name__)


def race(
    contests: Sequence[tuple[Sequence[Cell], int]], quality: Quality, adaptive: bool = True
) -> list[Cell]:
    """The winner of each (cells, number of examples). A round of all contests runs together."""
    alive = [list(cells) for cells, _ in contests]
    for share, kept in _ROUNDS if adaptive else _ROUNDS[-1:]:
        wanted = {
            cell: math.ceil(share * size)
            for cells, (_, size) in zip(alive, contests, strict=True)
            for cell in cells
        }
        logger.info("Trying %d settings on %d sentences", len(wanted), max(wanted.values()))
        found = quality(wanted)
        ranked = (sorted(cells, key=lambda cell: -found[cell]) for cells in alive)
        alive = [cells[: math.ceil(kept * len(cells))] for cells in ranked]
    return [cells[0] for cells in alive]


def with_references(runner: Runner, code: str, examples: Sequence[Example]) -> list[Example]:
    """Examples without a reference get the model's answer when the language is named.

    Where that fails the source stands in, since at least its names and numbers should carry over.
    """
    filled = dict(enumerate(examples))
    missing = {number: each for number, each in filled.items() if each.reference is None}
    for _, number, example, output, _ in runner.run([(Cell("named", None, code), missing)]):
        usable = runner.evidence.judge(code)(output, None, example.source).usable
        filled[number] = example._replace(reference=output.strip() if usable else example.source)
    return list(filled.values())


def quality_of(judgement: Judgement, rambles: bool) -> float | None:
    """None if the output is unusable."""
    return judgement.chrf if judgement.usable and not rambles else None


def tune(
    runner: Runner, cells: Sequence[Cell], examples: Sequence[Example]
) -> tuple[Cell, dict[str, Any]]:
    """The best cell, and its figures, whether it works, and under "trials" every cell's figures."""
    results: dict[Cell, dict[int, tuple[str, float | None]]] = {cell: {} for cell in cells}

    def summary(cell: Cell) -> dict[str, Any]:
        chrfs = [chrf for _, chrf in results[cell].values()]
        return {
            "method": cell.method,
            "layer": cell.layer,
            "alpha": cell.alpha,
            "k": cell.k,
            "quality": statistics.fmean(chrf or 0 for chrf in chrfs),
            "usable": 100 * statistics.fmean(chrf is not None for chrf in chrfs),
            "sentences": len(chrfs),
        }

    def quality(wanted: Mapping[Cell, int]) -> dict[Cell, float]:
        work = [
            (cell, {number: examples[number] for number in range(len(results[cell]), count)})
            for cell, count in wanted.items()
        ]
        for cell, number, example, output, rambles in runner.run(work, impatient=True):
            judgement = runner.evidence.judge(cell.lang)(output, example.reference, example.source)
            results[cell][number] = output, quality_of(judgement, rambles)
        return {cell: summary(cell)["quality"] for cell in wanted}

    (best,) = race([(cells, len(examples))], quality)
    result, references = summary(best), [example.reference or "" for example in examples]
    chance, beaten = _against_chance(results[best], references)
    works = beaten and result["usable"] >= _WORKING_SHARE
    return best, result | {"chance": chance, "works": works, "trials": list(map(summary, cells))}


def _against_chance(
    results: Mapping[int, tuple[str, float | None]], references: Sequence[str]
) -> tuple[float, bool]:
    """The quality against other sentences' references, and whether the results clearly beat it.

    Fluent text about something else earns a fair chrF, as does gibberish of the right syllables.
    """
    if len(references) < 2:
        return 0.0, False
    chances, margins = np.zeros((2, len(references)))
    for index, (output, chrf) in results.items():
        if chrf is not None:
            others = [*references[index + 1 :], *references[:index]][:8]
            chances[index] = statistics.fmean(sentence_chrf(output, other) for other in others)
            margins[index] = chrf - chances[index]
    error = margins.std(ddof=1) / math.sqrt(len(margins))
    return float(chances.mean()), bool(margins.mean() > max(_WORKING_MARGIN, 2 * error))
