"""The scheduler's part for decoders. A prompt's last token is read by its first decode step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from langdims_jax.errors import NOT_FINITE_STATES, InputError
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.sites import PAUSED, UNEDITED, Intervention, by_position
from langdims_jax.runtime.block_manager import page_contents
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.guard import DRIFTED, SETTLED, Guarded, Marks
from langdims_jax.runtime.generate.requests import Completion, Request
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.runtime.model_runner import Choosing, ModelRunner
from langdims_jax.runtime.sampling import NOT_FINITE, Sampler
from langdims_jax.runtime.scheduler import DecodingScheduler, StepPlan
from langdims_jax.runtime.steps import Indices, Runs, Step, StepShape

# Bursts save about a millisecond a step, and their programs span all layers and compile slowly.
_STEPS_WORTH_BURSTS = 20_000


class _Progress(NamedTuple):
    tokens: list[int]
    edit_ids: np.ndarray
    marks: Sequence[int]


class TextScheduler(DecodingScheduler[Request, Completion]):
    def __init__(
        self,
        runner: ModelRunner,
        outline: Sequence[Request],
        decoding: Decoding,
        stops: StopStrings,
        edit: Intervention | None,
        batch_size: int,
        rows: int | None = None,
        extra_seats: int = 0,
    ) -> None:
        """`rows` is about how many requests will be fed, if the outline is a sample."""
        self.runner, self.stops = runner, stops
        super().__init__(runner, outline, batch_size, extra_seats=extra_seats)
        edit, guard = (edit.edit, edit.guard) if isinstance(edit, Guarded) else (edit, None)
        sampler = Sampler.of(decoding, any(request.scored for request in outline), guard)
        latest = np.zeros(
            (round_up(self.seats, [1024]), *[1 + len(Marks())] * bool(guard)), np.int32
        )
        self.edit, *choosing = runner.put((edit, sampler, latest))
        self.choosing = Choosing(*choosing)
        self._is_streamed = any(request.streamed for request in outline)
        self._log_probs: dict[int, list[float]] = {}
        self._tokens, self._edit_ids = np.zeros((2, self.seats, self.longest), np.int32)
        self._marks = np.zeros((self.seats, len(Marks())), np.int32)
        self._known, self._seeds = np.zeros(self.seats, int), np.zeros(self.seats, np.uint64)
        self._preempted: dict[int, _Progress] = {}

        prompts = sum(len(request.prompt) for request in outline)
        self._usual_prompt = prompts // len(outline)
        outputs = (
            (sum(map(self._length, outline)) - prompts) * (rows or len(outline)) / len(outline)
        )
        is_long = outputs >= _STEPS_WORTH_BURSTS * min(batch_size, self.seats)
        self._burst = self.sizes.burst if runner.outruns_host and is_long else 1
        if self.sizes.compiles_ahead:
            runner.compile_ahead(self.cache, self._shapes(prompts), self.edit, self.choosing)

    def _length(self, request: Request) -> int:
        return max(map(self._own_length, (request, request.fallback or request)))

    def _own_length(self, request: Request) -> int:
        return min(len(request.prompt) + request.max_new_tokens, self.runner.config.context)

    def _shapes(self, prompt_tokens: int) -> set[StepShape]:
        """Those that the job is likely to need."""
        decode, prefill = self.sizes.decode, self.sizes.prefill
        rows, tokens = round_up(self.seats, decode), round_up(prompt_tokens, prefill)
        reading = {self._shape(size, reads=True) for size in prefill if size <= tokens}
        return reading | {self._shape(size, reads=False) for size in decode if size <= rows}

    def _shape(self, size: int, reads: bool) -> StepShape:
        return self.runner.shape_of(self.cache, size, self.batch_size, reads * self._usual_prompt)

    def _admit(self) -> None:
        while self._can_read_more() and self._start(self.waiting[0]) is not None:
            self.waiting.popleft()

    def _start(self, index: int, as_trunk: bool = False) -> int | None:
        """Seats a request, or `as_trunk` only its unedited prompt."""
        request, page = self.requests[index], self.sizes.page
        length = self._own_length(request)
        edit_ids = by_position((UNEDITED,) if as_trunk else request.edit_ids, length)
        edit_ids[len(request.prompt) - 1] |= PAUSED * request.marks.paused
        begun = None if as_trunk else self._preempted.get(index)
        tokens, edit_ids, marks = begun or _Progress(request.prompt, edit_ids, request.marks)
        contents, prefix = page_contents(tokens[:-1], edit_ids, page), len(tokens) - 1
        seat = self._seat(index, contents, prefix, prefix if as_trunk else length - 1)
        if seat is not None:
            self._tokens[seat, :length] = [*tokens, *[~seat] * (length - len(tokens))]
            self._edit_ids[seat, :length], self._marks[seat] = edit_ids, marks
            self._known[seat], self._seeds[seat] = len(tokens), request.seed
        return seat

    def _preempt(self, seat: int) -> None:
        index, tokens = int(self.request[seat]), self._tokens[seat, : self._known[seat]].tolist()
        edit_ids = self._edit_ids[seat, : self._own_length(self.requests[index])].copy()
        self._preempted[index] = _Progress(tokens, edit_ids, self._marks[seat].tolist())
        super()._preempt(seat)

    def _pack(self, size: int, runs: Runs, decoding: int = 0) -> Step:
        step, cells = self._step(self._shape(size, len(runs.seats) > decoding), runs), runs.cells()
        parts, count, seats = step.parts, len(cells[0]), runs.seats[:decoding]
        parts.tokens[:count], parts.edit_ids[:count] = self._tokens[cells], self._edit_ids[cells]
        seeds = self._seeds[seats] ^ runs.ends[:decoding].astype(np.uint64)
        parts.seats[:decoding], parts.seeds[:decoding] = seats, seeds.view(np.int32).reshape(-1, 2)
        parts.marks[:decoding] = self._marks[seats]
        return step

    def _launch(self, plan: StepPlan) -> tuple[list[StepPlan], jax.Array | None]:
        plans, steps = [plan], [self._pack(plan.size, plan.runs, rows := len(plan.tickets))]
        oldest = self.running[0]  # it is never pre-empted, so no step of a burst is empty
        if self._burst > 1 and not self._unread().counts.any() and rows == len(plan.runs.seats):
            for _ in range(
                (self._burst - 1) * (self.position[oldest] + self._burst <= self.end[oldest])
            ):
                further = self._plan(plan.size)
                assert further
                plans.append(further)
                steps.append(self._pack(plan.size, further.runs, len(further.tickets)))
        return plans, self.runner.run(self.cache, steps, self.edit, self.choosing, rows)

    def _collect(self, seats: Indices, results: np.ndarray) -> Iterator[Completion]:
        results, sampler = results.reshape(len(seats), results[:1].size or 1), self.choosing.sampler
        tokens, at = results[:, 0], self._known[seats]
        if (tokens == NOT_FINITE).any():
            raise InputError(NOT_FINITE_STATES)
        if sampler.scores is not None:
            scores = results[:, -1].view(np.float32).tolist()
            for index, score in zip(self.request[seats].tolist(), scores, strict=True):
                self._log_probs.setdefault(index, []).append(score)
        self._tokens[seats, at], self._known[seats] = tokens, at + 1
        matters = (at >= self.end[seats]) | self._is_streamed | self.stops.may_end(tokens)
        if sampler.guard and len(seats):
            self._marks[seats] = results[:, 1 : 1 + len(Marks())]
            marks = Marks(*self._marks[seats].T)
            self._edit_ids[seats, at] |= PAUSED * marks.paused
            matters |= marks.doubt >= DRIFTED
        return filter(None, map(self._review, seats[matters].tolist()))

    def _review(self, seat: int) -> Completion | None:
        """Ends a row, takes it back, or lets it go on."""
        request, marks = self.requests[index := int(self.request[seat])], Marks(*self._marks[seat])
        start, known = len(request.prompt), int(self._known[seat])
        output = self._tokens[seat, start:known].tolist()
        if at_end_token := output[-1] in self.stops.end_tokens:
            output.pop()
        ended = at_end_token or self.stops.reached(output)
        is_over = ended or known > self.end[seat]
        has_drifted = marks.doubt >= DRIFTED
        # Code or JSON with no prose around it is in no language, and stays.
        never_showed = is_over and marks.watched and marks.total >= marks.has_code
        if request.fallback and (never_showed or (has_drifted and marks.total > SETTLED)):
            self._fall_back(seat, request.fallback)
        elif has_drifted or never_showed:
            self._steer_from(seat, known - marks.doubted if has_drifted else start)
        elif is_over:
            self._vacate(seat)
            self._preempted.pop(index, None)
            del self.requests[index]
            kept = self._log_probs.pop(index)[: len(output)] if request.scored else None
            return Completion(index, self.stops.text(output), output, ended, kept)
        elif request.streamed and (not marks.watched or marks.total <= SETTLED):
            sure = output[: len(output) - marks.doubted]
            return Completion(index, self.stops.settled_text(sure), sure, None)
        return None

    def _fall_back(self, seat: int, fallback: Request) -> None:
        """It is seated at once, so that it finds the keys of what the two prompts share."""
        self.requests[index := int(self.request[seat])] = fallback
        self._vacate(seat)
        for begun in (self._preempted, self._log_probs):
            begun.pop(index, None)
        if self._start(index) is None:
            self.waiting.appendleft(index)

    def _steer_from(self, seat: int, kept: int) -> None:
        """Drops all but so many tokens, and reads the last of them again with the control on."""
        request = self.requests[index := int(self.request[seat])]
        self._known[seat], self._tokens[seat, kept:] = kept, ~seat
        self._edit_ids[seat, kept - 1 :] &= ~PAUSED
        self._marks[seat] = Marks(protects=request.marks.protects)
        del self._log_probs.get(index, [])[kept - len(request.prompt) :]
        # A window may have freed keys that it now needs, and a reread output lies in shared pages.
        if len(self.pools) > 1 or self.prompt_end[seat] >= kept:
            self._preempt(seat)
        else:
            self.position[seat] = kept - 1
            self.ticket[seat] += 1
