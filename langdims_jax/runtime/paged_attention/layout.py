"""How tokens lie in a step, and keys and values in the cache.

A step's tokens lie in one flat array, as runs of one sequence each, so matrix products see no
padding. A run lists the pages that hold its sequence, and sequences share a prefix by listing the
same pages.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, Shaped

from langdims_jax.hardware.devices import MODEL_AXIS
from langdims_jax.models.attention import KeyValues

SCRATCH = 0
"""The page, and the slot, that padding writes and that masked keys are read from."""

Stored = Shaped[Array, "slots 2*kv_heads head_dim"]
"""One layer of the cache. Each head's key is followed by its value, as the TPU's kernel needs."""
BY_HEAD = PartitionSpec(None, MODEL_AXIS, None)
Queries = Float[Array, "tokens heads head_dim"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    positions: Int[Any, " tokens"]
    firsts: Int[Any, " runs+1"]  # each run's first token, and then the first that is padding
    lengths: Int[Any, " runs"]  # of its sequence so far; 0 for padding
    tables: Int[Any, "runs pages"]
    page: int = dataclasses.field(metadata={"static": True})  # slots
    tile: int = dataclasses.field(
        metadata={"static": True}
    )  # the XLA form's; 1 if no run is longer

    @property
    def counts(self) -> Int[Any, " runs"]:
        return self.firsts[1:] - self.firsts[:-1]


class Tiles(NamedTuple):
    """Tokens of one run that attend together. Empty tiles come last."""

    runs: Int[Array, " tiles"]
    firsts: Int[Array, " tiles"]
    counts: Int[Array, " tiles"]


def cut_into_tiles(layout: Layout, counts: Int[Array, " runs"], size: int, total: int) -> Tiles:
    """Tiles of `size` tokens for the first `counts` tokens of each run."""
    each, numbers = -(-counts // size), jnp.arange(total)
    ends = jnp.cumsum(each)
    runs = jnp.minimum((ends <= numbers[:, None]).sum(1), len(counts) - 1)
    offsets = (numbers - (ends - each)[runs]) * size
    return Tiles(runs, layout.firsts[runs] + offsets, jnp.clip(counts[runs] - offsets, 0, size))


def storage_type(dtype: jnp.dtype) -> jnp.dtype:
    """A CPU keeps bfloat16 as bits: to update it as such, it would convert the whole cache."""
    as_bits = dtype == jnp.bfloat16 and jax.default_backend() == "cpu"
    return jnp.dtype(jnp.uint16) if as_bits else dtype


def as_numbers(stored: Array, widen: bool) -> Array:
    if stored.dtype != jnp.uint16:
        return stored
    return (
        (stored.astype(jnp.uint32) << 16).view(jnp.float32) if widen else stored.view(jnp.bfloat16)
    )


def store(stored: Stored, slots: Int[Array, " tokens"], new: KeyValues) -> Stored:
    both = jnp.stack(new, axis=2).reshape(len(slots), *stored.shape[1:])
    numbers = both.astype(jnp.bfloat16 if stored.dtype == jnp.uint16 else stored.dtype)
    return stored.at[slots].set(numbers.view(stored.dtype))


def with_heads(x: Queries, heads: int, shards: int) -> Queries:
    """Pads each device's heads with zeros, or cuts those off again."""
    if x.shape[1] == heads:
        return x
    added = (0, 0, 0), (0, 0, 0), (0, (heads - x.shape[1]) // shards, 0), (0, 0, 0)
    by_device = x.reshape(len(x), shards, -1, x.shape[2])
    return jax.lax.pad(by_device, jnp.zeros((), x.dtype), added).reshape(len(x), heads, -1)
