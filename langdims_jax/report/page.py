"""Writes one self-contained HTML page. Everything that goes into it is escaped."""

import base64
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from langdims_jax.report.figures import render
from langdims_jax.store.files import write_atomically


class Picture(NamedTuple):
    caption: str
    address: str  # a data URL
    width: int  # in CSS pixels

    @classmethod
    def of(cls, caption: str, figure: Figure) -> Picture:
        encoded = base64.b64encode(render(figure)).decode()
        return cls(caption, f"data:image/png;base64,{encoded}", round(96 * figure.get_figwidth()))


def write_page(path: Path, template: str, **content: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_atomically(path, environment.get_template(template).render(content).encode())
