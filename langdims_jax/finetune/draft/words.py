"""Splits a source into words, each with its dictionary form and its sound."""

import functools
from typing import Any, NamedTuple

import regex

from langdims_jax.data.text import is_unspaced

_WORDS = regex.compile(r"[\p{L}\p{M}\p{N}\u200c\u200d]+|\S")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_TO_HIRAGANA = {code: code - 0x60 for code in range(ord("ァ"), ord("ヶ") + 1)}


class Word(NamedTuple):
    text: str
    lemma: str
    sound: str  # hiragana for Japanese, and else the word in lower case


def is_japanese(text: str) -> bool:
    return 10 * len(_KANA.findall(text)) > len(text)


def split_words(text: str, japanese: bool) -> list[Word]:
    """MeCab reads Japanese. In other scripts without spaces, each character is a word."""
    if japanese:
        return _morphemes(text)
    runs = _WORDS.findall(text)
    parts = (x for run in runs for x in (regex.findall(r"\X", run) if is_unspaced(run) else [run]))
    return [Word(part, part.lower(), part.lower()) for part in parts]


def word_spans(text: str) -> list[tuple[int, int]]:
    return [found.span() for found in _WORDS.finditer(text)]


def _morphemes(text: str) -> list[Word]:
    words = []
    for line in _tagger().parse(text.replace("\0", " ")).split("\n")[:-2]:
        written, _, analysis = line.partition("\t")
        fields = analysis.split(",")
        lemma, sound = fields[6:8] if len(fields) > 7 else (written, written)
        words.append(Word(written, lemma.lower(), sound.translate(_TO_HIRAGANA).lower()))
    return words


@functools.cache
def _tagger() -> Any:
    import ipadic
    import MeCab

    return MeCab.Tagger(ipadic.MECAB_ARGS)
