"""Brings the states of many texts to the host, whole or pooled, a step at a time."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langdims_jax.models.sites import EditIds, Intervention, Site, Units
from langdims_jax.runtime.model import LanguageModel
from langdims_jax.runtime.packed_batch import PADDING
from langdims_jax.runtime.states.reading import Reading, read, require_finite

POOLINGS = ("mean", "last")
Captured = Float[np.ndarray, "layers *tokens units"]


class Probe(NamedTuple):
    site: Site
    layers: Sequence[int]
    pooling: str | None  # a mean leaves out the first token, unless it is the only one


def capture_states(
    model: LanguageModel,
    sequences: Sequence[Sequence[int]],
    probe: Probe,
    edit: Intervention | None = None,
    edit_ids: Sequence[EditIds] | None = None,
) -> Iterator[Captured]:
    """Each sequence's states, in order. No layer above the probe's is run."""
    lengths, sizes = np.array(list(map(len, sequences))), model.runner.sizes

    def launch(step: Reading) -> tuple[Reading, Array]:
        states = [step.states[probe.site, layer] for layer in probe.layers]
        if probe.pooling:
            slots, shares = _shares(step, lengths, probe.pooling)
            found = _pool(states, slots, shares, min(len(slots), sizes.decode[-1]))
        else:
            found = jax.jit(jnp.stack)(states)
        found.copy_to_host_async()
        return step._replace(states={}), found

    steps = read(model, sequences, edit, edit_ids, (probe.site,), max(probe.layers))
    parts: list[Captured] = []
    for (_, owners, positions), found in _running_ahead(map(launch, steps), sizes.lookahead):
        arrived, real = np.asarray(found), owners[owners != PADDING]
        for slot, (owner, first, count) in enumerate(
            zip(*np.unique(real, return_index=True, return_counts=True), strict=True)
        ):
            parts.append(arrived[:, slot] if probe.pooling else arrived[:, first : first + count])
            if positions[first] + count == lengths[owner]:
                yield require_finite(np.sum(parts, 0) if probe.pooling else np.concat(parts, 1))
                parts = []


def _running_ahead[Item](items: Iterator[Item], lead: int) -> Iterator[Item]:
    begun = collections.deque[Item]()
    for item in items:
        begun.append(item)
        if len(begun) > lead:
            yield begun.popleft()
    yield from begun


def _shares(
    step: Reading, lengths: Int[np.ndarray, " sequences"], pooling: str
) -> tuple[Int[np.ndarray, " tokens"], Float[np.ndarray, " tokens"]]:
    """Each token's sequence among the step's, or -1 if it does not count, and its weight."""
    own = lengths[step.owners]
    first = own - 1 if pooling == "last" else np.minimum(own - 1, 1)
    counts = (step.owners != PADDING) & (step.positions >= first)
    slots = np.where(counts, step.owners - step.owners[0], -1)
    return slots.astype(np.int32), (1 / (own - first)).astype(np.float32)


@jax.jit(static_argnums=3)
def _pool(
    states: list[Units], slots: Int[Array, " tokens"], shares: Float[Array, " tokens"], count: int
) -> Float[Array, "layers count units"]:
    return jnp.stack([jax.ops.segment_sum(x * shares[:, None], slots, count) for x in states])
