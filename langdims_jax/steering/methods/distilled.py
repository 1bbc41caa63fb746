"""Adds sparse shifts, fitted so that the model answers as if the prompt named the language."""

import numpy as np

from langdims_jax.steering.control import LanguageControl, adding
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import Method
from langdims_jax.steering.search.grid import Cell


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    shifts = measured.distilled(cell.pattern)["shifts"]
    return adding(shifts, *np.nonzero(shifts))


METHOD = Method(
    "Distilled shifts",
    derive,
    Measurements.draw_prompts,
    axes=("alpha", "k"),
    rank=9,
    # From 1 to 1.4: below that outputs fall back to English, too seldom for tuning to show it.
    likeliest_alpha=lambda measured, cell: 1.2,
    spread=0.25,
    most_tries=3,
    self_taught=True,
    auto_for=("translate", "chat"),
)
