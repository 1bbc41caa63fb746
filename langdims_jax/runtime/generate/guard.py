"""Decides on the device, for each row and token, whether its control acts.

The control pauses inside verbatim text. A row that is only steered on drift starts paused, and
sums its tokens' evidence for another language. When that passes a threshold, it goes back to where
the sum began, and is steered from there on, unless its request has a fallback to start instead.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Int8

from langdims_jax.models.sites import Intervention, Site, Units
from langdims_jax.runtime.generate.verbatim import Mode, TokenTables

NAT = 8  # units of evidence
DRIFTED, SETTLED = 10 * NAT, -10 * NAT


class Marks(NamedTuple):
    """A row's state after a token."""

    protects: Any = 0  # whether verbatim text pauses its control
    watched: Any = 0  # its language's row of evidence, for as long as it waits for a drift
    paused: Any = 0
    mode: Any = 0
    has_code: Any = 0  # or JSON, so far
    in_name: Any = 0
    doubt: Any = 0  # the evidence since it last fell to zero
    doubted: Any = 0  # the tokens since then
    total: Any = 0  # all evidence, until that is SETTLED


class Guard(NamedTuple):
    tables: TokenTables
    evidence: Int8[Any, "languages vocab"]  # that a token is not of the language; row 0 is zero

    def advance(
        self,
        marks: Int[Array, "rows marks"],
        tokens: Int[Array, " rows"],
        history: Int[Array, "rows positions"],
    ) -> Int[Array, "rows marks"]:
        old, (modes, opens, continues, has_letters) = Marks(*marks.T), map(jnp.asarray, self.tables)
        mode = modes[old.mode, tokens].astype(jnp.int32)
        in_name = opens[tokens] | ((old.in_name > 0) & continues[tokens])
        # A name is being copied if it goes on where this token stood before.
        is_same, goes_on = history == tokens[:, None], (opens | continues)[history]
        is_copying = in_name & (is_same[:, :-1] & goes_on[:, 1:]).any(1)
        is_verbatim = (mode >= Mode.URL) | is_copying

        is_copied = in_name & is_same.any(1)
        counts = has_letters[tokens] & ~is_copied & (jnp.maximum(mode, old.mode) < Mode.URL)
        evidence = jnp.where(counts, self.evidence[old.watched, tokens], 0).astype(jnp.int32)
        doubt = jnp.maximum(old.doubt + evidence, 0)
        new = old._replace(
            paused=(old.watched > 0) | ((old.protects > 0) & is_verbatim),
            mode=mode,
            has_code=(old.has_code > 0) | (mode == Mode.BLOCK) | (mode >= Mode.JSON),
            in_name=in_name,
            doubt=doubt,
            doubted=(old.doubted + 1) * (doubt > 0),
            total=jnp.where(old.total <= SETTLED, old.total, old.total + evidence),
        )
        return jnp.stack(new, axis=1, dtype=jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Guarded:
    """A job's edit, with the guard of the requests that have `marks`."""

    edit: Intervention
    guard: Guard

    def __call__(
        self, site: Site, layer: Int[Array, ""], x: Units, edit_ids: Int[Array, " tokens"]
    ) -> Units:
        return self.edit(site, layer, x, edit_ids)
