"""How many devices share the rows, and how many share the weights. It imports no JAX."""

import re
from collections.abc import Callable
from typing import NamedTuple

from langdims_jax.errors import InputError

_WEIGHTS_SHARE = 0.7  # of a device's memory; the rest is for the cache


class MeshShape(NamedTuple):
    data: int  # copies of the model
    model: int  # devices that each copy is split over

    def __str__(self) -> str:
        return f"{self.data}x{self.model}"

    @property
    def size(self) -> int:
        return self.data * self.model


def parse_mesh(mesh: str | int | None) -> MeshShape | int | None:
    """ "4x2" is a shape and "8" a number of devices."""
    if mesh is None or (text := str(mesh).strip().casefold()) == "auto":
        return None
    if not (found := re.fullmatch(r"([1-9]\d{0,4})(?: *[x×,] *([1-9]\d{0,4}))?", text)):
        raise InputError(f"mesh is {mesh!r}, but must be DATAxMODEL such as 4x2, or a number.")
    return MeshShape(int(found[1]), int(found[2])) if found[2] else int(found[1])


def fitting_shape(
    devices: int, weight_bytes: int, device_bytes: int, can_split: Callable[[int], bool]
) -> MeshShape:
    """As many copies as fit. If none does, the model is split as far as it can be."""
    splits = [n for n in range(1, devices + 1) if devices % n == 0 and can_split(n)]
    model = next((n for n in splits if weight_bytes / n <= _WEIGHTS_SHARE * device_bytes), 0)
    return MeshShape(devices // (model or splits[-1]), model or splits[-1])


def training_shape(asked: MeshShape | int | None, available: int) -> MeshShape:
    """Every device takes part of a batch in any shape, so by default they share the weights too."""
    return asked if isinstance(asked, MeshShape) else MeshShape(1, asked or available)
