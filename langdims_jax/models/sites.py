"""The named places in a forward pass where states can be read or changed.

Layer 0 is the embedding output and layer j the residual stream after block j, counted from 1.
No site is normalised.
"""

import enum
import numbers
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from langdims_jax.errors import InputError, require_range
from langdims_jax.models.decoder.config import DecoderConfig

Hidden = Float[Array, "tokens width"]
Units = Float[Array, "tokens _units"]


class Site(enum.IntEnum):
    RESIDUAL = 0  # after the whole block
    PRE_MLP = 1  # after attention, before the MLP; parallel blocks have no such point
    QUERY = 2  # this and the next six are the outputs of a block's linear layers
    KEY = 3
    VALUE = 4
    ATTENTION_OUT = 5
    GATE = 6
    UP = 7
    DOWN = 8
    ACTIVATION = 9  # act(gate), before it is multiplied by up

    def size(self, config: DecoderConfig) -> int:
        if self in (Site.GATE, Site.UP, Site.ACTIVATION):
            return config.mlp_width
        if self in (Site.QUERY, Site.KEY, Site.VALUE):
            return config.head_dim * (config.heads if self == Site.QUERY else config.kv_heads)
        return config.width

    def blocks_below(self, layer: int) -> int:
        """Those that run unchanged under an edit here."""
        return layer - (self != Site.RESIDUAL)

    def is_in(self, config: DecoderConfig) -> bool:
        """Whether every block has this site, in one size."""
        blocks = [config.of_block(n) for n in range(len(config.variants) or 1)]
        if self == Site.PRE_MLP:
            return not config.parallel_block
        if self in (Site.GATE, Site.UP, Site.ACTIVATION) and config.routing:
            return False
        if self in (Site.KEY, Site.VALUE) and config.keyless_layers:
            return False
        return {self.size(block) for block in blocks} == {self.size(config)}


STREAM_SITES = (Site.RESIDUAL, Site.PRE_MLP)
LINEAR_SITES = tuple(site for site in Site if Site.QUERY <= site <= Site.DOWN)

Tap = Callable[[Site, Units], Units]
"""Called at each site of one block. What it returns flows on."""

UNEDITED = 0
"""The edit id of a token that no edit touches."""
PAUSED = 1 << 30
"""Added to a token's edit id, it holds back the control, and leaves any other edits."""
type EditIds = tuple[int, ...]
"""By position. The last also stands for all later ones."""


def by_position(edit_ids: EditIds, length: int) -> Int[np.ndarray, " length"]:
    spread = np.full(length, edit_ids[-1], np.int32)
    spread[: len(edit_ids)] = edit_ids[:length]
    return spread


class Intervention(Protocol):
    """A pytree that changes states. Each token names one of its edits."""

    def __call__(
        self, site: Site, layer: Int[Array, ""], x: Units, edit_ids: Int[Array, " tokens"]
    ) -> Units: ...


def site_named(name: str, layers: Iterable[int], config: DecoderConfig) -> Site:
    """Refuses a site, or any of these layers at it, that the model lacks."""
    own = {site.name.lower(): site for site in Site if site.is_in(config)}
    if (site := own.get(str(name).lower())) is None:
        raise InputError(f"site is {name!r}, but this model's are {', '.join(own)}.")
    for layer in layers:
        if not isinstance(layer, numbers.Integral) or isinstance(layer, bool):
            raise InputError(f"layer is {layer!r}, but must be a whole number.")
        require_range("layer", layer, int(site != Site.RESIDUAL), config.layers)
    return site


def has_neurons(config: DecoderConfig) -> bool:
    return all(site.is_in(config) for site in LINEAR_SITES)
