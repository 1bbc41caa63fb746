"""Adds the difference of the two languages' means at one layer. The control holds every layer's."""

import numpy as np

from langdims_jax.steering.control import LanguageControl, adding
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import Method
from langdims_jax.steering.search.grid import Cell


def derive(
    measured: Measurements, cell: Cell, lowest: int = 0, how: str = "add"
) -> LanguageControl:
    target, source, _ = measured.means(cell)
    assert source
    layers, indices = np.indices(target.means.shape)[:, lowest:].reshape(2, -1)
    return adding(target.means - source.means, layers, indices).having(operation=how)


METHOD = Method(
    "DiffMean", derive, Measurements.draw_means, ("layer", "alpha"), rank=6, auto_for=("translate",)
)
