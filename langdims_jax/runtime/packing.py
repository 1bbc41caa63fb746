"""Packs whole sentences into full rows for an encoder, so that almost no token is padding."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from langdims_jax.models.sentences import Sentences
from langdims_jax.runtime.devices import round_up

PADDING = -1
# Attention costs grow with a row's length, and the gaps at its end shrink.
_SHORTEST_ROW = 128


class Rows(NamedTuple):
    tokens: Int[np.ndarray, "rows length"]
    positions: Int[np.ndarray, "rows length"]
    owners: Int[np.ndarray, "rows length"]  # each token's sentence, or PADDING


def pack_rows(sentences: Sentences, sizes: Sequence[int]) -> Iterator[Rows]:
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
        yield Rows(*step.reshape(3, *shape))


def _next_fit(lengths: list[int], room: int) -> int:
    """The longest of the sorted `lengths` that fits, unless it leaves a gap that two would fill."""
    longest = bisect.bisect_right(lengths, room) - 1
    if longest > 0 and 0 < room - lengths[longest] < lengths[0] <= room // 2:
        half = bisect.bisect_right(lengths, room // 2) - 1
        partner = bisect.bisect_right(lengths, room - lengths[half]) - 1
        if partner != half and lengths[half] + lengths[partner] > lengths[longest]:
            return half
    return longest
