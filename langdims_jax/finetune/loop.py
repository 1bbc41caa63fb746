"""The training loop of one stage: epochs, early stopping, and Orbax checkpoints."""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp
from tqdm import tqdm

from langdims_jax.errors import InputError
from langdims_jax.finetune.data.batches import Examples
from langdims_jax.finetune.optimiser import Optimiser, State
from langdims_jax.finetune.training import Training
from langdims_jax.hardware import hosts
from langdims_jax.models.t5.weights import Arrays
from langdims_jax.store import buckets

VERSION = 2  # version 1 tokenised any corpus in advance, and kept only its tokens' embeddings
_HOSTS_AGREE_EVERY = 16  # steps; agreeing on the time makes every device wait
_log = logging.getLogger(__name__)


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
    """Keeps the latest state. An epoch's end is saved if that takes under a tenth of the time."""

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
        if jax.process_count() == 1:
            return is_due
        return (at_epoch_end or next(self._asked) % _HOSTS_AGREE_EVERY == 0) and hosts.leaders(
            is_due
        )

    def save(self, state: State, progress: Progress) -> None:
        start, content = (
            time.monotonic(),
            {"state": state, "progress": dataclasses.asdict(progress)},
        )
        if buckets.original(str(self._folder)) != str(self._folder):
            # A run whose working copy shows no result would remove its record when it fails.
            (self._folder / str(len(progress.losses))).mkdir(parents=True, exist_ok=True)
        buckets.flush()  # a checkpoint counts on the best epoch's weights being stored
        self._store.save_checkpointables(len(progress.losses), content, force=True)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - start

    def close(self) -> None:
        self._store.close()


def remove_checkpoints(folder: Path) -> None:
    buckets.flush()
    if hosts.is_leader():
        _real_place(folder).rmtree(missing_ok=True)


def _real_place(folder: Path) -> epath.Path:
    """Each host writes its own shards, so they cannot go through a working copy."""
    place = buckets.original(str(folder)).removeprefix("file://")
    return epath.Path(place if buckets.is_url(place) else Path(place).resolve())


def train(
    optimiser: Optimiser,
    load: Callable[[], Arrays],
    examples: Examples,
    held_out: Examples | None,
    training: Training,
    checkpoints: Checkpoints,
    keep: Callable[[Arrays], None],
    name: str,
) -> Progress:
    """Trains from the last checkpoint, or else from `load()`, and calls `keep` with each model
    that is the one to keep so far."""
    state, progress = checkpoints.restore(optimiser, load), checkpoints.progress
    size, per_epoch = training.batch_size, steps_per_epoch(len(examples), training)
    began = time.monotonic() - progress.seconds
    pending: list[jax.Array] = []  # read a step late, so that an accelerator never waits

    def settle(leave: int = 0) -> None:
        while len(pending) > leave:
            progress.losses.append(_finite(float(pending.pop(0)), len(progress.losses) + 1))
        progress.seconds = time.monotonic() - began

    while not _is_over(progress, per_epoch, training):
        epoch, done = divmod(len(progress.losses), per_epoch)
        order = np.random.default_rng([training.seed, epoch]).permutation(len(examples))
        label = f"{name}, epoch {epoch + 1}"
        for step in tqdm(
            range(done, per_epoch), label, per_epoch, False, initial=done, disable=None
        ):
            batch = examples.batch(order[step * size :][:size], size, optimiser.shape)
            state, loss = optimiser.step(state, optimiser.put(batch), epoch * per_epoch + step)
            pending.append(loss)
            settle(leave=1)
            if step + 1 < per_epoch and checkpoints.is_due(at_epoch_end=False):
                settle()
                checkpoints.save(state, progress)
        settle()
        label += f": loss {np.mean(progress.losses[-per_epoch:]):.3f}"
        if held_out:
            loss = _mean_loss(optimiser, state.weights, held_out, size)
            progress.validation.append(_finite(loss, len(progress.losses)))
            label += f", validation {loss:.3f}"
            if not training.keep_last and progress.best_epoch == epoch + 1:
                keep(state.weights)
        _log.info(label)
        if checkpoints.is_due(at_epoch_end=True):
            checkpoints.save(state, progress)
    if training.keep_last or not held_out:
        keep(state.weights)
    return progress


def steps_per_epoch(pairs: int, training: Training) -> int:
    return -(-pairs // training.batch_size)


def _is_over(progress: Progress, per_epoch: int, training: Training) -> bool:
    stale = len(progress.validation) - progress.best_epoch if progress.validation else 0
    return len(progress.losses) >= per_epoch * training.max_epochs or stale >= training.patience


def _mean_loss(optimiser: Optimiser, weights: Arrays, examples: Examples, size: int) -> float:
    # Dealing by length makes the batches alike, so that one compiled size serves them all.
    count, order = -(-len(examples) // size), examples.by_length()
    batches = [order[number::count] for number in range(count)]
    losses = [
        optimiser.evaluate(weights, optimiser.put(examples.batch(x, size, optimiser.shape)))
        for x in batches
    ]
    return float(
        np.average(jax.device_get(losses), weights=list(map(examples.target_tokens, batches)))
    )


def _finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise InputError(
            f"The loss or its gradient is not finite at step {step}, so training stopped. The last "
            "good checkpoint is kept. Try a lower learning rate, or float32, on another output."
        )
    return loss
