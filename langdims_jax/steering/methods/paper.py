"""Overwrites the dimensions in which the target's last layer differs most with its mean there."""

import numpy as np
from jaxtyping import Float

from langdims_jax.steering.control import NO_EDIT, LanguageControl
from langdims_jax.steering.measure.dimensions import top_dimensions
from langdims_jax.steering.measure.draws import Tokens
from langdims_jax.steering.measure.measurements import Means, Measurements
from langdims_jax.steering.methods import Method
from langdims_jax.steering.search.grid import Cell


def reads(measured: Measurements, cell: Cell) -> dict[str, Tokens]:
    return measured.draw_means(cell, with_source=cell.setting == "parallel")


def derive(measured: Measurements, cell: Cell) -> LanguageControl:
    means = measured.means(cell)
    return overwrite_top(means, means.difference(cell.anchor), cell)


def overwrite_top(means: Means, scores: Float[np.ndarray, " width"], cell: Cell) -> LanguageControl:
    assert cell.k
    top = top_dimensions(scores, cell.k, means.barred)
    return NO_EDIT.having(indices=top, values=means.target.final[top], barred=means.barred.tolist())


def likeliest_alpha(measured: Measurements, cell: Cell) -> float:
    """The values written are then as large as the mean that the layer has on those dimensions."""
    stats, indices = measured.means(cell).target, measured.derive(cell).indices
    norms = np.linalg.norm(stats.means[:, indices], axis=1)
    return norms[cell.layer] / np.linalg.norm(stats.final[indices])


METHOD = Method(
    "Language dimensions",
    derive,
    reads,
    axes=("setting", "layer", "alpha", "k", "anchor"),
    rank=8,
    likeliest_alpha=likeliest_alpha,
    auto_for=("translate",),
    options=("positions", "site", "final_site", "barred", "pool_first_token", "edit_first_token"),
)
