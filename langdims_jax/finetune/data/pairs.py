"""Reads, cleans and splits sentence pairs, and counts what each rule does."""

import collections
import hashlib
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from langdims_jax.data.alt import alt_files, read_alt
from langdims_jax.data.corpus import read_corpus
from langdims_jax.data.downloads import CORPORA, locate
from langdims_jax.data.languages import language_key
from langdims_jax.errors import InputError

_FEWEST_SOURCES = 10


class Pair(NamedTuple):
    source: str
    target: str


class Splits(NamedTuple):
    train: list[Pair]
    validation: list[Pair]
    test: list[Pair]


def tidy(text: str) -> str:
    """One form for text that looks the same."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def read_pairs(
    corpus: str,
    langs: Sequence[str],
    split: str | None = None,
    remove_source_spaces: bool = False,
    drop_containing: str | None = None,
) -> tuple[list[Pair], dict[str, int]]:
    """The clean pairs, and how many each rule changed or dropped."""
    path, keys = locate(corpus, (*CORPORA, "alt")), [language_key(lang) for lang in langs]
    if keys[0] == keys[1]:
        raise InputError(f"{langs[0]} and {langs[1]} name one language.")
    if alt_files(path):
        read = read_alt(path, langs, split)
    else:
        read = read_corpus(path, langs, split=split, any_name=True)
    read.require_aligned(keys)
    counts = collections.Counter(read=0, dropped_empty=0, dropped_containing=0, spaces_removed=0)
    pairs = []
    for source, target in zip(*(map(tidy, read.lines[key]) for key in keys), strict=True):
        counts["read"] += bool(source or target)
        if not source or not target:
            counts["dropped_empty"] += bool(source or target)
        elif drop_containing and (drop_containing in source or drop_containing in target):
            counts["dropped_containing"] += 1
        elif remove_source_spaces and " " in source:
            counts["spaces_removed"] += 1
            pairs.append(Pair(source.replace(" ", ""), target))
        else:
            pairs.append(Pair(source, target))
    if not pairs:
        raise InputError(f"{path} has no pair that is left after cleaning: {dict(counts)}.")
    return pairs, dict(counts)


def sample(pairs: list[Pair], count: int | None, seed: int) -> list[Pair]:
    if count is None or count >= len(pairs):
        return pairs
    return [pairs[n] for n in sorted(np.random.default_rng(seed).permutation(len(pairs))[:count])]


def split_pairs(pairs: Sequence[Pair], seed: int) -> Splits:
    """About 8:1:1, by a hash of the source, so that a source keeps its split as the corpus grows.

    The sources at the two ends of that order are always held out. They can only join the training
    pairs later, and never come from them.
    """
    salt = seed.to_bytes(8)
    ranked = sorted(
        (hashlib.blake2b(source.encode(), digest_size=8, salt=salt).digest(), group)
        for source, group in _by_source(pairs).items()
    )
    splits, tenth = Splits([], [], []), 2**64 // 10
    for number, (hashed, group) in enumerate(ranked):
        is_test = number == 0 or int.from_bytes(hashed) < tenth
        is_validation = number == len(ranked) - 1 or int.from_bytes(hashed) >= 9 * tenth
        (splits.test if is_test else splits.validation if is_validation else splits.train).extend(
            group
        )
    return splits


def split_as_formerly(pairs: Sequence[Pair], seed: int) -> Splits:
    """How releases up to 0.4 split, which their runs must resume with."""
    groups, splits = list(_by_source(pairs).values()), Splits([], [], [])
    tenth = max(1, round(len(pairs) / 10))
    for index in np.random.default_rng(seed).permutation(len(groups)).tolist():
        group = groups[index]
        open_ = (x for x in (splits.test, splits.validation) if len(x) + len(group) <= tenth)
        next(open_, splits.train).extend(group)
    return splits


def without_sources_of(test: Sequence[Pair], pairs: Sequence[Pair]) -> list[Pair]:
    asked = {letters_of(pair.source) for pair in test}
    if not (kept := [pair for pair in pairs if letters_of(pair.source) not in asked]):
        raise InputError("The test corpus leaves no pairs of the corpus to train or validate on.")
    return kept


def letters_of(text: str) -> str:
    """The text without case, spaces and punctuation."""
    return regex.sub(r"[^\p{L}\p{M}\p{N}]", "", text).casefold()


def _by_source(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    """Pairs whose sources are equal, apart from spaces and letter case, stay together."""
    by_source = collections.defaultdict(list)
    for pair in pairs:
        by_source[pair.source.replace(" ", "").casefold()].append(pair)
    if len(by_source) < _FEWEST_SOURCES:
        raise InputError(
            f"There are too few pairs to split 8:1:1: {len(by_source)} different source sentences, "
            f"where {_FEWEST_SOURCES} are needed."
        )
    return by_source
