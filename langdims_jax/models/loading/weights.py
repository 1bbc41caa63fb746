"""One description of a parameter gives its tensors in the checkpoint, its shape and its sharding.

A model is first built with a `Weight` in place of each array; `fill` then swaps in the arrays.
"""

import concurrent.futures
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from langdims_jax.errors import InputError
from langdims_jax.hardware.devices import MODEL_AXIS
from langdims_jax.models.loading.tensors import Tensors

_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Weight:
    """Tensors that are stacked along their first axis into one parameter.

    They are stacked shard by shard, so that each device holds a slice of every one of them.
    """

    shapes: Mapping[str, tuple[int, ...]]
    sharded_axis: int | None = None

    def abstract(self, dtype: np.dtype, mesh: Mesh) -> jax.ShapeDtypeStruct:
        shapes = list(self.shapes.values())
        shape = sum(each[0] for each in shapes), *shapes[0][1:]
        spec = (MODEL_AXIS if axis == self.sharded_axis else None for axis in range(len(shape)))
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec))
        )


def count_parameters(blueprint: object) -> int:
    weights = jax.tree.leaves(blueprint)
    return sum(math.prod(shape) for weight in weights for shape in weight.shapes.values())


def fill[Tree](blueprint: Tree, tensors: Tensors, dtype: np.dtype, mesh: Mesh) -> Tree:
    """Replaces each `Weight` in `blueprint` with its array, placed on `mesh`."""
    weights, structure = jax.tree.flatten(blueprint)
    _check_tensors(weights, tensors)

    def load(weight: Weight) -> jax.Array:
        parts, axis = [tensors.read(name) for name in weight.shapes], weight.sharded_axis
        whole, shards = weight.abstract(dtype, mesh), mesh.shape[MODEL_AXIS]

        def read_shard(index: Any) -> np.ndarray:
            """The files are mapped, so a host reads only what its own devices hold."""
            if axis is None:
                return _stack(parts, dtype)
            number = (index[axis].start or 0) * shards // whole.shape[axis]
            return _stack([np.split(part, shards, axis)[number] for part in parts], dtype)

        array = jax.make_array_from_callback(whole.shape, whole.sharding, read_shard)
        return array.block_until_ready()

    with concurrent.futures.ThreadPoolExecutor(max_workers=4) as pool:
        return jax.tree.unflatten(structure, pool.map(load, weights))


def _stack(parts: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Stacks and converts in one pass, into aligned memory that a CPU device need not copy."""
    size = sum(part.size for part in parts) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    stacked = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype)
    return np.concatenate(parts, out=stacked.reshape(-1, *parts[0].shape[1:]), casting="unsafe")


def _check_tensors(weights: Sequence[Weight], tensors: Tensors) -> None:
    expected = {name: shape for weight in weights for name, shape in weight.shapes.items()}
    # Older checkpoints store the rotary frequencies, which follow from the config.
    found = {name: shape for name, shape in tensors.shapes.items() if not name.endswith("inv_freq")}
    faults = [
        f"{name}: expected {expected.get(name, 'none')}, found {found.get(name, 'none')}"
        for name in sorted(expected.keys() | found.keys())
        if expected.get(name) != found.get(name)
    ]
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise InputError(f"The weights do not match config.json. {'; '.join(faults[:8])}{more}.")
