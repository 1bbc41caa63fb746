"""The table of methods. Each file in this folder is one, and names its `Method` as `METHOD`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # flags are checked against the names before JAX is imported
    from langdims_jax.models.decoder.config import DecoderConfig
    from langdims_jax.steering.control import LanguageControl
    from langdims_jax.steering.measure.draws import Tokens
    from langdims_jax.steering.measure.measurements import Measurements
    from langdims_jax.steering.search.grid import Cell


class Method(NamedTuple):
    label: str
    derive: Callable[[Measurements, Cell], LanguageControl]  # but for its layer and alpha
    reads: Callable[[Measurements, Cell], dict[str, Tokens]] | None = None  # the target first
    axes: tuple[str, ...] = ()  # of setting, layer, alpha, k and anchor
    rank: int = 100  # its place in tables
    # Alphas are tried around 1, or around this, by factors that are raised to `spread`.
    likeliest_alpha: Callable[[Measurements, Cell], float] | None = None
    spread: float = 1.0
    most_tries: int | None = None  # cells that `find` tries
    neuron_ks: Callable[[DecoderConfig], tuple[int, int]] | None = None  # the usual, the most
    ranks_neurons: bool = False  # it needs their average precision
    names_language: bool = False  # its prompt is the named template
    self_taught: bool = False  # it learns from the model's answers, without target sentences
    auto_for: tuple[str, ...] = ()  # the tasks in which it competes by default, highest rank first
    options: tuple[str, ...] = ()  # of a `Recipe`'s, those with which it still competes

    @property
    def on_neurons(self) -> bool:
        return self.neuron_ks is not None

    def takes_first_token(self, given: bool | None) -> bool:
        return self.on_neurons if given is None else given


def method_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


@functools.cache
def get_method(name: str) -> Method:
    return importlib.import_module(f"{__name__}.{name}").METHOD


def ranked_methods() -> list[str]:
    return sorted(method_names(), key=lambda name: get_method(name).rank)
