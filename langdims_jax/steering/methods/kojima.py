"""Kojima et al. (2024): fixes the k best and k worst detectors of a language at their medians."""

import numpy as np

from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.models.sites import LINEAR_SITES
from langdims_jax.steering.control import LanguageControl
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.measure.neurons import fixing, neuron_count
from langdims_jax.steering.methods import Method
from langdims_jax.steering.search.grid import Cell


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    assert cell.k
    order = np.argsort(-measured.neurons(cell, "precision")[0], kind="stable")
    chosen = np.concatenate([order[: cell.k], order[-cell.k :]])
    return fixing(measured.neurons(cell, "median")[0], chosen, measured.model.config, LINEAR_SITES)


def ks(config: DecoderConfig) -> tuple[int, int]:
    most = neuron_count(config, LINEAR_SITES) // 2
    return min(1000, most // 10), most  # 1,000 as published


METHOD = Method(
    "Kojima's neurons",
    derive,
    Measurements.draw_contrast,
    axes=("alpha", "k"),
    rank=3,
    neuron_ks=ks,
    ranks_neurons=True,
)
