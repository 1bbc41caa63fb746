"""A kernel is used only once it has matched the plain form on the hardware at hand."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_TOLERANCE = 0.03  # of the largest value; bfloat16 rounds to 0.4%
logger = logging.getLogger(__name__)


def agrees(name: str, found: Callable[[], Any], expected: Callable[[], Any]) -> bool:
    """Whether both give the same arrays. It may be called while another program is traced."""
    with jax.core.eval_context():
        try:
            ours = [np.asarray(x, np.float32) for x in jax.tree.leaves(found())]
        except Exception as error:  # tracing, Mosaic, cuDNN and XLA each have errors of their own
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            logger.warning("%s cannot run here, so plain XLA does (%s).", name, cause)
            return False
        plain = [np.asarray(x, np.float32) for x in jax.tree.leaves(expected())]
    worst = np.max([abs(x - y).max() / abs(y).max() for x, y in zip(ours, plain, strict=True)])
    if not (is_close := bool(worst <= _TOLERANCE)):
        logger.warning("%s is off by %.2g here, so plain XLA runs in its place.", name, worst)
    return is_close
