"""Packs whole sequences into full rows, to be read without a cache and with almost no padding."""

import bisect
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.loading.tokenized import TokenizedTexts

PADDING = -1
SHARED = -2  # owns the tokens that all sequences start with, which a row holds once
_SHARED_ROW = 256
# Attention costs grow with a row's length, and the gaps at its end shrink.
_SHORTEST_ROW = 128


class PackedBatch(NamedTuple):
    tokens: Int[np.ndarray, "*rows length"]
    positions: Int[np.ndarray, "*rows length"]
    owners: Int[np.ndarray, "*rows length"]  # each token's sequence, PADDING or SHARED

    @property
    def visible(self) -> Bool[np.ndarray, "*rows length length"]:
        """Whether a token may see another, whatever their order."""
        seen = self.owners[..., None, :]
        return (self.owners[..., None] == seen) | (seen == SHARED)


def pack_rows(sentences: TokenizedTexts, sizes: Sequence[int]) -> Iterator[PackedBatch]:
    """Steps of one of `sizes` tokens, whose rows hold the longest sentence that is left."""
    waiting = np.argsort(sentences.lengths, kind="stable").tolist()
    lengths, starts = sentences.lengths[waiting].tolist(), sentences.starts
    while waiting:
        size = round_up(min(sum(lengths), sizes[-1]), sizes)
        length = max(min(_SHORTEST_ROW, size), round_up(lengths[-1]))
        shape = max(1, size // length), length
        placed = []
        for end in range(length, shape[0] * length + 1, length):
            room = length
            while (index := _next_fit(lengths, room)) >= 0:
                placed.append((waiting.pop(index), end - room))
                room -= lengths.pop(index)

        chosen, offsets = np.array(placed).T
        counts = sentences.lengths[chosen]
        owners = np.repeat(chosen, counts)
        positions = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
        step = np.zeros((3, shape[0] * length), np.int32)
        step[2] = PADDING
        tokens = sentences.tokens[starts[owners] + positions]
        step[:, np.repeat(offsets, counts) + positions] = tokens, positions, owners
        yield PackedBatch(*step.reshape(3, *shape))


def _next_fit(lengths: list[int], room: int) -> int:
    """The longest of the sorted `lengths` that fits, unless it leaves a gap that two would fill."""
    longest = bisect.bisect_right(lengths, room) - 1
    if longest > 0 and 0 < room - lengths[longest] < lengths[0] <= room // 2:
        half = bisect.bisect_right(lengths, room // 2) - 1
        partner = bisect.bisect_right(lengths, room - lengths[half]) - 1
        if partner != half and lengths[half] + lengths[partner] > lengths[longest]:
            return half
    return longest


def pack_sharing_prefix(
    sequences: Sequence[list[int]], fewest: Sequence[int], most_shared: int
) -> Iterator[PackedBatch]:
    """Single rows of one size. To fill one, a sequence may be cut to its `fewest` tokens."""
    shared = os.path.commonprefix(list(sequences))[: most_shared if sequences[1:] else 0]
    size, waiting = round_up(max(map(len, sequences)), [_SHARED_ROW]), list(range(len(sequences)))
    while waiting:
        cells = [(token, position, SHARED) for position, token in enumerate(shared)]
        for index in list(waiting):
            if fewest[index] <= (room := size - len(cells) + len(shared)):
                own = list(enumerate(sequences[index]))[len(shared) : room]
                cells += [(token, position, index) for position, token in own]
                waiting.remove(index)
        cells += [(0, 0, PADDING)] * (size - len(cells))
        yield PackedBatch(*np.array(cells, np.int32).T)
