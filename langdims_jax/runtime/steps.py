"""Packs runs of tokens from many sequences into the fixed-shape arrays of one step."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from langdims_jax.models.attention import SCRATCH_SLOT, Layout
from langdims_jax.models.sites import UNEDITED
from langdims_jax.runtime.devices import Plan, round_up

_LONG_PROMPT = 512
ON_DEVICE = -1
"""Stands for a sampled token, which the step reads from the pool without waiting for the host."""


@dataclasses.dataclass(eq=False)
class Track:
    """A sequence, position by position, and how far the model has read it."""

    tokens: Int[np.ndarray, " positions"]
    settings: Int[np.ndarray, " positions"]
    slots: Int[np.ndarray, " positions"]
    position: int


class Step(NamedTuple):
    tokens: Int[Array, " tokens"]
    settings: Int[Array, " tokens"]
    layout: Layout


def tile_budget(tokens: int, tile: int) -> int:
    """Tiles in a step of this many tokens: room for each sequence to end on a short one."""
    return tokens if tile == 1 else 2 * tokens // tile


def pack(
    runs: Sequence[tuple[Track, int]], size: int, tile: int, plan: Plan, key_bytes: int
) -> Step:
    """The step that reads the next tokens of each (track, count), and moves the tracks on."""
    longest = max(track.position + count for track, count in runs)
    width = max(plan.min_keys, round_up(longest))
    tile_count = tile_budget(size, tile)
    tokens, positions, places = np.zeros((3, size), np.int32)
    settings, slots = np.full(size, UNEDITED, np.int32), np.full(size, SCRATCH_SLOT, np.int32)
    tables = np.full((tile_count, width), SCRATCH_SLOT, np.int32)
    firsts, lengths, reach = np.zeros((3, tile_count), np.int32)

    filled = row = 0
    for track, count in runs:
        stop = track.position + count
        for start in range(track.position, stop, tile):
            end = min(start + tile, stop)
            into = slice(filled, filled + end - start)
            tokens[into], settings[into] = track.tokens[start:end], track.settings[start:end]
            slots[into], positions[into] = track.slots[start:end], range(start, end)
            places[into] = range(row * tile, row * tile + end - start)
            tables[row, :end] = track.slots[:end]
            firsts[row], lengths[row], reach[row] = filled, end - start, end
            filled, row = into.stop, row + 1
        track.position = stop

    tiles = firsts[:, None] + np.minimum(np.arange(tile), np.maximum(lengths - 1, 0)[:, None])
    chunk = min(plan.key_chunk, width)
    limit = min(tile_count, max(1, plan.gather_bytes // (chunk * key_bytes)))
    block = next(size for size in range(limit, 0, -1) if tile_count % size == 0)
    arrays = (positions, slots, places, tiles.astype(np.int32), tables, reach)
    return Step(tokens, settings, Layout(*arrays, block, chunk))  # type: ignore[arg-type]


class PrefillBatch:
    """Collects prompt tokens until a step is full. A prompt may span steps."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._tokens = self._tiles = 0
        self.runs: list[tuple[Track, int]] = []

    @property
    def room(self) -> int:
        size, tile = self._plan.prefill_sizes[-1], self._plan.tile
        return min(size - self._tokens, (tile_budget(size, tile) - self._tiles) * tile)

    def add(self, track: Track, stop: int) -> bool:
        """Takes what fits of the track's tokens before `stop`, and says if that was all."""
        count = min(stop - track.position, self.room)
        if count:
            self.runs.append((track, count))
            self._tokens += count
            self._tiles += -(-count // self._plan.tile)
        return track.position + count == stop

    def pack(self, key_bytes: int) -> Step:
        plan = self._plan
        size = next(
            size
            for size in plan.prefill_sizes
            if self._tokens <= size and self._tiles <= tile_budget(size, plan.tile)
        )
        # Each tile gathers all its keys, so deep into a long prompt larger tiles do less work. Half
        # of them are padding, which costs nothing in a block of its own.
        large = 4 * plan.tile
        deep = max(track.position + count for track, count in self.runs) > _LONG_PROMPT
        if deep and sum(-(-count // large) for _, count in self.runs) <= tile_budget(size, large):
            chunk, gathered = max(plan.key_chunk, 256), plan.gather_bytes // 8
            plan = dataclasses.replace(plan, tile=large, key_chunk=chunk, gather_bytes=gathered)
        return pack(self.runs, size, plan.tile, plan, key_bytes)


def prefill_steps(
    work: Iterable[tuple[Track, int]], plan: Plan, key_bytes: int
) -> Iterator[tuple[Step, list[tuple[Track, int]]]]:
    """The steps that read each (track, stop) up to its stop, and each step's (track, count)."""
    batch = PrefillBatch(plan)
    for track, stop in work:
        while not batch.add(track, stop):
            yield batch.pack(key_bytes), batch.runs
            batch = PrefillBatch(plan)
    if batch.runs:
        yield batch.pack(key_bytes), batch.runs
