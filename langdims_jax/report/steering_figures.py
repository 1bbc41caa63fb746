"""The dimensions paper's figures, drawn from a sweep's folder. Each needs its axis to vary."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from langdims_jax.data.languages import language_name
from langdims_jax.metrics.scores import HEADLINE
from langdims_jax.report.figures import heat_map
from langdims_jax.report.lens import draw_lens
from langdims_jax.report.page import Picture
from langdims_jax.steering.lens import Lens
from langdims_jax.steering.recipe import SETTINGS
from langdims_jax.steering.search.choosing import TEST, VALIDATION
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.sweeps.analyses import Point, Rankings
from langdims_jax.steering.sweeps.folder import SweepFolder

_AXES = {"k": "K", "anchor": "anchor", "sentences": "sentences", "alpha": "alpha"}
_MOST_MAPS, _MOST_LINES = 4, 8  # for one method; results.csv has the rest


def method_label(cell: Cell) -> str:
    return cell.kind.label + (f", {cell.setting}" if cell.setting else "")


def describe(cell: Cell, alphas: Sequence[float] = ()) -> str:
    """The cell's setting in words, without what is None. `alphas` stand in for its own."""
    alpha = _span(alphas) if alphas else cell.alpha
    named = {"layer": cell.layer, "alpha": alpha, "K": cell.k, "anchor": cell.anchor}
    parts = [f"{name} {value}" for name, value in named.items() if value is not None]
    return ", ".join(parts + [f"from up to {cell.sentences} sentences"] * bool(cell.sentences))


def maps(folder: SweepFolder, found: Mapping[str, Sequence[Point]]) -> Iterator[Picture]:
    split = VALIDATION if folder.selects else TEST
    layered = (point for point in found[split] if point.key.layer is not None)
    for method in _group(layered, lambda point: method_label(point.key)):
        for group in _spread(
            _group(method, lambda point: point.key._replace(layer=None)), _MOST_MAPS
        ):
            if len(group) > 1:
                key = group[0].key._replace(layer=None)
                caption = f"{method_label(key)} ({describe(key)}). {_basis(group, split)}"
                if any(point.alpha_rank[0] for point in group) and key.kind.likeliest_alpha:
                    caption += " Alpha follows each layer's scale, so a row gives its range."
                yield Picture.of(caption, _draw_map(group))


def _draw_map(group: Sequence[Point]) -> Figure:
    layers = sorted({point.key.layer or 0 for point in group})
    ranks = sorted({point.alpha_rank for point in group})
    labels = [_span([a for p in group if p.alpha_rank == rank for a in p.alphas]) for rank in ranks]
    rows, columns = (1, 4) if len(layers) <= 6 else (2, 2)
    size = min(13, columns * (1.2 + 0.42 * len(layers))), rows * (1 + 0.26 * max(len(ranks), 2))
    figure = Figure(figsize=size)
    for axes, (name, title) in zip(
        figure.subplots(rows, columns, sharey=True).flat, HEADLINE.items(), strict=True
    ):
        values = np.full((len(ranks), len(layers)), np.nan)
        for point in group:
            values[ranks.index(point.alpha_rank), layers.index(point.key.layer or 0)] = (
                point.scores[name]
            )
        digits = int(np.nanmax(values) < 10 or (name != "acc" and len(layers) <= 12))
        texts = [[f"{value:.{digits}f}" for value in row] for row in values]
        heat_map(axes, values, texts, labels, layers, 100 if name == "acc" else None)
        axes.set(title=title, xlabel="layer")
    figure.supylabel("alpha", fontsize=9)
    return figure


def curves(folder: SweepFolder, found: Mapping[str, Sequence[Point]]) -> Iterator[Picture]:
    """Scores over K, the anchor, the number of sentences, and alpha where it has no map."""
    for axis, name in _AXES.items():
        split = VALIDATION if folder.selects and axis != "sentences" else TEST
        has_axis = [point for point in found[split] if _position(point, axis) is not None]
        for method in _group(has_axis, lambda point: method_label(point.key)):
            lines = [
                line
                for line in _group(method, functools.partial(_line, axis=axis))
                if len(line) > 1
            ]
            if lines:
                caption = f"{method_label(method[0].key)}, by {name}. {_basis(method, split)}"
                yield Picture.of(caption, _draw_curves(_spread(lines, _MOST_LINES), axis))


def _position(point: Point, axis: str) -> float | None:
    if axis != "alpha":
        return getattr(point.key, axis)
    is_alone = point.key.kind.axes == ("alpha",)
    return float(np.mean(point.alphas)) if is_alone and point.alphas else None


def _line(point: Point, axis: str) -> Hashable:
    return point.key if axis == "alpha" else (point.key.without(axis), point.alpha_rank)


