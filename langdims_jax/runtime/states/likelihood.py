"""The log-probabilities of given continuations. What they share is read once.

A prompt is one passage, whose last state scores the first token of all its continuations. The rest
of each is another, which finds the prompt's keys in the prefix tree.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.hardware import hosts
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.decoder.network import DecoderEnds
from langdims_jax.models.sites import EditIds, Hidden, Intervention, by_position
from langdims_jax.runtime.block_manager import page_contents
from langdims_jax.runtime.generate.requests import Request
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.model_runner import ModelRunner
from langdims_jax.runtime.replicas import everywhere, schedule
from langdims_jax.runtime.sampling import likeliest, log_probs_of
from langdims_jax.runtime.scheduler import Feed, Scheduler, StepPlan
from langdims_jax.runtime.states.reading import require_finite

_FEWEST_TARGETS, _MOST_TARGETS = 16, 256  # of one position


class Likelihood(NamedTuple):
    log_probs: Float[np.ndarray, " tokens"]
    is_greedy: Bool[np.ndarray, " tokens"]


class _Passage(NamedTuple):
    tokens: list[int]
    edit_ids: EditIds
    targets: Int[np.ndarray, "scored each"]  # what may follow each of the last tokens

    @property
    def first_scored(self) -> int:
        return len(self.tokens) - len(self.targets)


type _Scored = tuple[int, Float[np.ndarray, "scored each"], Int[np.ndarray, " scored"]]
"""A passage's number, the log-probabilities of its targets, and the likeliest tokens."""


def likelihoods(
    model: LanguageModel,
    requests: Sequence[Request],
    continuations: Sequence[list[int]],
    edit: Intervention | None,
) -> list[Likelihood]:
    """A continuation's last token is not read, so it need not fit the context."""
    hosts.require_same("their texts", lambda: [[x.prompt for x in requests], continuations])
    found = [Likelihood(np.zeros(len(x), np.float32), np.ones(len(x), bool)) for x in continuations]
    asking: dict[tuple[tuple[int, ...], EditIds], list[int]] = {}
    for index, request in enumerate(requests):
        if continuations[index]:
            own = by_position(request.edit_ids, len(request.prompt)).tolist()
            asking.setdefault((tuple(request.prompt), tuple(own)), []).append(index)
    passages, serves, groups = list[_Passage](), list[tuple[Sequence[int], int]](), []
    for (prompt, edit_ids), indices in sorted(asking.items()):  # so that like prefixes meet
        before = len(passages)
        for some in (indices[n : n + _MOST_TARGETS] for n in range(0, len(indices), _MOST_TARGETS)):
            firsts = np.array([[continuations[n][0] for n in some]])
            passages.append(_Passage(list(prompt), edit_ids, firsts))
            serves.append((some, 0))
        for n in sorted(indices, key=continuations.__getitem__):
            if rest := continuations[n][1:]:
                tokens = [*prompt, *continuations[n][:-1]]
                passages.append(_Passage(tokens, requests[n].edit_ids, np.array(rest)[:, None]))
                serves.append(([n], 1))
        groups.append(range(before, len(passages)))
    if not passages:
        return found
    own_results = schedule(model, passages, groups, lambda x: _Scorer(x.runner, passages, edit))
    for number, log_probs, best in everywhere(own_results):
        (served, start), is_best = serves[number], passages[number].targets == best[:, None]
        for column, n in enumerate(served):
            found[n].log_probs[start : start + len(best)] = require_finite(log_probs[:, column])
            found[n].is_greedy[start : start + len(best)] = is_best[:, column]
    return found


