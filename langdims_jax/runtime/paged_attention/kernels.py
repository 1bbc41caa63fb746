"""Chooses how a decoder attends to its cache."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from langdims_jax.hardware.devices import put, replicated
from langdims_jax.hardware.self_check import agrees
from langdims_jax.hardware.step_sizes import StepSizes, round_up
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.runtime.paged_attention import xla
from langdims_jax.runtime.paged_attention.layout import BY_HEAD, Layout, Queries, Stored

_HEAD_MULTIPLES = {"gpu": 64, "tpu": 128}


class Kernel(NamedTuple):
    """`attend` takes scaled queries, a layer of the cache, a layout, a window and a cap."""

    name: str
    attend: Callable[[Queries, Stored, Layout, int | None, float | None], Queries]


def cached_heads(config: DecoderConfig, shards: int, backend: str) -> int:
    """A TPU's kernel takes 1, 2, 4 or a multiple of 8 key heads a device; others are padded."""
    own = config.stored_heads(shards) // shards
    if backend == "tpu" and config.head_dim % _HEAD_MULTIPLES[backend] == 0:
        own = min(round_up(own), -(-own // 8) * 8)
    return own * shards


def choose_kernel(config: DecoderConfig, mesh: Mesh, dtype: jnp.dtype, sizes: StepSizes) -> Kernel:
    backend = jax.default_backend()
    plain = Kernel(
        "xla", functools.partial(_on_each_device, functools.partial(xla.attend, sizes), mesh)
    )
    if (
        backend not in _HEAD_MULTIPLES
        or dtype != jnp.bfloat16
        or config.head_dim % _HEAD_MULTIPLES[backend]
    ):
        return plain

    def attend(*arguments: Any, **options: Any) -> Queries:  # Pallas imports slowly, and may fail
        return importlib.import_module(f"{__package__}.{backend}").attend(*arguments, **options)

    kernel = Kernel(backend, functools.partial(_on_each_device, attend, mesh))

    def trial(attend: Callable) -> list[Queries]:
        windows = [None, 100] if config.window else [None]
        program = jax.jit(
            lambda *given: [attend(*given, x, config.attention_cap) for x in windows],
            out_shardings=replicated(mesh),
        )
        kv_heads = cached_heads(config, mesh.size, backend)
        heads = kv_heads * config.heads // config.stored_heads(mesh.size)
        queries, stored, layout = example(heads, kv_heads, config.head_dim, sizes.page)
        return program(
            *put((queries, stored), NamedSharding(mesh, BY_HEAD)), put(layout, replicated(mesh))
        )

    works = agrees(
        "The paged attention kernel", lambda: trial(kernel.attend), lambda: trial(plain.attend)
    )
    return kernel if works else plain


def _on_each_device(
    kernel: Callable,
    mesh: Mesh,
    queries: Queries,
    stored: Stored,
    layout: Layout,
    window: int | None,
    cap: float | None,
) -> Queries:
    attended = jax.shard_map(
        functools.partial(kernel, window=window, cap=cap),
        mesh=mesh,
        in_specs=(BY_HEAD, BY_HEAD, PartitionSpec()),
        out_specs=BY_HEAD,
        check_vma=False,
    )(queries, stored, layout)
    is_real = jnp.arange(len(queries)) < layout.firsts[-1]  # kernels leave padding unwritten
    return jnp.where(is_real[:, None, None], attended, 0).astype(jnp.float32)


def example(heads: int, kv_heads: int, head_dim: int, page: int) -> tuple[Queries, Stored, Layout]:
    """A step of 128 tokens with every kind of run, on shuffled pages."""
    counts, lengths = np.array(
        [[1, 1, 1, 70, 3, 37, 0, 0], [1, 64, 249, 70, 131, 200, 0, 0]], np.int32
    )
    rng, width = np.random.default_rng(0), 256 // page
    positions = np.concatenate(
        [*map(np.arange, lengths - counts, lengths, strict=True), np.zeros(128 - counts.sum())]
    )
    tables = 1 + rng.permutation(8 * width).reshape(8, width)
    firsts = np.cumulative_sum(counts, include_initial=True)
    layout = jax.tree.map(np.int32, Layout(positions, firsts, lengths, tables, page, tile=16))
    queries = rng.standard_normal((128, heads, head_dim), np.float32) * np.float32(
        2 / head_dim**0.5
    )
    stored = rng.standard_normal((page + 8 * 256, 2 * kv_heads, head_dim), np.float32)
    return queries, stored.astype(jnp.bfloat16), layout  # type: ignore[return-value]
