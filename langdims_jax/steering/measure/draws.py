"""Draws a corpus's sentences: some to measure, and others to compare cells on."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from langdims_jax.data.corpus import Corpus, read_corpus
from langdims_jax.data.downloads import SAMPLE
from langdims_jax.data.examples import Example
from langdims_jax.data.languages import language_name
from langdims_jax.errors import InputError
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.steering.measure.drift import sample_sentences

type Codes = tuple[str, ...]
Tokens = tuple[tuple[int, ...], ...]
KOJIMA_LANGUAGES = ("en", "de", "fr", "es", "zh", "ja")


class SentenceDraws:
    """A larger draw extends a smaller one, and none depends on which other languages are drawn.

    Args:
        aligned: whether the corpus's lines are translations of each other.
        measured, held: how many sentences are usually measured, and kept from that for tuning.
    """

    def __init__(
        self,
        model: LanguageModel,
        corpus: Corpus,
        source: str,
        aligned: bool,
        measured: int,
        held: int,
    ) -> None:
        self.corpus, self.source, self.aligned = corpus, source, aligned
        self._model, self._most_measured, self._most_held = model, measured, held
        self.pairs, self.alone = functools.cache(self._pairs), functools.cache(self._alone)
        # A large corpus is shuffled once for each seed, however many cells draw from it.
        self._unique = functools.cache(self._find_unique)
        self._teacher_prompts: Sequence[str] = ()
        self._shuffled = functools.cache(self._shuffle)

    def teach_on(self, prompts: Sequence[str]) -> None:
        """In place of the corpus's sentences."""
        self._teacher_prompts = prompts

    def held_out(self, code: str, seed: int) -> list[Example]:
        """Without translations, the examples have no references."""
        if not self._most_held:
            return []
        if not self.aligned:
            sources = self._draw((self.source,), seed, slice(-self._most_held, None))
            return [Example(source, None) for (source,) in sources]
        if not (held := self._held((self.source, code), seed)):
            raise InputError(
                f"{len(self._unique(self.source, code))} {language_name(code)} sentence pairs are "
                "too few to hold some out for tuning. Add more, or give both layer and alpha."
            )
        return [Example(*pair) for pair in held]

    def for_teacher(self, code: str, seed: int, count: int) -> list[Example]:
        """Source sentences that tuning does not see, with their translations if there are any."""
        if prompts := self._teacher_prompts:
            return [Example(prompts[n], None) for n in self._shuffled(len(prompts), seed)[:count]]
        if self.aligned:
            return [Example(*pair) for pair in self._measured((self.source, code), seed, count)]
        left = len(self._unique(self.source)) - len(self.held_out(code, seed))
        if not (sources := self._draw((self.source,), seed, slice(min(count, left)))):
            raise InputError("Tuning takes all sentences, and leaves none to distil from.")
        return [Example(source, None) for (source,) in sources]

    def unseen(
        self,
        code: str,
        measured: Collection[tuple[int, ...]],
        taught: Collection[str | None],
        count: int,
    ) -> list[str]:
        """Sentences of a language that are not among these: the corpus's, and where those are too
        few, the built-in sample's."""
        spare = slice(-1, -1 - len(measured) - len(taught) - count, -1)
        lines = self._draw((code,), 0, spare) if self.corpus.has(code) else []
        texts = dict.fromkeys([*(text for (text,) in lines), *sample_sentences(code)])
        encoded = zip(texts, self._model.tokenizer.encode(list(texts)), strict=True)
        return [x for x, tokens in encoded if x not in taught and tuple(tokens) not in measured][
            :count
        ]

    def _pairs(
        self, code: str, seed: int, count: int, whole: bool = False
    ) -> tuple[Tokens, Tokens]:
        """Sentences of the target language, and the same ones in the source language."""
        pairs = self._measured((self.source, code), seed, count)
        if whole:
            pairs = [x for x in pairs if min(map(len, self._model.tokenizer.encode(x))) > 1]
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
        size = len(self._unique(*codes))
        return size - min(self._most_held, max(size - self._most_measured, size // 4))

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
