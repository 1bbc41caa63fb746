"""What a control writes where, for the formats that hold it."""

from collections.abc import Iterator

import numpy as np

from langdims_jax.errors import InputError
from langdims_jax.models.sites import Site
from langdims_jax.steering.control import Control
from langdims_jax.steering.edits import Steering
from langdims_jax.steering.requests import resolve


def applied_parts(
    control: Control, code: str
) -> Iterator[tuple[Site, int, np.ndarray, np.ndarray]]:
    spec = resolve(Steering(code), control)
    language, alpha = spec.language, np.float32(spec.alpha)
    for site, layer, entries in spec.parts():
        yield site, layer, language.indices[entries], alpha * language.values[entries].astype("f4")


def require_plain_addition(holder: str, control: Control, code: str, lowest: int) -> None:
    operation, layers = control[code].operation, [x[1] for x in applied_parts(control, code)]
    faults = {
        "overwrites": operation == "overwrite",
        "restores the norm": operation == "add_keeping_norm",
        "clamps": operation == "clamp",
        f"edits only the {control.positions}": control.positions != "both",
        f"edits below layer {lowest}": min(layers, default=0) < lowest,
    }
    if reason := next((text for text, applies in faults.items() if applies), None):
        raise InputError(
            f"{holder} can only add to every token, from layer {lowest} on, but this control "
            f"{reason}. Find one with --method=distilled or diffmean, and without --positions or "
            "--steer; or use --format=pytorch."
        )
