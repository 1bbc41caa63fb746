"""The KV cache of decoders and T5: its memory, and who holds which slot."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from langdims_jax.errors import InputError
from langdims_jax.hardware.devices import MODEL_AXIS, cache_share, free_bytes, put, replicated
from langdims_jax.hardware.step_sizes import round_up, step_sizes_for
from langdims_jax.models.attention import KeyValues
from langdims_jax.runtime.paged_attention import SCRATCH_SLOT, storage_type

_Key = tuple[int, int, int]  # the slot before, the token, its edit id


@dataclasses.dataclass
class KVCache:
    """What each slot holds: a token, and its keys and values at every layer."""

    tokens: Int[Array, " slots"]
    layers: list[KeyValues]


class CachingRunner:
    """What the runners share: step sizes, and a cache that one job at a time borrows."""

    span: int  # the layers of a stage, which is one compiled call

    def __init__(
        self, layers: int, heads: int, head_dim: int, mesh: Mesh, dtype: jnp.dtype
    ) -> None:
        self.sizes, self.key_bytes = step_sizes_for(dtype), heads * head_dim * dtype.itemsize
        self._layers, self._slot_shape = layers, (heads, head_dim)
        self._mesh, self._dtype, self._everywhere = mesh, storage_type(dtype), replicated(mesh)
        self._by_head = NamedSharding(mesh, PartitionSpec(None, MODEL_AXIS, None))
        self._spare: KVCache | None = None

    def put(self, tree: Any) -> Any:
        return put(tree, self._everywhere)

    def _layers_of(self, stage: int) -> slice:
        return slice(stage * self.span, (stage + 1) * self.span)

    def borrow_cache(self, wanted: int, needed: int) -> KVCache:
        """A cache of `wanted` slots, or as many as fit in memory but at least `needed`."""
        cache, self._spare = self._spare, None
        if cache is not None and len(cache.tokens) >= wanted:
            return cache
        del cache
        slot_bytes = 2 * self._layers * self.key_bytes
        fitting = int(cache_share(jax.default_backend()) * free_bytes(self._mesh)) // slot_bytes
        if fitting < needed:
            raise InputError(
                f"The longest sequence needs {needed * slot_bytes / 1e9:.1f} GB of cache, which "
                "does not fit in memory. Shorten it, or lower max_new_tokens or any num_beams."
            )
        # Sizes are rounded, since the cache's size is part of each compiled shape.
        grain = round_up(max(wanted, 2048)) // 4
        slots = -(-wanted // grain) * grain
        if slots > fitting:
            slots = max(needed, fitting - fitting % max(1, round_up(fitting) // 8))
        shape = slots, *self._slot_shape
        zeros = jax.jit(
            functools.partial(jnp.zeros, shape, self._dtype), out_shardings=self._by_head
        )
        layers = [KeyValues(zeros(), zeros()) for _ in range(self._layers)]
        return KVCache(self.put(np.zeros(slots, np.int32)), layers)

    def return_cache(self, cache: KVCache) -> None:
        """Keeps the cache for the next job, which then needs no new memory and no new shapes."""
        self._spare = cache


class BlockManager:
    """Hands out slots. Prompts in flight form a prefix tree, so those that start alike share."""

    def __init__(self, capacity: int) -> None:
        self._free = list(range(capacity - 1, SCRATCH_SLOT, -1))
        self._users = [0] * capacity
        self._slots: dict[_Key, int] = {}
        self._keys: dict[int, _Key] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def reserve(
        self, tokens: Sequence[int], edit_ids: Sequence[int], private: int
    ) -> tuple[list[int], int] | None:
        """Slots for `tokens` and `private` more, and how many of them another sequence fills.

        None if the cache has no room yet.
        """
        slots = [SCRATCH_SLOT]
        for token, edit_id in zip(tokens, edit_ids, strict=True):
            if (slot := self._slots.get((slots[-1], token, edit_id))) is None:
                break
            slots.append(slot)
        shared = len(slots) - 1
        if len(tokens) - shared + private > len(self._free):
            return None
        for token, edit_id in zip(tokens[shared:], edit_ids[shared:], strict=True):
            key, slot = (slots[-1], token, edit_id), self._free.pop()
            self._slots[key], self._keys[slot] = slot, key
            slots.append(slot)
        slots = slots[1:] + [self._free.pop() for _ in range(private)]
        for slot in slots:
            self._users[slot] += 1
        return slots, shared

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._users[slot] -= 1
            if not self._users[slot]:
                self._free.append(slot)
                if key := self._keys.pop(slot, None):
                    del self._slots[key]
