"""Cuts each target into the pieces that its source's words became, in the source's order.

A piece is likely if it resembles a guess for its word, or if other pairs have it for that word too.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

_ROUNDS = 4
_EDIT_COST, _SURPRISE = 3.0, 5.0  # nats: of a guess's wrong character, and of the guess failing
_PRIOR = 0.5  # how many sightings the guesses are worth


class Guess(NamedTuple):
    start: int
    end: int
    texts: Sequence[str]  # what the source's words from start to end may become


class Problem(NamedTuple):
    words: Sequence[str]
    guesses: Sequence[Guess]  # by rising start, with one for every single word
    target: str
    units: Sequence[tuple[int, int]]  # the spans of the target that cannot be cut


class Link(NamedTuple):
    start: int  # in the source's words
    end: int
    first: int  # in the target's characters
    last: int


def align(problems: Sequence[Problem], longest: int) -> list[list[Link]]:
    """Each pair's links, or none if it cannot be aligned. A word yields at most `longest` units."""
    letters = collections.Counter("".join(each.target for each in problems))
    costs = {letter: math.log(count / letters.total()) for letter, count in letters.items()}
    grids = [_Grid(each, longest, costs) for each in problems]
    seen: dict[tuple[str, ...], collections.Counter[str]] = collections.defaultdict(
        collections.Counter
    )
    links: list[list[Link]] = [[] for _ in problems]

    def count(problem: Problem, own: Sequence[Link], change: int) -> None:
        for start, end, first, last in own:
            seen[tuple(problem.words[start:end])][problem.target[first:last]] += change

    for _ in range(_ROUNDS):
        for number, (problem, grid) in enumerate(zip(problems, grids, strict=True)):
            count(problem, links[number], -1)  # a pair is no evidence for itself
            links[number] = grid.best_path(seen)
            count(problem, links[number], 1)
    return links


def phrases(links: Sequence[Link], longest: int) -> Iterator[Link]:
    """Each link, and each run of them that spans at most `longest` words."""
    for number, link in enumerate(links):
        run = [link, *(x for x in links[number + 1 :][:longest] if x.end - link.start <= longest)]
        first = None
        for each in run:
            if each.last > each.first:
                first, last = each.first if first is None else first, each.last
            yield Link(link.start, each.end, *((0, 0) if first is None else (first, last)))


class _Grid:
    """Cell (i, n) is the piece of n units that ends before unit i."""

    def __init__(self, problem: Problem, longest: int, costs: dict[str, float]) -> None:
        self._problem, units = problem, problem.units
        self._starts = np.arange(len(units) + 1)[:, None] - np.arange(longest + 1)
        self._spans = [
            (units[start][0], units[end - 1][1]) if 0 <= start < end else (0, 0)
            for end, starts in enumerate(self._starts.tolist())
            for start in starts
        ]
        pieces = [problem.target[first:last] for first, last in self._spans]
        self._cells = collections.defaultdict(list)
        for cell in np.flatnonzero(self._starts >= 0).tolist():
            self._cells[pieces[cell]].append(cell)
        random = np.array([sum(map(costs.__getitem__, piece)) for piece in pieces]) - _SURPRISE
        lowered = [piece.lower() for piece in pieces]
        self._priors = []
        for guess in problem.guesses:
            edits = cdist([x.lower() for x in guess.texts], lowered, scorer=Levenshtein.distance)
            prior = np.logaddexp(random, -_EDIT_COST * edits.min(0) - 1)
            self._priors.append(np.where(self._starts.ravel() < 0, -np.inf, prior).astype("f4"))

    def best_path(self, seen: dict[tuple[str, ...], collections.Counter[str]]) -> list[Link]:
        words, guesses = self._problem.words, self._problem.guesses
        best = np.full((len(words) + 1, len(self._starts)), -np.inf)
        best[0, 0] = 0
        came_by = np.zeros((*best.shape, 2), int)
        for (start, end, _), prior in zip(guesses, self._priors, strict=True):
            scores = self._scores(prior, seen.get(tuple(words[start:end])))
            totals = best[start, np.maximum(self._starts, 0)] + scores
            sizes, highest = totals.argmax(1), totals.max(1)
            is_better = highest > best[end]
            best[end, is_better] = highest[is_better]
            came_by[end, is_better, 0], came_by[end, is_better, 1] = start, sizes[is_better]
        links, end, unit = [], len(words), len(self._starts) - 1
        while end and best[end, unit] > -np.inf:
            start, size = came_by[end, unit].tolist()
            links.append(Link(start, end, *self._spans[unit * self._starts.shape[1] + size]))
            end, unit = start, unit - size
        return links[::-1]

    def _scores(
        self, prior: Float[np.ndarray, " cells"], counts: collections.Counter[str] | None
    ) -> Float[np.ndarray, "units+1 longest+1"]:
        if counts:
            prior = prior + math.log(_PRIOR)
            for piece in counts.keys() & self._cells.keys():
                if counts[piece]:
                    prior[self._cells[piece]] = math.log(counts[piece])
            prior -= math.log(counts.total() + _PRIOR)
        return prior.reshape(self._starts.shape)
