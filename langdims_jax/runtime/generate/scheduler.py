"""The decode loop. Prompts are packed without padding, and a finished row is replaced at once."""

import collections
import dataclasses
import heapq
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from langdims_jax.errors import NOT_FINITE_STATES, InputError, require_range
from langdims_jax.hardware import hosts
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.sites import UNEDITED, Intervention
from langdims_jax.runtime.decoding import Decoding
from langdims_jax.runtime.generate.branching import Trunk, read_branching
from langdims_jax.runtime.generate.stops import StopStrings
from langdims_jax.runtime.kv_cache import BlockManager
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.model_runner import Draw
from langdims_jax.runtime.paged_attention import SCRATCH_SLOT
from langdims_jax.runtime.replicas import deal, spread
from langdims_jax.runtime.sampling import NOT_FINITE, Sampler
from langdims_jax.runtime.steps import ON_DEVICE, PrefillBatch, TokenSequence, pack
from langdims_jax.store.generations import LENGTH, STOP, Output


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    edit_id: int = UNEDITED
    edited: slice = slice(None)  # the positions that `edit_id` applies to
    seed: int = 0  # 64 bits
    fork: int = 0  # `edit_id` changes nothing inside this many blocks


class Completion(NamedTuple):
    request: int  # its index
    text: str
    tokens: list[int]
    ended: bool  # by an end token or a stop string, rather than by the length limit

    @property
    def output(self) -> Output:
        return Output(self.text, STOP if self.ended else LENGTH)


_Numbered = tuple[int, Request]


@dataclasses.dataclass(eq=False)
class _Row:
    index: int
    request: Request
    sequence: TokenSequence
    output: list[int] = dataclasses.field(default_factory=list)
    done: bool = False


