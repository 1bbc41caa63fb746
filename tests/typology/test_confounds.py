"""Synthetic languages whose vectors hold their family, area, script and one planted feature."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from langdims_jax.typology import prediction, tables
from langdims_jax.typology.batched import PairScore, pairs_of
from langdims_jax.typology.design import Design, Feature, Language
from langdims_jax.typology.shuffles import passes
from langdims_jax.typology.strata import Strata, script_of
from langdims_jax.typology.wals import WalsLanguage
from tests.oracles import exact_correlations

N = np.arange(48)
CONFOUNDS = {"family": N // 8, "area": N // 24, "script": N // 4 % 2}
TOGETHER = Strata.named("script + Family+macroarea")
LANGUAGES = [
    Language("", WalsLanguage("", "", f"f{f}", frozenset(), "", "", f"a{a}", (n, 0), f"s{s}"))
    for n, f, a, s in zip(N, *CONFOUNDS.values(), strict=True)
]


def world(seed, shape):
    """Vectors, and features: the planted one, and then one that mostly follows each confound."""
    rng = np.random.default_rng(seed)
    planted = rng.integers(0, 2, len(N))
    parts = (N, planted, *CONFOUNDS.values())
    vectors = sum(rng.normal(size=(len(N), *shape))[part] for part in parts)
    followers = [each % 2 ^ (rng.random(len(N)) < 0.15) for each in CONFOUNDS.values()]
    features = [
        Feature(name, "", "", {x: tuple(np.flatnonzero(values == x).tolist()) for x in (0, 1)})
        for name, values in zip(("planted", *CONFOUNDS), (planted, *followers), strict=True)
    ]
    return vectors, Design(LANGUAGES, features, [], [Strata(), TOGETHER], [Strata(), TOGETHER])


def predicted(seed):
    means, design = world(seed, (3, 24))
    return prediction.prediction_rows(design, means, seed)


def compared(seed):
    """SVCCA comes from the oracle, so that a hundred studies are quick."""
    vectors, design = world(seed, (40, 4))
    nulls = [tables.Null.of(design, strata, 20, seed) for strata in design.strata]
    sets = [[*x.values.values()] for x in design.features]
    sets += [groups for null in nulls for draw in null.draws for groups in draw]
    scores = {
        pair: PairScore(
            exact_correlations(*(vectors[[*x]].mean(0) for x in pair))[0].mean(), (4, 4)
        )
        for groups in sets
        for pair in pairs_of(groups)
    }
    return tables.feature_rows(design, nulls, {0: scores}, 40, "")


@pytest.mark.parametrize(
    ("study", "finder"), [(predicted, prediction.is_found), (compared, passes)]
)
def test_a_planted_feature_is_found_and_followers_of_confounds_are_not(study, finder, monkeypatch):
    monkeypatch.setattr(prediction, "DRAWS", 99)
    studies = [study(seed) for seed in range(100)]

    def rate(names, prefix):
        return np.mean(
            [any(x["feature"] in names and finder(x, prefix) for x in y) for y in studies]
        )

    p = [x[f"{TOGETHER.prefix}p"] for rows in studies for x in rows if x["feature"] in CONFOUNDS]
    alone = np.mean([each <= 0.05 for each in p if each is not None])
    rates = (
        rate({"planted"}, TOGETHER.prefix),
        rate({"script"}, ""),
        rate(CONFOUNDS, TOGETHER.prefix),
    )
    assert rates[0] > 0.9 and rates[1] > 0.8  # a free shuffle is fooled
    assert rates[2] <= 0.09 and 0.015 <= alone <= 0.085


def test_accuracy_is_that_of_scikit_learns_ridge_on_the_other_families():
    means, design = world(0, (1, 6))
    kept = np.array([n for n in N if n % 8 < 2 + n // 8])  # so that families differ in size
    values = {
        x: tuple(n for n in group if n in kept) for x, group in design.features[1].values.items()
    }
    [row] = prediction.prediction_rows(
        Design(LANGUAGES, [Feature("", "", "", values)], []), means, 0
    )

    x = (means[:, 0] - means[:, 0].mean(0)) / means[:, 0].std(0)
    x, y = (x / np.linalg.norm(x, axis=1, keepdims=True))[kept], np.isin(kept, values[1])
    families, right, near = kept // 8, [], []
    weights = 1 / np.bincount(families)[families]
    for own in (families == family for family in range(6)):
        ridge = Ridge(1.0).fit(x[~own], y[~own], weights[~own])
        right.append(np.mean((ridge.predict(x[own]) > 0.5) == y[own]))
        closest = abs(kept[own, None] - kept[~own] + 1e-6).argmin(1)
        near.append(np.mean(y[~own][closest] == y[own]))
    share = np.average(y, weights=weights)
    assert (row["accuracy"], row["majority"]) == pytest.approx(
        (np.mean(right), max(share, 1 - share))
    )
    assert row["neighbour"] == pytest.approx(np.mean(near), abs=0.04)  # one language has two


def test_a_feature_that_is_constant_in_each_block_gets_no_p_value():
    means, _ = world(0, (1, 6))
    inherited = Feature("", "", "", {0: tuple(range(24)), 1: tuple(range(24, 48))})
    design = Design(LANGUAGES, [inherited], [], [], [Strata(("family",))])
    [row] = prediction.prediction_rows(design, means, 0)
    assert (row["family_movable"], row["family_p"], row["family_p_corrected"]) == (0, None, None)


def test_a_language_of_unknown_area_stays_put():
    unknown = [x._replace(wals=x.wals._replace(area="")) for x in LANGUAGES[:2]]
    assert len(set(Strata(("area",)).blocks([*unknown, *LANGUAGES[2:4]]))) == 3


@pytest.mark.parametrize(
    ("text", "script"), [("Été 2020.", "Latin"), ("Это BBC, да", "Cyrillic"), ("雨がふる", "Han")]
)
def test_a_script_is_that_of_most_letters(text, script):
    assert script_of([text]) == script
