"""Reads a prompt under several edits, and computes the layers below them once.

The unedited prompt is the trunk. Each edited version is a branch, which starts from the trunk's
states at the last stage that its edit leaves alone, and takes a copy of the keys and values below.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from langdims_jax.models.sites import Intervention
from langdims_jax.runtime.decoder_programs import Latest
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.requests import Request, by_prompt
from langdims_jax.runtime.generate.scheduler import TextScheduler
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.runtime.model_runner import Graft, ModelRunner
from langdims_jax.runtime.steps import Indices, Runs, in_steps


def scheduler_for(
    runner: ModelRunner,
    outline: Sequence[Request],
    decoding: Decoding,
    stops: StopStrings,
    edit: Intervention | None,
    batch_size: int | None,
    rows: int | None = None,
) -> TextScheduler:
    groups, most = by_prompt(outline, range(len(outline))), batch_size or runner.sizes.decode[-1]
    job = runner, outline, decoding, stops, edit, most, rows
    if _sharing_pays(outline, groups, runner):
        return BranchingScheduler(min(most, max(most // 2, *map(len, groups))), *job)
    return TextScheduler(*job)


def _sharing_pays(
    requests: Sequence[Request], groups: Sequence[Sequence[int]], runner: ModelRunner
) -> bool:
    """Sharing costs one unedited pass over each prompt, and saves each edit's lower layers."""
    forks = ({requests[n].edit_ids: requests[n].fork for n in group} for group in groups)
    skipped = sum(fork - fork % runner.span for group in forks for fork in group.values())
    return skipped > 1.25 * runner.config.layers * len(groups)


class BranchingScheduler(TextScheduler):
    """Admits a `wave` of rows at once: a few prompts, under all their edits."""

    def __init__(self, wave: int, *job: Any) -> None:
        super().__init__(*job, extra_seats=2 * wave)  # type: ignore[misc]
        self._wave, self._slots = wave, self.pools[0].free * self.sizes.page
        # A branch copies whole prompts' keys, which a window would have freed.
        self._branches = len(self.pools) == 1 and self._slots >= 2 * (
            self.longest + self.sizes.page
        )

    def _in_order(self, new: Mapping[int, Request]) -> Iterable[int]:
        return itertools.chain(*by_prompt(new, new))

    def _admit(self) -> None:
        if not self._branches:
            return super()._admit()
        while (
            len(self.running) < self.batch_size
            and self._has_waiting(self._wave + 1)
            and self._admit_wave()
        ):
            pass
        return None

    def _admit_wave(self) -> bool:
        wave: list[list[int]] = []
        upcoming = itertools.islice(self.waiting, self._wave + 1)
        for _, alike in itertools.groupby(upcoming, lambda n: self.requests[n].prompt):
            group = list(alike)
            if wave and sum(map(len, wave)) + len(group) > self._wave:
                break
            wave.append(group[: self._wave])
        # Rows that trickled into a full cache one by one would have nothing to share with.
        wanted = sum(self._length(self.requests[index]) for group in wave for index in group)
        if len(self.running) and self.pools[0].free * self.sizes.page < min(
            wanted, self._slots // 4
        ):
            return False

        # By seat: a branch's first stage and its trunk. Other rows are read whole, as trunks are.
        stages, trunks = np.zeros((2, self.seats), int)
        borrowed, before = [], len(self.running)
        for group in wave:
            if (trunk := self._start(group[0], as_trunk=True)) is None:
                break
            borrowed.append(trunk)
            for index in group:
                if (seat := self._start(index)) is None:
                    break
                self.waiting.popleft()
                if index not in self._preempted:
                    stages[seat], trunks[seat] = (
                        self.requests[index].fork // self.runner.span,
                        trunk,
                    )
            else:
                continue
            break
        self._read(self.running[before:], stages, trunks)
        for trunk in borrowed:
            self._vacate(trunk)
        return len(self.running) > before

    @property
    def _latest(self) -> Latest | None:
        """As the other steps pass it, so that they share their programs."""
        return None if self.choosing.sampler.guard else self.choosing.latest

    def _read(self, seats: Indices, stages: Indices, trunks: Indices) -> None:
        runner, position, page = self.runner, self.position, self.sizes.page
        self.pools[0].grow(seats, self.prompt_end[seats])
        branches, whole = seats[stages[seats] > 0], seats[stages[seats] == 0]
        # The cache keeps no hidden states, so a trunk rereads what a branch still needs.
        np.minimum.at(position, trunks[branches], position[branches])
        rows = np.zeros((self.seats, self.prompt_end[seats].max(initial=0)), np.int32)
        work = Runs(whole, position[whole], self.prompt_end[whole] - position[whole])
        for size, runs in in_steps(work, self.sizes):
            passed = runner.forward(
                self.cache, runner.put(self._pack(size, runs)), self.edit, self._latest
            )
            position[runs.seats], rows[runs.cells()] = runs.ends, np.arange(runs.counts.sum())
            for stage in np.unique(stages[branches]).tolist():
                own = branches[(stages[branches] == stage) & np.isin(trunks[branches], runs.seats)]
                behind = np.maximum(position[trunks[own]] - position[own], 0)
                for part, some in in_steps(Runs(own, position[own], behind), self.sizes):
                    (owners, at), origins = some.cells(), np.zeros((2, part), np.int32)
                    slots = self.pools[0].tables[trunks[owners], at // page] * page + at % page
                    origins[:, : len(at)], position[some.seats] = (
                        (rows[trunks[owners], at], slots),
                        some.ends,
                    )
                    step, graft = runner.put((self._pack(part, some), origins))
                    runner.forward(
                        self.cache,
                        step,
                        self.edit,
                        self._latest,
                        Graft(stage, passed[stage], graft),
                    )
