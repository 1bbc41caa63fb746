"""LAPE's neurons of the target language, switched off."""

import numpy as np

from langdims_jax.steering.control import LanguageControl
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import lape
from langdims_jax.steering.search.grid import Cell


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    fixed = lape.derive(measured, cell)
    return fixed.having(values=np.zeros_like(fixed.values))


METHOD = lape.METHOD._replace(label="LAPE neurons, zeroed", derive=derive, axes=("k",), rank=5)
