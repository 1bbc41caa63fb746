"""Finds stop strings without decoding every output at every step."""

import functools
from collections.abc import Sequence

from langdims_jax.models.tokenizer import Tokenizer


class StopStrings:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._may_complete = functools.cache(self._holds_last_character)

    def reached(self, tokens: Sequence[int]) -> bool:
        """Whether the last token completes a stop string."""
        if not self._stops or not self._may_complete(tokens[-1]):
            return False
        text = self._tokenizer.decode(tokens)
        return any(stop in text for stop in self._stops)

    def text(self, tokens: Sequence[int]) -> str:
        """The output up to its first stop string."""
        text = self._tokenizer.decode(tokens)
        return text[: min((text.find(stop) for stop in self._stops if stop in text), default=None)]

    def _holds_last_character(self, token: int) -> bool:
        # Twice, since a decoder may drop a leading space. U+FFFD marks part of a character.
        piece = self._tokenizer.decode([token, token])
        return "\ufffd" in piece or any(stop[-1] in piece for stop in self._stops)
