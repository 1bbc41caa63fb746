"""Translates many sources at once. A finished sentence's seat goes to the next one."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from langdims_jax.errors import NOT_FINITE_STATES, InputError
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.runtime.kv_cache import BlockManager, KVCache
from langdims_jax.runtime.packed_batch import PADDING, pack_rows
from langdims_jax.runtime.paged_attention import SCRATCH_SLOT
from langdims_jax.runtime.steps import TokenSequence, pack
from langdims_jax.runtime.translate.beams import Beams, BeamSearch
from langdims_jax.runtime.translate.model import TranslationModel
from langdims_jax.runtime.translate.runner import T5Runner


class _Seat(NamedTuple):
    index: int  # type: ignore[assignment]
    source_slots: np.ndarray
    beams: Beams


def search_all(
    model: TranslationModel,
    sources: Sequence[Sequence[int]],
    search: BeamSearch,
    batch_size: int | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Each source's index and output tokens, in the order of finishing."""
    if not sources:
        return
    runner, config = model.runner, model.config
    output_room = search.num_beams * search.max_new_tokens
    room = round_up(max(64, *map(len, sources))) + output_room
    wanted = batch_size or max(1, runner.sizes.decode[-1] // search.num_beams)
    count = min(wanted, round_up(len(sources)))
    cache = runner.borrow_cache(wanted=1 + count * room, needed=1 + room)
    blocks = BlockManager(len(cache.tokens))
    count = min(count, blocks.free // room)
    # The longest go first, so that the last steps are not spent on a few stragglers.
    waiting = collections.deque(sorted(range(len(sources)), key=lambda n: -len(sources[n])))
    seats: list[_Seat] = []
    while waiting or seats:
        if waiting and count - len(seats) >= max(1, count // 8):  # the encoder is slow on a few
            new = []
            for index in [waiting.popleft() for _ in range(min(len(waiting), count - len(seats)))]:
                reserved = blocks.reserve([], [], output_room + len(sources[index]))
                assert reserved  # the cache has room for `count` seats
                beams = Beams(search, config.start_token, config.end_token, reserved[0])
                new.append(_Seat(index, np.array(reserved[0][output_room:]), beams))
            _encode(runner, cache, new, [sources[seat.index] for seat in new])
            seats += new
        _advance(runner, cache, seats, search.candidates)
        for seat in seats:
            if not seat.beams.running:
                blocks.release(seat.beams.slots)
                yield seat.index, seat.beams.best
        seats = [seat for seat in seats if seat.beams.running]
    runner.return_cache(cache)


def _encode(
    runner: T5Runner, cache: KVCache, seats: Sequence[_Seat], sources: Sequence[Sequence[int]]
) -> None:
    texts, reserved = TokenizedTexts.of(sources), np.concatenate([x.source_slots for x in seats])
    for rows in pack_rows(texts, runner.sizes.encoder[-3:]):
        slots = reserved[texts.starts[rows.owners] + rows.positions]
        runner.encode(cache, rows, np.where(rows.owners == PADDING, SCRATCH_SLOT, slots).ravel())


def _advance(runner: T5Runner, cache: KVCache, seats: Sequence[_Seat], candidates: int) -> None:
    def at_end(
        tokens: Sequence[int] | np.ndarray, slots: Sequence[int] | np.ndarray
    ) -> TokenSequence:
        unused = np.zeros(len(slots), int)
        return TokenSequence(np.asarray(tokens), unused, np.asarray(slots), len(slots) - 1)

    rows = [(seat, beam) for seat in seats for beam in seat.beams.running]
    size, sizes = round_up(len(rows), runner.sizes.decode), runner.sizes
    # A query that stands at a source's last position sees all of it.
    step, source = (
        pack([(sequence, 1) for sequence in sequences], size, 1, sizes, runner.key_bytes)
        for sequences in (
            [at_end(beam.tokens, beam.slots) for _, beam in rows],
            [at_end(seat.source_slots, seat.source_slots) for seat, _ in rows],
        )
    )
    scores, tokens = runner.decode(cache, step, source.layout, candidates)
    if np.isnan(scores[: len(rows)]).any():
        raise InputError(NOT_FINITE_STATES)
    start = 0
    for seat in seats:
        own = slice(start, start := start + len(seat.beams.running))
        seat.beams.advance(scores[own], tokens[own])
