"""Fits sparse shifts, so that a prompt which names no language is continued like one that does.

The teacher is the unedited model on the naming prompt. The loss is the KL divergence from its
predictions, along its own answer. Shifts are learnt in units of each dimension's deviation.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.hardware.compilation import compile_module
from langdims_jax.models.decoder.blocks import Block, DenseState
from langdims_jax.models.decoder.network import DecoderEnds
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.packed_batch import PackedBatch, pack_sharing_prefix
from langdims_jax.steering.measure.teacher_outputs import TeacherOutput

Shifts = Float[np.ndarray, "edited_layers width"]
Taught = Float[np.ndarray, "predictions width"]  # the teacher's last states along an answer
_DEPTHS = (0.53, 0.59, 0.66, 0.72, 0.78, 0.84)
_LEARNING_RATE, _MOMENTUM, _MOST_EPOCHS = 0.03, 0.7, 3
_START = 0.5  # of the difference of means, spread over the layers
_FEWEST_ANSWERED = 12  # tokens, where an answer is cut to fill a batch
_HELD_OUT_SHARE = 0.15
_WORTHWHILE = 1.02  # an epoch or a layer must lower the held-out loss by this factor
logger = logging.getLogger(__name__)


class _Exercise(NamedTuple):
    """A batch of outputs as the student reads them."""

    batch: PackedBatch
    state: DenseState  # at the lowest layer that is edited
    edited: Bool[np.ndarray, " tokens"]
    scored: Int[np.ndarray, " scored"]  # the cells that predict an answer's tokens
    counts: Bool[np.ndarray, " scored"]  # false for padding
    taught: Float[np.ndarray, "scored width"]


class Distiller:
    """Only the layers above the lowest edit are differentiated, for one batch at a time."""

    def __init__(self, model: LanguageModel) -> None:
        self._config, decoder = model.config, model.decoder
        self._layers = sorted({max(1, round(depth * model.config.layers)) for depth in _DEPTHS})
        student = decoder.ends, list(decoder.blocks)[self._layers[0] :]
        options = {"compiler_options": model.runner.sizes.compiler_options}

        def bound(function: Callable, module: object) -> Callable:
            program = compile_module(function, module, model.everywhere, **options)
            return functools.partial(program, jax.tree.leaves(module))

        loss = functools.update_wrapper(functools.partial(_loss, self._layers), _loss)
        self._loss, self._gradient = bound(loss, student), bound(jax.grad(loss, 1), student)
        self._embed = bound(DecoderEnds.embed, decoder.ends)
        kinds = {block.attention.config: block for block in decoder.blocks}
        programs = {
            kind: compile_module(_read_block, block, model.everywhere, **options)
            for kind, block in kinds.items()
        }
        self._blocks = [
            functools.partial(programs[block.attention.config], jax.tree.leaves(block))
            for block in decoder.blocks
        ]

    def fit(
        self, outputs: Sequence[TeacherOutput], k: int, seed: int, on_answer: bool = False
    ) -> dict[str, np.ndarray]:
        """Returns "shifts" of shape (layers + 1, width), and the held-out "losses" by epoch.

        With `on_answer`, they are fitted to act from the prompt's last token on.
        """
        taught, difference, deviations = self._teach(outputs)
        held = max(1, round(_HELD_OUT_SHARE * len(outputs)))
        held_out = self._exercises(outputs[:held], taught[:held], on_answer)
        exercises = (
            self._exercises(outputs[held:], taught[held:], on_answer)
            if outputs[held:]
            else held_out
        )

        def applied(shifts: Shifts) -> Shifts:
            """Each layer's k largest. The others still learn, and can take their place."""
            return np.where(np.argsort(np.argsort(-abs(shifts))) < k, shifts * deviations, 0)

        def loss_of(shifts: Shifts) -> float:
            total = sum(float(self._loss(applied(shifts), each)) for each in held_out)
            return total / sum(each.counts.sum() for each in held_out)

        steps, rng = _MOST_EPOCHS * len(exercises), np.random.default_rng(seed)
        adam = optax.adam(
            optax.linear_schedule(_LEARNING_RATE, _LEARNING_RATE / 5, steps), _MOMENTUM
        )
        best = shifts = _START * difference / deviations / len(self._layers)
        moments, losses, update = adam.init(shifts), list[float](), jax.jit(adam.update)
        for epoch in range(_MOST_EPOCHS):
            for index in rng.permutation(len(exercises)):
                gradient = np.asarray(self._gradient(applied(shifts), exercises[index]))
                change, moments = update(gradient * deviations, moments)
                shifts = shifts + np.asarray(change)
            losses.append(loss_of(shifts))
            logger.info("Epoch %d: held-out loss %.3f", epoch + 1, losses[-1])
            best = shifts if losses[-1] == min(losses) else best
            if epoch and _WORTHWHILE * losses[-1] > losses[-2]:
                break
        for weakest in np.argsort(np.linalg.norm(applied(best) / deviations, axis=1))[:-1]:
            without = best * (np.arange(len(best)) != weakest)[:, None]
            if loss_of(without) > _WORTHWHILE * min(losses):
                break
            best = without
        whole = np.zeros((self._config.layers + 1, self._config.width), np.float32)
        whole[self._layers] = applied(best)
        return {"shifts": whole, "losses": np.array(losses)}

    def _read(self, batch: PackedBatch, depth: int) -> list[DenseState]:
        """Unedited, from layer 0 to `depth`."""
        states = [self._embed(batch.tokens, batch.positions)]
        for layer, block in enumerate(self._blocks[:depth], 1):
            states.append(block(np.int32(layer), states[-1], batch))
        return states

    def _teach(self, outputs: Sequence[TeacherOutput]) -> tuple[list[Taught], Shifts, Shifts]:
        """Also how answers differ from prompts on average, and each dimension's deviation."""
        sequences = [each.named_prompt + each.answer for each in outputs]
        starts = np.array([len(each.named_prompt) - 1 for each in outputs])
        taught: dict[int, Taught] = {}
        sums = np.zeros((2, 3, len(self._layers), self._config.width))  # of 1, x and x²
        for batch in pack_sharing_prefix(sequences, list(map(len, sequences)), int(starts.min())):
            states = [each.hidden for each in self._read(batch, self._config.layers)]
            past = _past(batch, starts)
            for index in np.unique(batch.owners[batch.owners >= 0]):
                taught[index] = np.asarray(states[-1])[(batch.owners == index) & (past >= 0)]
            edited = np.stack([states[layer] for layer in self._layers], axis=1)
            is_own = (batch.owners >= 0) & (batch.positions > 0)
            for total, part in zip(sums, (past < 0, past >= 0), strict=True):
                total += [(edited[is_own & part] ** power).sum(0) for power in range(3)]
        (_, asked, _), (_, answered, _), (_, mean, square) = (
            (x / np.maximum(x[0], 1)).astype(np.float32) for x in (*sums, sums.sum(0))
        )
        deviations = np.sqrt(np.maximum(square - mean**2, 1e-12))
        return [taught[n] for n in range(len(outputs))], answered - asked, deviations

    def _exercises(
        self, outputs: Sequence[TeacherOutput], taught: Sequence[Taught], on_answer: bool = False
    ) -> list[_Exercise]:
        starts = np.array([len(each.prompt) - 1 for each in outputs])
        fewest = [len(each.prompt) + len(each.answer[:_FEWEST_ANSWERED]) for each in outputs]
        exercises = []
        for batch in pack_sharing_prefix(
            [each.prompt + each.answer for each in outputs], fewest, int(starts.min())
        ):
            past, size = _past(batch, starts), 5 * len(batch.tokens) // 8  # the head is dear
            cells = np.flatnonzero((batch.owners >= 0) & (past >= 0))
            scored, counts = np.resize(cells, size), np.arange(size) < len(cells)
            wanted = np.stack([taught[batch.owners[cell]][past[cell]] for cell in scored])
            state = self._read(batch, self._layers[0])[-1]
            edited = (batch.owners >= 0) & (past >= 0) if on_answer else batch.positions > 0
            exercises.append(_Exercise(batch, state, edited, scored, counts, wanted))
        return exercises


