"""Translates many sources at once. A finished sentence's seat goes to the next one."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from langdims_jax.errors import NOT_FINITE_STATES, InputError
from langdims_jax.models.attention import SCRATCH_SLOT
from langdims_jax.models.sentences import Sentences
from langdims_jax.runtime.beams import Beams, Search
from langdims_jax.runtime.devices import free_bytes, round_up
from langdims_jax.runtime.packing import PADDING, pack_rows
from langdims_jax.runtime.steps import Track, pack
from langdims_jax.runtime.t5_model import TranslationModel
from langdims_jax.runtime.t5_programs import Pools, T5Programs


class _Seat(NamedTuple):
    index: int  # type: ignore[assignment]
    source_slots: np.ndarray
    beams: Beams


def search_all(
    model: TranslationModel,
    sources: Sequence[Sequence[int]],
    search: Search,
    batch_size: int | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Each source's index and output tokens, in the order of finishing."""
    if not sources:
        return
    programs, config = model.programs, model.config
    source_room = round_up(max(64, *map(len, sources)))
    room = source_room + search.num_beams * search.max_new_tokens
    fitting = free_bytes(model.mesh) // 2 // (2 * config.decoder_layers * programs.key_bytes * room)
    if not fitting:
        raise InputError("One sentence does not fit in memory. Lower num_beams or max_new_tokens.")
    wanted = batch_size or max(1, programs.plan.decode_sizes[-1] // search.num_beams)
    count = min(wanted, round_up(len(sources)), fitting)
    pools, free = programs.make_pools(1 + count * room), list(range(1, count * room, room))
    # The longest go first, so that the last steps are not spent on a few stragglers.
    waiting = collections.deque(sorted(range(len(sources)), key=lambda n: -len(sources[n])))
    seats: list[_Seat] = []
    while waiting or seats:
        if waiting and len(free) >= max(1, count // 8):  # the encoder is slow on a few tokens
            new = []
            while waiting and free:
                index, first = waiting.popleft(), free.pop()
                beams = Beams(search, config.start_token, config.end_token, first + source_room)
                new.append(_Seat(index, first + np.arange(len(sources[index])), beams))
            _encode(programs, pools, new, [sources[seat.index] for seat in new])
            seats += new
        _advance(programs, pools, seats, search.candidates)
        for seat in seats:
            if not seat.beams.running:
                free.append(int(seat.source_slots[0]))
                yield seat.index, seat.beams.best
        seats = [seat for seat in seats if seat.beams.running]


def _encode(
    programs: T5Programs, pools: Pools, seats: Sequence[_Seat], sources: Sequence[Sequence[int]]
) -> None:
    firsts = np.array([seat.source_slots[0] for seat in seats])
    for rows in pack_rows(Sentences.of(sources), programs.plan.encoder_sizes[-3:]):
        slots = np.where(rows.owners == PADDING, SCRATCH_SLOT, firsts[rows.owners] + rows.positions)
        programs.encode(pools, rows, slots.ravel())


def _advance(programs: T5Programs, pools: Pools, seats: Sequence[_Seat], candidates: int) -> None:
    def at_end(tokens: Sequence[int] | np.ndarray, slots: Sequence[int] | np.ndarray) -> Track:
        unused = np.zeros(len(slots), int)
        return Track(np.asarray(tokens), unused, np.asarray(slots), len(slots) - 1)

    rows = [(seat, beam) for seat in seats for beam in seat.beams.running]
    size, plan = round_up(len(rows), programs.plan.decode_sizes), programs.plan
    # A query that stands at a source's last position sees all of it.
    step, source = (
        pack([(track, 1) for track in tracks], size, 1, plan, programs.key_bytes)
        for tracks in (
            [at_end(beam.tokens, beam.slots) for _, beam in rows],
            [at_end(seat.source_slots, seat.source_slots) for seat, _ in rows],
        )
    )
    scores, tokens = programs.decode(pools, step, source.layout, candidates)
    if np.isnan(scores[: len(rows)]).any():
        raise InputError(NOT_FINITE_STATES)
    start = 0
    for seat in seats:
        own = slice(start, start := start + len(seat.beams.running))
        seat.beams.advance(scores[own], tokens[own])
