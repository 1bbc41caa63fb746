"""A cell is one method for one language, with a value on each axis. A grid lists cells to try."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from langdims_jax.errors import InputError, require_range
from langdims_jax.steering.methods import Method, get_method, method_names
from langdims_jax.steering.recipe import MAX_ALPHA, SETTINGS, require_choice


class Cell(NamedTuple):
    """What its method does not take is None."""

    method: str
    setting: str | None
    lang: str
    layer: int | None = None
    alpha: float | None = None
    k: int | None = None
    anchor: int | None = None
    sentences: int | None = None
    seed: int | None = None

    @property
    def kind(self) -> Method:
        return get_method(self.method)

    def without(self, *axes: str) -> Cell:
        return self._replace(**dict.fromkeys(axes))  # type: ignore[arg-type]

    @property
    def contest(self) -> Cell:
        """What the cells that compete for the best score have in common."""
        return self.without("layer", "alpha", "k", "anchor")

    @property
    def pattern(self) -> Cell:
        """What the cells that write the same values have in common."""
        return self.without("layer", "alpha")


@dataclasses.dataclass(frozen=True)
class Grid:
    """The values of each axis. A method takes only its own axes; None means a default.

    Attributes:
        methods: by default all of them, with the paper's in both settings.
        settings: of the paper's method.
        layers: by default five, from 53% to 78% of the depth.
        alphas: by default a few around each method's likeliest.
        ks, anchors, sentences, seeds: as in a `Recipe`.
        neuron_ks, neuron_alphas: the same for the neuron methods, whose scales are their own.
        select: choose each method's best cell on validation sentences, and test only that. The
            default is to do so unless layers and alphas are listed.
        adaptive: while choosing, drop hopeless cells after a few sentences.
        budget: how many cells each method gets, where its alphas are not listed. The default is
            as many as the largest listed grid, or else three for each layer, K and anchor.
    """

    methods: Sequence[str] | None = None
    settings: Sequence[str] | None = None
    layers: Sequence[int] | None = None
    alphas: Sequence[float] | None = None
    ks: Sequence[int] | None = None
    anchors: Sequence[int] | None = None
    sentences: Sequence[int] | None = None
    seeds: Sequence[int] | None = None
    neuron_ks: Sequence[int] | None = None
    neuron_alphas: Sequence[float] | None = None
    select: bool | None = None
    adaptive: bool = True
    budget: int | None = None

    def __post_init__(self) -> None:
        for name, choices in (("method", method_names()), ("setting", SETTINGS)):
            for value in self._keep(f"{name}s", str):
                require_choice(name, value, choices)
        for name in ("alpha", "neuron_alpha"):
            for value in self._keep(f"{name}s", float):
                require_range(name, value, 0, MAX_ALPHA)
        for name, least in {"layer": 0, "anchor": 0, "seed": 0, "k": 1, "neuron_k": 1}.items():
            for value in self._keep(f"{name}s", int):
                require_range(name, value, least)
        for value in self._keep("sentences", int):
            require_range("sentences", value, 1)
        if self.budget is not None:
            require_range("budget", self.budget, 1)

    def _keep(self, name: str, kind: type) -> tuple:
        """Stores an axis as plain values without repeats, so that equal cells compare equal."""
        if (given := getattr(self, name)) is None:
            return ()
        listed = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if not listed:
            raise InputError(f"{name} is empty.")
        if kind is int and not all(isinstance(value, numbers.Integral) for value in listed):
            raise InputError(f"{name} must be whole numbers.")
        object.__setattr__(self, name, kept := tuple(dict.fromkeys(map(kind, listed))))
        return kept

    @property
    def selects(self) -> bool:
        if self.select is not None:
            return self.select
        methods = map(get_method, self.methods or method_names())
        stream = [method.axes for method in methods if not method.on_neurons]
        needed = {axis for axes in stream for axis in axes if axis in ("layer", "alpha")}
        if not needed:
            return not (self.layers or self.alphas or self.neuron_alphas or self.neuron_ks)
        return not all(getattr(self, f"{axis}s") for axis in needed)
