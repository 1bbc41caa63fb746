"""Data parallelism. A job is cut into numbered pieces, and each copy of the model takes the next
whenever it has room. Results stay on the host that made them."""

import concurrent.futures
import contextlib
import itertools
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from langdims_jax.hardware import hosts
from langdims_jax.hardware.board import Board
from langdims_jax.runtime.model import Model
from langdims_jax.runtime.scheduler import Scheduler
from langdims_jax.store.generations import Output

PIECE_ROWS = 16
_FEWEST_ROWS = 16  # a step on fewer is no faster, so they are not worth loading another copy
_LONGEST_ROW = 3  # times as many steps as a usual one takes
_SLOW = 1.3  # times as long as the average copy
_SWITCH_SECONDS = 1e-4  # Python's 5 ms would let scoring hold up every call of a step
_FAILED = 1 << 40  # added to the count of taken pieces, so that every copy notices


def copies_for(model: Model, rows: int) -> int:
    return max(1, min(model.shape.data, rows // _FEWEST_ROWS))


class _Ended(NamedTuple):
    error: BaseException | None


class SharedJob:
    """What the copies on one host know of a job."""

    def __init__(self, model: Model, pieces: int, rows: int) -> None:
        self.model, self.pieces, self.rows = model, pieces, rows
        self.copies = min(copies_for(model, rows), max(pieces, 1))
        self.board, self.stopped = Board(), threading.Event()

    def run[Result](
        self, work: Callable[[Copy], Iterable[Result]], backlog: int = 0
    ) -> Iterator[Result]:
        """This host's results, as they come. It ends when all hosts have used theirs.

        Args:
            backlog: how many results of each copy may wait to be used. By default any number may.
        """
        meshes = self.model.meshes[: self.copies]
        copies = [Copy(self, number) for number, mesh in enumerate(meshes) if mesh.local_devices]
        streams = [copy.speaking(work) for copy in copies]
        with self.board.together():
            if self.copies == 1:  # without a thread its steps are the same in every run
                yield from itertools.chain(*streams)
            elif streams:
                yield from self._in_threads(streams, backlog * len(streams))

    def _in_threads[Result](self, streams: Sequence[Iterator[Result]], most: int) -> Iterator[Any]:
        results: queue.Queue[Result | _Ended] = queue.Queue(most)

        def pass_on(result: Any) -> None:
            with contextlib.suppress(queue.ShutDown):
                results.put(result)

        def drain(stream: Iterator[Result]) -> None:
            try:
                for result in stream:
                    pass_on(result)
            except BaseException as error:
                pass_on(_Ended(error))
            pass_on(_Ended(None))

        with _switching_quickly(), concurrent.futures.ThreadPoolExecutor(len(streams)) as pool:
            try:
                pool.map(drain, streams)
                for _ in streams:
                    while not isinstance(result := results.get(), _Ended):
                        yield result
                    if result.error:
                        raise result.error
            except BaseException as error:
                self.board.fail(error)
                self.board.count("taken", _FAILED)
                self.stopped.set()
                results.shutdown(immediate=True)
                raise


class Copy:
    """One copy of the model at work. If it spans hosts, the first speaks and decides for it."""

    def __init__(self, job: SharedJob, number: int) -> None:
        self.model: Any = job.model.replica(number)
        devices = self.model.mesh.devices
        self.speaks = devices.flat[0].process_index == jax.process_index()
        self._job, self._is_whole = job, len(self.model.mesh.local_devices) == devices.size
        self._notes = (f"copy/{number}/{n}" for n in itertools.count())
        self._taken, self._first, self._last, self._rests = 0, 0, -1, False

    def speaking[Result](self, work: Callable[[Copy], Iterable[Result]]) -> Iterator[Result]:
        for result in work(self):
            if self.speaks:
                yield result

    def check(self) -> None:
        """Raises if the job has failed. A copy that spans hosts can stop only where they agree."""
        if self._is_whole and self._job.stopped.is_set():
            self._job.board.raise_failure()

    def agree[Answer](self, decide: Callable[[], Answer]) -> Answer:
        """For whatever depends on timing. The answer must survive JSON."""
        if self._is_whole:
            return decide()
        board, key, note = self._job.board, next(self._notes), None
        if self.speaks:
            try:
                note = [decide()]
            except BaseException as error:
                board.fail(error)
                raise
            finally:
                board.post(key, note or [])
        while note is None:
            note = board.read(key, wait=True)
        if not note:
            board.raise_failure()
        return note[0]

    def take(self, held: int = 0) -> int | None:
        """The next piece, for a copy that has `held` unfinished rows. Without any, None means that
        none is left."""
        job = self._job
        self._rests = held > 0 and (self._rests or self._would_finish_last(held))
        if self._rests or self._last + 1 >= job.pieces:
            return None
        self._last = self._last + 1 if job.copies == 1 else self.agree(self._draw)
        self._first, self._taken = self._first if self._taken else self._last, self._taken + 1
        return self._last if self._last < job.pieces else None

    def _draw(self) -> int:
        if (taken := self._job.board.count("taken")) >= _FAILED:
            self._job.board.wait_for("no note")  # which ends with the failure
        return taken - 1

    def _would_finish_last(self, held: int) -> bool:
        """A slow copy stops early, or all would wait for its longest output."""
        job = self._job
        pieces = held * job.pieces / max(job.rows, 1)
        if not 0 < 2 * pieces < self._taken:  # it is too early to tell
            return False
        slowness = (self._last + 1 - self._first) / job.copies / self._taken
        meanwhile = _LONGEST_ROW * (slowness - 1) * pieces * job.copies
        return slowness > _SLOW and job.pieces - self._last < meanwhile


def schedule[Item, Result](
    model: Model,
    items: Sequence[Item],
    groups: Sequence[Sequence[int]],
    scheduler: Callable[[Any], Scheduler[Item, Result]],
) -> Iterator[Result]:
    """Runs a scheduler on each copy. The items of a group go to one copy, unless they are many."""
    pieces = [list(range(len(items)))]
    if copies_for(model, len(items)) > 1:
        pieces = [[]]
        for group in groups:
            for some in itertools.batched(group, 8 * PIECE_ROWS, strict=False):
                if len(pieces[-1]) >= PIECE_ROWS:
                    pieces.append([])
                pieces[-1] += some

    def work(copy: Copy) -> Iterator[Result]:
        def feed(held: int) -> dict[int, Item]:
            return {} if (n := copy.take(held)) is None else {x: items[x] for x in pieces[n]}

        return scheduler(copy.model).run(feed, copy.check)

    return SharedJob(model, len(pieces), len(items)).run(work)


def everywhere[Result](results: Iterable[Result]) -> Iterator[Any]:
    """This host's results, and then those of the others, whose tuples come as lists."""
    if jax.process_count() == 1:
        yield from results
        return
    own = []
    for result in results:
        own.append(list(result) if isinstance(result, tuple) else result)
        yield result
    for process, theirs in enumerate(hosts.gather(own)):
        yield from theirs if process != jax.process_index() else ()


def all_outputs(own: Iterable[tuple[int, Output]]) -> Iterator[tuple[int, Output]]:
    plain = ((index, output.parts) for index, output in own)
    return ((index, Output(*parts)) for index, parts in everywhere(plain))


@contextlib.contextmanager
def _switching_quickly() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
