"""The training loop of one stage: epochs and early stopping."""

import logging
import math
import time
from collections.abc import Callable

import jax
import numpy as np
from tqdm import tqdm

from langdims_jax.errors import InputError
from langdims_jax.finetune.checkpoints import Checkpoints, Progress
from langdims_jax.finetune.data.batches import Examples
from langdims_jax.finetune.optimiser import Optimiser
from langdims_jax.finetune.training import Training
from langdims_jax.models.t5.weights import Arrays

_log = logging.getLogger(__name__)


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
    return len(progress.losses) >= per_epoch * training.epochs or stale >= training.patience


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
