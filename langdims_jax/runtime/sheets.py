"""Whole sequences packed into one row and read without a cache, so that gradients can flow."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from langdims_jax.models.attention import KeyValues, attend_densely
from langdims_jax.models.decoder import Block, reach_of, rotations
from langdims_jax.models.sites import UNEDITED, Hidden, Intervention, Site, Units
from langdims_jax.runtime.devices import round_up
from langdims_jax.runtime.packing import PADDING

SHARED = -2
"""Owns the tokens that all sequences start with. A sheet holds them once."""

_SIZE = 256


class Sheet(NamedTuple):
    tokens: Int[np.ndarray, " tokens"]
    positions: Int[np.ndarray, " tokens"]
    owners: Int[np.ndarray, " tokens"]  # each token's sequence, SHARED or PADDING

    @property
    def settings(self) -> Int[Array, " tokens"]:
        """Setting 1 for all but the first token."""
        return jnp.where(self.positions > 0, 1, UNEDITED)


def pack_sheets(
    sequences: Sequence[list[int]], fewest: Sequence[int], most_shared: int
) -> Iterator[Sheet]:
    """Sheets of one size. To fill one, a sequence may be cut to its `fewest` tokens."""
    shared = os.path.commonprefix(list(sequences))[: most_shared if sequences[1:] else 0]
    size, waiting = round_up(max(map(len, sequences)), [_SIZE]), list(range(len(sequences)))
    while waiting:
        cells = [(token, position, SHARED) for position, token in enumerate(shared)]
        for index in list(waiting):
            if fewest[index] <= (room := size - len(cells) + len(shared)):
                own = list(enumerate(sequences[index]))[len(shared) : room]
                cells += [(token, position, index) for position, token in own]
                waiting.remove(index)
        cells += [(0, 0, PADDING)] * (size - len(cells))
        yield Sheet(*np.array(cells, np.int32).T)


def read_block(
    block: Block, layer: Int[Array, ""], hidden: Hidden, sheet: Sheet, edit: Intervention | None
) -> Hidden:
    config, dtype = block.attention.config, block.attention.out.weight.dtype
    reach = reach_of(config, layer, rotations(config, jnp.asarray(sheet.positions)))
    back = sheet.positions[:, None] - sheet.positions
    visible = (back >= 0) & ((sheet.owners[:, None] == sheet.owners) | (sheet.owners == SHARED))
    visible &= True if reach.window is None else back < reach.window

    def attend(queries: Array, seen: KeyValues) -> Float[Array, "tokens heads*head_dim"]:
        repeat = functools.partial(jnp.repeat, repeats=config.heads // seen.keys.shape[1], axis=1)
        rows = KeyValues(*(repeat(x)[None].astype(dtype) for x in seen))
        bias, scale = jnp.where(visible, 0.0, -jnp.inf), config.head_dim**-0.5
        return attend_densely(queries[None], rows, bias, scale=scale, cap=config.attention_cap)

    def tap(site: Site, x: Units) -> Units:
        return x if edit is None else edit(site, layer, x, sheet.settings)

    return block(hidden, attend, reach.rotation, tap)
