"""Turns the edits of a job into data of a fixed shape, on top of a control's.

The edits that act on one token are its mix, whose number is the token's edit id. At each place, a
mix's data edits are one `Affine` up to its first `Apply`, and another up to the next: its phases.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from langdims_jax.errors import InputError
from langdims_jax.hardware.step_sizes import round_up
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.sites import (
    PAUSED,
    STREAM_SITES,
    UNEDITED,
    EditIds,
    Intervention,
    Site,
    Units,
    by_position,
    site_named,
)
from langdims_jax.runtime.generate.requests import Request
from langdims_jax.steering.edits import MAX_ROWS, MAX_SPECS, Edit, table_sites
from langdims_jax.steering.interventions.kinds import Affine, StateEdit

type Edits = StateEdit | Sequence[StateEdit] | Sequence[Sequence[StateEdit] | None] | None
"""The edits of all prompts, or a list with those of each."""
type _Mix = tuple[int, tuple[StateEdit, ...]]  # the control's edit id first
_RANK = 8  # directions that are removed together
_NEURON_ROWS = 256  # they are wide


class _Affines(NamedTuple):
    """Row 0 changes nothing, and direction 0 is zero."""

    rows: Int[Array, "mixes layers+1"]
    kept: Bool[Array, "rows units"]
    shifts: Float[Array, "rows units"]
    directions: Int[Array, "groups rows rank"]
    readers: Float[Array, "directions units"]
    writers: Float[Array, "directions units"]

    def __call__(self, rows: Int[Array, " tokens"], x: Units) -> Units:
        def remove(y: Units, directions: Int[Array, "rows rank"]) -> tuple[Units, None]:
            own = directions[rows]
            amounts = (self.readers[own] * x[:, None]).sum(-1, keepdims=True)
            return y - (amounts * self.writers[own]).sum(1), None

        start = jnp.where(self.kept[rows], x, 0) + self.shifts[rows]
        return _if(
            self.directions[0, rows].any(),
            lambda y: jax.lax.scan(remove, y, self.directions)[0],
            start,
        )


class _Function(NamedTuple):
    rows: Int[Array, "mixes layers+1"]  # 1 where it acts
    fn: Partial

    def __call__(self, rows: Int[Array, " tokens"], x: Units) -> Units:
        def change(y: Units) -> Units:  # mapped, so that it cannot mix the tokens of a batch
            return jnp.where(rows[:, None] > 0, jax.vmap(self.fn)(y).astype(y.dtype), y)

        return jax.lax.cond(rows.any(), change, lambda y: y, x)


def _if(is_needed: Bool[Array, ""], change: Callable[[Units], Units], x: Units) -> Units:
    """For a change that is harmless where it is not needed. A GPU would wait on a branch."""
    if jax.default_backend() == "cpu":
        return jax.lax.cond(is_needed, change, lambda y: y, x)
    return change(x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EditMixes:
    control: Edit
    control_ids: Int[Array, " mixes"]
    changes: dict[Site, list[_Affines | _Function]]  # in their order

    def __call__(
        self, site: Site, layer: Int[Array, ""], x: Units, edit_ids: Int[Array, " tokens"]
    ) -> Units:
        paused, edit_ids = edit_ids & PAUSED, edit_ids & ~PAUSED
        x = self.control(site, layer, x, self.control_ids[edit_ids] | paused)
        for change in self.changes.get(site, ()):
            x = change(change.rows[edit_ids, layer], x)
        return x


def with_edits(
    config: DecoderConfig, control: Edit, requests: Sequence[Request], edits: Edits
) -> tuple[Intervention, list[Request]]:
    """The requests under their edits, which act in their order and after the control's."""
    if not any(lists := edits_of_each(edits, len(requests))):
        return control, list(requests)
    checked, mixes = _Checked(config, lists), dict[_Mix, int]({(UNEDITED, ()): UNEDITED})

    @functools.cache
    def numbered(own: tuple[StateEdit, ...], ids: EditIds, prompt: int, length: int) -> EditIds:
        columns = np.array(
            [by_position(ids, length), *(checked.covers(x, prompt, length) for x in own)]
        ).T
        (starts,) = np.nonzero(np.diff(columns, axis=0, prepend=-1).any(1))
        runs = [
            mixes.setdefault(
                (first, tuple(x for x, on in zip(own, acts, strict=True) if on)), len(mixes)
            )
            for first, *acts in columns[starts].tolist()
        ]
        return tuple(np.repeat(runs, np.diff(starts, append=starts[-1] + 1)).tolist())

    def edited(request: Request, own: tuple[StateEdit, ...]) -> Request:
        length = min(len(request.prompt) + request.max_new_tokens, config.context + 1)
        forks = [checked.sites[x].blocks_below(x.layer) for x in own]
        fork = min(forks + [request.fork] * any(request.edit_ids), default=0)
        ids = numbered(own, request.edit_ids, len(request.prompt), length)
        return request._replace(edit_ids=ids, fork=int(fork))

    requests = list(map(edited, requests, lists, strict=True))
    return _tabulate(config, control, list(mixes), checked), requests


