"""Each method, as a function from measurements to the values that its edit applies."""

import dataclasses
import logging
import zlib
from collections.abc import Callable

import numpy as np

from langdims_jax.data.languages import language_name
from langdims_jax.models.sites import LINEAR_SITES, Site
from langdims_jax.steering import neurons
from langdims_jax.steering.control import LanguageControl
from langdims_jax.steering.dimensions import top_dimensions
from langdims_jax.steering.evidence import Evidence
from langdims_jax.steering.grid import Cell
from langdims_jax.steering.templates import template_text

_NOTHING = LanguageControl(np.zeros(0, np.int32), np.zeros(0, np.float32), None, 1.0)
logger = logging.getLogger(__name__)


def derive(evidence: Evidence, cell: Cell) -> LanguageControl:
    language = _DERIVATIONS[cell.method](evidence, cell)
    alpha = 1.0 if cell.alpha is None else cell.alpha
    return dataclasses.replace(language, layer=cell.layer, alpha=alpha)


def _dimensions(evidence: Evidence, cell: Cell) -> LanguageControl:
    assert cell.k and cell.seed is not None
    means = evidence.means(cell)
    if cell.method == "random":
        rng = np.random.default_rng([cell.seed, zlib.crc32(cell.lang.encode())])
        importance = rng.random(len(means.target.final))
    else:
        importance = means.difference(cell.anchor)
    indices = top_dimensions(importance, cell.k, means.barred)
    values, barred = means.target.final[indices], means.barred.tolist()
    return dataclasses.replace(_NOTHING, indices=indices, values=values, barred=barred)


def _difference_of_means(evidence: Evidence, cell: Cell) -> LanguageControl:
    """It holds every layer's difference. DiffMean applies one, and ReCoVeR all."""
    target, source, _ = evidence.means(cell)
    assert source
    first = int(cell.method == "recover")  # which edits blocks, not the embeddings
    layers, indices = np.indices(target.means.shape, np.int32)[:, first:].reshape(2, -1)
    operation = "add_keeping_norm" if cell.method == "recover" else "add"
    return _adding(layers, indices, (target.means - source.means)[layers, indices], operation)


def _distilled(evidence: Evidence, cell: Cell) -> LanguageControl:
    shifts = evidence.distilled(cell.pattern)["shifts"]
    layers, indices = (x.astype(np.int32) for x in np.nonzero(shifts))
    return _adding(layers, indices, shifts[layers, indices], "add")


def _adding(
    layers: np.ndarray, indices: np.ndarray, values: np.ndarray, operation: str
) -> LanguageControl:
    places = np.stack([np.full_like(layers, Site.RESIDUAL), layers], axis=1)
    return dataclasses.replace(
        _NOTHING, indices=indices, values=values, places=places, operation=operation
    )


def _neurons(evidence: Evidence, cell: Cell) -> LanguageControl:
    assert cell.k
    if cell.method == "kojima":
        sites, quantity = LINEAR_SITES, "median"
        chosen = neurons.kojima_neurons(evidence.neurons(cell, "precision")[0], cell.k)
    else:
        sites, quantity = neurons.LAPE_SITES, "mean"
        chosen = neurons.lape_neurons(np.stack(evidence.neurons(cell, "firing")), cell.k)
    if not len(chosen):
        logger.warning(
            "LAPE with k = %d finds no neuron for %s, and edits nothing.", cell.k, cell.lang
        )
    values = evidence.neurons(cell, quantity)[0][chosen].astype(np.float32)
    values = np.zeros_like(values) if cell.method == "lape_zero" else values
    places, indices = neurons.locate(chosen, evidence.model.config, sites)
    return dataclasses.replace(_NOTHING, indices=indices, values=values, places=places)


def _named(evidence: Evidence, cell: Cell) -> LanguageControl:
    recipe = evidence.recipe
    text = template_text(recipe.named_template, recipe.source_lang)
    text = text.replace("{language}", language_name(cell.lang))
    return dataclasses.replace(_NOTHING, template=text)


_DERIVATIONS: dict[str, Callable[[Evidence, Cell], LanguageControl]] = {
    "none": lambda evidence, cell: _NOTHING,
    "named": _named,
    "distilled": _distilled,
    **dict.fromkeys(("paper", "random"), _dimensions),
    **dict.fromkeys(("diffmean", "recover"), _difference_of_means),
    **dict.fromkeys(("kojima", "lape", "lape_zero"), _neurons),
}
