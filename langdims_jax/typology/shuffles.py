"""The null model: a feature's values, dealt out again among its languages.

Averaging more languages removes more noise, so a raw score mostly tells the sizes of the groups.
A shuffle keeps those sizes. What is left of the score beside it is owed to which languages share a
value.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from langdims_jax.store.files import Fields
from langdims_jax.typology.design import Group

ALPHA = 0.05
_MOST_TURNS = 200
_ROUNDING = 1e-6  # scores that differ by less are the same score


class Verdict(NamedTuple):
    shuffled: float  # the mean score of the draws
    shuffled_sd: float
    difference: float  # real minus shuffled
    effect: float | None  # the difference in standard deviations; None if no draw differs
    p: float
    p_corrected: float


def permutation(blocks: Sequence[str], seed: int, draw: int) -> Int[np.ndarray, " languages"]:
    """Moves each language to a random one of its block."""
    keys = np.random.default_rng([seed, draw]).random(len(blocks))
    moved = np.empty(len(blocks), int)
    moved[np.argsort(blocks, kind="stable")] = np.lexsort((keys, np.array(blocks)))
    return moved


def restricted(
    moves: Int[np.ndarray, "draws languages"], pool: Int[np.ndarray, " n"]
) -> Int[np.ndarray, "draws n"]:
    """Follows permutations past the languages outside the pool, which keeps them uniform.

    One permutation serves all features, so features that agree still agree, and share their means.
    """
    reached, is_outside = moves[:, pool], ~np.isin(np.arange(moves.shape[1]), pool)
    while (astray := is_outside[reached]).any():
        reached = np.where(astray, np.take_along_axis(moves, reached, 1), reached)
    return reached


def shuffle(groups: Sequence[Group], moved: Int[np.ndarray, " languages"]) -> list[Group]:
    [reached] = restricted(moved[None], np.concatenate(groups))
    parts = np.split(reached, np.cumsum([len(group) for group in groups])[:-1])
    return [tuple(sorted(part.tolist())) for part in parts]


def passes(row: Fields, prefix: str) -> bool:
    """Whether a table's row is significant, for the shuffle whose columns have this prefix."""
    p = row[f"{prefix}p_corrected"]
    return p is not None and p <= ALPHA


def judge(
    real: Float[np.ndarray, " features"],
    draws: Float[np.ndarray, "features draws"],
    arrangements: Sequence[int],
) -> list[Verdict]:
    """Two-sided tests of each real score as one more draw, corrected for all of them.

    Counting draws cannot give a p-value below 1 / (draws + 1), which no correction would leave
    significant. Student's t can, but assumes normal draws, and real ones have a long lower tail.
    So each draw also takes a turn as the real score, and no p-value is smaller than those turns
    show to be possible by chance.
    """
    floors = np.array([1 / count for count in arrangements])
    effects, by_t = _t_test(real, draws, floors)
    turns = range(min(draws.shape[1], _MOST_TURNS))
    others = (np.column_stack([np.delete(draws, turn, axis=1), real]) for turn in turns)
    by_chance = np.array([_t_test(draws[:, turn], x, floors)[1] for turn, x in enumerate(others)])

    def as_small(values: np.ndarray) -> Int[np.ndarray, " features"]:
        return np.searchsorted(np.sort(values, axis=None), by_t, "right")

    p = np.maximum(by_t, as_small(by_chance) / (by_chance.size + len(real)))
    # Westfall and Young's count of the turns in which any feature did as well.
    matched = as_small(by_chance.min(1))
    corrected = np.maximum(holm(p), np.where(matched, (matched + 1) / (len(turns) + 1), 0))
    mean, sd = draws.mean(1), draws.std(1, ddof=1)
    rows = np.transpose([mean, sd, real - mean, effects, p, corrected]).tolist()
    return [
        Verdict(*row) if varies else Verdict(*row)._replace(effect=None)
        for row, varies in zip(rows, sd > _ROUNDING, strict=True)
    ]


def _t_test(
    real: Float[np.ndarray, " features"],
    draws: Float[np.ndarray, "features draws"],
    floors: Float[np.ndarray, " features"],
) -> tuple[Float[np.ndarray, " features"], Float[np.ndarray, " features"]]:
    """Effects, and p-values that are at least `floors` and the share of draws as far out."""
    count, mean, sd = draws.shape[1], draws.mean(1), draws.std(1, ddof=1)
    effects = (real - mean) / np.where(sd > _ROUNDING, sd, np.inf)
    p = 2 * special.stdtr(count - 1, -abs(effects) / math.sqrt(1 + 1 / count))
    as_far = abs(draws - mean[:, None]) >= abs(real - mean)[:, None] - _ROUNDING
    return effects, np.max([p, as_far.sum(1) / (count + 1), floors], axis=0)


def holm(p: Float[np.ndarray, " tests"]) -> Float[np.ndarray, " tests"]:
    order, corrected = np.argsort(p), np.empty_like(p)
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(corrected, 1)


def smallest_effect(draws: int, tests: int) -> float:
    """The fewest standard deviations at which a feature can be significant after the correction."""
    return float(-special.stdtrit(draws - 1, ALPHA / tests / 2) * math.sqrt(1 + 1 / draws))
