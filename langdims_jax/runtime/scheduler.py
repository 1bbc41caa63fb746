"""Decides what each step computes, for decoders and T5 alike.

A request waits, takes a seat, reads its prompt and decodes, and its seat goes to the next at once.
A step holds the rows that decode, and is filled up with prompt tokens. If the cache runs out, the
youngest request gives up its seat and waits again. Seats are arrays, so a step needs no loop.
"""

import abc
import collections
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from langdims_jax.hardware.step_sizes import fit_step
from langdims_jax.runtime.block_manager import BlockManager
from langdims_jax.runtime.kv_cache import CachingRunner
from langdims_jax.runtime.steps import Indices, Runs, Step, StepShape

_HEADROOM = 24  # decode steps that every row must have room for, before another is admitted


type Feed[Item] = Callable[[int], Mapping[int, Item]]
"""Gives more requests, by number, to a scheduler that holds so many. It may give none for now,
unless the scheduler holds none: then the job is over."""


class StepPlan(NamedTuple):
    size: int
    runs: Runs  # those that decode come first
    tickets: Indices  # of those; a seat gets another whenever it is vacated


class Scheduler[Item, Result](abc.ABC):
    """A subclass says how a request starts, and what is done with each step.

    Args:
        outline: the requests, or a sample of those that will be fed, with the longest.
        stride: the slots that it takes in each decode step.
        extra_seats: for requests that are admitted before the batch has room for them.
    """

    def __init__(
        self,
        runner: CachingRunner,
        outline: Sequence[Item],
        batch_size: int,
        stride: int = 1,
        extra_seats: int = 0,
    ) -> None:
        self.sizes, self.batch_size, self.stride = runner.sizes, batch_size, stride
        self.seats = seats = min(batch_size, len(outline)) + extra_seats
        lengths, self._outline = heapq.nlargest(seats, map(self._length, outline)), outline
        self.cache = cache = runner.borrow_cache(lengths)
        self.longest = lengths[0]
        self._return_cache = runner.return_cache
        self.pools = [BlockManager(x, self.sizes.page, seats, cache.width) for x in cache.pools]
        self.waiting = collections.deque[int]()
        self.requests: dict[int, Item] = {}  # that wait or run
        self.running = np.zeros(0, int)  # seats, the oldest first
        self._vacant = list(reversed(range(seats)))
        # A seat reads up to `prompt_end`, and then decodes up to `end`.
        self.request, self.position, self.prompt_end, self.end, self.ticket = np.zeros(
            (5, seats), int
        )

    @abc.abstractmethod
    def _length(self, request: Item) -> int:
        """The most slots that it can take."""

    def _in_order(self, new: Mapping[int, Item]) -> Iterable[int]:
        return new

    @abc.abstractmethod
    def _admit(self) -> None:
        """Seats waiting requests, for as long as there is room."""

    @abc.abstractmethod
    def run(
        self, feed: Feed[Item] | None = None, check: Callable[[], None] = lambda: None
    ) -> Iterator[Result]:
        """Without a `feed`, the outline is all. `check` is called before each step."""

    def _plans(
        self, feed: Feed[Item] | None, check: Callable[[], None]
    ) -> Iterator[StepPlan | None]:
        """None means that no step can start before some results are in."""
        whole = iter([dict(enumerate(self._outline))])
        self._feed = feed or (lambda _: next(whole, {}))
        while len(self.running) or self._has_waiting():
            check()
            self._admit()
            yield self._plan()
        self._return_cache(self.cache)

    def _has_waiting(self, wanted: int = 1) -> bool:
        """Whether any request waits, after asking the feed for as many as are wanted."""
        while len(self.waiting) < wanted and (new := self._feed(len(self.requests))):
            self.requests |= new
            self.waiting += self._in_order(new)
        return bool(self.waiting)

    def _seat(
        self, request: int, contents: Sequence[bytes], prompt_end: int, end: int
    ) -> int | None:
        """A seat, if the cache has room. Its position is past those `contents` that others hold."""
        seats, ahead = self.running, _HEADROOM * self.stride
        soon = np.minimum(np.maximum(self.position, self.prompt_end) + ahead, self.end)[seats]
        starts = [contents[: pool.pool.most] for pool in self.pools]
        found = [pool.find(each) for pool, each in zip(self.pools, starts, strict=True)]
        for pool, pages in zip(self.pools, found, strict=True):
            cost = pool.cost(pages, min(prompt_end + ahead, end))
            if len(seats) and cost + pool.missing(seats, soon).sum() > pool.free:
                return None
        seat = self._vacant.pop()
        for pool, pages, each in zip(self.pools, found, starts, strict=True):
            pool.start(seat, pages, each)
        self.position[seat] = min(map(len, found)) * self.sizes.page
        self.request[seat], self.prompt_end[seat], self.end[seat] = request, prompt_end, end
        self.running = np.append(seats, seat)
        return seat

    def _vacate(self, seat: int) -> None:
        for pool in self.pools:
            pool.release(seat, self.position[seat])
        self.running = self.running[self.running != seat]
        self.ticket[seat] += 1
        self._vacant.append(seat)

    def _preempt(self, seat: int) -> None:
        self.waiting.appendleft(int(self.request[seat]))
        self._vacate(seat)

    def _unread(self) -> Runs:
        position = self.position[self.running]
        return Runs(self.running, position, np.maximum(self.prompt_end[self.running] - position, 0))

    def _can_read_more(self) -> bool:
        return (
            len(self.running) < self.batch_size
            and self._unread().counts.sum() < self.sizes.prefill[-1]
            and self._has_waiting()
        )

    def _plan(self, size: int | None = None) -> StepPlan | None:
        """Takes pages for the next step, and moves its sequences on."""
        while plan := self._propose(size):
            seats, starts, _ = runs = plan.runs
            for pool in self.pools:
                pool.slide(seats, starts)
            if all(pool.missing(seats, runs.ends).sum() <= pool.free for pool in self.pools):
                for pool in self.pools:
                    pool.grow(seats, runs.ends)
                self.position[seats] = runs.ends
                break
            self._preempt(self.running[-1])
        return plan

    def _propose(self, size: int | None) -> StepPlan | None:
        sizes, unread = self.sizes, self._unread()
        # A row may share pages that an older one has yet to fill, so none overtakes a reader.
        rows = self.running[np.cumsum(unread.counts) == 0]
        rows = rows[self.position[rows] < self.end[rows]][: self.batch_size]
        decoding, reading = len(rows) * self.stride, int(unread.counts.sum())
        if not decoding + reading:
            return None
        if reading:  # prompt tokens that wait cost no further step while other rows decode
            padding = 0 if decoding else max(sizes.step_cost, sizes.prefill[0])
            size = fit_step(decoding + reading, sizes.prefill, padding, above=decoding)
        elif size is None:
            size = max(
                self.stride,
                fit_step(decoding, sizes.decode, sizes.step_cost)
                if decoding <= sizes.decode[-1]
                else fit_step(decoding, sizes.prefill, 0),
            )
        if decoding > size:  # those that have come furthest wait
            written = self.position[rows] - self.prompt_end[rows]
            rows = rows[np.argsort(written, stable=True)[: size // self.stride]]
        # In plain XLA, attention runs as far as the longest row of a block.
        rows = rows[np.argsort(self._keys_of(rows), stable=True)]
        decoded = rows, self.position[rows], np.full(len(rows), self.stride)
        read, _ = unread.cut(size - len(rows) * self.stride, self.batch_size)
        runs = Runs(*map(np.concatenate, zip(decoded, read, strict=True)))
        return StepPlan(size, runs, self.ticket[rows])

    def _keys_of(self, seats: Indices) -> Indices:
        return self.position[seats]

    def _step(self, shape: StepShape, runs: Runs) -> Step:
        return Step.of(shape, runs, np.stack([pool.tables[runs.seats] for pool in self.pools]))


class DecodingScheduler[Item, Result](Scheduler[Item, Result]):
    """The host reads results late, so a row that has ended may decode a little further."""

    @abc.abstractmethod
    def _launch(self, plan: StepPlan) -> tuple[list[StepPlan], jax.Array | None]:
        """Starts this step, and perhaps further ones. Returns them, and a result for each row."""

    @abc.abstractmethod
    def _collect(self, seats: Indices, results: np.ndarray) -> Iterator[Result]:
        """Takes in one step's results, and vacates the seats that are done."""

    def run(
        self, feed: Feed[Item] | None = None, check: Callable[[], None] = lambda: None
    ) -> Iterator[Result]:
        launched: collections.deque[tuple[list[StepPlan], jax.Array]] = collections.deque()
        for plan in self._plans(feed, check):
            if plan:
                plans, results = self._launch(plan)
                if results is not None:
                    results.copy_to_host_async()
                    launched.append((plans, results))
            if len(launched) > (self.sizes.lookahead if plan else 0):
                plans, arrived = jax.device_get(launched.popleft())
                for (_, runs, tickets), found in zip(plans, arrived, strict=True):
                    (rows,) = np.nonzero(self.ticket[runs.seats[: len(tickets)]] == tickets)
                    yield from self._collect(runs.seats[rows], found[rows])
