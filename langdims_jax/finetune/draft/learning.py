"""Makes a drafter from pairs and a dictionary, and tunes it by cross-validation."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

from langdims_jax.data.text import is_unspaced
from langdims_jax.finetune.data.pairs import Pair, letters_of
from langdims_jax.finetune.draft.alignment import align
from langdims_jax.finetune.draft.dictionary import Dictionary
from langdims_jax.finetune.draft.drafter import WEIGHTS, Drafter, Knowledge
from langdims_jax.finetune.draft.search import Path
from langdims_jax.finetune.draft.sounds import learn_sounds
from langdims_jax.finetune.draft.words import is_japanese
from langdims_jax.metrics.scores import character_counts, chrf_of

_FOLDS, _ROUNDS = 5, 3
_TUNING_WORDS = 6000
_LONGEST = 1000  # characters of a pair's side that can be aligned
# By whether the target has spaces. There, chrF's own weight on recall would buy whole stray words.
_BETAS = {False: 2.0, True: 1.0}
_PULL = 0.01  # chrF points that a squared step away from the first weights must gain


def learn_drafter(pairs: Sequence[Pair], entries: Mapping[str, Sequence[str]]) -> Drafter:
    japanese = is_japanese("".join(pair.source for pair in pairs))
    spaced = not is_unspaced("".join(pair.target for pair in pairs))
    pairs = [
        Pair(source, target if spaced else target.replace(" ", ""))
        for source, target in pairs
        if max(len(source), len(target)) <= _LONGEST
    ]
    dictionary = Dictionary(entries, japanese)
    sounds, lists = learn_sounds(dictionary.sounds), {x: list(y) for x, y in entries.items()}
    bare = Drafter(Knowledge(lists, japanese, spaced, sounds), dictionary)
    links = align([bare.problem(*pair) for pair in pairs], 3 if spaced else 8)
    drafter = bare.knowing(pairs=[(*pair, own) for pair, own in zip(pairs, links, strict=True)])
    tuning = pairs[:: sum(map(len, links)) // _TUNING_WORDS + 1]
    if not tuning:
        return drafter
    strangers = unfamiliar(drafter, [pair.source for pair in tuning])
    return drafter.knowing(weights=_tune(strangers, tuning))


def unfamiliar(drafter: Drafter, sources: Sequence[str]) -> list[Drafter]:
    """For each source, a drafter that lacks its pairs, and so errs as it would on new text."""

    def fold(source: str) -> int:
        return zlib.crc32(letters_of(source).encode()) % _FOLDS

    known = drafter.knowledge.pairs
    folds = [drafter.knowing(pairs=[x for x in known if fold(x[0]) != n]) for n in range(_FOLDS)]
    return [folds[fold(source)] for source in sources]


def _tune(drafters: Sequence[Drafter], pairs: Sequence[Pair]) -> dict[str, float]:
    """Maximises the expected chrF of the drafts that the search has found so far."""
    lattices = [each.options(pair.source) for each, pair in zip(drafters, pairs, strict=True)]
    pools: list[dict[str, tuple[np.ndarray, np.ndarray]]] = [{} for _ in pairs]
    weights = dict(WEIGHTS)
    for _ in range(_ROUNDS):
        for drafter, options, pair, pool in zip(drafters, lattices, pairs, pools, strict=True):
            for path in drafter.search(options, weights):
                known = pool.get(path.text)
                counts = known[1] if known else np.array(character_counts(path.text, pair.target))
                pool[path.text] = _features(path), counts
        size = max(map(len, pools))
        features, counts = (
            np.array([[x[part] for x in (*pool.values(),) * size][:size] for pool in pools])
            for part in (0, 1)
        )
        is_real = np.arange(size) < np.array([[len(pool)] for pool in pools])
        arguments = features, counts, is_real, _BETAS[drafters[0].knowledge.spaced]
        found = optimize.minimize(_risk, [*weights.values()], arguments, "L-BFGS-B", True)
        weights = dict(zip(WEIGHTS, found.x.round(4).tolist(), strict=True))
    return weights


def _features(path: Path) -> Float[np.ndarray, " features"]:
    totals = dict.fromkeys(WEIGHTS, 0.0) | {"fluency": path.fluency}
    for option in path.options:
        for name, value in option.features.items():
            totals[name] += value
    return np.array([*totals.values()])


def _risk(
    weights: Float[np.ndarray, " features"],
    features: Float[np.ndarray, "pairs drafts features"],
    counts: Float[np.ndarray, "pairs drafts statistics"],
    is_real: np.ndarray,
    beta: float = 2,
) -> tuple[float, Float[np.ndarray, " features"]]:
    chances = special.softmax(np.where(is_real, features @ weights, -np.inf), axis=1)
    totals = np.tensordot(chances, counts, 2)
    score, *nudged = chrf_of(totals + 1e-3 * np.eye(len(totals) + 1, len(totals), -1), beta)
    gains = counts @ (np.array(nudged) - score) / 1e-3
    leads = chances * (gains - np.sum(chances * gains, axis=1, keepdims=True))
    step = weights - [*WEIGHTS.values()]
    return _PULL * step @ step - score, 2 * _PULL * step - np.tensordot(leads, features, 2)
