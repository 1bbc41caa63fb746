"""A stage's Orbax checkpoints, which are written while training goes on."""

import dataclasses
import itertools
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from langdims_jax.errors import InputError
from langdims_jax.finetune.optimiser import Optimiser, State
from langdims_jax.hardware import hosts
from langdims_jax.models.t5.weights import Arrays
from langdims_jax.store import buckets

VERSION = 2  # version 1 tokenised any corpus in advance, and kept only its tokens' embeddings
_HOSTS_AGREE_EVERY = 16  # steps; agreeing on the time makes every device wait


@dataclasses.dataclass
class Progress:
    """Batches and dropout follow from the seed and the step, so this is all that a resume needs."""

    losses: list[float] = dataclasses.field(default_factory=list)  # by step
    validation: list[float] = dataclasses.field(default_factory=list)  # by epoch
    seconds: float = 0.0
    version: int = VERSION

    @property
    def best_epoch(self) -> int:
        return 1 + int(np.argmin(self.validation))


class Checkpoints:
    """Keeps the latest state. An epoch's end is saved if that takes under a tenth of the time.

    Until it is closed, SIGTERM, by which a pre-emption is announced, waits for one more checkpoint.
    """

    def __init__(self, folder: Path, interval: float) -> None:
        self._folder = folder
        self._store = ocp.training.Checkpointer(
            _real_place(folder),
            preservation_policy=ocp.training.preservation_policies.LatestN(1),
            cleanup_tmp_directories=True,
        )
        self._interval, self._saved_at, self._cost = interval, time.monotonic(), 0.0
        self.progress, self._asked = Progress(), itertools.count(1)
        if self._store.latest is not None:
            stored = self._load("progress", None)
            if stored["version"] > VERSION:
                raise InputError(f"{folder} is of a newer format; upgrade langdims.")
            self.progress = Progress(**stored)
        self._is_warned = self._must_end = False
        self._usual_handler: Any = None
        if threading.current_thread() is threading.main_thread():
            self._usual_handler = signal.signal(signal.SIGTERM, self._warn)

    def _warn(self, *_: object) -> None:
        self._is_warned = True

    def restore(self, optimiser: Optimiser, load: Callable[[], Arrays]) -> State:
        if self._store.latest is None:
            return optimiser.start(load())
        return self._load("state", optimiser.abstract_state)

    def _load(self, name: str, abstract: State | None) -> Any:
        try:
            return self._store.load_checkpointables(None, {name: abstract})[name]
        except (OSError, LookupError, ValueError) as error:
            reason = str(error.__cause__ or error).partition("\n")[0][:200]
            raise InputError(
                f"The checkpoint in {self._folder} cannot be read ({reason}). If it is damaged, "
                "put back a copy, or delete that folder to train this stage again."
            ) from error

    def is_due(self, at_epoch_end: bool) -> bool:
        waited = time.monotonic() - self._saved_at
        is_due = waited >= self._interval or (at_epoch_end and waited >= 10 * self._cost)
        if jax.process_count() > 1 and not at_epoch_end and next(self._asked) % _HOSTS_AGREE_EVERY:
            return False
        dues, warnings = zip(*hosts.gather([is_due, self._is_warned]), strict=True)
        self._must_end = any(warnings)
        return dues[0] or self._must_end

    def save(self, state: State, progress: Progress) -> None:
        start, content = (
            time.monotonic(),
            {"state": state, "progress": dataclasses.asdict(progress)},
        )
        if buckets.original(str(self._folder)) != str(self._folder):
            # A run whose working copy shows no result would remove its record when it fails.
            (self._folder / str(len(progress.losses))).mkdir(parents=True, exist_ok=True)
        buckets.flush()  # a checkpoint counts on the best epoch's weights being stored
        self._store.save_checkpointables_async(len(progress.losses), content, force=True)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - start
        if self._must_end:
            self._store.wait()
            self._is_warned = True  # also where only another host was
            self._release_signal()

    def close(self) -> None:
        try:
            self._store.close()
        finally:
            self._release_signal()

    def _release_signal(self) -> None:
        """Lets a SIGTERM that came take its course."""
        usual, was_warned = self._usual_handler, self._is_warned
        self._usual_handler, self._is_warned, self._must_end = None, False, False
        if usual is not None:
            signal.signal(signal.SIGTERM, usual)
            if was_warned:
                signal.raise_signal(signal.SIGTERM)


def remove_checkpoints(folder: Path) -> None:
    buckets.flush()
    if hosts.is_leader():
        _real_place(folder).rmtree(missing_ok=True)


def _real_place(folder: Path) -> epath.Path:
    """Each host writes its own shards, so they cannot go through a working copy."""
    place = buckets.original(str(folder)).removeprefix("file://")
    return epath.Path(place if buckets.is_url(place) else Path(place).resolve())
