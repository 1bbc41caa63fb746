"""Reads steering vectors that other tools made."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from langdims_jax.errors import InputError
from langdims_jax.steering.interventions.kinds import Add

type _ByLayer = dict[int, Float[np.ndarray, " width"]]


def load_vector(
    path: str | os.PathLike[str],
    layers: int | list[int] | None = None,
    alpha: float = 1.0,
    **where: Any,
) -> list[Add]:
    """The edits that add a control vector of repeng or llama.cpp (GGUF), or a .npy array.

    Args:
        layers: where an array of shape (width,) is added. A GGUF file, or an array with a row for
            each layer from 0, is added at these or else at all that it has.
        where: the `site`, `positions` and `first_token` of each `Add`.
    """
    file, wanted = Path(path).expanduser(), None if layers is None else np.ravel(layers).tolist()
    try:
        found = _read_gguf(file) if file.suffix.lower() == ".gguf" else _read_array(file, wanted)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, LookupError) as error:
        raise InputError(f"{file} is no readable .gguf or .npy file of numbers: {error}") from error
    if missing := [layer for layer in wanted or () if layer not in found]:
        held = ", ".join(map(str, sorted(found)))
        raise InputError(f"{file} has no vector for layer {missing[0]}, only for {held}.")
    return [Add(layer, found[layer], alpha, **where) for layer in sorted(set(wanted or found))]


def _read_array(file: Path, layers: list[int] | None) -> _ByLayer:
    with file.open("rb") as content:
        array = np.lib.format.read_array(content, allow_pickle=False).squeeze()
    if array.ndim == 2:
        return dict(enumerate(array))
    if array.ndim != 1:
        raise InputError(
            f"{file} has the shape {array.shape}, not (width,) or (layers + 1, width)."
        )
    if not layers:
        raise InputError(f"{file} holds one vector, so name the layer to add it at.")
    return dict.fromkeys(layers, array)


def _read_gguf(file: Path) -> _ByLayer:
    import gguf

    found = {}
    for tensor in gguf.GGUFReader(file).tensors:
        if not (block := re.fullmatch(r"direction\.(\d+)", tensor.name)):
            raise InputError(f"{file} is no control vector: it has the tensor {tensor.name}.")
        if tensor.data.dtype.kind != "f":
            raise InputError(f"{file} has the type {tensor.tensor_type.name}; save it as float32.")
        found[int(block[1]) + 1] = np.array(tensor.data)  # it counts blocks from 0
    if not found:
        raise InputError(f"{file} holds no vector.")
    return found
