"""The compiled training step: float32 master weights, and one batch over all devices.

Weights and moments are split over the mesh's model axis. A step gathers a rounded copy of the
matrices, and each device reads its own part of the batch with it.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from langdims_jax.finetune.data.batches import Batch
from langdims_jax.finetune.training import Training
from langdims_jax.hardware.compilation import enable_compilation_cache
from langdims_jax.hardware.devices import AXES, MODEL_AXIS, put, replicated
from langdims_jax.hardware.step_sizes import step_sizes_for
from langdims_jax.models.layers import Dropout
from langdims_jax.models.t5.network import EMBEDDING, HEAD
from langdims_jax.models.t5.weights import Arrays, Blueprint

Scalar = Float[Array, ""]


class State(NamedTuple):
    weights: Arrays
    moments: Any  # Optax's state


def schedule(training: Training, steps: int) -> optax.Schedule:
    """Rises from zero and falls back to it, in straight lines."""
    rising, peak = min(math.ceil(training.warmup_share * steps), steps - 1), training.learning_rate
    lines = optax.linear_schedule(0, peak, rising), optax.linear_schedule(peak, 0, steps - rising)
    return optax.join_schedules(lines, [rising])


class Optimiser:
    def __init__(
        self,
        blueprint: Blueprint,
        training: Training,
        steps: int,
        dtype: jnp.dtype,
        mesh: Mesh,
        tokens: Int[np.ndarray, " used"],
    ) -> None:
        """`tokens` are all that the batches will hold, in rising order."""
        enable_compilation_cache()
        self._blueprint, self._dtype, self._seed = blueprint, dtype, training.seed
        self._rate = blueprint.config.dropout if training.dropout is None else training.dropout
        self._is_matrix = {x: "layer_norm" not in x and "bias" not in x for x in blueprint.weights}
        # Adam never moves a row that has no gradient, so the state leaves such embeddings out.
        is_lookup = HEAD in blueprint.weights and not training.weight_decay
        self._rows = tokens if is_lookup else np.arange(blueprint.config.vocab_size)
        self._transform = optax.chain(
            optax.clip_by_global_norm(training.max_grad_norm),
            optax.adamw(
                schedule(training, steps), weight_decay=training.weight_decay, mask=self._is_matrix
            ),
        )
        self.shape = training.accumulate, mesh.size
        self._mesh, self._everywhere = mesh, replicated(mesh)
        self._by_device = NamedSharding(mesh, PartitionSpec(None, AXES))
        options = dict(step_sizes_for(dtype).compiler_options or {})
        if jax.default_backend() == "gpu":  # so that a resumed run gives the same bits
            options["xla_gpu_exclude_nondeterministic_ops"] = True
        jit = functools.partial(jax.jit, compiler_options=options or None)
        # The shapes and shardings that a checkpoint is read into.
        self.abstract_state = jax.tree.map(
            self._sharded, jax.eval_shape(lambda: self._start(blueprint.zeros()))
        )
        split = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        self.start = jit(self._start, out_shardings=split)
        self.step = jit(self._step, out_shardings=(split, self._everywhere), donate_argnums=0)
        self.evaluate = jit(self._evaluate, out_shardings=self._everywhere)

    def put(self, batch: Batch) -> Batch:
        return put(batch, self._by_device)

    def gradients(self, weights: Arrays, batch: Batch, key: Array | None) -> tuple[Scalar, Arrays]:
        """Of the mean loss over the batch's target tokens."""

        def of_part(part: Batch, number: Array | int) -> tuple[Scalar, Arrays]:
            own = None if key is None else jax.random.fold_in(key, number)
            return jax.value_and_grad(self._loss)(weights, part, own)

        def add(total: Any, inputs: tuple[Batch, Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, of_part(*inputs)), None

        if len(batch.labels) == 1:
            return of_part(jax.tree.map(lambda x: x[0], batch), 0)
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, weights)
        return jax.lax.scan(add, zeros, (batch, jnp.arange(len(batch.labels))))[0]

    def whole(self, weights: Arrays, embedding: Float[np.ndarray, "vocab width"]) -> Arrays:
        """The model's arrays, given a copy of the embedding that training began with."""
        if jax.process_count() > 1:
            weights = multihost_utils.process_allgather(weights, tiled=True)
        embedding[self._rows] = weights[EMBEDDING]
        return weights | {EMBEDDING: embedding}

    def _sharded(self, array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_split = array.ndim > 1 and array.shape[-1] % self._mesh.shape[MODEL_AXIS] == 0
        spec = [None] * (array.ndim - 1) + [MODEL_AXIS] if is_split else []
        return array.update(sharding=NamedSharding(self._mesh, PartitionSpec(*spec)))

    def _start(self, weights: Arrays) -> State:
        weights = weights | {EMBEDDING: weights[EMBEDDING][self._rows]}
        return State(weights, self._transform.init(weights))

    def _step(self, state: State, batch: Batch, number: int) -> tuple[State, Scalar]:
        """Returns the loss too, or NaN if a gradient is not finite."""
        key = jax.random.fold_in(jax.random.key(self._seed), number)
        loss, gradients = self.gradients(state.weights, batch, key)
        updates, moments = self._transform.update(gradients, state.moments, state.weights)
        loss = jnp.where(jnp.isfinite(optax.tree.norm(gradients)), loss, jnp.nan)
        return State(optax.apply_updates(state.weights, updates), moments), loss

    def _evaluate(self, weights: Arrays, batch: Batch) -> Scalar:
        return jax.lax.map(lambda part: self._loss(weights, part, None), batch).sum()

    def _loss(self, weights: Arrays, part: Batch, key: Array | None) -> Scalar:
        rounded = self._is_matrix | {EMBEDDING: HEAD not in weights}  # a lookup needs no copy
        copies = {name: x.astype(self._dtype) for name, x in weights.items() if rounded[name]}
        gathered = jax.lax.with_sharding_constraint(copies, self._everywhere)
        model = self._blueprint.model(weights | gathered)
        row_of = jnp.asarray(np.searchsorted(self._rows, np.arange(self._rows[-1] + 1)), jnp.int32)

        def on_device(hand: Batch, key: Array | None) -> Scalar:
            source, target = (
                x._replace(tokens=row_of[x.tokens]) for x in (hand.source, hand.target)
            )
            logits = model.packed(source, target, Dropout(self._rate, key))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, hand.labels)
            return jnp.sum(losses * hand.shares)

        if len(part.labels) == 1:
            return on_device(jax.tree.map(lambda x: x[0], part), key)
        keys = None if key is None else jax.random.split(key, len(part.labels))
        return jax.vmap(on_device)(part, keys).sum()
