"""Chooses a language's dimensions."""

import numpy as np
from jaxtyping import Float, Int

from langdims_jax.errors import InputError

MASSIVE_RATIO = 50


def massive_dimensions(first_token: Float[np.ndarray, " width"]) -> Int[np.ndarray, " massive"]:
    """Dimensions that dwarf the rest on the first token. Overwriting them breaks the model."""
    return np.flatnonzero(first_token > MASSIVE_RATIO * np.median(first_token))


def top_dimensions(
    difference: Float[np.ndarray, " width"], k: int, barred: Int[np.ndarray, " massive"]
) -> Int[np.ndarray, " k"]:
    """The k dimensions that differ most and are not barred, the largest difference first."""
    order = np.argsort(-np.abs(difference), kind="stable")
    allowed = order[~np.isin(order, barred)]
    if k > len(allowed):
        raise InputError(
            f"k is {k}, but only {len(allowed)} dimensions are left once the massive ones "
            f"({barred.tolist()}) are barred."
        )
    return allowed[:k].astype(np.int32)