def edits_of_each(edits: Edits, count: int) -> list[tuple[StateEdit, ...]]:
    def listed(given: object) -> tuple:
        if isinstance(given, StateEdit) or given is None:
            return (given,) * (given is not None)
        if isinstance(given, str) or not isinstance(given, Sequence | Iterator):
            raise InputError(f"An edit is an Add, Overwrite, Project or Apply, not {given!r:.40}.")
        return tuple(given)

    items = listed(edits)
    if all(isinstance(each, StateEdit) for each in items):
        return [items] * count
    lists = list(map(listed, items))
    for stranger in (x for own in lists for x in own if not isinstance(x, StateEdit)):
        raise InputError(f"An edit is an Add, Overwrite, Project or Apply, not {stranger!r:.40}.")
    if len(lists) != count:
        raise InputError(f"There are {count} prompts but {len(lists)} lists of edits.")
    return lists


class _Checked:
    """Each edit's site and action. What is wrong with one is refused under its name."""

    def __init__(self, config: DecoderConfig, lists: Sequence[tuple[StateEdit, ...]]) -> None:
        self.sites, self.actions = dict[StateEdit, Site](), dict[StateEdit, Any]()
        self._names: dict[StateEdit, str] = {}
        distinct = dict.fromkeys(lists)
        for prompt, own in enumerate(lists if len(distinct) > 1 else distinct, 1):
            for number, edit in enumerate(own, 1):
                if edit not in self._names:
                    whose = f" of prompt {prompt}" * (len(distinct) > 1)
                    kind = f"{type(edit).__name__} at layer {edit.layer!r:.20}"
                    self._names[edit] = f"Edit {number}{whose} ({kind})"
                    with self._named(edit):
                        self.sites[edit] = site = site_named(edit.site, [edit.layer], config)
                        self.actions[edit] = edit.action(site.size(config))

    def covers(self, edit: StateEdit, prompt_length: int, length: int) -> np.ndarray:
        with self._named(edit):
            return edit.covers(prompt_length, length)

    @contextlib.contextmanager
    def _named(self, edit: StateEdit) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._names[edit]}: {error}") from error


def _tabulate(
    config: DecoderConfig, control: Edit, mixes: Sequence[_Mix], checked: _Checked
) -> EditMixes:
    shape = round_up(len(mixes), [MAX_SPECS]), config.layers + 1
    on_neurons = any(site not in STREAM_SITES for site in checked.sites.values())
    # By site and phase: the data edits of each mix and layer, and where each function acts.
    runs: dict[tuple[Site, int], dict[tuple[int, int], list[StateEdit]]]
    runs = {(site, 0): {} for site in table_sites(config, on_neurons)}
    calls: dict[tuple[Site, int], dict[int, _Function]] = {}
    for number, (_, edits) in enumerate(mixes):
        phases = collections.Counter[tuple[Site, int]]()
        for edit in edits:
            site, action = checked.sites[edit], checked.actions[edit]
            phase = site, phases[site, edit.layer]
            if isinstance(action, Affine):
                runs.setdefault(phase, {}).setdefault((number, edit.layer), []).append(edit)
                continue
            if (key := id(vars(edit)["fn"])) not in (own := calls.setdefault(phase, {})):
                own[key] = _Function(np.zeros(shape, np.int32), action)  # type: ignore[arg-type]
            own[key].rows[number, edit.layer] = 1
            phases[site, edit.layer] += 1

    changes: dict[Site, list[_Affines | _Function]] = {}
    for phase in sorted(runs.keys() | calls.keys()):
        site, rows, numbers = phase[0], np.zeros(shape, np.int32), {tuple[StateEdit, ...](): 0}
        for cell, run in runs.get(phase, {}).items():
            rows[cell] = numbers.setdefault(tuple(run), len(numbers))
        if phase in runs:
            start = Affine.identity(site.size(config))
            affines = [
                functools.reduce(Affine.then, map(checked.actions.__getitem__, x), start)
                for x in numbers
            ]
            changes.setdefault(site, []).append(_stack(rows, affines, site))
        changes.setdefault(site, []).extend(calls.get(phase, {}).values())
    control_ids = np.zeros(shape[0], np.int32)
    control_ids[: len(mixes)] = [first for first, _ in mixes]
    return EditMixes(control, control_ids, changes)  # type: ignore[arg-type]


def _stack(rows: np.ndarray, affines: Sequence[Affine], site: Site) -> _Affines:
    usual = [MAX_ROWS if site in STREAM_SITES else _NEURON_ROWS]
    count, ranks = round_up(len(affines), usual), [len(each.readers) for each in affines]
    directions = np.zeros((count, round_up(max(ranks), [_RANK])), np.int32)
    for row, (rank, end) in enumerate(zip(ranks, np.cumsum(ranks), strict=True)):
        directions[row, :rank] = range(1 + end - rank, 1 + end)

    def padded(parts: Sequence[np.ndarray], size: int, first: int = 0) -> np.ndarray:
        whole = np.vstack(parts)
        table = np.zeros((size, whole.shape[1]), bool if whole.dtype == bool else np.float32)
        table[first : first + len(whole)] = whole
        return table

    kept, shifts, readers, writers = zip(*affines, strict=True)
    grouped = directions.reshape(count, -1, _RANK).swapaxes(0, 1)
    pool = [padded(each, round_up(1 + sum(ranks), usual), 1) for each in (readers, writers)]
    return _Affines(rows, padded(kept, count), padded(shifts, count), grouped, *pool)  # type: ignore[arg-type]
