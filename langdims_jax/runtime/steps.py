"""Packs runs of tokens from many sequences into one step, which is a single array to upload."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from langdims_jax.hardware.step_sizes import StepSizes, fit_step
from langdims_jax.runtime.generate.guard import Marks
from langdims_jax.runtime.paged_attention.layout import Layout

Indices = Int[np.ndarray, " n"]


class Runs(NamedTuple):
    """Consecutive positions of some sequences."""

    seats: Indices  # which sequences
    starts: Indices
    counts: Indices

    @property
    def ends(self) -> Indices:
        return self.starts + self.counts

    def cells(self) -> tuple[Indices, Indices]:
        """The seat and the position of each."""
        shifts = np.repeat(self.ends - np.cumsum(self.counts), self.counts)
        return np.repeat(self.seats, self.counts), np.arange(len(shifts)) + shifts

    def cut(self, tokens: int, runs: int) -> tuple[Runs, Runs]:
        """As much from the front as those limits allow, and the rest. Neither has an empty run."""
        taken = np.diff(np.minimum(np.cumsum(self.counts), tokens), prepend=0)
        taken[np.flatnonzero(taken)[runs:]] = 0
        both = (self.starts, taken), (self.starts + taken, self.counts - taken)
        front, rest = (Runs(self.seats[n > 0], at[n > 0], n[n > 0]) for at, n in both)
        return front, rest


def in_steps(runs: Runs, sizes: StepSizes) -> Iterator[tuple[int, Runs]]:
    """The size and the runs of each step that it takes to read these, in order."""
    while wanted := int(runs.counts.sum()):
        size = fit_step(wanted, sizes.prefill, max(sizes.step_cost, sizes.prefill[0]))
        front, runs = runs.cut(size, sizes.decode[-1])
        yield size, front


class StepShape(NamedTuple):
    """Each has its own compiled programs."""

    tokens: int
    runs: int
    width: int  # pages of a sequence
    pools: int
    page: int
    tile: int


class Parts(NamedTuple):
    tokens: Int[Any, " tokens"]  # ~seat stands for the token that was last chosen for that seat
    edit_ids: Int[Any, " tokens"]
    positions: Int[Any, " tokens"]
    slots: Int[Any, "pools tokens"]
    firsts: Int[Any, " runs+1"]
    lengths: Int[Any, " runs"]
    seats: Int[Any, " runs"]  # where a run's next token goes; out of range if it has none
    seeds: Int[Any, "runs 2"]
    tables: Int[Any, "pools runs width"]
    marks: Int[Any, "runs marks"]  # a guard's, for the rows that decode


NO_SEAT = 1 << 30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    data: Int[Any, " size"]
    shape: StepShape = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, shape: StepShape) -> Step:
        return cls(np.zeros(sum(map(math.prod, _shapes(shape))), np.int32), shape)

    @classmethod
    def of(cls, shape: StepShape, runs: Runs, tables: Int[np.ndarray, "pools runs width"]) -> Step:
        """Without tokens, edit ids, seats and seeds, which the caller writes into its `parts`."""
        step, count = cls.empty(shape), len(runs.seats)
        parts, (owners, positions) = step.parts, runs._replace(seats=np.arange(count)).cells()
        pages, within = np.divmod(positions, shape.page)
        parts.positions[: len(owners)] = positions
        parts.slots[:, : len(owners)] = tables[:, owners, pages] * shape.page + within
        parts.firsts[1 : count + 1], parts.firsts[count + 1 :] = np.cumsum(runs.counts), len(owners)
        parts.lengths[:count], parts.tables[:, :count], parts.seats[:] = runs.ends, tables, NO_SEAT
        return step

    @property
    def parts(self) -> Parts:
        shapes = _shapes(self.shape)
        bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        return Parts(*(self.data[a:b].reshape(x) for (a, b), x in zip(bounds, shapes, strict=True)))

    def layout(self, pool: int) -> Layout:
        parts, shape = self.parts, self.shape
        return Layout(
            parts.positions, parts.firsts, parts.lengths, parts.tables[pool], shape.page, shape.tile
        )


def _shapes(shape: StepShape) -> list[tuple[int, ...]]:
    tokens, runs, width, pools, *_ = shape
    by_run = [(runs + 1,), (runs,), (runs,), (runs, 2), (pools, runs, width), (runs, len(Marks()))]
    return [(tokens,), (tokens,), (tokens,), (pools, tokens), *by_run]
