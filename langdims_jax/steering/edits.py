"""The overwrite as a pure function, and edits as data of a fixed shape."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.models.sites import UNEDITED, Hidden, Site
from langdims_jax.runtime.devices import round_up


def overwrite(
    hidden: Float[ArrayLike, "... width"],
    indices: Int[ArrayLike, " k"],
    values: Float[ArrayLike, " k"],
    alpha: float | Float[Array, ""] = 1.0,
) -> Float[Array, "... width"]:
    """A copy of `hidden` with hidden[..., indices] = alpha * values. Works under jit and vmap."""
    hidden = jnp.asarray(hidden)
    return hidden.at[..., indices].set((alpha * jnp.asarray(values)).astype(hidden.dtype))


@dataclasses.dataclass(frozen=True)
class Steering:
    """How one prompt is steered. What is left as None comes from the control."""

    lang: str
    layer: int | None = None
    alpha: float | None = None
    positions: str | None = None


class Setting(NamedTuple):
    """One overwrite: where, how strongly, and with which of an edit's patterns."""

    site: Site
    layer: int
    alpha: float
    pattern: int


Pattern = tuple[Int[np.ndarray, " k"], Float[np.ndarray, " k"]]  # indices and their values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edit:
    """Every overwrite of a job, in tables. A token names its setting, so a batch can mix them."""

    sites: Int[Array, " settings"]
    layers: Int[Array, " settings"]
    alphas: Float[Array, " settings"]
    patterns: Int[Array, " settings"]
    masks: Bool[Array, "patterns width"]
    values: Float[Array, "patterns width"]

    def __call__(
        self, site: Site, layer: Int[Array, ""], hidden: Hidden, settings: Int[Array, " tokens"]
    ) -> Hidden:
        here = (self.sites[settings] == site) & (self.layers[settings] == layer)
        patterns = self.patterns[settings]
        written = self.alphas[settings, None] * self.values[patterns]
        return jnp.where(here[:, None] & self.masks[patterns], written, hidden)


def build_edit(
    width: int, settings: Sequence[Setting], patterns: Sequence[Pattern]
) -> tuple[Edit, dict[Setting, int]]:
    """The edit, and the number by which a token names each setting.

    Tables are padded to 1,024 settings and 32 patterns, so all but huge jobs share one program.
    """
    numbers = {setting: n for n, setting in enumerate(dict.fromkeys(settings), UNEDITED + 1)}
    size = round_up(len(numbers) + 1, [1024])
    sites, layers, pattern_of = np.zeros((3, size), np.int32)
    alphas = np.zeros(size, np.float32)
    layers[UNEDITED] = -1
    for setting, number in numbers.items():
        sites[number], layers[number], alphas[number], pattern_of[number] = setting
    masks = np.zeros((round_up(len(patterns), [32]), width), bool)
    values = np.zeros(masks.shape, np.float32)
    for row, (indices, written) in enumerate(patterns):
        masks[row, indices], values[row, indices] = True, written
    return Edit(sites, layers, alphas, pattern_of, masks, values), numbers  # type: ignore[arg-type]


def edited_span(positions: str, prompt_length: int) -> slice:
    """The first token is never edited: it is the attention sink, and holds massive activations."""
    start = prompt_length if positions == "output" else 1
    return slice(start, prompt_length if positions == "prompt" else None)
