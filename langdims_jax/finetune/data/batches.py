"""Tokenised pairs, and their batches: flat arrays in which almost no token is padding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from tokenizers import Tokenizer as Pipeline

from langdims_jax.finetune.data.pairs import Pair
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.loading.tokenizer import shorten
from langdims_jax.models.t5.network import TokenGrid
from langdims_jax.runtime.packed_batch import PADDING

_CHUNK = 50_000
_SHORTEST_ROW = 64  # a batch's rows double from this, so that a few long pairs do not slow the rest
_READ_AHEAD = 20_000  # pairs of a large corpus that are tokenised before training starts
# The first size of batch, over the mean, and the ratio of each to the last. Every size is compiled,
# so close ones pay only where padding is dear and the run long: on a CPU, with this many pairs.
_FEW_SIZES, _CLOSE_SIZES, _LONG_RUN = (1.05, 1.15), (0.96, 1.05), 2000


class Batch(NamedTuple):
    """Every array leads with the axes (accumulated parts, devices)."""

    source: TokenGrid
    target: TokenGrid  # the labels, shifted right
    labels: Int[np.ndarray, "parts devices tokens"]
    shares: Float[np.ndarray, "parts devices tokens"]  # 1 / the batch's tokens, or 0 for padding


class Examples:
    def __init__(
        self,
        pairs: Sequence[Pair],
        pipeline: Pipeline,
        max_length: int,
        start_token: int,
        lazy: bool = False,
    ) -> None:
        """A side over `max_length` is cut, and keeps its end token. If `lazy`, most of a large
        corpus is tokenised only when a batch needs it."""
        self._start, self._vocabulary = start_token, pipeline.get_vocab_size()
        stride = max(1, len(pairs) // _READ_AHEAD) if lazy else 1
        self.is_lazy = stride > 1
        is_dear = jax.default_backend() == "cpu" and len(pairs) >= _LONG_RUN
        self._first_size, self._growth = _CLOSE_SIZES if is_dear else _FEW_SIZES
        self._sides = [
            _Side([pair[side] for pair in pairs], pipeline, max_length, stride) for side in (0, 1)
        ]

    def __len__(self) -> int:
        return len(self._sides[0].lengths)

    def truncated(self) -> dict[str, int]:
        for side in self._sides:
            side.tokenise(np.arange(len(self)))
        return {name: side.cut for name, side in zip(Pair._fields, self._sides, strict=True)}

    @property
    def tokens(self) -> Int[np.ndarray, " used"]:
        """Every token that a batch can hold, padding included."""
        if self.is_lazy:
            return np.arange(self._vocabulary)
        used = (np.flatnonzero(np.bincount(np.concatenate(side.tokens))) for side in self._sides)
        return np.unique(np.concatenate([[0, self._start], *used]))

    @property
    def longest_target(self) -> int:
        return int(self._sides[1].lengths.max())

    def by_length(self) -> Int[np.ndarray, " pairs"]:
        return np.argsort(self._sides[1].lengths, kind="stable")

    def target_tokens(self, indices: Int[np.ndarray, " pairs"]) -> int:
        return int(self._sides[1].lengths[indices].sum())

    def batch(
        self, indices: Int[np.ndarray, " pairs"], batch_size: int, shape: tuple[int, int]
    ) -> Batch:
        """Deals the pairs out to (parts, devices), longest first, so that all are equally full."""
        for side in self._sides:
            side.tokenise(indices)
        count, rows = math.prod(shape), -(-batch_size // math.prod(shape))
        order = indices[np.argsort(-self._sides[1].lengths[indices], kind="stable")]
        hands = [order[hand::count] for hand in range(count)]
        usual = [self._first_size * rows * side.mean_length for side in self._sides]
        fullest = max(
            side.lengths[hand].sum() / size
            for side, size in zip(self._sides, usual, strict=True)
            for hand in hands
        )
        growth = self._growth ** max(0, math.ceil(math.log(fullest, self._growth)))
        length = round_up(max(int(x.lengths[indices].max()) for x in self._sides), [_SHORTEST_ROW])
        source, target = (
            TokenGrid(*(np.reshape(x, (*shape, *x[0].shape)) for x in zip(*grids, strict=True)))
            for side, size in zip(self._sides, usual, strict=True)
            for grids in [
                [side.grid(hand, rows, min(length, side.longest), size * growth) for hand in hands]
            ]
        )
        labels, places = target.tokens, target.places
        is_first = places % target.cells.shape[-1] == 0
        shifted = np.where(is_first, self._start, np.roll(labels, 1, axis=-1))
        used = np.reshape([self.target_tokens(hand) for hand in hands], (*shape, 1))
        shares = (np.arange(labels.shape[-1]) < used) / used.sum()
        return Batch(source, target._replace(tokens=shifted), labels, shares.astype(np.float32))


class _Side:
    def __init__(self, texts: list[str], pipeline: Pipeline, max_length: int, stride: int) -> None:
        self._texts, self._pipeline, self._most, self.cut = texts, pipeline, max_length, 0
        self.tokens = [np.zeros(0, np.int32)] * len(texts)
        self.lengths = np.zeros(len(texts), int)  # 0 until a text is tokenised
        self.tokenise(np.arange(0, len(texts), stride))
        self.mean_length = self.lengths[::stride].mean()
        self.longest = max_length if stride > 1 else int(self.lengths.max())

    def tokenise(self, indices: Int[np.ndarray, " texts"]) -> None:
        new, most = indices[self.lengths[indices] == 0].tolist(), self._most
        for first in range(0, len(new), _CHUNK):
            chunk = new[first : first + _CHUNK]
            encodings = self._pipeline.encode_batch_fast([self._texts[n] for n in chunk])
            for index, encoding in zip(chunk, encodings, strict=True):
                ids = shorten(encoding.ids, most)
                self.tokens[index], self.lengths[index] = np.array(ids, np.int32), len(ids)
                self.cut += len(encoding) > most

    def grid(
        self, indices: np.ndarray, rows: int, length: int, size: float
    ) -> tuple[np.ndarray, ...]:
        total = min(8 * math.ceil(size / 8), rows * length)
        row, position = np.nonzero(np.arange(length) < self.lengths[indices, None])
        tokens, places = np.zeros((2, total), np.int32)
        cells, owners = np.zeros((2, rows, length), np.int32)
        tokens[: len(row)] = np.concatenate([tokens[:0], *(self.tokens[n] for n in indices)])
        places[: len(row)] = row * length + position
        owners[:] = PADDING
        cells[row, position], owners[row, position] = np.arange(len(row)), 0
        return tokens, places, cells, owners
