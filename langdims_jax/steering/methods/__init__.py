"""The table of methods. Each file in this folder is one, and names its `Method` as `METHOD`.

Others are registered in Python, or by a package's entry point.
"""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from langdims_jax.errors import InputError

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
    version: str | None = None  # of a registered one's code, so that no other code resumes its work

    @property
    def on_neurons(self) -> bool:
        return self.neuron_ks is not None

    def takes_first_token(self, given: bool | None) -> bool:
        return self.on_neurons if given is None else given


REGISTERED: dict[str, Method] = {}


def built_in_names() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(__path__) if each.name[0] != "_"]


def method_names() -> list[str]:
    return list(dict.fromkeys([*built_in_names(), *_entry_points(), *REGISTERED]))


@functools.cache
def _entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    return {each.name: each for each in importlib.metadata.entry_points(group="langdims.methods")}


@functools.cache
def get_method(name: str) -> Method:
    """A name that is unknown here gets a stand-in, with which stored work can still be read."""
    if name in built_in_names():
        return importlib.import_module(f"{__name__}.{name}").METHOD
    if name not in REGISTERED and (entry := _entry_points().get(name)):
        try:
            found = entry.load()
        except Exception as error:
            raise InputError(f"The method {name} ({entry.value}) fails to load: {error}") from error
        if name not in REGISTERED:  # its module may have done that, with options
            importlib.import_module(f"{__name__}._registered").register_method(name, found)

    def refuse(*_: object) -> LanguageControl:
        raise InputError(f"The method {name} is not registered.")

    return REGISTERED.get(name) or Method(name, refuse, axes=("layer", "alpha"))


def versions_of(names: Iterable[str]) -> dict[str, str]:
    return {f"the code of {x}": version for x in names if (version := get_method(x).version)}


def ranked_methods() -> list[str]:
    return sorted(method_names(), key=lambda name: get_method(name).rank)