def _read_block(
    block: Block, layer: Int[Array, ""], state: DenseState, batch: PackedBatch
) -> DenseState:
    return block.without_cache(layer, state, batch.positions[None], batch.visible[None])


def _past(batch: PackedBatch, starts: Int[np.ndarray, " sequences"]) -> Int[np.ndarray, " tokens"]:
    """How far each token is past its prompt's last."""
    return batch.positions - starts[np.maximum(batch.owners, 0)]


def _loss(
    layers: Sequence[int],
    student: tuple[DecoderEnds, list[Block]],
    shifts: Shifts,
    exercise: _Exercise,
) -> Float[Array, ""]:
    (ends, blocks), batch = student, exercise.batch
    state = exercise.state
    for layer, block in enumerate([None, *blocks], layers[0]):
        state = _read_block(block, jnp.int32(layer), state, batch) if block else state
        if layer in layers:
            shift = exercise.edited[:, None] * shifts[layers.index(layer)]
            state = state._replace(hidden=state.hidden + shift)
    predicted = jax.nn.log_softmax(ends.logits(state.hidden[exercise.scored]))
    wanted = jax.nn.log_softmax(ends.logits(jnp.asarray(exercise.taught)))
    return jnp.sum(optax.losses.kl_divergence_with_log_targets(predicted, wanted) * exercise.counts)
