"""The logit lens as a picture and a table."""

import os
import unicodedata
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from langdims_jax.report.figures import heat_map, house_style, render
from langdims_jax.steering.lens import Lens
from langdims_jax.store.files import write_atomically, write_csv

_LABEL_WIDTH = 11  # in narrow characters


def save_lens(lens: Lens, picture: str | os.PathLike[str], last: int = 24) -> None:
    """Draws the `last` positions to a PNG, SVG or PDF file, and writes all to a CSV beside it."""
    picture = Path(picture)
    with house_style():
        write_atomically(picture, render(draw_lens(lens, last), picture.suffix[1:].lower()))
    rows = (
        {
            "layer": layer,
            "position": position,
            "input": lens.inputs[column],
            "token": lens.tokens[layer][column],
            "token_id": lens.token_ids[layer][column],
            "probability": lens.probabilities[layer][column],
        }
        for layer in range(len(lens.tokens))
        for column, position in enumerate(lens.positions)
    )
    write_csv(picture.with_suffix(".csv"), rows)


def draw_lens(lens: Lens, last: int) -> Figure:
    probabilities = np.array(lens.probabilities)[:, -last:]
    layers, positions = probabilities.shape
    figure = Figure(figsize=(1.6 + 0.8 * positions, 1 + 0.2 * max(layers, 8)))
    axes = figure.subplots()
    texts = [list(map(_label, row[-last:])) for row in lens.tokens]
    inputs = list(map(_label, lens.inputs[-last:]))
    image = heat_map(axes, probabilities, texts, range(layers), inputs, highest=1)
    axes.set(xlabel="input token", ylabel="layer")
    figure.colorbar(image, label="probability of the top token", aspect=40, pad=0.01)
    return figure


def _label(token: str) -> str:
    """Short enough for a cell, with spaces and control characters made visible."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in token.strip(" ") or "␣")
    widths = np.cumsum([1 + (unicodedata.east_asian_width(c) == "W") for c in text])
    return text if widths[-1] <= _LABEL_WIDTH else text[: (widths < _LABEL_WIDTH).sum()] + "…"
