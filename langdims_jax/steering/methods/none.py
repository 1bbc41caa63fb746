"""The baseline that changes nothing."""

from langdims_jax.steering.control import NO_EDIT
from langdims_jax.steering.methods import Method

METHOD = Method("No steering", lambda measured, cell: NO_EDIT, rank=0)
