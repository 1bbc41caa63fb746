"""The public edits. Each is checked against a model when it is used."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from langdims_jax.errors import InputError
from langdims_jax.models.sites import by_position
from langdims_jax.steering.edits import span_ids
from langdims_jax.steering.recipe import POSITIONS, require_choice

_DEPENDENT = 1e-6  # a unit direction nearer than this to the others' span adds nothing to it


class Affine(NamedTuple):
    """x -> kept * x + shift - (readers @ x) @ writers. Any run of data edits is one of these."""

    kept: Bool[np.ndarray, " units"]
    shift: Float[np.ndarray, " units"]
    readers: Float[np.ndarray, "rank units"]
    writers: Float[np.ndarray, "rank units"]

    @classmethod
    def identity(cls, size: int) -> Affine:
        return cls(np.ones(size, bool), np.zeros(size), *np.zeros((2, 0, size)))

    def then(self, other: Affine) -> Affine:
        shift = other.kept * self.shift + other.shift - other.readers @ self.shift @ other.writers
        seen = other.readers * self.kept - other.readers @ self.writers.T @ self.readers
        writers = np.concatenate([self.writers * other.kept, other.writers])
        return Affine(self.kept & other.kept, shift, np.concatenate([self.readers, seen]), writers)


@dataclasses.dataclass(frozen=True, eq=False)
class StateEdit:
    """Where an edit acts.

    Attributes:
        layer: 0 is the embedding output, and j is block j, counted from 1.
        site: "residual", or another named place in that block.
        positions: "both", "prompt", "output" or "answer"; or a position, a list or a slice.
            Negative ones count back from the prompt's end.
        first_token: whether it is edited where `positions` does not name 0 itself.
    """

    layer: int
    _: dataclasses.KW_ONLY
    site: str = "residual"
    positions: str | int | slice | Sequence[int] = "both"
    first_token: bool = False

    def action(self, size: int) -> Affine | Partial:
        """What it does to states of this size. Refuses what does not fit them."""
        raise NotImplementedError

    def covers(self, prompt_length: int, length: int) -> Bool[np.ndarray, " length"]:
        given, covered = self.positions, np.zeros(length, bool)

        def place(position: Any) -> int:
            if not isinstance(position, numbers.Integral) or isinstance(position, bool):
                raise InputError(f"positions holds {position!r}, which is no whole number.")
            return int(position) + prompt_length * (int(position) < 0)

        if isinstance(given, str):
            require_choice("positions", given, POSITIONS)
            return by_position(span_ids(1, given, self.first_token, prompt_length), length) > 0
        if isinstance(given, slice):
            start, stop = (
                None if x is None else max(place(x), 0) for x in (given.start, given.stop)
            )
            if given.step is not None and place(given.step) * (given.step > 0) <= 0:
                raise InputError("The step of positions must be above 0.")
            covered[start : stop : given.step] = True
            covered[0] &= self.first_token or given.start == 0
            return covered
        for position in np.ravel(np.array(given, object)):
            if not 0 <= place(position) < length:
                raise InputError(f"A text has no position {position}.")
            covered[place(position)] = True
        return covered


@dataclasses.dataclass(frozen=True, eq=False)
class Add(StateEdit):
    """Adds `alpha * vector`."""

    vector: ArrayLike
    alpha: float = 1.0

    def action(self, size: int) -> Affine:
        shift = _numbers("alpha", self.alpha, ()) * _numbers("The vector", self.vector, (size,))
        return Affine.identity(size)._replace(shift=_numbers("alpha * vector", shift, (size,)))


@dataclasses.dataclass(frozen=True, eq=False)
class Overwrite(StateEdit):
    """Sets the units at `indices` to `values`, which can also be one number for all."""

    indices: ArrayLike
    values: ArrayLike

    def action(self, size: int) -> Affine:
        given = np.atleast_1d(_numbers("indices", self.indices))
        indices, affine = given.astype(np.int64), Affine.identity(size)
        if given.ndim > 1 or (given != indices).any() or np.asarray(self.indices).dtype == bool:
            raise InputError("indices must be a list of whole numbers.")
        if len(np.unique(indices)) < len(indices) or ((indices < 0) | (indices >= size)).any():
            raise InputError(f"indices must lie from 0 to {size - 1}, and not repeat.")
        shape = indices.shape if _numbers("values", self.values).ndim else ()
        affine.kept[indices], affine.shift[indices] = False, _numbers("values", self.values, shape)
        return affine


@dataclasses.dataclass(frozen=True, eq=False)
class Project(StateEdit):
    """Removes the span of one direction, or of several rows, unit and orthogonal or not."""

    directions: ArrayLike

    def action(self, size: int) -> Affine:
        rows = np.atleast_2d(_numbers("directions", self.directions))
        rows = _numbers("directions", rows, (len(rows), size))
        if not (lengths := np.linalg.norm(rows, axis=1, keepdims=True)).any():
            raise InputError("There is no direction to remove: all are zero.")
        _, strengths, basis = np.linalg.svd(rows / np.where(lengths, lengths, 1), False)
        basis = basis[strengths > _DEPENDENT * strengths[0]]
        return Affine.identity(size)._replace(readers=basis, writers=basis)


@dataclasses.dataclass(frozen=True, eq=False)
class Apply(StateEdit):
    """Replaces each token's state with `fn` of it, which is any pure JAX function.

    Each new function is compiled. The arguments of a `jax.tree_util.Partial` are data.
    """

    fn: Callable[[Float[Array, "... units"]], Float[Array, "... units"]]

    def action(self, size: int) -> Partial:
        try:
            # As a bound method any callable is hashed by its identity.
            fn = self.fn if isinstance(self.fn, Partial) else Partial(vars(self)["fn"].__call__)
            found = jax.eval_shape(jax.vmap(fn), jax.ShapeDtypeStruct((3, size), jnp.float32))
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"The function fails under jax.jit: {reason}") from error
        if (shape := getattr(found, "shape", None)) != (3, size):
            made = f"the shape {shape[1:]}" if shape else "no single array"
            raise InputError(f"The function must keep the shape ({size},), but gives {made}.")
        return fn


def _numbers(name: str, given: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    try:
        array = np.asarray(given).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be real numbers: {error}") from error
    if shape is not None and array.shape != shape:
        raise InputError(f"{name} has the shape {array.shape}, but must have {shape}.")
    if not (abs(array) <= np.finfo(np.float32).max).all():
        raise InputError(f"{name} holds NaN or infinity.")
    return array
