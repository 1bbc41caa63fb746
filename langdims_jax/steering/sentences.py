"""Draws a corpus's sentences: some to measure, and others to compare settings on."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from langdims_jax.data.corpus import Corpus, read_corpus
from langdims_jax.data.downloads import QUESTIONS, SAMPLE
from langdims_jax.data.examples import Example
from langdims_jax.data.languages import language_code, language_name
from langdims_jax.data.prompts import read_prompts
from langdims_jax.errors import InputError
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.recipe import METHODS, Recipe

CorpusLike = str | os.PathLike[str] | Corpus | Mapping[str, Sequence[str]]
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

    def held_out(self, code: str, seed: int) -> list[Example]:
        """Without translations, the examples have no references."""
        if not self._holds_out:
            return []
        if not self.aligned:
            sources = _shuffled(self._sources(), seed)[-self._recipe.tuning_sentences :]
            return [Example(source, None) for source in sources]
        pairs, held = self._split(self.corpus.pairs(self.source, code), seed)
        if not held:
            raise InputError(
                f"{len(pairs)} {language_name(code)} sentence pairs are too few to hold some out "
                "for tuning. Add more, or give both layer and alpha."
            )
        return [Example(*pair) for pair in held]

    def lessons(self, code: str, seed: int, count: int) -> list[Example]:
        """Source sentences that tuning does not see, with their translations if there are any."""
        if self.aligned:
            pairs = self._split(self.corpus.pairs(self.source, code), seed)[0]
            return [Example(*pair) for pair in pairs[:count]]
        held = {each.source for each in self.held_out(code, seed)}
        if not (sources := [x for x in _shuffled(self._sources(), seed) if x not in held]):
            raise InputError("Tuning takes all sentences, and leaves none to distil from.")
        return [Example(source, None) for source in sources[:count]]

    def _sources(self) -> list[str]:
        has_source = self.corpus.has(self.source)
        return (self.corpus if has_source else read_corpus(SAMPLE, [self.source]))[self.source]

    def _pairs(self, code: str, seed: int, count: int) -> tuple[Tokens, Tokens]:
        """Sentences of the target language, and the same ones in the source language."""
        pairs = self._split(self.corpus.pairs(self.source, code), seed)[0][:count]
        target = self._encode([sentence for _, sentence in pairs], code)
        return target, self._encode([sentence for sentence, _ in pairs], self.source)

    def _alone(self, code: str, seed: int, count: int) -> Tokens:
        sentences, lines = _shuffled(self.corpus[code], seed), self.corpus.lines
        if code == self.source:
            sentences = self._split(self.corpus[code], seed)[0]
        elif self.aligned and len(lines[code]) == len(lines[self.source]):
            held = {text for _, text in self._split(self.corpus.pairs(self.source, code), seed)[1]}
            sentences = [sentence for sentence in sentences if sentence not in held]
        return self._encode(sentences[:count], code)

    def _split[Item](self, items: Sequence[Item], seed: int) -> tuple[list[Item], list[Item]]:
        """Those to measure and those held out. A small corpus gives up a quarter for tuning."""
        recipe, items = self._recipe, _shuffled(items, seed)
        spare = max(len(items) - recipe.sentences, len(items) // 4) if self._holds_out else 0
        cut = len(items) - min(recipe.tuning_sentences, spare)
        return items[:cut], items[cut:]

    def _encode(self, sentences: Sequence[str], code: str) -> Tokens:
        origin = self.corpus.origins.get(code, f"The {language_name(code)} corpus")
        encoded = self._model.encode(sentences, places=[origin] * len(sentences))
        if not (usable := tuple(tuple(tokens) for tokens in encoded if len(tokens) > 1)):
            raise InputError(f"{origin} has no usable sentence of two or more tokens.")
        return usable


def _shuffled[Item](items: Sequence[Item], seed: int) -> list[Item]:
    """Without repeats, so that a held-out sentence is never also measured."""
    unique = list(dict.fromkeys(items))
    return [unique[index] for index in np.random.default_rng(seed).permutation(len(unique))]
