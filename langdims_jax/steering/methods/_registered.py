"""Makes a method of a researcher's function from sentence vectors to steering vectors."""

import inspect
import re
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from langdims_jax.errors import InputError
from langdims_jax.steering.control import OPERATIONS, LanguageControl, adding
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import REGISTERED, Method, built_in_names, get_method
from langdims_jax.steering.recipe import AUTO, require_choice
from langdims_jax.steering.search.grid import Cell
from langdims_jax.store.identity import digest


def register_method(
    name: str,
    fit: Callable[..., ArrayLike],
    *,
    label: str | None = None,
    operation: str = "add",
    axes: Sequence[str] = ("layer", "alpha"),
) -> None:
    """Adds a method, which `find_control` and `sweep` then tune and report like the others.

    Args:
        fit: takes the mean states of the target's sentences and of the source language's, each
            (layers + 1, sentences, width), and returns a vector for each layer, (layers + 1,
            width). In a parallel corpus the sentences are paired. A zero leaves its unit alone.
        operation: "add", "overwrite", "add_keeping_norm" or "clamp", with alpha times the vector.
        axes: what is tuned. Without "layer" all layers are edited; with "k", `fit` also gets `k`.
    """
    if name in (*built_in_names(), AUTO) or not re.fullmatch(r"[a-z][a-z0-9_-]*", str(name)):
        raise InputError(f"A new method needs a name of its own, in lower case, not {name!r}.")
    if not callable(fit):
        raise InputError(f"The method {name} needs a function.")
    require_choice("operation", operation, OPERATIONS)
    for axis in axes or [""]:
        require_choice("An axis", axis, ("layer", "alpha", "k"))
    fitted = weakref.WeakKeyDictionary[Measurements, dict[Cell, LanguageControl]]()

    def derive(measured: Measurements, cell: Cell) -> LanguageControl:
        """Once for each pattern, so that a fit with chance in it is saved as it was tuned."""
        if cell.pattern not in (known := fitted.setdefault(measured, {})):
            target, source = measured.sentence_means(cell)
            found = np.asarray(fit(target, source, **{"k": cell.k} if cell.k else {}), np.float32)
            if found.shape != (shape := target[:, 0].shape) or not np.isfinite(found).all():
                raise InputError(
                    f"The method {name} must return finite numbers in the shape {shape}, but gave "
                    f"{'NaN or infinity' if found.shape == shape else found.shape}."
                )
            known[cell.pattern] = adding(found, *np.nonzero(found)).having(operation=operation)
        return known[cell.pattern]

    version = digest([_code_of(fit), operation, "layer" in axes])
    reads = Measurements.draw_pairs
    REGISTERED[name] = Method(label or name, derive, reads, tuple(axes), version=version)
    get_method.cache_clear()


def _code_of(fit: Callable) -> str:
    try:
        return inspect.getsource(fit)
    except OSError, TypeError:  # it was typed at a prompt, or is an object
        code = getattr(fit, "__code__", None)
        described = (code.co_code, code.co_names, code.co_consts) if code else fit
        return re.sub(r" at 0x\w+", "", repr(described))
