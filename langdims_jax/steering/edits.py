"""The overwrite as a pure function, and every method's edit as data of a fixed shape."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.errors import InputError
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.sites import PAUSED, STREAM_SITES, UNEDITED, EditIds, Site, Units
from langdims_jax.steering.control import LanguageControl

# Tables are padded to these sizes, so that all but huge jobs share their compiled programs.
MAX_SPECS, MAX_ROWS, _STREAM_ROWS = 1024, 1024, 256


def overwrite(
    hidden: Float[ArrayLike, "... width"],
    indices: Int[ArrayLike, " k"],
    values: Float[ArrayLike, " k"],
    alpha: float | Float[Array, ""] = 1.0,
) -> Float[Array, "... width"]:
    """A copy of `hidden` with hidden[..., indices] = alpha * values. Works under jit and vmap."""
    hidden = jnp.asarray(hidden)
    if not isinstance(indices, jax.core.Tracer):
        known = np.ravel(indices)
        if len(set(known.tolist())) < len(known) or abs(known).max(initial=0) >= hidden.shape[-1]:
            raise InputError(
                "The indices repeat, or lie outside the states. If they are a control's, it spans "
                "several layers, and is no overwrite of one; find one with the method paper."
            )
    return hidden.at[..., indices].set((alpha * jnp.asarray(values)).astype(hidden.dtype))


@dataclasses.dataclass(frozen=True)
class Steering:
    """How one prompt is steered. What is left as None comes from the control."""

    lang: str
    layer: int | None = None
    alpha: float | None = None
    positions: str | None = None
    # The record of a lens holds the repr, and a lens has neither of these.
    steer: str | None = dataclasses.field(default=None, repr=False)
    protect: bool | None = dataclasses.field(default=None, repr=False)


def span_ids(number: int, positions: str, first_token: bool, prompt_length: int) -> EditIds:
    """`number` on the "prompt", the "output", "both" or the "answer"."""
    if positions in ("output", "answer"):
        start = prompt_length - (positions == "answer" and (prompt_length > 1 or first_token))
        return *[UNEDITED] * start, number
    first = number if first_token else UNEDITED
    if positions == "both":
        return first, number
    return first, *[number] * (prompt_length - 1), UNEDITED


class EditSpec(NamedTuple):
    """A language's values, and where and how strongly they are applied."""

    language: LanguageControl
    site: Site  # of the values that name none
    layer: int | None  # None: every layer that has values
    alpha: float
    positions: str = "both"
    first_token: bool = False  # it is the attention sink, and holds massive activations
    on_drift: bool = False
    protects: bool = False  # verbatim text
    instruction: str | None = None  # a template that is tried on a drift, before the edit is

    def edit_ids(self, number: int, prompt_length: int) -> EditIds:
        return span_ids(number, self.positions, self.first_token, prompt_length)

    def parts(self) -> Iterator[tuple[Site, int, Int[np.ndarray, " entries"] | slice]]:
        """Each site and layer that it edits, and which of the language's entries go there."""
        if self.language.places is None and self.layer is not None:
            yield self.site, self.layer, slice(None)
        for (site, layer), entries in self.language.by_place.items():
            if self.layer in (None, layer):
                yield Site(site), layer, entries


class Table(NamedTuple):
    """What is written at one site. Row 0 is empty."""

    rows: Int[Array, "specs layers+1"]
    masks: Bool[Array, "rows units"]
    values: Float[Array, "rows units"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edit:
    """Every edit of a job, in tables. A token names its spec, so a batch can mix them."""

    alphas: Float[Array, " specs"]
    adds: Bool[Array, " specs"]
    keeps_norm: Bool[Array, " specs"]
    clamps: Bool[Array, " specs"]
    tables: dict[Site, Table]

    def __call__(
        self, site: Site, layer: Int[Array, ""], x: Units, edit_ids: Int[Array, " tokens"]
    ) -> Units:
        if (table := self.tables.get(site)) is None:
            return x
        edit_ids = jnp.where(edit_ids < PAUSED, edit_ids, UNEDITED)
        rows = table.rows[edit_ids, layer]
        values, alphas = table.values[rows], self.alphas[edit_ids]
        if site == Site.RESIDUAL:
            reached = (x * values).sum(-1) / jnp.maximum((values * values).sum(-1), 1e-30)
            alphas *= jnp.where(self.clamps[edit_ids], 1 - reached, 1)
        written = alphas[:, None] * values
        written += jnp.where(self.adds[edit_ids, None], x, 0)
        edited = jnp.where(table.masks[rows], written, x)
        if site != Site.RESIDUAL:
            return edited
        before, after = (jnp.linalg.norm(y, axis=-1) for y in (x, edited))
        restored = self.keeps_norm[edit_ids] & (rows > 0) & (after > 0)
        return edited * jnp.where(restored, before / after, 1)[:, None]


class Entry(NamedTuple):
    """What a request needs to know of its spec."""

    number: int
    fork: int  # the spec changes nothing inside this many blocks


def table_sites(config: DecoderConfig, on_neurons: bool) -> list[Site]:
    return [x for x in Site if x in STREAM_SITES or (on_neurons and x.is_in(config))]


def build_edit(
    config: DecoderConfig, specs: Sequence[EditSpec]
) -> tuple[Edit, dict[EditSpec, Entry]]:
    """Edits of the residual stream alone have one shape, and those with neurons another."""
    parts = {spec: list(spec.parts()) for spec in dict.fromkeys(specs)}
    count = round_up(len(parts) + 1, [MAX_SPECS])
    alphas, (adds, keeps_norm, clamps) = np.zeros(count, np.float32), np.zeros((3, count), bool)
    rows = np.zeros((len(Site), count, config.layers + 1), np.int32)
    contents: dict[Site, dict[tuple, tuple]] = {site: {} for site in Site}
    entries = {}
    for number, (spec, places) in enumerate(parts.items(), UNEDITED + 1):
        language = spec.language
        alphas[number], adds[number] = spec.alpha, language.operation != "overwrite"
        keeps_norm[number] = language.operation == "add_keeping_norm"
        clamps[number] = language.operation == "clamp"
        for site, layer, chosen in places:
            if layer > config.layers or language.indices[chosen].max(initial=0) >= site.size(
                config
            ):
                raise InputError("The control names a layer or a unit that the model lacks.")
            # Specs that differ only in alpha, or move one pattern between layers, share a row.
            key = (language, None if language.places is None else layer)
            row = (len(contents[site]) + 1, language.indices[chosen], language.values[chosen])
            rows[site, number, layer] = contents[site].setdefault(key, row)[0]
        forks = (site.blocks_below(layer) for site, layer, _ in places)
        entries[spec] = Entry(number, max(0, min(forks, default=0)))

    on_neurons = any(contents[site] for site in Site if site not in STREAM_SITES)
    size = round_up(int(rows.max()) + 1, [MAX_ROWS if on_neurons else _STREAM_ROWS])
    tables = {}
    for site in table_sites(config, on_neurons):
        masks = np.zeros((size, site.size(config)), bool)
        values = np.zeros(masks.shape, np.float32)
        for index, indices, written in contents[site].values():
            masks[index, indices], values[index, indices] = True, written
        tables[site] = Table(rows[site], masks, values)  # type: ignore[arg-type]
    return Edit(alphas, adds, keeps_norm, clamps, tables), entries  # type: ignore[arg-type]
