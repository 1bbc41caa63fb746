import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import params
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from langdims_jax.hardware.step_sizes import step_sizes_for
from langdims_jax.runtime.paged_attention import gpu, kernels, tpu, xla
from tests.helpers import relative_error

REAL = 113  # of the example's tokens
OPTIONS = [(None, None), (40, 3.0)]


def in_float64(queries, stored, layout, window, cap):
    found = []
    for run, token in ((n, t) for n in range(8) for t in range(*layout.firsts[n : n + 2])):
        at = np.arange(layout.positions[token] + 1)[-(window or 0) :]
        held = stored[layout.tables[run, at // layout.page] * layout.page + at % layout.page]
        group = 2 * queries.shape[1] // stored.shape[1]
        keys, values = (held[:, n::2].astype(float).repeat(group, axis=1) for n in (0, 1))
        scores = np.einsum("hd,khd->hk", queries[token], keys)
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        found.append(np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values))
    return np.stack(found)


@pytest.mark.parametrize(("window", "cap"), OPTIONS)
@pytest.mark.parametrize(("backend", "page"), [("cpu", 1), ("gpu", 16)])
def test_plain_xla_matches_float64(backend, page, window, cap):
    queries, stored, layout = kernels.example(6, 2, 16, page)
    attend = functools.partial(
        xla.attend, step_sizes_for(np.dtype("f4"), backend), window=window, cap=cap
    )
    found = np.asarray(jax.jit(attend)(queries, stored.astype("f4"), layout))
    assert relative_error(found[:REAL], in_float64(queries, stored, layout, window, cap)) < 1e-5
    assert not found[REAL:].any()


@pytest.mark.parametrize("heads", [2, 6])
def test_plain_xla_reads_an_accelerators_bfloat16_cache(heads, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    queries, stored, layout = kernels.example(heads, 2, 16, 16)
    attend = functools.partial(xla.attend, step_sizes_for(stored.dtype))
    found = np.asarray(jax.jit(attend)(queries, stored, layout))
    assert relative_error(found[:REAL], in_float64(queries, stored, layout, None, None)) < 0.02


@pytest.mark.parametrize(
    ("heads", "kv_heads", "window", "cap"), [(2, 2, None, None), (3, 1, 40, 3.0)]
)
def test_the_gpu_kernel_matches_float64_when_interpreted(heads, kv_heads, window, cap):
    queries, stored, layout = kernels.example(heads, kv_heads, 64, 16)
    live = np.zeros(len(stored) // 16, bool)
    for table, length, count in zip(layout.tables, layout.lengths, layout.counts, strict=True):
        live[table[max(0, length - count + 1 - (window or 999)) // 16 : -(-length // 16)]] = True
    stored[~live.repeat(16)] = np.nan  # so that reading any other page shows
    with params.force_gpu_interpret_mode():
        found = jax.jit(gpu.attend, static_argnums=(3, 4))(queries, stored, layout, window, cap)
    expected = in_float64(queries, stored, layout, window, cap)
    assert relative_error(np.asarray(found[:REAL], float), expected) < 0.02


@pytest.mark.parametrize(
    ("heads", "head_dim", "window", "cap"), [(2, 128, None, None), (6, 256, 40, 3.0)]
)
def test_the_gpu_kernel_lowers_for_a_gpu(heads, head_dim, window, cap):
    """The interpreter accepts much that Mosaic does not."""
    program = jax.jit(gpu.attend, static_argnums=(3, 4))
    traced = program.trace(*kernels.example(heads, 2, head_dim, 16), window, cap)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("window", "cap"), OPTIONS)
def test_the_tpu_kernel_is_given_the_layout_of_its_reference(monkeypatch, window, cap):
    def reference(*arrays, num_kv_pages_per_block, num_queries_per_block, **options):
        return ref_ragged_paged_attention(*arrays, **options)

    monkeypatch.setattr(tpu, "ragged_paged_attention", reference)
    queries, stored, layout = kernels.example(4, 2, 128, 16)
    found = tpu.attend(queries, jnp.asarray(stored, "f4"), layout, window, cap)
    assert (
        relative_error(np.asarray(found), in_float64(queries, stored, layout, window, cap)) < 1e-4
    )


@pytest.mark.parametrize(
    ("factor", "name", "message"),
    [
        (1, "gpu", ""),
        (1.1, "xla", "is off by 0.1"),
        (np.nan, "xla", "off by nan"),
        (None, "xla", "cannot run here"),
    ],
)
def test_a_kernel_is_used_only_if_it_matches_plain_xla(
    tiny, monkeypatch, caplog, factor, name, message
):
    if jax.default_backend() != "cpu":
        pytest.skip("needs a device on which the kernel cannot run")
    sizes = step_sizes_for(dtype := jnp.dtype("bfloat16"), "gpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    if factor:
        monkeypatch.setattr(gpu, "attend", lambda *x, **y: factor * xla.attend(sizes, *x, **y))
    config = dataclasses.replace(tiny.config, head_dim=64)
    assert kernels.choose_kernel(config, tiny.mesh, dtype, sizes).name == name
    assert message in caplog.text and bool(message) == ("plain XLA" in caplog.text)


def test_the_kernel_runs_on_its_own_hardware(tiny):
    if jax.default_backend() == "cpu":
        pytest.skip("needs a Hopper GPU or a TPU")
    config = dataclasses.replace(tiny.config, head_dim=128, heads=8, window=64, attention_cap=5.0)
    sizes = step_sizes_for(dtype := jnp.dtype("bfloat16"))
    assert kernels.choose_kernel(config, tiny.mesh, dtype, sizes).name == jax.default_backend()
