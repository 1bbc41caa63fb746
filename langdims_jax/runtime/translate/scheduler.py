"""The scheduler's part for T5. A sentence is one sequence: its source, and then a slot for each
beam in each step. The encoder reads whole sources when they are admitted."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from langdims_jax.errors import NOT_FINITE_STATES, InputError
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.loading.tokenized import TokenizedTexts
from langdims_jax.runtime.packed_batch import PADDING, pack_rows
from langdims_jax.runtime.paged_attention.layout import SCRATCH
from langdims_jax.runtime.sampling import NOT_FINITE
from langdims_jax.runtime.scheduler import DecodingScheduler, StepPlan
from langdims_jax.runtime.steps import Indices
from langdims_jax.runtime.translate.beams import BeamSearch
from langdims_jax.runtime.translate.runner import T5Runner


class TranslationScheduler(DecodingScheduler[Sequence[int], tuple[int, list[int]]]):
    """Yields each source's index and output tokens, in the order of finishing."""

    def __init__(
        self,
        runner: T5Runner,
        sources: Sequence[Sequence[int]],
        search: BeamSearch,
        batch_size: int | None,
    ) -> None:
        beams = search.num_beams
        self._runner, self._output_slots = runner, beams * search.max_new_tokens
        rows = batch_size or max(1, runner.sizes.decode[-1] // beams)
        super().__init__(runner, sources, rows, stride=beams)
        self._beams = runner.fresh_beams(
            round_up(rows), beams, round_up(search.max_new_tokens, [128])
        )
        self._rules = runner.put(
            (np.int32(search.max_new_tokens), np.float32(search.length_penalty))
        )

    def _length(self, request: Sequence[int]) -> int:
        return len(request) + self._output_slots

    def _in_order(self, new: Mapping[int, Sequence[int]]) -> Iterable[int]:
        """The longest go first, so that the last steps are not spent on a few stragglers."""
        return sorted(new, key=lambda n: -len(new[n]))

    def _admit(self) -> None:
        before = len(self.running)
        if self.seats - before < self.seats // 8:  # the encoder is slow on a few
            return
        while len(self.running) < self.seats and self._has_waiting():
            length = len(source := self.requests[index := self.waiting[0]])
            if (seat := self._seat(index, [], length, self._length(source))) is None:
                break
            self.waiting.popleft()
            self.position[seat] = length
        if len(seats := self.running[before:]):
            self.pools[0].grow(seats, self.position[seats])
            texts = TokenizedTexts.of([self.requests[index] for index in self.request[seats]])
            for rows in pack_rows(texts, self.sizes.encoder[-3:]):
                slots = self.pools[0].tables[seats[rows.owners], rows.positions]
                self._runner.encode(
                    self.cache, rows, np.where(rows.owners == PADDING, SCRATCH, slots).ravel()
                )

    def _keys_of(self, seats: Indices) -> Indices:
        return self.position[seats] - self.prompt_end[seats]

    def _launch(self, plan: StepPlan) -> tuple[list[StepPlan], jax.Array]:
        rows, seats = plan.size // self.stride, plan.runs.seats
        shape = self._runner.shape_of(self.cache, rows * self.stride)._replace(
            runs=rows, tile=self.stride
        )
        step = self._step(shape, plan.runs)
        # A search draws no random numbers, so the sources' lengths travel in place of seeds.
        step.parts.seats[: len(seats)], step.parts.seeds[: len(seats), 0] = (
            seats,
            self.prompt_end[seats],
        )
        self._beams, results = self._runner.decode(self.cache, step, self._beams, self._rules)
        return [plan], results

    def _collect(self, seats: Indices, results: np.ndarray) -> Iterator[tuple[int, list[int]]]:
        if (results[:, 0] == NOT_FINITE).any():
            raise InputError(NOT_FINITE_STATES)
        for row in np.flatnonzero(results[:, 0]):
            index = int(self.request[seats[row]])
            self._vacate(seats[row])
            del self.requests[index]
            yield index, results[row, 1 : 1 + results[row, 0]].tolist()
