"""Turns a grid into cells, and fills the axes that it leaves open with each method's likeliest."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from langdims_jax.errors import require_range
from langdims_jax.models.decoder.config import DecoderConfig
from langdims_jax.steering.measure.measurements import Measurements
from langdims_jax.steering.methods import get_method
from langdims_jax.steering.search.grid import Cell, Grid

# Likeliest first, which settles ties.
_DEPTHS = (0.66, 0.72, 0.59, 0.78, 0.53)
_STRENGTHS = (1.0, 1.4, 0.7, 1.2, 0.85, 2.0, 0.5)
_NEURON_FACTORS = (1, 2, 0.5, 4, 0.25)
_USUAL_ALPHAS = 3
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def default_k(config: DecoderConfig) -> int:
    return max(1, config.width // 10)


def default_anchor(config: DecoderConfig) -> int:
    return 5 * config.layers // 8


class Unlisted(NamedTuple):
    """The choices of a `Recipe` that stand where a grid lists none, or that limit it."""

    sentences: int
    neuron_sentences: int
    seed: int
    site: str


class Candidates:
    """Making one checks the grid against the model, and loads no weights."""

    def __init__(
        self, config: DecoderConfig, grid: Grid, usual: Unlisted, codes: Sequence[str]
    ) -> None:
        assert grid.methods and grid.settings
        self._config, self._grid = config, grid
        for layer in grid.layers or ():
            require_range("layer", layer, int(usual.site == "pre_mlp"), config.layers)
        for k in grid.ks or ():
            require_range("k", k, 1, config.width)
        for anchor in grid.anchors or ():
            require_range("anchor", anchor, 0, config.layers - 1)

        self.contests: list[Cell] = []  # without layer, alpha, k and anchor
        for name, code in itertools.product(grid.methods, codes):
            method = get_method(name)
            counts = grid.sentences or [usual.sentences]
            draws = itertools.product(
                [usual.neuron_sentences] if method.on_neurons else counts,
                grid.seeds or [usual.seed],
            )
            self.contests += [
                Cell(name, setting, code, sentences=count, seed=seed)
                for count, seed in (draws if method.axes else [(None, None)])
                for setting in (grid.settings if "setting" in method.axes else [None])
            ]
        sizes = {each: len(self._places(each, grid.budget)) for each in self.contests}
        listed = [
            size * len(alphas)
            for each, size in sizes.items()
            if grid.selects and "alpha" in each.kind.axes and (alphas := self._listed_alphas(each))
        ]
        self._budget = grid.budget or max(listed, default=_USUAL_ALPHAS * max(sizes.values()))

    def cells(self, contest: Cell, measured: Measurements) -> list[Cell]:
        """Alphas that are not listed follow from measurements, and fill the budget."""
        places, listed = self._places(contest, self._budget), self._listed_alphas(contest)
        strengths = _strengths(4 * self._budget)  # to spare, since rounding makes some equal
        if "alpha" not in contest.kind.axes:
            if contest.kind.on_neurons and self._grid.selects and not self._grid.neuron_ks:
                return self._neuron_places(contest, strengths)[: self._budget]
            return places
        if listed:
            return [place._replace(alpha=alpha) for place in places for alpha in listed]
        guess, spread = contest.kind.likeliest_alpha, contest.kind.spread
        likeliest = [guess(measured, place) if guess else 1.0 for place in places]
        cells = (
            place._replace(alpha=float(f"{strength**spread * alpha:.3g}"))
            for strength in strengths
            for place, alpha in zip(places, likeliest, strict=True)
        )
        return list(dict.fromkeys(cells))[: max(self._budget, len(places))]

    def measured_for(self, contest: Cell) -> list[Cell]:
        """Cells that need all of a contest's measurements. One pass measures neurons for any k."""
        places = self._places(contest, self._budget)
        patterns = dict.fromkeys(place.pattern for place in places)
        return places[:1] if contest.kind.on_neurons else list(patterns)

    def _listed_alphas(self, contest: Cell) -> Sequence[float] | None:
        if not contest.kind.on_neurons:
            return self._grid.alphas
        return self._grid.neuron_alphas or (None if self._grid.selects else [1.0])

    def _places(self, contest: Cell, most: int | None) -> list[Cell]:
        """The contest's cells, but for alpha. An axis that is not listed gets `most` values."""
        config, grid, axes = self._config, self._grid, contest.kind.axes
        if contest.kind.on_neurons:
            return self._neuron_places(contest, _NEURON_FACTORS[: most if grid.selects else 1])
        # An edit after the last block would reach no later token through attention.
        usual = [max(1, min(round(share * config.layers), config.layers - 1)) for share in _DEPTHS]
        layers = grid.layers or list(dict.fromkeys(usual))[:most]
        ks, anchors = grid.ks or [default_k(config)], grid.anchors or [default_anchor(config)]
        return [
            contest._replace(layer=layer, k=k, anchor=anchor)
            for k in (ks if "k" in axes else [None])
            for anchor in (anchors if contest.setting == "monolingual" else [None])
            for layer in (layers if "layer" in axes else [None])
        ]

    def _neuron_places(self, contest: Cell, factors: Sequence[float]) -> list[Cell]:
        assert contest.kind.neuron_ks
        published, most = contest.kind.neuron_ks(self._config)
        ks = self._grid.neuron_ks or [max(1, round(published * factor)) for factor in factors]
        for k in ks:
            require_range(f"k of {contest.method}", k, 1, most)
        return [contest._replace(k=k) for k in dict.fromkeys(ks)]


def _strengths(count: int) -> Sequence[float]:
    """Further ones spread evenly from 1/4 to 4, so that a larger budget extends a smaller one."""
    further = (4 ** (2 * (n * _GOLDEN_RATIO % 1) - 1) for n in range(count))
    return [*_STRENGTHS, *further][:count]