class _Scorer(Scheduler[_Passage, _Scored]):
    """Its rows only read, and give up their seats as soon as their last step is launched."""

    def __init__(
        self, runner: ModelRunner, outline: Sequence[_Passage], edit: Intervention | None
    ) -> None:
        super().__init__(runner, outline, runner.sizes.decode[-1])
        self._runner, self._edit = runner, runner.put(edit)
        self._usual = sum(len(each.tokens) for each in outline) // len(outline)
        self._each = round_up(max(x.targets.shape[1] for x in outline), [_FEWEST_TARGETS])
        self._tokens, self._edit_ids = np.zeros((2, self.seats, self.longest), np.int32)
        self._open: dict[int, _Scored] = {}

    def _length(self, request: _Passage) -> int:
        return len(request.tokens)

    def _admit(self) -> None:
        while self._can_read_more():
            passage = self.requests[index := self.waiting[0]]
            length = len(passage.tokens)
            edit_ids = by_position(passage.edit_ids, length)
            contents = page_contents(passage.tokens, edit_ids, self.sizes.page)
            if (seat := self._seat(index, contents, length, length)) is None:
                return
            self.waiting.popleft()
            # The cache keeps no hidden states, so what is scored is read even if it is there.
            self.position[seat] = min(self.position[seat], passage.first_scored)
            self._tokens[seat, :length], self._edit_ids[seat, :length] = passage.tokens, edit_ids
            shape = passage.targets.shape
            empty = index, np.zeros(shape, np.float32), np.zeros(shape[0], np.int32)
            self._open.setdefault(index, empty)

    def run(
        self, feed: Feed[_Passage] | None = None, check: Callable[[], None] = lambda: None
    ) -> Iterator[_Scored]:
        launched = collections.deque[Iterator[_Scored]]()
        for plan in filter(None, self._plans(feed, check)):
            launched.append(self._launch(plan))
            if len(launched) > self.sizes.lookahead:
                yield from launched.popleft()
        yield from itertools.chain(*launched)

    def _launch(self, plan: StepPlan) -> Iterator[_Scored]:
        """Starts a step. Going through what it returns waits for the passages that end in it."""
        runner, (size, runs, _), at_once = self._runner, plan, self.sizes.scored
        step = self._step(runner.shape_of(self.cache, size, prompt=self._usual), runs)
        parts, cells, count = step.parts, runs.cells(), runs.counts.sum()
        parts.tokens[:count], parts.edit_ids[:count] = self._tokens[cells], self._edit_ids[cells]
        hidden = runner.forward(self.cache, runner.put(step), self._edit)[-1]

        rows, targets = (
            np.zeros(size + at_once, np.int32),
            np.zeros((size + at_once, self._each), np.int32),
        )
        shares, ended, taken = [], [], 0
        bounds = runs.seats, runs.starts, runs.ends, np.cumsum(runs.counts)
        for seat, start, end, past in zip(*(x.tolist() for x in bounds), strict=True):
            passage = self.requests[index := int(self.request[seat])]
            first = passage.first_scored
            own = slice(max(start - first, 0), max(end - first, 0))
            place = slice(taken, taken := taken + own.stop - own.start)
            rows[place] = range(past - (own.stop - own.start), past)
            targets[place, : passage.targets.shape[1]] = passage.targets[own]
            shares.append((index, own, place))
            if end == len(passage.tokens):
                self._vacate(seat)
                del self.requests[index]
                ended.append(index)
        scored = [
            runner.with_ends(
                _score, hidden, *runner.put((rows[n : n + at_once], targets[n : n + at_once]))
            )
            for n in range(0, taken, at_once)
        ]

        def collect() -> Iterator[_Scored]:
            if scored:
                log_probs, best = map(np.concatenate, zip(*jax.device_get(scored), strict=True))
                for index, own, place in shares:
                    _, all_log_probs, all_best = self._open[index]
                    all_log_probs[own] = log_probs[place, : all_log_probs.shape[1]]
                    all_best[own] = best[place]
            yield from map(self._open.pop, ended)

        return collect()


def _score(
    ends: DecoderEnds, hidden: Hidden, rows: Int[Array, " rows"], targets: Int[Array, "rows each"]
) -> tuple[Float[Array, "rows each"], Int[Array, " rows"]]:
    logits = ends.logits(hidden[rows])
    return log_probs_of(logits, targets), likeliest(logits, 1)[1][:, 0]
