"""Tang et al. (2024): of the k neurons that fire least evenly, fixes the target's at their mean."""

import logging

import numpy as np

from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.steering.control import LanguageControl
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.measure.neurons import LAPE_SITES, fixing, neuron_count
from langdims_jax.steering.methods import Method
from langdims_jax.steering.search.grid import Cell

_PERCENTILE = 95
logger = logging.getLogger(__name__)


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    firing = np.stack(measured.neurons(cell, "firing"))
    often = firing > np.percentile(firing, _PERCENTILE)
    (kept,) = np.nonzero(often.any(0))
    # Sorted, so that neurons which differ only in the order of languages tie exactly.
    shares = np.sort(firing[:, kept], axis=0)
    shares /= shares.sum(0)
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(0)
    uneven = kept[np.argsort(entropy, kind="stable")[: cell.k]]
    if not len(chosen := uneven[often[0, uneven]]):
        logger.warning("LAPE with k = %d finds no neuron for %s to edit.", cell.k, cell.lang)
    return fixing(measured.neurons(cell, "mean")[0], chosen, measured.model.config, LAPE_SITES)


def ks(config: DecoderConfig) -> tuple[int, int]:
    most = neuron_count(config, LAPE_SITES)
    return round(most / 100), most  # 1% as published


METHOD = Method("LAPE neurons", derive, Measurements.draw_contrast, ("alpha", "k"), 4, neuron_ks=ks)
