"""The null model: a feature's values, dealt out again among its languages.

Averaging more languages removes more noise, so a raw score mostly tells the sizes of the groups.
A shuffle keeps those sizes. What is left of the score beside it is owed to which languages share a
value.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from langdims_jax.typology.design import Group

ALPHA = 0.05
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


def shuffle(groups: Sequence[Group], moved: Int[np.ndarray, " languages"]) -> list[Group]:
    """Follows the permutation past the languages that have no value, which keeps it uniform.

    One permutation serves all features, so features that agree still agree, and share their means.
    """
    pool, steps = {language for group in groups for language in group}, moved.tolist()

    def follow(language: int) -> int:
        while (language := steps[language]) not in pool:
            pass
        return language

    return [tuple(sorted(map(follow, group))) for group in groups]


def count_arrangements(groups: Sequence[Group], blocks: Sequence[str]) -> int:
    """How many different sets of groups a shuffle can give."""
    profiles = [tuple(sorted(blocks[language] for language in group)) for group in groups]

    def orders(items: Sequence[object]) -> int:
        return math.prod(map(math.factorial, collections.Counter(items).values()))

    everyone = [block for profile in profiles for block in profile]
    return orders(everyone) // math.prod(map(orders, profiles)) // orders(profiles)


def judge(
    real: Float[np.ndarray, " features"],
    draws: Float[np.ndarray, "features draws"],
    arrangements: Sequence[int],
) -> list[Verdict]:
    """Two-sided tests of each real score as one more draw, with Holm's correction.

    Counting draws cannot give a p-value below 1 / (draws + 1), which no correction would leave
    significant. Student's t can, but assumes normal draws; so it is never allowed below what was
    seen to happen by chance, nor below one over the number of arrangements.
    """
    count = draws.shape[1]
    mean, sd = draws.mean(1), draws.std(1, ddof=1)
    varies = sd > _ROUNDING
    effects = (real - mean) / np.where(varies, sd, np.inf)
    by_t = 2 * special.stdtr(count - 1, -abs(effects) / math.sqrt(1 + 1 / count))
    as_far = abs(draws - mean[:, None]) >= abs(real - mean)[:, None] - _ROUNDING
    p = np.max([by_t, as_far.sum(1) / (count + 1), [1 / n for n in arrangements]], axis=0)
    rows = np.transpose([mean, sd, real - mean, effects, p, holm(p)]).tolist()
    return [
        Verdict(*row) if has_effect else Verdict(*row)._replace(effect=None)
        for row, has_effect in zip(rows, varies, strict=True)
    ]


def holm(p: Float[np.ndarray, " tests"]) -> Float[np.ndarray, " tests"]:
    order, corrected = np.argsort(p), np.empty_like(p)
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(corrected, 1)


def smallest_effect(draws: int, features: int) -> float:
    """The standard deviations that one feature needs to be significant after the correction."""
    return float(-special.stdtrit(draws - 1, ALPHA / features / 2) * math.sqrt(1 + 1 / draws))
