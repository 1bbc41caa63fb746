"""The KV cache of decoders and T5, and how much memory it takes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from langdims_jax.errors import InputError
from langdims_jax.hardware.devices import cache_share, free_bytes, put, replicated
from langdims_jax.hardware.step_sizes import StepSizes, round_up
from langdims_jax.runtime.paged_attention.layout import BY_HEAD, SCRATCH, Stored, storage_type
from langdims_jax.runtime.steps import StepShape

_FEWEST_SLOTS, _WIDTHS = 4096, [256 << 2 * n for n in range(10)]
_LONG_PROMPT, _LONGER_TILES = 512, 8


class Pool(NamedTuple):
    """The pages of the layers that have one window."""

    window: int | None
    pages: int
    most: int  # that one sequence holds at a time


@dataclasses.dataclass
class KVCache:
    """The first pool has no window. A second exists only if some sequence outgrows a window."""

    pools: list[Pool]
    windows: list[int | None]  # by layer
    tokens: Int[Array, " slots"]  # of the first pool
    layers: list[Stored]
    width: int  # pages of the longest sequence


class CachingRunner:
    """What the runners share: step sizes, and a cache that one job at a time borrows."""

    span: int  # the layers of a stage, which is one compiled call
    is_tiled = True  # whether a step's shape says how long the tiles of its attention are

    def __init__(
        self,
        windows: Sequence[int | None],
        heads: Sequence[tuple[int, int]],
        mesh: Mesh,
        dtype: jnp.dtype,
        sizes: StepSizes,
    ) -> None:
        """For each layer that keeps keys: its window, and the number and size of its heads."""
        self.sizes, self._windows = sizes, windows
        self._slot_shapes = [(2 * count, size) for count, size in heads]
        self.slot_bytes = [math.prod(shape) * dtype.itemsize for shape in self._slot_shapes]
        self._mesh, self._dtype, self._everywhere = mesh, storage_type(dtype), replicated(mesh)
        self._by_head = NamedSharding(mesh, BY_HEAD)
        self._spare: KVCache | None = None

    def put(self, tree: Any) -> Any:
        return put(tree, self._everywhere)

    def _layers_of(self, stage: int) -> slice:
        return slice(stage * self.span, (stage + 1) * self.span)

    def shape_of(self, cache: KVCache, tokens: int, rows: int = 0, prompt: int = 0) -> StepShape:
        """For at most so many `rows`, and prompts of about that length; 0 if it only decodes."""
        sizes = self.sizes
        # Each tile gathers all its keys, so on long prompts larger tiles do less work.
        tile = (
            sizes.tile * (_LONGER_TILES if prompt > _LONG_PROMPT else 1)
            if prompt and self.is_tiled
            else 1
        )
        runs = min(tokens, round_up(rows, sizes.decode[-1:]))
        return StepShape(tokens, runs, cache.width, len(cache.pools), sizes.page, tile)

    def borrow_cache(self, lengths: Sequence[int], spare_pages: int = 0) -> KVCache:
        """Room for sequences of all these lengths, or what fits, but at least for the longest."""
        page, longest = self.sizes.page, max(lengths)
        windows = [each if each and each < longest else None for each in self._windows]
        width, each = round_up(longest, _WIDTHS) // page, -(-np.array(lengths) // page)
        wanted, needed = [], []
        for window in dict.fromkeys([None, *windows]):
            most = (window + self.sizes.prefill[-1]) // page + 2 if window else 1 << 30
            held = np.minimum(each, most)
            wanted.append(Pool(window, 1 + spare_pages + int(held.sum()), most))
            needed.append(1 + spare_pages + int(held.max()))

        cache, self._spare = self._spare, None
        if (
            cache
            and cache.windows == windows
            and all(a.pages >= b.pages for a, b in zip(cache.pools, wanted, strict=True))
        ):
            return dataclasses.replace(cache, width=width)
        del cache
        costs = (
            page
            * np.array([[x == pool.window for x in windows] for pool in wanted])
            @ self.slot_bytes
        )
        pages = _fit(
            np.array([pool.pages for pool in wanted]), np.array(needed), costs, self._room(), page
        )
        pools = [pool._replace(pages=count) for pool, count in zip(wanted, pages, strict=True)]
        layers = [
            self._allocate(pools[-bool(window)].pages * page, *shape)
            for window, shape in zip(windows, self._slot_shapes, strict=True)
        ]
        return KVCache(pools, windows, self.put(np.zeros(pages[0] * page, np.int32)), layers, width)

    def return_cache(self, cache: KVCache) -> None:
        """Keeps the cache for the next job, which then needs no new memory and no new shapes."""
        self._spare = cache

    def _room(self, promised: int = 0) -> float:
        return cache_share(jax.default_backend()) * (free_bytes(self._mesh) - promised)

    def _allocate(self, slots: int, heads: int, head_dim: int) -> Stored:
        shard = jax.ShapeDtypeStruct((slots, heads // self._mesh.size, head_dim), self._dtype)
        return jax.jit(_fresh, static_argnums=(0, 1), out_shardings=self._by_head)(
            shard, self._mesh
        )


def _fresh(shard: jax.ShapeDtypeStruct, mesh: Mesh) -> Stored:
    """Kernels read whole pages, which need zeros. On a CPU, filling would take the memory at once,
    as even `lax.empty` does."""
    make = functools.partial(jnp.zeros, shard.shape, shard.dtype)
    if jax.default_backend() == "cpu":
        make = buffer_callback(_clear_scratch, shard)
    return jax.shard_map(make, mesh=mesh, in_specs=(), out_specs=BY_HEAD, check_vma=False)()


def _clear_scratch(_: Any, stored: Any) -> None:
    np.asarray(stored)[SCRATCH] = 0


def _fit(
    wanted: np.ndarray, needed: np.ndarray, costs: np.ndarray, room: float, page: int
) -> list[int]:
    """Each pool's pages. They are rounded, since they are part of each compiled shape."""
    if needed @ costs > room:
        raise InputError(
            f"The longest sequence needs {needed @ costs / 1e9:.1f} GB of cache, which does not "
            "fit in memory. Shorten it, or lower max_new_tokens or any num_beams."
        )
    pages = np.array([round_up(max(each, _FEWEST_SLOTS // page)) for each in wanted.tolist()])
    if pages @ costs <= room:
        return pages.tolist()
    further = np.maximum(pages - needed, 0)
    fitting = (needed + further * (room - needed @ costs) / (further @ costs)).astype(int).tolist()
    return np.maximum(
        needed, [each - each % max(1, round_up(each) // 32) for each in fitting]
    ).tolist()