def complete(
    model: LanguageModel,
    requests: Sequence[Request],
    decoding: Decoding,
    edit: Intervention | None = None,
    batch_size: int | None = None,
) -> Iterator[Completion]:
    """Yields each request's completion as it finishes. Prompts start in order."""
    if batch_size is not None:
        require_range("batch_size", batch_size, 1)
    if not requests:
        return
    hosts.require_same("their prompts", lambda: [(r.prompt, r.edit_id, r.seed) for r in requests])

    def run(replica: LanguageModel, share: Sequence[_Numbered]) -> Iterator[Completion]:
        for done in Scheduler(replica, [r for _, r in share], decoding, edit, batch_size).run():
            yield done._replace(request=share[done.request][0])

    shares = [list(enumerate(requests))]
    if model.shape.data > 1:  # a prompt's edits go to one copy, which reads the prompt once
        groups = _by_prompt(shares[0])
        shares = deal(list(itertools.chain(*groups)), model, run=len(requests) // len(groups))
    yield from map(Completion._make, spread(model, shares, run))


def _by_prompt(requests: Iterable[_Numbered]) -> list[list[_Numbered]]:
    groups: dict[tuple[int, ...], list[_Numbered]] = {}
    for index, request in requests:
        groups.setdefault(tuple(request.prompt), []).append((index, request))
    return list(groups.values())


def _sharing_pays(groups: Sequence[Sequence[_Numbered]], span: int, layers: int) -> bool:
    """Sharing costs one unedited pass over each prompt, and saves each edit's lower layers."""
    forks = ({request.edit_id: request.fork for _, request in group} for group in groups)
    skipped = sum(fork - fork % span for group in forks for fork in group.values())
    return skipped > 1.25 * layers * len(groups)


class Scheduler:
    """A prompt's last token is read by its first decode step, so prefill needs no logits."""

    def __init__(
        self,
        model: LanguageModel,
        requests: Sequence[Request],
        decoding: Decoding,
        edit: Intervention | None,
        batch_size: int | None,
    ) -> None:
        self.runner = runner = model.runner
        self.sizes = runner.sizes
        self.batch_size = batch_size or self.sizes.decode[-1]
        self.edit, self.sampler = runner.put((edit, Sampler.of(decoding)))
        self.stops = StopStrings(model.tokenizer, decoding.stop)
        self.end_tokens = model.tokenizer.end_tokens

        groups = _by_prompt(enumerate(requests))
        # Rows that are admitted together, to share the layers below their edits; 0 for none.
        self.wave = 0
        if _sharing_pays(groups, runner.span, model.config.layers):
            self.wave = min(self.batch_size, max(self.batch_size // 2, *map(len, groups)))

        context = model.config.context
        self.lengths = [min(len(r.prompt) + r.max_new_tokens, context) for r in requests]
        # One row more than the batch, so that a prefix outlives the rows that computed it.
        longest = heapq.nlargest(self.batch_size + 1 + self.wave, self.lengths)
        common = len(os.path.commonprefix([request.prompt[:-1] for request in requests]))
        sharers = max(0, len(longest) - len({request.edit_id for request in requests}))
        wanted = sum(longest) - common * sharers + (longest[0] if self.wave else 0)
        self.cache = runner.borrow_cache(wanted=wanted + 1, needed=longest[0] + 1)
        self.blocks = BlockManager(len(self.cache.tokens))
        if self.blocks.free < 2 * longest[0]:
            self.wave = 0

        self.waiting = collections.deque(
            itertools.chain(*groups) if self.wave else enumerate(requests)
        )
        self.half_read: _Row | None = None
        self.running: list[_Row] = []

    def run(self) -> Iterator[Completion]:
        launched: collections.deque[tuple[list[_Row], jax.Array]] = collections.deque()
        prefill = self._prefill_wave if self.wave else self._prefill
        while self.waiting or self.half_read or self.running or launched:
            while len(self.running) <= self.batch_size and prefill():
                pass
            rows = [
                row for row in self.running if row.sequence.position < len(row.sequence.slots) - 1
            ]
            if rows:
                launched.append(self._decode(rows[: self.batch_size]))
            if len(launched) > (self.sizes.lookahead if rows else 0):
                yield from self._collect(*launched.popleft())
        self.runner.return_cache(self.cache)

    def _admit(self) -> _Row | None:
        if not self.waiting:
            return None
        index, request = self.waiting[0]
        length, prefix = self.lengths[index], len(request.prompt) - 1
        edit_ids = np.full(length, UNEDITED, np.int32)
        edit_ids[request.edited] = request.edit_id
        reserved = self.blocks.reserve(
            request.prompt[:prefix], edit_ids[:prefix].tolist(), private=length - prefix
        )
        if reserved is None:
            return None
        self.waiting.popleft()
        slots, shared = reserved
        tokens = np.full(length, ON_DEVICE, np.int32)
        tokens[: prefix + 1] = request.prompt
        return _Row(
            index, request, TokenSequence(tokens, edit_ids, np.array(slots, np.int32), shared)
        )

    def _prefill(self) -> bool:
        """Reads one step's worth of prompts. False if there were none, or no room for them."""
        batch, before = PrefillBatch(self.sizes), len(self.running)
        while batch.room and (row := self.half_read or self._admit()):
            whole = batch.add(row.sequence, stop=len(row.request.prompt) - 1)
            self.half_read = None if whole else row
            if whole:
                self.running.append(row)
        if batch.runs:
            step = self.runner.put(batch.pack(self.runner.key_bytes))
            self.runner.forward(self.cache, step, self.edit)
        return bool(batch.runs) or len(self.running) > before

    def _prefill_wave(self) -> bool:
        """Reads a few prompts under all their edits. False if there were none, or no room."""
        wave: list[_Numbered] = []
        for group in _by_prompt(itertools.islice(self.waiting, self.wave + 1)):
            if wave and len(wave) + len(group) > self.wave:
                break
            wave += group[: self.wave]
        # Rows that trickled into a full cache one by one would have nothing to share with.
        room = min(sum(self.lengths[index] for index, _ in wave), len(self.cache.tokens) // 4)
        if self.running and self.blocks.free < room:
            return False

        trunks, borrowed, before = list[Trunk](), list[int](), len(self.running)
        for group in _by_prompt(wave):
            prefix = group[0][1].prompt[:-1]
            if not (reserved := self.blocks.reserve(prefix, [UNEDITED] * len(prefix), 0)):
                break
            slots, shared = reserved
            borrowed += slots
            unedited = np.full(len(prefix), UNEDITED)
            plain = TokenSequence(np.array(prefix), unedited, np.array(slots), shared)
            trunks.append(trunk := Trunk(plain, len(prefix), []))
            rows = list(itertools.islice(iter(self._admit, None), len(group)))
            for row in rows:
                if stage := row.request.fork // self.runner.span:
                    trunk.branches.append((row.sequence, stage))
                else:
                    trunks.append(Trunk(row.sequence, len(prefix), []))
            self.running += rows
            if len(rows) < len(group):
                break
        read_branching(self.runner, self.cache, self.edit, trunks)
        self.blocks.release(borrowed)
        return len(self.running) > before

    def _decode(self, rows: list[_Row]) -> tuple[list[_Row], jax.Array]:
        runner = self.runner
        # Attention runs as far as the longest row of a block, so like lengths go together.
        rows.sort(key=lambda row: row.sequence.position)
        size = round_up(len(rows), self.sizes.decode)
        step = pack([(row.sequence, 1) for row in rows], size, 1, self.sizes, runner.key_bytes)
        slots, seeds = np.full(size, SCRATCH_SLOT, np.int32), np.zeros(size, np.uint64)
        slots[: len(rows)] = [row.sequence.slots[row.sequence.position] for row in rows]
        seeds[: len(rows)] = [row.request.seed ^ row.sequence.position for row in rows]
        step, draw = runner.put((step, Draw(slots, seeds.view(np.uint32).reshape(size, 2))))
        hidden = runner.forward(self.cache, step, self.edit)[-1]
        chosen = runner.sample(self.cache, step, hidden, self.sampler, draw)
        chosen.copy_to_host_async()
        return rows, chosen

    def _collect(self, rows: list[_Row], chosen: jax.Array) -> Iterator[Completion]:
        for row, token in zip(rows, chosen.tolist(), strict=False):
            if row.done:  # it ended while this step was already under way
                continue
            if token == NOT_FINITE:
                raise InputError(NOT_FINITE_STATES)
            at_end_token = token in self.end_tokens
            if not at_end_token:
                row.output.append(token)
            ended = at_end_token or self.stops.reached(row.output)
            if ended or len(row.request.prompt) + len(row.output) == len(row.sequence.slots):
                row.done = True
                self.blocks.release(row.sequence.slots.tolist())
                yield Completion(row.index, self.stops.text(row.output), row.output, ended)
        self.running = [row for row in self.running if not row.done]
