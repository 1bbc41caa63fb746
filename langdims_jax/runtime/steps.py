"""Packs runs of tokens from many sequences into the fixed-shape arrays of one step."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from langdims_jax.hardware.step_sizes import StepSizes, round_up
from langdims_jax.models.sites import UNEDITED
from langdims_jax.runtime.paged_attention import SCRATCH_SLOT, Layout

_LONG_PROMPT = 512
ON_DEVICE = -1
"""Stands for a sampled token, which the step reads from the cache without waiting for the host."""


@dataclasses.dataclass(eq=False)
class TokenSequence:
    """A sequence, position by position, and how far the model has read it."""

    tokens: Int[np.ndarray, " positions"]
    edit_ids: Int[np.ndarray, " positions"]
    slots: Int[np.ndarray, " positions"]
    position: int


class Step(NamedTuple):
    tokens: Int[Array, " tokens"]
    edit_ids: Int[Array, " tokens"]
    layout: Layout


def tile_budget(tokens: int, tile: int) -> int:
    """Tiles in a step of this many tokens: room for each sequence to end on a short one."""
    return tokens if tile == 1 else 2 * tokens // tile


def pack(
    runs: Sequence[tuple[TokenSequence, int]],
    size: int,
    tile: int,
    sizes: StepSizes,
    key_bytes: int,
) -> Step:
    """The step that reads the next tokens of each (sequence, count), and moves the sequences on."""
    longest = max(sequence.position + count for sequence, count in runs)
    width = max(sizes.min_keys, round_up(longest))
    tile_count = tile_budget(size, tile)
    tokens, positions, places = np.zeros((3, size), np.int32)
    edit_ids, slots = np.full(size, UNEDITED, np.int32), np.full(size, SCRATCH_SLOT, np.int32)
    tables = np.full((tile_count, width), SCRATCH_SLOT, np.int32)
    firsts, lengths, reach = np.zeros((3, tile_count), np.int32)

    filled = row = 0
    for sequence, count in runs:
        stop = sequence.position + count
        for start in range(sequence.position, stop, tile):
            end = min(start + tile, stop)
            into = slice(filled, filled + end - start)
            tokens[into], edit_ids[into] = sequence.tokens[start:end], sequence.edit_ids[start:end]
            slots[into], positions[into] = sequence.slots[start:end], range(start, end)
            places[into] = range(row * tile, row * tile + end - start)
            tables[row, :end] = sequence.slots[:end]
            firsts[row], lengths[row], reach[row] = filled, end - start, end
            filled, row = into.stop, row + 1
        sequence.position = stop

    tiles = firsts[:, None] + np.minimum(np.arange(tile), np.maximum(lengths - 1, 0)[:, None])
    chunk = min(sizes.key_chunk, width)
    limit = min(tile_count, max(1, sizes.gather_bytes // (chunk * key_bytes)))
    block = next(size for size in range(limit, 0, -1) if tile_count % size == 0)
    arrays = (positions, slots, places, tiles.astype(np.int32), tables, reach)
    return Step(tokens, edit_ids, Layout(*arrays, block, chunk))  # type: ignore[arg-type]


class PrefillBatch:
    """Collects prompt tokens until a step is full. A prompt may span steps."""

    def __init__(self, sizes: StepSizes) -> None:
        self._sizes = sizes
        self._tokens = self._tiles = 0
        self.runs: list[tuple[TokenSequence, int]] = []

    @property
    def room(self) -> int:
        size, tile = self._sizes.prefill[-1], self._sizes.tile
        return min(size - self._tokens, (tile_budget(size, tile) - self._tiles) * tile)

    def add(self, sequence: TokenSequence, stop: int) -> bool:
        """Takes what fits of the sequence's tokens before `stop`, and says if that was all."""
        count = min(stop - sequence.position, self.room)
        if count:
            self.runs.append((sequence, count))
            self._tokens += count
            self._tiles += -(-count // self._sizes.tile)
        return sequence.position + count == stop

    def pack(self, key_bytes: int) -> Step:
        sizes = self._sizes
        size = next(
            size
            for size in sizes.prefill
            if self._tokens <= size and self._tiles <= tile_budget(size, sizes.tile)
        )
        # Each tile gathers all its keys, so deep into a long prompt larger tiles do less work. Half
        # of them are padding, which costs nothing in a block of its own.
        large = 4 * sizes.tile
        deep = max(sequence.position + count for sequence, count in self.runs) > _LONG_PROMPT
        if deep and sum(-(-count // large) for _, count in self.runs) <= tile_budget(size, large):
            chunk, gathered = max(sizes.key_chunk, 256), sizes.gather_bytes // 8
            sizes = dataclasses.replace(sizes, tile=large, key_chunk=chunk, gather_bytes=gathered)
        return pack(self.runs, size, sizes.tile, sizes, key_bytes)


def prefill_steps(
    work: Iterable[tuple[TokenSequence, int]], sizes: StepSizes, key_bytes: int
) -> Iterator[tuple[Step, list[tuple[TokenSequence, int]]]]:
    """The steps that read each (sequence, stop), and each step's (sequence, count)."""
    batch = PrefillBatch(sizes)
    for sequence, stop in work:
        while not batch.add(sequence, stop):
            yield batch.pack(key_bytes), batch.runs
            batch = PrefillBatch(sizes)
    if batch.runs:
        yield batch.pack(key_bytes), batch.runs
