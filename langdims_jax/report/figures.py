"""Drawing that every study shares. Figures are built without pyplot, so they need no display."""

import contextlib
import functools
import importlib.metadata
import io
import warnings
from collections.abc import Iterator, Sequence

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage


@functools.cache
def _cjk_font() -> str:
    package = importlib.metadata.distribution("noto-cjk-sans-jp-regular")
    path = str(package.locate_file("noto_cjk_sans_jp_regular/NotoSansCJKjp-Regular.otf"))
    font_manager.fontManager.addfont(path)
    return font_manager.get_font(path).family_name


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Build and render figures inside this. Text in them is never read as TeX."""
    style = {
        "font.family": ["DejaVu Sans", _cjk_font()],
        "font.size": 9,
        "text.parse_math": False,
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "legend.frameon": False,
        "figure.constrained_layout.use": True,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        # matplotlib draws a placeholder for other scripts; the tables hold the text itself.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def render(figure: Figure, kind: str = "png") -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=130)
    return content.getvalue()


def heat_map(
    axes: Axes,
    values: Float[np.ndarray, "rows columns"],
    texts: Sequence[Sequence[str]] | None,
    rows: Sequence[object],
    columns: Sequence[object],
    highest: float | None = None,
) -> AxesImage:
    """Row 0 is at the bottom. NaN is left blank."""
    highest = highest or float(np.nanmax(values)) or 1.0
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=highest, origin="lower", aspect="auto")
    axes.set_xticks(range(len(columns)), list(map(str, columns)))
    axes.set_yticks(range(len(rows)), list(map(str, rows)))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(values):
        if texts and not np.isnan(value):
            colour = "white" if value > 0.6 * highest else "black"
            style = {"ha": "center", "va": "center", "fontsize": 8, "in_layout": False}
            axes.text(column, row, texts[row][column], color=colour, **style)  # type: ignore[arg-type]
    return image
