"""Everything that depends on the hardware: the mesh, the number type, step sizes and memory."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax._src.compilation_cache import decompress_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from langdims_jax.errors import InputError, require_range
from langdims_jax.models.weights import MODEL_AXIS
from langdims_jax.runtime.mesh_shape import MeshShape
from langdims_jax.store.cache import cache_folder

AXES = "data", MODEL_AXIS


@dataclasses.dataclass(frozen=True)
class Plan:
    """How work is cut into steps. Each size is a compiled shape."""

    decode_sizes: tuple[int, ...]  # rows of a decode step; the last is the default batch size
    prefill_sizes: tuple[int, ...]  # prompt tokens of a prefill step
    tile: int  # prompt tokens that attend together
    min_keys: int  # the narrowest slot table
    key_chunk: int  # keys gathered at a time
    gather_bytes: int  # limit on those gathered keys
    layers_per_call: int
    lookahead: int  # decode steps launched before the host reads a result
    encoder_sizes: tuple[int, ...]  # tokens of an encoder's step
    compiler_options: Mapping[str, bool] | None = None


def plan_for(dtype: jnp.dtype, backend: str | None = None) -> Plan:
    backend = backend or jax.default_backend()
    if backend == "cpu":
        # Every padded row costs arithmetic, so sizes are dense; one block compiles quickly.
        # A bfloat16 product with one row is ten times slower than one with two.
        small, large = ((1,), ()) if dtype == jnp.float32 else ((), (96, 128))
        return Plan(
            decode_sizes=(*small, 2, 4, 8, 16, 24, 32, 48, 64, *large),
            prefill_sizes=(32, 64, 128, 256),
            tile=16,
            min_keys=256,
            key_chunk=32,
            gather_bytes=1 << 20,
            layers_per_call=1,
            lookahead=0,
            encoder_sizes=(32, 64, 128, 256, 512),
        )
    # Left to tune its own float32 products, the compiler takes half a minute on a 7B model.
    slow_tuning = backend == "gpu" and dtype == jnp.float32
    return Plan(
        decode_sizes=(4, 16, 64, 128, 256),
        prefill_sizes=(128, 2048),
        tile=32,
        min_keys=128,
        key_chunk=512,
        gather_bytes=1 << 30,
        layers_per_call=4,
        lookahead=1,
        encoder_sizes=(8192,),
        compiler_options={"xla_gpu_enable_triton_gemm": False} if slow_tuning else None,
    )


def round_up(size: int, sizes: Sequence[int] = ()) -> int:
    """The first of `sizes` that holds `size`; past them, the next power of two."""
    return next((bound for bound in sizes if bound >= size), 1 << (size - 1).bit_length())


def make_mesh(shape: MeshShape) -> Mesh:
    """Devices go in the order of their hosts, so that a copy of the model spans few hosts."""
    available, hosts = jax.device_count(), jax.process_count()
    if shape.size > available or (hosts > 1 and shape.size < available):
        raise InputError(f"{shape.size} devices were asked for; {available} exist.")
    if not lines_up_with_hosts(shape.model):
        raise InputError(
            f"The mesh {shape} does not line up with hosts of {available // hosts} devices each."
        )
    ordered = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.reshape(ordered[: shape.size], shape), AXES)


def lines_up_with_hosts(split: int) -> bool:
    local = jax.device_count() // jax.process_count()
    return jax.process_count() == 1 or local % split == 0 or split % local == 0


def local_mesh(devices: int | None = None) -> Mesh:
    """Some of this host's devices, or all."""
    local = jax.local_devices()
    require_range("devices", devices or 1, 1, len(local))
    return Mesh(np.reshape(local[:devices], (-1, 1)), AXES)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def put(tree: Any, sharding: NamedSharding) -> Any:
    """Across hosts, `device_put` would first compare the values with every host of the job."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    arrays = jax.tree.map(np.asarray, tree)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays
    )


def device_bytes() -> int:
    """A device's whole memory. CPU devices share the host's."""
    stats = jax.local_devices()[0].memory_stats()
    return (
        stats["bytes_limit"] if stats else psutil.virtual_memory().total // jax.local_device_count()
    )


def free_bytes(mesh: Mesh) -> int:
    """Over the mesh. Hosts that share it get one answer, so that they choose the same sizes."""
    stats = [device.memory_stats() for device in mesh.local_devices]
    each = psutil.virtual_memory().available // len(stats)
    if all(stats):
        each = min(device["bytes_limit"] - device["bytes_in_use"] for device in stats)
    if len(stats) < mesh.size:
        megabytes = put(np.full(mesh.size, each >> 20), NamedSharding(mesh, PartitionSpec(AXES)))
        each = int(jax.jit(jnp.min, out_shardings=replicated(mesh))(megabytes)) << 20
    return each * mesh.size


def cache_share(backend: str) -> float:
    """How much of the free memory keys and values may take."""
    return 0.5 if backend == "cpu" else 0.8


def choose_dtype(name: str | None, parameters: int) -> jnp.dtype:
    """By default bfloat16, except on a CPU that only emulates it and has room for float32."""
    if name is None:
        roomy = 4 * parameters < psutil.virtual_memory().total / 2
        emulated = jax.default_backend() == "cpu" and not _cpu_has_bfloat16()
        name = "float32" if emulated and roomy else "bfloat16"
    if name not in ("float32", "bfloat16"):
        raise InputError(f"dtype is {name}, but must be float32 or bfloat16.")
    return jnp.dtype(name)


def _cpu_has_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has set up a cache of their own.

    On several hosts only the first would write it, and then load what the others compile. On a CPU
    those two programs order their collectives differently and wait for each other for ever.
    """
    if jax.process_count() > 1:
        if jax.default_backend() == "cpu":  # where each host has its own keys, even in a shared one
            jax.config.update("jax_enable_compilation_cache", False)
            compilation_cache.reset_cache()
    elif jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        _remove_cut_programs(folder := cache_folder("compiled"))
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _remove_cut_programs(folder: Path) -> None:
    """JAX writes them in place, and would warn about a cut one for ever. Each is checked once."""
    mark = folder / "checked"
    since = mark.stat().st_mtime_ns if mark.exists() else 0
    with contextlib.suppress(OSError):  # another process is at it, or another user owns the mark
        mark.touch()
        for path in folder.glob("*-cache"):
            if path.stat().st_mtime_ns >= since and not _is_whole(path.read_bytes()):
                path.unlink()


def _is_whole(program: bytes) -> bool:
    try:
        return bool(decompress_executable(program))
    except Exception:  # each of JAX's compressors has an error of its own
        return False
