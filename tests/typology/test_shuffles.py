import collections

import numpy as np
import pytest
from scipy import stats

from langdims_jax.typology import shuffles, tables
from langdims_jax.typology.batched import Stack
from langdims_jax.typology.design import Design, Feature, Language
from langdims_jax.typology.strata import Strata, count_arrangements
from langdims_jax.typology.wals import WalsLanguage

FAMILIES = [f"family {n // 6}" for n in range(24)]
PLANTED = [tuple(range(0, 24, 2)), tuple(range(1, 24, 2))]
INHERITED = [tuple(range(11)), tuple(range(11, 24))]


def languages(seed=0):
    """A shared meaning, and a part each for the language, its family and the planted value."""
    rng = np.random.default_rng(seed)
    parts = rng.normal(size=(31, 120, 12))
    own = parts[:24] * rng.uniform(0.7, 1.3, (24, 1, 1))
    return [
        parts[30] + own[n] + 0.5 * parts[24 + n // 6] + 0.4 * parts[28 + n % 2] for n in range(24)
    ]


def verdicts(features, within=()):
    rows = [Language("", WalsLanguage("", "", family, frozenset())) for family in FAMILIES]
    design = Design(rows, [Feature("", "", "", dict(enumerate(x))) for x in features], [])
    null, scores = tables.Null.of(design, Strata(within), draws=20, seed=0), {}
    sets = features + [groups for draw in null.draws for groups in draw]
    for found in Stack(languages(), FAMILIES, devices=1).compare(sets):
        scores |= found
    return tables.feature_rows(design, [null], {0: scores}, 120, "")


def random_features(count):
    rng = np.random.default_rng(1)
    ends = (np.cumsum(rng.integers(2, 8, rng.integers(2, 4))) for _ in range(count))
    return [
        [tuple(sorted(x.tolist())) for x in np.split(rng.permutation(24), e)[:-1]] for e in ends
    ]


def test_a_planted_feature_is_found_and_random_ones_are_not():
    planted, *others = verdicts([PLANTED, *random_features(200)])
    assert planted["difference"] < 0
    assert planted["p_corrected"] < 0.05
    assert sum(row["p_corrected"] < 0.05 for row in others) <= 1
    p = np.array([row["p"] for row in others])
    assert 0.01 <= np.mean(p < 0.05) <= 0.09
    assert 0.35 <= np.mean(p < 0.5) <= 0.6
    raw, sizes = np.transpose([(row["svcca"], row["languages"] / row["values"]) for row in others])
    assert np.corrcoef(raw, sizes)[0, 1] > 0.7  # which is why raw scores say little


def test_shuffling_within_families_discounts_an_inherited_feature():
    assert all(row["p_corrected"] < 0.05 for row in verdicts([PLANTED, INHERITED]))
    planted, inherited = verdicts([PLANTED, INHERITED], ("family",))
    assert planted["family_p_corrected"] < 0.01
    assert (inherited["family_p"], inherited["family_movable"]) == (None, 6)


@pytest.mark.parametrize("blocks", ["aaaaaaa", "aaabbbb", "abcdefg"])
def test_shuffles_keep_sizes_and_families_and_are_uniform(blocks):
    groups = [(0, 3), (1, 4), (6,)]
    draws = [shuffles.shuffle(groups, shuffles.permutation(list(blocks), 0, n)) for n in range(900)]
    for draw in draws:
        assert sorted(sum(draw, ())) == [0, 1, 3, 4, 6]
        assert [[blocks[n] for n in x] for x in draw] == [[blocks[n] for n in x] for x in groups]
    counts = collections.Counter(map(frozenset, draws))
    assert len(counts) == count_arrangements(groups, blocks)
    assert len(counts) == 1 or stats.chisquare(list(counts.values())).pvalue > 0.01


def test_the_statistic_is_a_t_test_of_one_against_the_draws():
    draws, real = np.random.default_rng(0).normal(size=(3, 20)), np.array([-6.0, 4.5, 9.0])
    found = shuffles.judge(real, draws, [10**400] * 3)
    p = [stats.ttest_ind([x], row).pvalue for x, row in zip(real, draws, strict=True)]
    assert [verdict.p for verdict in found] == pytest.approx(p)
    assert min(verdict.p_corrected for verdict in found) == pytest.approx(3 * min(p))
    assert shuffles.holm(np.array([0.04, 0.01, 0.03, 0.9])) == pytest.approx(
        [0.09, 0.04, 0.09, 0.9]
    )
    edge = draws.mean(1) + shuffles.smallest_effect(20, 3) * draws.std(1, ddof=1)
    assert stats.ttest_ind(edge[:1], draws[0]).pvalue == pytest.approx(0.05 / 3)


def test_skewed_draws_give_no_more_false_findings():
    rng, found, p = np.random.default_rng(0), 0, []
    for _ in range(200):
        scores = -rng.gamma(2, size=(40, 21))
        verdicts = shuffles.judge(scores[:, 0], scores[:, 1:], [10**9] * 40)
        found += any(verdict.p_corrected <= 0.05 for verdict in verdicts)
        p += [verdict.p for verdict in verdicts]
    assert found <= 16  # Student's t alone gives several times as many
    assert np.mean(np.less(p, 0.005)) < 0.008


def test_a_feature_that_no_shuffle_changes_has_no_effect():
    [verdict] = shuffles.judge(np.array([0.7]), np.full((1, 20), 0.7), [1])
    assert (verdict.effect, verdict.p) == (None, 1)
