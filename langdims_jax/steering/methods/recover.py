"""ReCoVeR: adds the difference of means after every block, and restores the norm."""

from langdims_jax.steering.methods import diffmean

METHOD = diffmean.METHOD._replace(
    label="ReCoVeR",
    derive=lambda measured, cell: diffmean.derive(measured, cell, 1, "add_keeping_norm"),
    axes=("alpha",),
    rank=7,
    auto_for=(),
    likeliest_alpha=lambda measured, cell: 1.5 / measured.model.config.layers,  # shifts add up
)
