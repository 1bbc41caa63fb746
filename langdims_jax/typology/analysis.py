"""What a typology study measures. This module imports no JAX, so flags are checked at once."""

import dataclasses
from collections.abc import Mapping, Sequence

from langdims_jax.errors import InputError, require_range
from langdims_jax.runtime.states.pooling import MEAN, Pooling
from langdims_jax.typology.strata import Strata

VARIANCE = 0.99
PICTURED = ("81A", "138A")  # the paper's two t-SNE figures
CPU_DRAWS, ACCELERATOR_DRAWS = 20, 50


def require_variance(variance: float) -> None:
    require_range("variance", variance, 0.01, 0.999)  # float32 cannot place weaker directions


@dataclasses.dataclass(frozen=True)
class Analysis:
    """The choices of a study.

    Attributes:
        layers: those that SVCCA scores, or "all". By default all, or the last where a CPU would
            take over about ten minutes. Prediction always takes every layer.
        features: WALS ids such as 81A. By default those of `groups`, or else all.
        groups: features by group name, in place of the areas of WALS.
        matches: the WALS code of a language, in place of the automatic match.
        strict: drop a feature if one language alone has one of its values, as the paper does.
            Otherwise only that value is dropped.
        variance: the share of variance that SVCCA keeps.
        draws: how many shuffles of each feature; 0 for none. The default suits the device.
        within: more shuffles, each of which keeps some confounds fixed: "family", "genus", "area",
            "script", or several joined by "+". By default one, "family+area+script".
        within_families: adds "family" to those.
        sentences: use only the first so many.
    """

    layers: Sequence[int] | str | None = None
    features: Sequence[str] | None = None
    groups: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    matches: Mapping[str, str] = dataclasses.field(default_factory=dict)
    strict: bool = False
    variance: float = VARIANCE
    draws: int | None = None
    within_families: bool = False
    seed: int = 0
    sentences: int | None = None
    pooling: Pooling = MEAN
    within: Sequence[str] | str | None = None

    def __post_init__(self) -> None:
        require_variance(self.variance)
        require_range("seed", self.seed, 0)
        if self.draws:
            require_range("draws", self.draws, 5, 10_000)
        if self.strata and self.draws == 0:
            raise InputError("Shuffling within families, areas or scripts needs draws.")
        if isinstance(self.features, str):
            object.__setattr__(self, "features", [self.features])

    @property
    def strata(self) -> list[Strata]:
        """Those that were asked for."""
        names = self.within.split(",") if isinstance(self.within, str) else self.within or ()
        return [Strata.named(x) for x in (*["family"] * self.within_families, *names) if x.strip()]

    def layers_of(self, depth: int, is_dear: bool = False) -> list[int]:
        if self.layers is None and is_dear:
            return [depth]
        if self.layers in (None, "all"):
            return list(range(depth + 1))
        if isinstance(self.layers, str) or not self.layers:
            raise InputError(f'layers is {self.layers!r}, but must be some numbers or "all".')
        for layer in self.layers:
            require_range("A layer", layer, 0, depth)
        return sorted(set(self.layers))
