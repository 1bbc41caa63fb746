"""The mesh, the number type and the memory of the devices."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from langdims_jax.errors import InputError, require_range
from langdims_jax.hardware import host_memory
from langdims_jax.hardware.mesh_shape import MeshShape

MODEL_AXIS = "model"
AXES = "data", MODEL_AXIS


def make_mesh(shape: MeshShape) -> Mesh:
    """A copy of the model lies within a host or on whole hosts. Where a TPU's topology allows that
    too, its devices are neighbours there."""
    available, hosts = jax.device_count(), jax.process_count()
    if shape.size > available:
        raise InputError(f"{shape.size} devices were asked for; {available} exist.")
    if hosts > 1 and shape.size < available:
        raise InputError(f"On several hosts, the mesh must use all {available} devices.")
    if not lines_up_with_hosts(shape.model):
        raise InputError(
            f"The mesh {shape} does not line up with hosts of {available // hosts} devices each."
        )
    ordered = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(arrange(ordered[: shape.size], shape), AXES)


def arrange(by_host: Sequence[Any], shape: MeshShape) -> np.ndarray:
    plain = np.reshape(by_host, shape)

    def host_counts(grid: np.ndarray) -> list[int]:
        return [len({device.process_index for device in row}) for row in grid]

    # JAX has no arrangement for some shapes, for part of a TPU, or for GPUs on several hosts.
    with contextlib.suppress(NotImplementedError, AssertionError, ValueError):
        physical = jax.make_mesh(tuple(shape), AXES, devices=by_host).devices
        if host_counts(physical) == host_counts(plain):
            return physical
    return plain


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
    return stats["bytes_limit"] if stats else host_memory.total_bytes() // jax.local_device_count()


def free_bytes(mesh: Mesh) -> int:
    """Over the mesh. Hosts that share it get one answer, so that they choose the same sizes."""
    stats = [device.memory_stats() for device in mesh.local_devices]
    each = host_memory.available_bytes() // len(stats)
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
        roomy = 4 * parameters < host_memory.total_bytes() / 2
        emulated = jax.default_backend() == "cpu" and not _cpu_has_bfloat16()
        name = "float32" if emulated and roomy else "bfloat16"
    if name not in ("float32", "bfloat16"):
        raise InputError(f"dtype is {name}, but must be float32 or bfloat16.")
    return jnp.dtype(name)


def _cpu_has_bfloat16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()
