"""Moves each state along the difference of means until it lies where the target's mean does.

So its strength depends on the token: a state that is in the language already is barely moved.
"""

import numpy as np

from langdims_jax.steering.control import LanguageControl, adding
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import Method
from langdims_jax.steering.search.grid import Cell

_DEPTHS = (0.59, 0.69, 0.78)


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    target, source, _ = measured.means(cell)
    assert source
    layers = [max(1, round(depth * measured.model.config.layers)) for depth in _DEPTHS]
    means, directions = target.means[layers], (target.means - source.means)[layers]
    levels = (means * directions).sum(1) / np.maximum(np.square(directions).sum(1), 1e-30)
    places = np.zeros_like(target.means)
    places[layers] = levels[:, None] * directions
    return adding(places, *np.nonzero(places)).having(operation="clamp")


METHOD = Method(
    "Clamped direction", derive, Measurements.draw_means, ("alpha",), rank=10, spread=0.5
)
