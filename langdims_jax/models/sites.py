"""The named places in a forward pass where states can be read or changed.

Layer 0 is the embedding output and layer j the residual stream after block j, counted from 1.
No site is normalised.
"""

import enum
from collections.abc import Callable
from typing import Protocol

from jaxtyping import Array, Float, Int

Hidden = Float[Array, "tokens width"]


class Site(enum.IntEnum):
    RESIDUAL = 0  # after the whole block
    PRE_MLP = 1  # after attention, before the MLP; parallel blocks have no such point


Tap = Callable[[Site, Hidden], Hidden]
"""Called at each site of one block. What it returns flows on."""

UNEDITED = 0
"""The setting of a token that no edit touches."""


class Intervention(Protocol):
    """A pytree that changes states. Each token names one of its settings."""

    def __call__(
        self, site: Site, layer: Int[Array, ""], hidden: Hidden, settings: Int[Array, " tokens"]
    ) -> Hidden: ...
