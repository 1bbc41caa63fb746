"""Grows and trims a SentencePiece vocabulary, and the embedding rows that go with it.

New characters and words become pieces of the unigram model itself. As "added tokens" they would
split the text, and each would bring a stray space.
"""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from tokenizers import Tokenizer as Pipeline

from langdims_jax.errors import InputError

_SPACE = "▁"
_CHUNK = 50_000
_LENDER = re.compile(f"{_SPACE}[a-z]{{4,}}")


class Vocabulary:
    def __init__(self, pipeline: Pipeline) -> None:
        self._old, self._spec = pipeline, json.loads(pipeline.to_str())
        if self._spec["model"]["type"] != "Unigram":
            raise InputError("Fine-tuning needs a SentencePiece unigram tokenizer, as T5's is.")
        self._pieces: list[list[Any]] = self._spec["model"]["vocab"]
        beyond = range(len(self._pieces), pipeline.get_vocab_size())
        self._pieces += [[pipeline.id_to_token(token), 0.0] for token in beyond]
        self._known = {piece for piece, _ in self._pieces}
        self._lowest = min(score for _, score in self._pieces)
        # For each piece, the old rows that it starts as the mean of; none for a random start.
        self._origins: list[list[int]] = [[row] for row in range(len(self._pieces))]
        self._is_trimmed = False
        self._is_bytes = bool(self._spec["model"]["byte_fallback"]) and _SPACE not in self._known
        self.added: dict[str, list[str]] = {"tasks": [], "characters": [], "words": []}

    def __len__(self) -> int:
        return len(self._pieces)

    def can_add(self, word: str) -> bool:
        return " " not in word and len(word) > 1 and not {word, _SPACE + word} & self._known

    def add_task(self, token: str) -> None:
        if token not in self._known:
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            entry = {"id": len(self), "content": token, "special": True, **flags}
            self._spec["added_tokens"].append(entry)
            self._add("tasks", token, 0.0, like="")

    def add_words(self, glosses: Mapping[str, str]) -> None:
        for word, gloss in glosses.items():
            self._add("words", word, -1.0, like=gloss)  # likelier than any way to spell it

    def spell_exactly(self, texts: Iterable[str]) -> None:
        """SentencePiece folds text to NFKC, so a model could not write ʰ or ！. If `texts` have
        such characters, it gets NFC instead."""
        if any(self._fold(letter) != letter for letter in _letters(texts)):
            self._spec["normalizer"] = {"type": "NFC"}

    def add_characters(self, texts: Sequence[str]) -> None:
        if self._is_bytes:
            return
        letters = _letters(texts)
        if self._spec["normalizer"] != {"type": "NFC"}:
            composed = _letters(unicodedata.normalize("NFKC", text) for text in texts)
            letters = _letters(map(self._fold, letters | composed))
        for letter in sorted(letters - self._known):
            self._add("characters", letter, self._lowest, like=letter)

    def borrow_rows(self, texts: Sequence[str]) -> None:
        """Each new character starts as a word that `texts` lack. The model can copy such a word
        already, where it needs thousands of examples to copy a random row."""
        is_used = self._used_by(texts)
        words = (
            origin
            for row, ((piece, _), origin) in enumerate(
                zip(self._pieces, self._origins, strict=True)
            )
            if origin and not is_used[row] and _LENDER.fullmatch(piece)
        )
        new = [row for row, origin in enumerate(self._origins) if not origin]
        for row, origin in zip(new, list(words), strict=False):
            self._origins[row] = origin

    def trim(self, texts: Sequence[str]) -> None:
        """Keeps the pieces of `texts`, the special ones, and the characters that spell the rest."""
        kept = self._used_by(texts)
        special = self._spec["added_tokens"]
        kept[[token["id"] for token in special]] = kept[self._spec["model"]["unk_id"]] = True
        kept |= [len(piece) == 1 or piece.startswith("<0x") for piece, _ in self._pieces]
        kept[:3] = True  # padding, end and unknown, whose ids the config holds
        for token in special:
            token["id"] = int(kept[: token["id"]].sum())
        self._pieces[:] = [self._pieces[row] for row in np.flatnonzero(kept)]
        self._origins = [self._origins[row] for row in np.flatnonzero(kept)]
        self._known, self._is_trimmed = {piece for piece, _ in self._pieces}, True

    def pipeline(self) -> Pipeline:
        return Pipeline.from_str(json.dumps(self._spec))

    def rows(self, old_rows: int) -> int:
        """New pieces take the model's spare rows first."""
        return len(self) if self._is_trimmed else max(len(self), old_rows)

    def resize(
        self, table: Float[np.ndarray, "old width"], seed: int
    ) -> Float[np.ndarray, "rows width"]:
        """A piece with no origin is drawn like the old rows, so that it is told from the others."""
        firsts = np.arange(self.rows(len(table)))
        firsts[: len(self)] = [origin[0] if origin else 0 for origin in self._origins]
        resized = table[np.minimum(firsts, len(table) - 1)].astype(np.float32, copy=False)
        usual, rng = (
            table[:: -(-len(table) // 4096)].astype(np.float32),
            np.random.default_rng(seed),
        )
        mean, deviation = usual.mean(0), usual.std(0)
        for row, origin in enumerate(self._origins):
            if not origin:
                resized[row] = rng.normal(mean, deviation)
            elif len(origin) > 1:
                resized[row] = table[origin].astype(np.float32).mean(0)
        return resized

    def _used_by(self, texts: Sequence[str]) -> Bool[np.ndarray, " pieces"]:
        pipeline, is_used = self.pipeline(), np.zeros(len(self), bool)
        for start in range(0, len(texts), _CHUNK):
            encodings = pipeline.encode_batch_fast(list(texts[start : start + _CHUNK]))
            is_used[list({token for encoding in encodings for token in encoding.ids})] = True
        return is_used

    def _add(self, kind: str, piece: str, score: float, like: str) -> None:
        blank = self._spec["model"]["unk_id"], self._old.token_to_id(_SPACE)
        tokens = self._old.encode(like, add_special_tokens=False).ids
        self._origins.append([token for token in tokens if token not in blank])
        self._pieces.append([piece, score])
        self._known.add(piece)
        self.added[kind].append(piece)

    def _fold(self, letter: str) -> str:
        return self._old.normalizer.normalize_str(letter) if self._old.normalizer else letter


def _letters(texts: Iterable[str]) -> set[str]:
    return {letter for letter in set("".join(texts)) if not letter.isspace()}
