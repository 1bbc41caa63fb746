"""The figures of a typology study. Scores are drawn in points of 100."""

import collections
import textwrap
from collections.abc import Iterator, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy.cluster import hierarchy

from langdims_jax.report.page import Picture
from langdims_jax.report.typology_answer import measures, strictest
from langdims_jax.store.files import Fields
from langdims_jax.typology.design import Group, group_languages
from langdims_jax.typology.projection import language_tree, tsne_by_value
from langdims_jax.typology.shuffles import ALPHA
from langdims_jax.typology.study import ModelResult, Study

_RED, _GREY = "#b3321e", "#8a94a3"


def last_layer(rows: Sequence[Fields], model: ModelResult) -> list[Fields]:
    return [row for row in rows if (row["model"], row["layer"]) == (model.name, model.layers[-1])]


def overview(study: Study, model: ModelResult) -> Iterator[Picture]:
    """Features by layers: each measure's effect against the free shuffle and the strictest."""
    panels = [
        (name, rows, strata, finder)
        for name, rows, all_strata, finder in measures(study, model)
        for strata in dict.fromkeys((all_strata[0], strictest(all_strata)))
    ]
    if not panels:
        return
    features, depth = sorted(study.design.features, key=lambda x: x.group), len(model.vectors[0])
    line = {feature.id: number for number, feature in enumerate(features)}
    figure = Figure(figsize=(4.2 + 2.1 * len(panels), 1.6 + 0.135 * len(features)))
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    colours = matplotlib.colormaps["RdBu_r"].with_extremes(bad="#a3a3a3")
    for axes, (name, rows, strata, finder) in zip(grid, panels, strict=True):
        effects = np.full((len(features), depth), np.nan)
        for row in (row for row in rows if row[f"{strata.prefix}effect"] is not None):
            effects[line[row["feature"]], row["layer"]] = row[f"{strata.prefix}effect"]
        # A feature that the model reflects lowers SVCCA.
        signed = -effects if name == "SVCCA" else effects
        image = axes.imshow(signed, cmap=colours, vmin=-6, vmax=6, aspect="auto")
        found = [row for row in rows if finder(row, strata.prefix)]
        axes.scatter([x["layer"] for x in found], [line[x["feature"]] for x in found], 7, "k")
        axes.set(title=f"{name}\n{textwrap.fill(strata.title, 24)}", xlabel="layer")
        axes.set_xticks(range(0, depth, -(-depth // 7)))
        axes.tick_params(length=0)
    labels = [textwrap.shorten(f"{x.id} {x.name}", 52, placeholder="…") for x in features]
    grid[0].set_yticks(range(len(features)), labels, fontsize=7)
    figure.colorbar(image, ax=grid, shrink=min(1, 20 / len(features)), label="standard deviations")
    caption = (
        f"{model.name}: how far each feature stands out from its shuffles. Red means that the "
        "model reflects it, a dot marks a finding, and grey was not tested."
    )
    yield Picture.of(caption, figure)


def differences(study: Study, model: ModelResult) -> Picture:
    rows = sorted(last_layer(study.features, model), key=lambda row: row["difference"])
    columns = 1 + (len(rows) > 30)
    height = -(-len(rows) // columns)
    figure = Figure(figsize=(6.2 * columns, 0.8 + 0.17 * height))
    for column, axes in enumerate(figure.subplots(1, columns, sharex=True, squeeze=False)[0]):
        part = rows[column * height :][:height]
        places, spread = range(len(part)), np.array([200 * row["shuffled_sd"] for row in part])
        colours = [_RED if row["p_corrected"] <= ALPHA else "#4a5565" for row in part]
        axes.barh(places, 2 * spread, left=-spread, color="#e0e5ec")
        axes.scatter([100 * row["difference"] for row in part], places, 16, colours, zorder=3)
        axes.axvline(0, color=_GREY, linewidth=0.8)
        labels = [
            textwrap.shorten(f"{x['feature']} {x['name']}", 46, placeholder="…") for x in part
        ]
        axes.set_yticks(places, labels, fontsize=7.5)
        axes.set(ylim=(height - 0.4, -0.6), xlabel="real minus shuffled")
    caption = (
        f"{model.name}, layer {model.layers[-1]}: each feature's score minus that of its shuffles. "
        "Bars are two standard deviations of the shuffles; red is significant after correction."
    )
    return Picture.of(caption, figure)


def sizes(study: Study, model: ModelResult) -> Picture:
    rows = last_layer(study.features, model)
    noise = [np.mean([1 / len(x) for x in each.values.values()]) for each in study.design.features]
    figure = Figure(figsize=(5.5, 3.6))
    axes = figure.subplots()
    for key, label, colour in (("shuffled", "shuffled", _GREY), ("svcca", "real", _RED)):
        if key in rows[0]:
            axes.scatter(noise, [100 * row[key] for row in rows], 14, colour, label=label)
    axes.set(xlabel="mean of 1 / languages, over the feature's values", ylabel="SVCCA")
    axes.legend()
    caption = f"{model.name}, layer {model.layers[-1]}: raw scores by the sizes of the groups."
    return Picture.of(caption, figure)


def by_layer(study: Study, model: ModelResult) -> Picture:
    labels = {"difference": "real minus shuffled", "svcca": "raw SVCCA"}
    keys = [key for key in labels if key in study.groups[0]]
    curves = collections.defaultdict(list)
    for row in study.groups:
        if row["model"] == model.name:
            curves[row["group"]].append(row)
    figure = Figure(figsize=(2 + 4.5 * len(keys), 3.6))
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        lines = [
            axes.plot(
                model.layers, [100 * row[key] for row in rows], "-o" if n < 10 else "--o", ms=3
            )
            for n, rows in enumerate(curves.values())
        ]
        axes.set(
            xlabel="layer", ylabel=labels[key], xticks=model.layers[:: -(-len(model.layers) // 16)]
        )
    figure.legend([line for (line,) in lines], list(curves), loc="outside right center")
    return Picture.of(f"{model.name}: each group by layer.", figure)


def two_models(study: Study) -> Picture:
    key = "difference" if "difference" in study.features[0] else "svcca"
    first, second = (last_layer(study.features, model) for model in study.models)
    x, y = (np.array([100 * row[key] for row in rows]) for rows in (first, second))
    figure = Figure(figsize=(5, 4.6))
    axes = figure.subplots()
    axes.scatter(x, y, 14, _RED)
    axes.axline((x.mean(), x.mean()), slope=1, color=_GREY, linewidth=0.8)
    for index in np.argsort(-abs(x - y))[:8]:
        label = first[index]["feature"]
        axes.annotate(label, (x[index], y[index]), (3, 3), textcoords="offset points", fontsize=8)
    labels = [f"{model.name}, layer {model.layers[-1]}" for model in study.models]
    axes.set(xlabel=labels[0], ylabel=labels[1])
    what = "score minus that of its shuffles" if key == "difference" else "raw score"
    return Picture.of(f"Each feature's {what}, in both models. On the line they agree.", figure)


def languages(study: Study, model: ModelResult) -> Iterator[Picture]:
    if model.similarity is None:
        return
    rows, side = study.design.languages, max(3.5, 0.135 * len(study.design.languages))
    figure = Figure(figsize=(1.25 * side + 3, side + 0.6))
    tree, grid = figure.subplots(1, 2, width_ratios=(1, 4))
    drawn = hierarchy.dendrogram(
        language_tree(model.similarity),
        ax=tree,
        orientation="left",
        no_labels=True,
        link_color_func=lambda _: "#4a5565",
    )
    order, heights = drawn["leaves"], np.ravel(drawn["dcoord"])
    lowest = heights[heights > 0].min(initial=heights.max())
    tree.set_xlim(heights.max() + 1e-3, lowest - 0.1 * (heights.max() - lowest))
    tree.set_axis_off()
    scores = 100 * np.where(np.eye(len(rows)), np.nan, model.similarity)[np.ix_(order, order)]
    image = grid.imshow(scores, cmap="Blues", origin="lower", aspect="auto")
    names = [f"{rows[n].wals.name} ({rows[n].wals.family})" for n in order]
    grid.set_yticks(range(len(rows)), names, fontsize=7)
    grid.set_xticks(range(len(rows)), [rows[n].name for n in order], fontsize=7, rotation=90)
    grid.tick_params(length=0)
    grid.spines[:].set_visible(False)
    figure.colorbar(image, ax=grid, shrink=0.4, label="SVCCA")
    caption = f"{model.name}, layer {model.layers[-1]}: every two languages, by average linkage."
    yield Picture.of(caption, figure)


def maps(
    study: Study, model: ModelResult, feature: str, layers: Sequence[int]
) -> Iterator[Picture]:
    held = group_languages(study.wals, study.design.languages, feature)
    values: dict[str, Group] = {value: group for value, group in held.items() if len(group) > 1}
    if len(values) < 2:
        return
    columns, seed = min(4, len(layers)), study.record["settings"]["seed"]
    rows = -(-len(layers) // columns)
    figure = Figure(figsize=(max(6, 3.1 * columns), 3 * rows + 0.6))
    for place, layer in enumerate(layers, 1):
        axes = figure.add_subplot(rows, columns, place)
        points = tsne_by_value(model.vectors, list(values.values()), layer, seed)
        marks = [axes.scatter(x, y, 7, alpha=0.7, linewidths=0) for x, y in points.mT]
        axes.set(title=f"layer {layer}", xticks=[], yticks=[])
    labels = [f"{value} ({len(group)} languages)" for value, group in values.items()]
    figure.legend(marks, labels, loc="outside lower center", ncols=columns, markerscale=2.5)
    name = study.wals.features[feature].name
    yield Picture.of(f"{model.name}: t-SNE of {feature}, {name}.", figure)
