"""Draws a corpus's sentences: some to measure, and others to compare settings on."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from langdims_jax.data.corpus import Corpus, read_corpus
from langdims_jax.data.downloads import QUESTIONS, SAMPLE
from langdims_jax.data.examples import Example
from langdims_jax.data.languages import language_code, language_name
from langdims_jax.data.prompts import read_prompts
from langdims_jax.errors import InputError
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.recipe import METHODS, Recipe

CorpusLike = str | os.PathLike[str] | Corpus | Mapping[str, Sequence[str]]
type Codes = tuple[str, ...]
Tokens = tuple[tuple[int, ...], ...]
KOJIMA_LANGUAGES = ("en", "de", "fr", "es", "zh", "ja")


def language_codes(langs: str | Sequence[str]) -> list[str]:
    names = langs.split(",") if isinstance(langs, str) else langs
    if not (codes := list(dict.fromkeys(language_code(name) for name in names if name))):
        raise InputError("No language was given.")
    return codes


def open_corpus(
    corpus: CorpusLike,
    codes: Sequence[str],
    recipe: Recipe,
    methods: Sequence[str],
    split: str | None = None,
    optional: Sequence[str] = (),
) -> Corpus:
    """The targets, and what the corpus has of the other languages that the methods can use."""
    wanted = [recipe.source_lang, *optional]
    if any(METHODS[method].on_neurons for method in methods):
        codes = [*codes, *map(language_code, recipe.contrast_langs or ())]
        wanted += KOJIMA_LANGUAGES if recipe.contrast_langs is None else ()
    if isinstance(corpus, Mapping):
        corpus = Corpus({language_code(lang): lines for lang, lines in corpus.items()})
    elif not isinstance(corpus, Corpus):
        return read_corpus(corpus, codes, optional=wanted, split=split)
    if missing := [code for code in codes if code not in corpus.lines]:
        raise InputError(f"The corpus has no {', '.join(map(language_name, missing))}.")
    return corpus


def open_for_search(
    corpus: CorpusLike, codes: Sequence[str], recipe: Recipe, split: str | None = None
) -> Corpus:
    """Distilling can do without the targets, and for chat a file holds prompts."""
    source, methods = language_code(recipe.source_lang), recipe.methods
    if recipe.task == "chat" and isinstance(corpus, str | os.PathLike):
        if (path := Path(corpus).expanduser()).is_file():
            prompts = [row.required_text("prompt") for row in read_prompts(path)]
            corpus = Corpus({source: prompts}, {source: str(path)})
        elif corpus == "questions" and not path.exists():
            corpus = QUESTIONS
    if "distilled" not in methods:
        return open_corpus(corpus, codes, recipe, methods, split)
    required = [source] if methods == ["distilled"] else []
    return open_corpus(corpus, required, recipe, methods, split, optional=codes)


class Sentences:
    """A larger draw extends a smaller one, and none depends on which other languages are drawn.

    Args:
        aligned: whether the corpus's lines are translations of each other.
        holds_out: whether some sentences are kept from measuring, for tuning.
    """

    def __init__(
        self, model: LanguageModel, corpus: Corpus, recipe: Recipe, aligned: bool, holds_out: bool
    ) -> None:
        self.corpus, self.source = corpus, language_code(recipe.source_lang)
        self._model, self._recipe, self.aligned, self._holds_out = model, recipe, aligned, holds_out
        self.pairs, self.alone = functools.cache(self._pairs), functools.cache(self._alone)
        # A large corpus is shuffled once for each seed, however many cells draw from it.
        self._unique = functools.cache(self._find_unique)
        self._shuffled = functools.cache(self._shuffle)

    def held_out(self, code: str, seed: int) -> list[Example]:
        """Without translations, the examples have no references."""
        if not self._holds_out:
            return []
        if not self.aligned:
            sources = self._draw((self.source,), seed, slice(-self._recipe.tuning_sentences, None))
            return [Example(source, None) for (source,) in sources]
        if not (held := self._held((self.source, code), seed)):
            raise InputError(
                f"{len(self._unique(self.source, code))} {language_name(code)} sentence pairs are "
                "too few to hold some out for tuning. Add more, or give both layer and alpha."
            )
        return [Example(*pair) for pair in held]

    def lessons(self, code: str, seed: int, count: int) -> list[Example]:
        """Source sentences that tuning does not see, with their translations if there are any."""
        if self.aligned:
            return [Example(*pair) for pair in self._measured((self.source, code), seed, count)]
        left = len(self._unique(self.source)) - len(self.held_out(code, seed))
        if not (sources := self._draw((self.source,), seed, slice(min(count, left)))):
            raise InputError("Tuning takes all sentences, and leaves none to distil from.")
        return [Example(source, None) for (source,) in sources]

    def _pairs(self, code: str, seed: int, count: int) -> tuple[Tokens, Tokens]:
        """Sentences of the target language, and the same ones in the source language."""
        pairs = self._measured((self.source, code), seed, count)
        target = self._encode([sentence for _, sentence in pairs], code)
        return target, self._encode([sentence for sentence, _ in pairs], self.source)

    def _alone(self, code: str, seed: int, count: int) -> Tokens:
        lines, held = self.corpus.lines, set()
        if code == self.source:
            return self._encode([text for (text,) in self._measured((code,), seed, count)], code)
        if self.aligned and len(lines[code]) == len(lines[self.source]):
            held = {text for _, text in self._held((self.source, code), seed)}
        drawn = self._draw((code,), seed, slice(count + len(held)))
        return self._encode([text for (text,) in drawn if text not in held][:count], code)

    def _measured(self, codes: Codes, seed: int, count: int) -> list[Any]:
        return self._draw(codes, seed, slice(min(count, self._cut(codes))))

    def _held(self, codes: Codes, seed: int) -> list[Any]:
        return self._draw(codes, seed, slice(self._cut(codes), None))

    def _cut(self, codes: Codes) -> int:
        """How many may be measured. A small corpus gives up a quarter for tuning."""
        recipe, size = self._recipe, len(self._unique(*codes))
        spare = max(size - recipe.sentences, size // 4) if self._holds_out else 0
        return size - min(recipe.tuning_sentences, spare)

    def _draw(self, codes: Codes, seed: int, part: slice) -> list[Any]:
        unique = self._unique(*codes)
        return [unique[index] for index in self._shuffled(len(unique), seed)[part]]

    def _find_unique(self, *codes: str) -> list[tuple[str, ...]]:
        """Sentences or pairs, without repeats, so that a held-out one is never also measured."""
        if codes[1:]:
            return list(dict.fromkeys(self.corpus.pairs(*codes)))
        is_missing = codes == (self.source,) and not self.corpus.has(self.source)
        corpus = read_corpus(SAMPLE, codes) if is_missing else self.corpus
        return [(text,) for text in dict.fromkeys(corpus[codes[0]])]

    @staticmethod
    def _shuffle(size: int, seed: int) -> Int[np.ndarray, " size"]:
        return np.random.default_rng(seed).permutation(size)

    def _encode(self, sentences: Sequence[str], code: str) -> Tokens:
        origin = self.corpus.origins.get(code, f"The {language_name(code)} corpus")
        encoded = self._model.encode(sentences, places=[origin] * len(sentences))
        if not (usable := tuple(tuple(tokens) for tokens in encoded if len(tokens) > 1)):
            raise InputError(f"{origin} has no usable sentence of two or more tokens.")
        return usable