def _draw_curves(lines: Sequence[Sequence[Point]], axis: str) -> Figure:
    figure = Figure(figsize=(12, 2.6 + 0.2 * -(-len(lines) // 3)))
    for axes, (name, title) in zip(figure.subplots(1, 4), HEADLINE.items(), strict=True):
        for line in lines:
            x, y = zip(
                *sorted((_position(point, axis), point.scores[name]) for point in line), strict=True
            )
            alphas = [alpha for point in line for alpha in point.alphas if axis != "alpha"]
            label = describe(line[0].key.without(axis), alphas)
            axes.plot(x, y, marker="o", markersize=3, label=label, clip_on=False)
        _scale(
            axes,
            {_position(point, axis) or 0 for line in lines for point in line},
            axis != "anchor",
        )
        axes.set(title=title, xlabel=_AXES[axis], ylim=(0, 100 if name == "acc" else None))
    if (legend := axes.get_legend_handles_labels())[1]:
        figure.legend(*legend, loc="outside lower center", ncols=3)
    return figure


def dimensions(folder: SweepFolder) -> Iterator[Picture]:
    if not (analysis := folder.record.get("analysis")):
        return
    rankings, k = Rankings(folder), analysis["k"]
    settings = [setting for setting in SETTINGS if rankings.languages(setting)]
    yield Picture.of(
        f"Each dimension's absolute difference from the source language (parallel) or from layer "
        f"{analysis['anchor']} (monolingual). The top {k} are red; barred ones are left out.",
        _draw_differences(rankings, settings, k),
    )
    if comparable := [setting for setting in settings if len(rankings.languages(setting)) > 1]:
        chance = k * k / rankings.most(rankings.languages(comparable[0])[0], comparable[0])
        yield Picture.of(
            f"How many of their top {k} dimensions two languages share (chance: {chance:.0f}).",
            _draw_shared(rankings, comparable, k),
        )
    if rankings.languages(*SETTINGS):
        caption = "The share of the top K dimensions that both settings choose."
        yield Picture.of(caption, _draw_agreement(rankings, k))


def _draw_differences(rankings: Rankings, settings: Sequence[str], k: int) -> Figure:
    codes = list(
        dict.fromkeys(code for setting in settings for code in rankings.languages(setting))
    )
    figure = Figure(figsize=(6 * len(settings), 0.6 + 1.1 * len(codes)))
    grid = figure.subplots(len(codes), len(settings), sharex=True, squeeze=False)
    for axes, (code, setting) in zip(grid.flat, itertools.product(codes, settings), strict=True):
        if code in rankings.languages(setting):
            for count, colour in ((rankings.most(code, setting), "#9aa5b4"), (k, "#c43c29")):
                shown = rankings.top(code, setting, count)
                heights = np.abs(rankings.difference(code, setting)[shown])
                axes.vlines(shown, 0, heights, colour, linewidth=0.7)
            axes.set_title(f"{language_name(code)}, {setting}", loc="left", fontsize=9)
            axes.margins(x=0.005, y=0)
    figure.supxlabel("dimension", fontsize=9)
    return figure


def _draw_shared(rankings: Rankings, settings: Sequence[str], k: int) -> Figure:
    side = 1.2 + 0.45 * max(len(rankings.languages(setting)) for setting in settings)
    figure = Figure(figsize=(side * len(settings), side - 0.4))
    for axes, setting in zip(
        figure.subplots(1, len(settings), squeeze=False)[0], settings, strict=True
    ):
        codes = rankings.languages(setting)
        shared = rankings.shared(codes, setting, k)[::-1]
        heat_map(axes, shared, shared.astype(str).tolist(), codes[::-1], codes)
        axes.set(title=setting)
    return figure


def _draw_agreement(rankings: Rankings, k: int) -> Figure:
    codes = rankings.languages(*SETTINGS)
    most = min(rankings.most(code, "parallel") for code in codes)
    ks = sorted({min(max(1, round(k * 2**power)), most) for power in range(-4, 3)})
    figure = Figure(figsize=(6, 3))
    axes, agreements = figure.subplots(), [rankings.agreement(code, ks) for code in codes]
    for code, agreement in zip(codes, agreements, strict=True):
        axes.plot(ks, agreement, linewidth=1, alpha=0.7, label=language_name(code))
    axes.plot(ks, np.mean(agreements, axis=0), "k-o", markersize=3, label="mean", clip_on=False)
    axes.plot(ks, 100 * np.array(ks) / most, ":", color="grey", label="chance")
    _scale(axes, ks, logarithmic=True)
    axes.set(xlabel="K", ylabel="agreement (%)", ylim=(0, 100))
    figure.legend(loc="outside right center")
    return figure


def lenses(folder: SweepFolder) -> Iterator[Picture]:
    for view in folder.record["lens"]:
        lens, cell = (
            Lens(*(view[name] for name in Lens._fields)),
            view["cell"] and Cell(**view["cell"]),
        )
        how = f"steered into {language_name(cell.lang)} ({describe(cell)})" if cell else "unsteered"
        caption = f"Each layer's top token at the end of the first test prompt, {how}."
        yield Picture.of(caption, draw_lens(lens, len(lens.positions)))


def _group(items: Iterable[Point], key: Callable[[Point], Hashable]) -> list[list[Point]]:
    groups: dict[Hashable, list[Point]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _spread(groups: list[list[Point]], most: int) -> list[list[Point]]:
    return groups[:: -(-len(groups) // most)]


def _span(values: Sequence[float]) -> str:
    low, high = min(values), max(values)
    return f"{low:g}" if low == high else f"{low:.2g}–{high:.2g}"


def _basis(group: Sequence[Point], split: str) -> str:
    return f"Each value pools {group[0].n} outputs for {split} sentences, over languages and seeds."


def _scale(axes: Axes, positions: Iterable[float], logarithmic: bool) -> None:
    ticks = sorted(positions)
    places = np.array(ticks, float)
    if logarithmic and ticks[0] > 0 and ticks[-1] > 6 * ticks[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
        places = np.log(places)
    shown = [0]
    for index, place in enumerate(places):
        if place - places[shown[-1]] > np.ptp(places) / 7:  # room for a label
            shown.append(index)
    axes.set_xticks([ticks[n] for n in shown], [f"{ticks[n]:g}" for n in shown])
