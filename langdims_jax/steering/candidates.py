"""Turns a grid into cells, and fills the axes that it leaves open with each method's likeliest."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from langdims_jax.errors import require_range
from langdims_jax.models.config import DecoderConfig
from langdims_jax.models.sites import LINEAR_SITES
from langdims_jax.steering.evidence import Evidence
from langdims_jax.steering.grid import Cell, Grid
from langdims_jax.steering.methods import derive
from langdims_jax.steering.neurons import LAPE_SITES, neuron_count
from langdims_jax.steering.recipe import METHODS, Recipe

# Likeliest first, which settles ties.
_DEPTHS = (0.66, 0.72, 0.59, 0.78, 0.53)
_STRENGTHS = (1.0, 1.4, 0.7, 1.2, 0.85, 2.0, 0.5)
_NEURON_FACTORS = (1, 2, 0.5, 4, 0.25)
_USUAL_ALPHAS = 3
# Below the fitted strength outputs fall back to English, too seldom for a few sentences to show it.
_DISTILLED_ALPHA, _DISTILLED_SPREAD = 1.2, 0.25  # so from 1 to 1.4
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def default_k(config: DecoderConfig) -> int:
    return max(1, config.width // 10)


def default_anchor(config: DecoderConfig) -> int:
    return 5 * config.layers // 8


class Candidates:
    """Making one checks the grid against the model, and loads no weights."""

    def __init__(
        self, config: DecoderConfig, grid: Grid, recipe: Recipe, codes: Sequence[str]
    ) -> None:
        assert grid.methods and grid.settings
        self._config, self._grid = config, grid
        for layer in grid.layers or ():
            require_range("layer", layer, int(recipe.site == "pre_mlp"), config.layers)
        for k in grid.ks or ():
            require_range("k", k, 1, config.width)
        for anchor in grid.anchors or ():
            require_range("anchor", anchor, 0, config.layers - 1)

        self.contests: list[Cell] = []  # without layer, alpha, k and anchor
        for name, code in itertools.product(grid.methods, codes):
            method = METHODS[name]
            counts = grid.sentences or [recipe.sentences]
            draws = itertools.product(
                [recipe.neuron_sentences] if method.on_neurons else counts,
                grid.seeds or [recipe.seed],
            )
            self.contests += [
                Cell(name, setting, code, sentences=count, seed=seed)
                for count, seed in (draws if method.axes else [(None, None)])
                for setting in (grid.settings if name == "paper" else [None])
            ]
        sizes = {each: len(self._places(each, grid.budget)) for each in self.contests}
        listed = [
            size * len(alphas)
            for each, size in sizes.items()
            if grid.selects
            and "alpha" in METHODS[each.method].axes
            and (alphas := self._listed_alphas(each))
        ]
        self._budget = grid.budget or max(listed, default=_USUAL_ALPHAS * max(sizes.values()))

    def cells(self, contest: Cell, evidence: Evidence) -> list[Cell]:
        """Alphas that are not listed follow from measurements, and fill the budget."""
        places, listed = self._places(contest, self._budget), self._listed_alphas(contest)
        strengths = _strengths(4 * self._budget)  # to spare, since rounding makes some equal
        if "alpha" not in METHODS[contest.method].axes:
            if contest.method == "lape_zero" and self._grid.selects and not self._grid.neuron_ks:
                return self._neuron_places(contest, strengths)[: self._budget]
            return places
        if listed:
            return [place._replace(alpha=alpha) for place in places for alpha in listed]
        if contest.method == "distilled":
            strengths = [strength**_DISTILLED_SPREAD for strength in strengths]
        likeliest = [_likeliest_alpha(place, evidence) for place in places]
        cells = (
            place._replace(alpha=float(f"{strength * alpha:.3g}"))
            for strength in strengths
            for place, alpha in zip(places, likeliest, strict=True)
        )
        return list(dict.fromkeys(cells))[: max(self._budget, len(places))]

    def _listed_alphas(self, contest: Cell) -> Sequence[float] | None:
        if not METHODS[contest.method].on_neurons:
            return self._grid.alphas
        return self._grid.neuron_alphas or (None if self._grid.selects else [1.0])

    def _places(self, contest: Cell, most: int | None) -> list[Cell]:
        """The contest's cells, but for alpha. An axis that is not listed gets `most` values."""
        config, grid, axes = self._config, self._grid, METHODS[contest.method].axes
        if METHODS[contest.method].on_neurons:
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
        """As published: Kojima takes 1,000 from each end of the ranking, and LAPE 1% of all."""
        if contest.method == "kojima":
            most = neuron_count(self._config, LINEAR_SITES) // 2
            published = min(1000, most // 10)
        else:
            most = neuron_count(self._config, LAPE_SITES)
            published = round(most / 100)
        ks = self._grid.neuron_ks or [max(1, round(published * factor)) for factor in factors]
        for k in ks:
            require_range(f"k of {contest.method}", k, 1, most)
        return [contest._replace(k=k) for k in dict.fromkeys(ks)]


def _strengths(count: int) -> Sequence[float]:
    """Further ones spread evenly from 1/4 to 4, so that a larger budget extends a smaller one."""
    further = (4 ** (2 * (n * _GOLDEN_RATIO % 1) - 1) for n in range(count))
    return [*_STRENGTHS, *further][:count]


def _likeliest_alpha(place: Cell, evidence: Evidence) -> float:
    if place.method in ("paper", "random"):
        # The values written are then as large as the mean that the layer has on those dimensions.
        stats, indices = evidence.means(place).target, derive(evidence, place).indices
        norms = np.linalg.norm(stats.means[:, indices], axis=1)
        return norms[place.layer] / np.linalg.norm(stats.final[indices])
    if place.method == "distilled":
        return _DISTILLED_ALPHA
    # ReCoVeR's shifts add up over the blocks.
    return 1.5 / evidence.model.config.layers if place.method == "recover" else 1.0
