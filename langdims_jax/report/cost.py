"""A sweep's language success against the cost of steering."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from langdims_jax.report.page import Picture

_MARKERS = "osD^vP*X<>"


class CostPoint(NamedTuple):
    method: str
    acc: float
    cost: dict[str, float]


def cost_pictures(points: Sequence[CostPoint], source: str) -> Iterator[Picture]:
    if not any(point.cost for point in points):
        return
    panels = {
        "target_perplexity": "perplexity in the target language",
        "source_perplexity": f"perplexity in {source}",
        "source_kl": f"KL in {source} (nats a token)",
    }
    figure, methods = Figure(figsize=(12, 3.6)), dict.fromkeys(point.method for point in points)
    legend = {}
    for axes, (name, title) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        for number, method in enumerate(methods):
            own = [(x.cost[name], x.acc) for x in points if x.method == method and name in x.cost]
            style = _MARKERS[number % len(_MARKERS)]
            if own:
                (legend[method],) = axes.plot(
                    *zip(*own, strict=True), style, color=f"C{number}", clip_on=False
                )
        unsteered = name.replace("_", "_unsteered_")
        if usual := next((x.cost[unsteered] for x in points if unsteered in x.cost), None):
            axes.axvline(usual, color="grey", linestyle=":")
            if axes.get_xlim()[1] > 5 * usual:
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter(LogFormatter())
                axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1.5, 0.4)))
        axes.set(xlabel=title, ylim=(0, 100))
    figure.supylabel("ACC", fontsize=9)
    figure.legend(legend.values(), legend, loc="outside right center")
    caption = (
        "Language success against what steering costs, with a point for each tested setting. "
        "Dotted lines mark the unsteered model. The best settings lie to the upper left."
    )
    yield Picture.of(caption, figure)
