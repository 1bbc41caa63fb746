"""A checkpoint's tensors by name, from safetensors or PyTorch files, each read on demand."""

import contextlib
import dataclasses
import functools
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from langdims_jax.errors import InputError

_DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I64": np.dtype("<i8"),  # position ids
}


@dataclasses.dataclass(frozen=True)
class Tensors:
    shapes: Mapping[str, tuple[int, ...]]
    readers: Mapping[str, Callable[[], np.ndarray]]

    def read(self, name: str) -> np.ndarray:
        return self.readers[name]()

    def renamed(self, rename: Callable[[str], str | None]) -> Tensors:
        """The same tensors under new names, without those that get none."""
        stored = {new: name for name in self.shapes if (new := rename(name))}
        return Tensors(
            {new: self.shapes[name] for new, name in stored.items()},
            {new: self.readers[name] for new, name in stored.items()},
        )


def read_safetensors(paths: Sequence[Path]) -> Tensors:
    """Maps the files, since the library's own reader copies under the interpreter lock and makes
    loading four times slower. A mapping ends with its array, so memory holds the weights once."""
    shapes, readers = {}, {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "np") as file:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from error
        # The library has checked that the tensors fill the end of the file without gaps.
        offset = path.stat().st_size
        for name, tensor in reversed(slices.items()):
            if (dtype := _DTYPES.get(tensor.get_dtype())) is None:
                raise InputError(f"{path}: {name} has the quantised type {tensor.get_dtype()}.")
            shapes[name] = shape = tuple(tensor.get_shape())
            offset -= math.prod(shape) * dtype.itemsize
            readers[name] = functools.partial(_map, path, dtype, offset, shape)
    return Tensors(shapes, readers)


def _map(path: Path, dtype: np.dtype, offset: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, shape))


def read_pytorch(paths: Sequence[Path]) -> Tensors:
    """Uses PyTorch's restricted reader, which builds tensors and runs nothing from the file."""
    import torch

    def as_array(tensor: Any) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy(force=True)

    tensors: dict[str, Any] = {}
    for path in paths:
        if _is_bare_pickle(path):
            raise InputError(
                f"{path} is in the format from before PyTorch 1.6, which cannot be read safely. If "
                "you trust it, load it yourself and save the model as safetensors."
            )
        try:
            tensors |= torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except (OSError, EOFError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
            raise InputError(
                f"{path} is missing or damaged, or holds more than weights."
            ) from error
        if not all(torch.is_tensor(x) and x.element_size() > 1 for x in tensors.values()):
            raise InputError(f"{path} holds quantised weights, or more than weights.")
    return Tensors(
        {name: tuple(tensor.shape) for name, tensor in tensors.items()},
        {name: functools.partial(as_array, tensor) for name, tensor in tensors.items()},
    )


def _is_bare_pickle(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(1) == pickle.PROTO
    return False
