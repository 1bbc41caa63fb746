"""The second measure: is a feature's value predicted for a language whose family is held out?

A language is the mean of its sentence vectors, which is just what SVCCA centres away. A ridge
classifier is linear in its labels, so one solve for each family serves every shuffle.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from langdims_jax.store.files import Fields
from langdims_jax.typology import shuffles
from langdims_jax.typology.design import Design, Feature, Language
from langdims_jax.typology.strata import Strata

DRAWS = 999
_RIDGE = 1.0  # on unit vectors. It is fixed, since a few families could not choose it.
_FEWEST_FAMILIES = 3


class _Probe(NamedTuple):
    """One feature's classifiers, for every layer and held-out family."""

    feature: Feature
    pool: Int[np.ndarray, " n"]  # the languages that have a value
    labels: Int[np.ndarray, " n"]
    votes: Float[np.ndarray, "layers n n"]  # what each language's label adds to each one's score
    facts: list[Fields]  # by layer


def prediction_rows(
    design: Design, means: Float[np.ndarray, "languages layers width"], seed: int
) -> list[Fields]:
    """A row for each feature and layer, with a test for each of the design's ways to shuffle."""
    kernels = _kernels(means)
    probes = [x for feature in design.features for x in _probe(design.languages, feature, kernels)]
    rows = [
        [
            {"feature": x.feature.id, "name": x.feature.name, "group": x.feature.group} | facts
            for facts in x.facts
        ]
        for x in probes
    ]
    for strata in design.prediction_strata if probes else ():
        tests = _test(probes, strata, design.languages, seed)
        for own, found in zip(rows, tests, strict=True):
            for row, columns in zip(own, found, strict=True):
                row |= {strata.prefix + key: value for key, value in columns.items()}
    return [row for own in rows for row in own]


def _kernels(means: Float[np.ndarray, "n layers width"]) -> Float[np.ndarray, "layers n n"]:
    """Cosines, once each dimension is standardised, so that no massive one decides them."""
    scaled = (means - means.mean(0)) / np.maximum(means.std(0), np.finfo("f4").tiny)
    scaled /= np.maximum(np.linalg.norm(scaled, axis=-1, keepdims=True), np.finfo("f4").tiny)
    return scaled.swapaxes(0, 1) @ scaled.transpose(1, 2, 0)


def _probe(
    languages: Sequence[Language], feature: Feature, kernels: Float[np.ndarray, "layers all all"]
) -> Iterator[_Probe]:
    held = [(n, value) for value, group in enumerate(feature.values.values()) for n in group]
    pool, labels = np.array(held).T
    families = np.array([languages[n].wals.family for n in pool])
    sizes = collections.Counter(families.tolist())
    if len(sizes) < _FEWEST_FAMILIES:
        return
    weights = np.array([1 / sizes[family] for family in families.tolist()])  # a family counts once
    kernels, marks = kernels[:, pool][:, :, pool], np.eye(labels.max() + 1)[labels]
    votes, priors = np.zeros_like(kernels), np.zeros_like(marks)
    for family in sizes:
        asked, known = np.flatnonzero(families == family), np.flatnonzero(families != family)
        shares = weights[known] / weights[known].sum()
        centring = np.eye(len(known)) - shares
        seen = kernels[:, known][:, :, known]
        across = (kernels[:, asked][:, :, known] - (shares @ seen)[:, None]) @ centring.T
        system = centring @ seen @ centring.T + np.diag(_RIDGE / weights[known])
        votes[:, asked[:, None], known] = across @ np.linalg.solve(system, centring[None])
        priors[asked] = shares @ marks[known]

    def accuracy(guesses: np.ndarray) -> float:
        return float(np.average(guesses == labels, weights=weights))

    neighbours = _neighbours([languages[n] for n in pool], families)
    baselines = {
        "majority": accuracy((weights @ marks).argmax()),
        "neighbour": None if neighbours is None else accuracy(labels[neighbours]),
        "languages": len(pool),
        "families": len(sizes),
    }
    facts = [
        {"layer": layer, "accuracy": accuracy(guesses), **baselines}
        for layer, guesses in enumerate((priors + votes @ marks).argmax(-1))
    ]
    yield _Probe(feature, pool, labels, votes, facts)


def _neighbours(
    languages: Sequence[Language], families: np.ndarray
) -> Int[np.ndarray, " n"] | None:
    """The nearest language of another family, on the globe."""
    if None in (places := [language.wals.place for language in languages]):
        return None
    north, east = np.radians(np.array(places)).T
    points = np.array([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)])
    return np.where(families[:, None] == families, -np.inf, points.T @ points).argmax(1)


def _test(
    probes: Sequence[_Probe], strata: Strata, languages: Sequence[Language], seed: int
) -> list[list[Fields]]:
    """One-sided permutation tests of the score that the classifier gives to the right values.

    The correction counts the shuffles in which any feature, in any layer, stands out as far.
    """
    blocks = strata.blocks(languages)
    moves = np.array([shuffles.permutation(blocks, seed, draw) for draw in range(DRAWS)])
    moves = np.concatenate([np.arange(len(blocks))[None], moves])  # the real values come first
    rooms = [strata.room(list(x.feature.values.values()), blocks) for x in probes]
    effects = []
    for probe in probes:
        label_of = np.zeros(len(blocks), np.int16)
        label_of[probe.pool] = probe.labels
        dealt = label_of[shuffles.restricted(moves, probe.pool)]
        agree = (dealt[:, :, None] == dealt[:, None]).reshape(len(moves), -1).astype("f4")
        scores = agree @ probe.votes.reshape(len(probe.votes), -1).T.astype("f4")
        spread = scores.std(0, dtype="f8")
        effects.append(
            (scores - scores.mean(0, dtype="f8")) / np.where(spread > 1e-5, spread, np.inf)
        )
    tested = [each for each, room in zip(effects, rooms, strict=True) if room.is_enough]
    highest = np.max(tested, axis=(0, 2)) if tested else np.zeros(1)

    def columns(draws: np.ndarray, is_enough: bool) -> Fields:
        real = draws[0] - 1e-3  # a tie counts against it
        found = draws[0], np.mean(draws >= real), np.mean(highest >= real)
        names = "effect", "p", "p_corrected"
        return {x: float(y) if is_enough else None for x, y in zip(names, found, strict=True)}

    return [
        [columns(draws, room.is_enough) | {"movable": room.movable} for draws in each.T]
        for each, room in zip(effects, rooms, strict=True)
    ]


def is_found(row: Fields, prefix: str) -> bool:
    """Whether a prediction beats both baselines, and its shuffles after the correction."""
    beats = row["accuracy"] > max(row["majority"], row["neighbour"] or 0) + 1e-9
    return beats and shuffles.passes(row, prefix)
