"""Runs the heats of a bracket on every copy of a model, as one job that keeps the engines full.

A piece is a heat's cells on a few examples. Its host scores it, and posts only each cell's total.
Whoever posts a heat's last totals decides it, and the heats that follow from it can then start.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from langdims_jax.hardware import hosts
from langdims_jax.runtime.generate.branching import scheduler_for
from langdims_jax.runtime.generate.requests import Completion, Request
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.runtime.replicas import PIECE_ROWS, Copy, SharedJob
from langdims_jax.steering.edits import Entry, build_edit
from langdims_jax.steering.requests import editing, guarded, steered_request, with_fallback
from langdims_jax.steering.search.choosing import Bracket, Totals, points
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.search.trials import Prompt, Trial, TrialMaker, Trials
from langdims_jax.store.files import Fields

_OUTLINE_ROWS = 1024


class _Asked(NamedTuple):
    cell: int
    number: int
    prompt: Prompt


@dataclasses.dataclass
class _Tally:
    """Of one piece."""

    heat: int
    start: int  # its first example
    left: int  # outputs that are not scored yet
    gains: collections.Counter[int]


class Tournament:
    """Making one decides the heats that the journal holds whole."""

    def __init__(
        self,
        maker: TrialMaker,
        bracket: Bracket,
        prompts: Callable[[Cell, str], Sequence[Prompt]],
        stored: Trials,
    ) -> None:
        self.maker, self.bracket, self._prompts, self._stored = maker, bracket, prompts, stored
        self.model, self.missing, self.open = maker.measurements.model, 0, list[int]()
        for number, heat in enumerate(bracket.heats):
            lacking = len(heat.numbers) * heat.size
            if (entrants := bracket.entrants(number)) is not None:
                lacking = sum(self._count_missing(number, cell) for cell in entrants)
            if entrants is None or lacking:
                self.missing += lacking
                self.open.append(number)
            elif heat.kept:
                bracket.decide(number, self._gains(number, entrants, heat.numbers).items())
        # What may take a measurement or a refusal is done here, before any copy starts.
        cells = [(n, bracket.cells[cell]) for n in self.open for cell in self.possible(n)]
        self.specs = maker.specs(dict.fromkeys(cell for _, cell in cells))
        for number, cell in cells:
            prompts(cell, bracket.heats[number].split)
        self._pieces = {heat: self._starts(heat) for heat in self.open}
        self._firsts = [*itertools.accumulate(map(len, self._pieces.values()), initial=0)]

    def rows(self, judge: Callable[[str, Trial], Fields]) -> Iterator[Fields]:
        """The scored rows that this host makes. After the last, every heat is decided."""
        hosts.require_same("their cells", lambda: [self.bracket.cells, self.open, self.missing])
        self.job = SharedJob(self.model, self._firsts[-1], self.missing)
        for tally, (cell, number, prompt), done in self.job.run(lambda x: _Player(self, x).play()):
            rambles = not done.ended and prompt.limit < self.maker.decoding.max_new_tokens
            trial = Trial(self.bracket.cells[cell], number, prompt.example, done.output, rambles)
            yield (row := judge(self.bracket.heats[tally.heat].split, trial))
            tally.gains[cell] += points(row)
            tally.left -= 1
            if not tally.left:
                self.report(tally)
        for heat in self.open:
            if self.bracket.heats[heat].kept and heat not in self.bracket.winners:
                self.bracket.winners[heat] = dict(self.job.board.wait_for(f"winners/{heat}"))

    def possible(self, heat: int) -> list[int]:
        """The cells that may take part, as far as this host knows."""
        return list(self.bracket.entrants(heat) or self.bracket.heats[heat].cells)

    def entrants(self, heat: int, wait: bool) -> list[int] | None:
        board, winners = self.job.board, self.bracket.winners
        for before in self.bracket.heats[heat].after:
            if before not in winners:
                if (note := (board.wait_for if wait else board.read)(f"winners/{before}")) is None:
                    return None
                winners[before] = dict(note)
        return self.possible(heat)

    def piece(self, number: int) -> tuple[int, range]:
        place = bisect.bisect(self._firsts, number) - 1
        heat = self.open[place]
        start, step = self._pieces[heat][number - self._firsts[place]], self._pieces[heat].step
        return heat, range(start, min(start + step, self.bracket.heats[heat].numbers.stop))

    def begin(self, heat: int, cells: Sequence[int], numbers: range) -> tuple[_Tally, list[_Asked]]:
        """What a piece lacks, with a tally of what it has."""
        split = self.bracket.heats[heat].split
        asked = [
            each
            for each in self.asked(heat, cells, numbers)
            if not self._stored.has((self.bracket.cells[each.cell], split), each.number)
        ]
        return _Tally(heat, numbers.start, len(asked), self._gains(heat, cells, numbers)), asked

    def asked(self, heat: int, cells: Iterable[int], numbers: Iterable[int]) -> list[_Asked]:
        prompts = {cell: self.prompts(heat, cell) for cell in cells}
        return [
            _Asked(cell, n, own[n])
            for n in numbers
            for cell, own in prompts.items()
            if n < len(own)
        ]

    def prompts(self, heat: int, cell: int) -> Sequence[Prompt]:
        return self._prompts(self.bracket.cells[cell], self.bracket.heats[heat].split)

    def report(self, tally: _Tally) -> None:
        board, heat = self.job.board, tally.heat
        if self.bracket.heats[heat].kept:
            board.post(f"gains/{heat}/{tally.start}", list(tally.gains.items()))
            if board.count(f"reports/{heat}") == len(self._pieces[heat]):
                self.bracket.decide(heat, itertools.chain(*board.read_all(f"gains/{heat}")))
                board.post(f"winners/{heat}", list(self.bracket.winners[heat].items()))

    def _starts(self, heat: int) -> range:
        """A heat without examples has one empty piece, so that it is decided like any other."""
        _, numbers, _, size, *_ = self.bracket.heats[heat]
        return range(numbers.start, max(numbers.stop, numbers.start + 1), -(-PIECE_ROWS // size))

    def _count_missing(self, heat: int, cell: int) -> int:
        split, numbers, *_ = self.bracket.heats[heat]
        wanted = range(numbers.start, min(numbers.stop, len(self.prompts(heat, cell))))
        stored = self._stored.numbers((self.bracket.cells[cell], split))
        return len(wanted) - sum(number in wanted for number in stored)

    def _gains(
        self, heat: int, cells: Totals | Sequence[int], numbers: range
    ) -> collections.Counter[int]:
        split, *_, kept = self.bracket.heats[heat]
        gains = collections.Counter[int]()
        for cell in cells if kept else ():
            rows = self._stored.rows((self.bracket.cells[cell], split), numbers.stop, numbers.start)
            gains[cell] = sum(map(points, rows))
        return gains


class _Player:
    """One copy's part. Its engine is drained only for a heat that its edit's tables lack."""

    def __init__(self, tournament: Tournament, copy: Copy) -> None:
        self._all, self._copy, self._numbers = tournament, copy, itertools.count()
        self._cells: dict[int, list[int]] = {}  # of the heats whose entrants this copy has learnt
        self._piece: tuple[int, range] | None = None  # taken, and waiting for its entrants
        self._begun: tuple[_Tally, list[_Asked]] | None = None  # and waiting for the engine
        self._running: dict[int, tuple[_Tally, _Asked]] = {}

    def play(self) -> Iterator[tuple[_Tally, _Asked, Completion]]:
        maker, model = self._all.maker, self._copy.model
        stops = StopStrings(model.tokenizer, maker.decoding.stop)
        while begun := self._next(0):
            self._heats = dict(self._copy.agree(lambda: self._fitting(begun[0].heat)))
            cells = dict.fromkeys(itertools.chain(*self._heats.values()))
            self._specs = {x: editing(self._all.specs[self._all.bracket.cells[x]]) for x in cells}
            tables, entries = build_edit(model.config, list(filter(None, self._specs.values())))
            edit, self._marks = guarded(model, tables, self._specs.values())
            self._entries = {cell: x and entries[x] for cell, x in self._specs.items()}
            share = self._all.missing // self._all.job.copies
            job = self._outline(), maker.decoding, stops, edit, maker.batch_size, share
            for done in scheduler_for(model.runner, *job).run(self._feed, self._copy.check):
                yield *self._running.pop(done.request), done

    def _next(self, held: int) -> tuple[_Tally, list[_Asked]] | None:
        """The next piece that lacks outputs, if it can start."""
        while not self._begun:
            if not self._piece:
                if (number := self._copy.take(held)) is None:
                    return None
                self._piece = self._all.piece(number)
            heat, numbers = self._piece
            if heat not in self._cells:
                if not (
                    cells := self._copy.agree(functools.partial(self._all.entrants, heat, not held))
                ):
                    return None
                self._cells[heat] = cells
            self._piece, self._begun = None, self._all.begin(heat, self._cells[heat], numbers)
            if not self._begun[1]:
                if self._copy.speaks:
                    self._all.report(self._begun[0])
                self._begun = None
        return self._begun

    def _feed(self, held: int) -> dict[int, Request]:
        if not (begun := self._next(held)) or begun[0].heat not in self._heats:
            return {}
        (tally, asked), self._begun = begun, None
        new = {next(self._numbers): each for each in asked}
        self._running |= {number: (tally, each) for number, each in new.items()}
        return {number: self._request(each) for number, each in new.items()}

    def _request(self, asked: _Asked) -> Request:
        cell, _, (_, tokens, limit, instructed) = asked
        entry: Entry | None = self._entries[cell]
        spec = self._specs[cell]
        request = steered_request(tokens, limit, spec, entry)._replace(marks=self._marks[spec])
        if instructed and request.marks.watched:
            return with_fallback(request, steered_request(instructed, limit, spec, entry))
        return request

    def _fitting(self, first: int) -> list[tuple[int, Sequence[int]]]:
        """The heats from this one on that one edit has room for, each with its possible cells."""
        heats, cells = list[tuple[int, Sequence[int]]](), set[Cell]()
        for heat in self._all.open[self._all.open.index(first) :]:
            possible = self._all.possible(heat)
            cells.update(self._all.bracket.cells[cell] for cell in possible)
            if heats and not self._all.maker.fit_together(cells):
                break
            heats.append((heat, possible))
        return heats

    def _outline(self) -> list[Request]:
        """Evenly spaced examples of each heat, and the longest of all."""
        heats = {number: self._all.bracket.heats[number] for number in self._heats}
        wanted = max(_OUTLINE_ROWS, 2 * (self._all.maker.batch_size or 0))
        step = sum(len(x.numbers) * x.size for x in heats.values()) // wanted or 1
        asked, lists = [], dict[int, tuple[int, Sequence[Prompt]]]()
        for number, cells in self._heats.items():
            asked += self._all.asked(
                number, cells[: heats[number].size], heats[number].numbers[::step]
            )
            lists |= {id(own := self._all.prompts(number, cell)): (cell, own) for cell in cells}
        every = (_Asked(cell, 0, prompt) for cell, own in lists.values() for prompt in own)
        longest = max(
            every,
            key=lambda x: (
                max(len(x.prompt.tokens), len(x.prompt.instructed or ())) + x.prompt.limit
            ),
        )
        # Its own cell may have no fallback, where another has.
        stand_in = (
            [Request(longest.prompt.instructed, longest.prompt.limit)]
            if longest.prompt.instructed
            else []
        )
        return [*map(self._request, [*asked, longest]), *stand_in]
