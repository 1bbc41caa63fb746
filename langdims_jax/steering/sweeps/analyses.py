"""What a sweep's figures show: scores along each axis, and which dimensions are shared."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from langdims_jax.metrics.scores import headline
from langdims_jax.steering.measure.dimensions import top_dimensions
from langdims_jax.steering.search.choosing import VALIDATION
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.sweeps.folder import SweepFolder
from langdims_jax.steering.sweeps.results import AlphaRank, by_setting, in_order, reported_cells


class Point(NamedTuple):
    """A setting's scores, pooled over languages and seeds."""

    key: Cell  # without language, seed and alpha
    alpha_rank: AlphaRank
    alphas: list[float]  # which may differ by language and seed
    scores: dict[str, float]
    n: int


def points(folder: SweepFolder, split: str) -> list[Point]:
    """A method's settings are compared on the same sentences.

    So they use only the languages and seeds that all of them have, and of the validation sentences
    those that all have seen.
    """
    cells = in_order(folder.cells(VALIDATION)) if split == VALIDATION else reported_cells(folder)
    methods: dict[tuple, dict[tuple, dict[tuple, Cell]]] = {}
    for (key, rank), group in by_setting(folder, cells, split).items():
        settings = methods.setdefault((key.method, key.setting), {})
        settings[key, rank] = {(cell.lang, cell.seed): cell for cell in group}

    found = []
    for settings in methods.values():
        runs = set.intersection(*map(set, settings.values()))
        seen = {
            run: min(len(folder.numbers(each[run], split)) for each in settings.values())
            for run in runs
        }
        for (key, rank), members in settings.items() if runs else ():
            rows = (row for run in runs for row in folder.rows(members[run], split, seen[run]))
            totals = np.sum([row["counts"] for row in rows], axis=0)
            scores = {name: float(value) for name, value in headline(totals).items()}
            alphas = sorted({alpha for run in runs if (alpha := members[run].alpha) is not None})
            found.append(Point(key, rank, alphas, scores, int(totals[0])))
    return found


class Rankings:
    """Each language's dimensions in each setting, from the most telling down."""

    def __init__(self, folder: SweepFolder) -> None:
        self._arrays = folder.differences
        asked = (code for run in folder.record["runs"] for code in run["langs"])
        self._codes = list(dict.fromkeys(asked))

    def languages(self, *settings: str) -> list[str]:
        return [
            code
            for code in self._codes
            if all(f"{code}.{each}" in self._arrays for each in settings)
        ]

    def difference(self, code: str, setting: str) -> Float[np.ndarray, " width"]:
        return self._arrays[f"{code}.{setting}"]

    def barred(self, code: str) -> Int[np.ndarray, " barred"]:
        return self._arrays[f"{code}.barred"]

    def most(self, code: str, setting: str) -> int:
        return len(self.difference(code, setting)) - len(set(self.barred(code).tolist()))

    def top(self, code: str, setting: str, k: int) -> Int[np.ndarray, " k"]:
        k = min(k, self.most(code, setting))
        return top_dimensions(self.difference(code, setting), k, self.barred(code))

    def shared(self, codes: Sequence[str], setting: str, k: int) -> Int[np.ndarray, "langs langs"]:
        """The paper's Table 2: how many of their k dimensions each two languages have in common."""
        tops = [self.top(code, setting, k) for code in codes]
        return np.array([[len(np.intersect1d(first, second)) for second in tops] for first in tops])

    def agreement(self, code: str, ks: Iterable[int]) -> list[float]:
        """The paper's Figure 6: the percentage of k dimensions that both settings choose."""
        pairs = ((self.top(code, "parallel", k), self.top(code, "monolingual", k)) for k in ks)
        return [100 * len(np.intersect1d(*pair)) / len(pair[0]) for pair in pairs]
