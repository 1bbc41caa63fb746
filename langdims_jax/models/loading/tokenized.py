"""Tokenised sentences, end to end in flat arrays."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int


class TokenizedTexts(NamedTuple):
    tokens: Int[np.ndarray, " tokens"]
    is_text: Bool[np.ndarray, " tokens"]  # false for what the tokenizer adds, such as [CLS]
    lengths: Int[np.ndarray, " sentences"]
    unknown: int  # how many tokens are [UNK] or the like

    @classmethod
    def join(
        cls, ids: Sequence[Sequence[int]], added: Sequence[Sequence[int]], unknown: int | None
    ) -> TokenizedTexts:
        tokens = np.fromiter(itertools.chain.from_iterable(ids), np.int32)
        is_text = ~np.fromiter(itertools.chain.from_iterable(added), bool)
        lengths = np.array([len(each) for each in ids], int)
        return cls(tokens, is_text, lengths, int(np.count_nonzero(tokens == unknown)))

    @classmethod
    def of(cls, ids: Sequence[Sequence[int]]) -> TokenizedTexts:
        return cls.join(ids, [[0] * sum(map(len, ids))], unknown=None)

    @property
    def starts(self) -> Int[np.ndarray, " sentences"]:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def text_lengths(self) -> Int[np.ndarray, " sentences"]:
        owners = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return np.bincount(owners[self.is_text], minlength=len(self.lengths))

    def split(self) -> list[Int[np.ndarray, " _tokens"]]:
        return np.split(self.tokens, self.starts[1:])
