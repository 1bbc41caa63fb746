"""Tokenised pairs, and their batches: flat arrays in which almost no token is padding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from tokenizers import Tokenizer as Pipeline

from langdims_jax.finetune.pairs import Pair
from langdims_jax.models.sentences import Sentences
from langdims_jax.models.t5 import Grid
from langdims_jax.runtime.packing import PADDING

_CHUNK = 50_000
# Each size is compiled, so there are few: the first holds over half of the batches.
_FIRST_SIZE, _GROWTH = 1.05, 1.15


class Batch(NamedTuple):
    """Every array leads with the axes (accumulated parts, devices)."""

    source: Grid
    target: Grid  # the labels, shifted right
    labels: Int[np.ndarray, "parts devices tokens"]
    shares: Float[np.ndarray, "parts devices tokens"]  # 1 / the batch's tokens, or 0 for padding


class Examples:
    def __init__(
        self, pairs: Sequence[Pair], pipeline: Pipeline, max_length: int, start_token: int
    ) -> None:
        """A side over `max_length` is cut, and keeps its end token."""
        self._start, self._sides = start_token, []
        self.truncated: dict[str, int] = {}
        for side, name in enumerate(Pair._fields):
            chunks, cut = [], 0
            for first in range(0, len(pairs), _CHUNK):
                texts = [pair[side] for pair in pairs[first : first + _CHUNK]]
                ids = [encoding.ids for encoding in pipeline.encode_batch_fast(texts)]
                cut += sum(len(each) > max_length for each in ids)
                ids = [x if len(x) <= max_length else [*x[: max_length - 1], x[-1]] for x in ids]
                chunks.append(Sentences.of(ids))
            tokens, _, lengths, _ = zip(*chunks, strict=True)
            self._sides.append(_Side(np.concatenate(tokens), np.concatenate(lengths)))
            self.truncated[name] = cut

    def __len__(self) -> int:
        return len(self._sides[0].lengths)

    @property
    def tokens(self) -> Int[np.ndarray, " used"]:
        """Every token that a batch can hold, padding included."""
        used = (np.flatnonzero(np.bincount(side.tokens)) for side in self._sides)
        return np.unique(np.concatenate([[0, self._start], *used]))

    def by_length(self) -> Int[np.ndarray, " pairs"]:
        return np.argsort(self._sides[1].lengths, kind="stable")

    def target_tokens(self, indices: Int[np.ndarray, " pairs"]) -> int:
        return int(self._sides[1].lengths[indices].sum())

    def batch(
        self, indices: Int[np.ndarray, " pairs"], batch_size: int, shape: tuple[int, int]
    ) -> Batch:
        """Deals the pairs out to (parts, devices), longest first, so that all are equally full."""
        count, rows = math.prod(shape), -(-batch_size // math.prod(shape))
        order = indices[np.argsort(-self._sides[1].lengths[indices], kind="stable")]
        hands = [order[hand::count] for hand in range(count)]
        usual = [_FIRST_SIZE * rows * side.mean_length for side in self._sides]
        fullest = max(
            side.lengths[hand].sum() / size
            for side, size in zip(self._sides, usual, strict=True)
            for hand in hands
        )
        growth = _GROWTH ** max(0, math.ceil(math.log(fullest, _GROWTH)))
        source, target = (
            Grid(*(np.reshape(x, (*shape, *x[0].shape)) for x in zip(*grids, strict=True)))
            for side, size in zip(self._sides, usual, strict=True)
            for grids in [[side.grid(hand, rows, size * growth) for hand in hands]]
        )
        labels, places = target.tokens, target.places
        is_first = places % target.cells.shape[-1] == 0
        shifted = np.where(is_first, self._start, np.roll(labels, 1, axis=-1))
        used = np.reshape([self.target_tokens(hand) for hand in hands], (*shape, 1))
        shares = (np.arange(labels.shape[-1]) < used) / used.sum()
        return Batch(source, target._replace(tokens=shifted), labels, shares.astype(np.float32))


class _Side:
    def __init__(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        self.tokens, self.starts, self.lengths = tokens, np.cumsum(lengths) - lengths, lengths
        self.mean_length, self.longest = lengths.mean(), int(lengths.max())

    def grid(self, indices: np.ndarray, rows: int, size: float) -> tuple[np.ndarray, ...]:
        total = min(8 * math.ceil(size / 8), rows * self.longest)
        row, position = np.nonzero(np.arange(self.longest) < self.lengths[indices, None])
        tokens, places = np.zeros((2, total), np.int32)
        cells, owners = np.zeros((2, rows, self.longest), np.int32)
        tokens[: len(row)] = self.tokens[self.starts[indices][row] + position]
        places[: len(row)] = row * self.longest + position
        owners[:] = PADDING
        cells[row, position], owners[row, position] = np.arange(len(row)), 0
        return tokens, places, cells, owners
