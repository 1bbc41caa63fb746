"""Finds stop strings without decoding every output at every step."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from langdims_jax.models.loading.tokenizer import Tokenizer


class StopStrings:
    """A stop string may hold special tokens, which an output does not show."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self.end_tokens = tokenizer.end_tokens
        self._may_end = np.zeros(0, np.int8)  # by token; -1 until it is first seen
        added = tokenizer.pipeline.get_added_tokens_decoder() if stops else {}
        self._special = {token: each.content for token, each in added.items() if each.special}

    def may_end(self, tokens: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """Which are end tokens, or could complete a stop string."""
        if (lacking := tokens.max(initial=0) + 1 - len(self._may_end)) > 0:
            self._may_end = np.pad(self._may_end, (0, lacking), constant_values=-1)
        for token in set(tokens[self._may_end[tokens] < 0].tolist()):
            self._may_end[token] = token in self.end_tokens or self._holds_last_character(token)
        return self._may_end[tokens] > 0

    def reached(self, tokens: Sequence[int]) -> bool:
        """Whether the last token completes a stop string."""
        if not self._holds_last_character(tokens[-1]):
            return False
        views = {False, not self._special.keys().isdisjoint(tokens)}
        return any(self._cut(self._tokenizer.output_text(tokens, x)) is not None for x in views)

    def text(self, tokens: Sequence[int]) -> str:
        """The output up to its first stop string."""
        text = self._tokenizer.output_text(tokens)
        if (cut := self._cut(text)) is not None or self._special.keys().isdisjoint(tokens):
            return text[:cut]
        whole = self._tokenizer.output_text(tokens, keep_special=True)
        if (cut := self._cut(whole)) is None:
            return text
        text = whole[:cut]
        for token in self._special.keys() & tokens:
            text = text.replace(self._special[token], "")
        return text

    def settled_text(self, tokens: Sequence[int]) -> str:
        """Of an unfinished output, without an ending that could begin a stop string."""
        text = self.text(tokens)
        starts = (stop[:n] for stop in self._stops for n in range(1, len(stop)))
        return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))

    def _cut(self, text: str) -> int | None:
        return min((text.find(stop) for stop in self._stops if stop in text), default=None)

    def _holds_last_character(self, token: int) -> bool:
        if not self._stops:
            return False
        # Twice, since a decoder may drop a leading space. U+FFFD marks part of a character.
        piece = self._tokenizer.decode([token, token], keep_special=True)
        lasts = [stop[-1] for stop in self._stops]
        return any(x in piece or ("\ufffd" in piece and not x.isascii()) for x in lasts)
