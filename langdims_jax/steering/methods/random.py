"""The paper's overwrite, on dimensions drawn at random."""

import zlib

import numpy as np

from langdims_jax.steering.control import LanguageControl
from langdims_jax.steering.measure.draws import Tokens
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import Method
from langdims_jax.steering.methods.paper import likeliest_alpha, overwrite_top
from langdims_jax.steering.search.grid import Cell


def reads(measured: Measurements, cell: Cell) -> dict[str, Tokens]:
    return measured.draw_means(cell, with_source=measured.draws.aligned)


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    means = measured.means(cell)
    rng = np.random.default_rng([cell.seed or 0, zlib.crc32(cell.lang.encode())])
    return overwrite_top(means, rng.random(len(means.target.final)), cell)


METHOD = Method("Random dimensions", derive, reads, ("layer", "alpha", "k"), 2, likeliest_alpha)
