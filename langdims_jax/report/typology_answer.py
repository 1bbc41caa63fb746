"""A study's answer in plain words: is it the feature, or the family, the region and the script?"""

import collections
import statistics
from collections.abc import Callable, Sequence

from langdims_jax.store.files import Fields
from langdims_jax.typology.prediction import is_found
from langdims_jax.typology.shuffles import ALPHA, passes
from langdims_jax.typology.strata import Strata
from langdims_jax.typology.study import ModelResult, Study

_NAMED = 5
type Finder = Callable[[Fields, str], bool]


def own_rows(rows: Sequence[Fields], model: ModelResult) -> list[Fields]:
    return [row for row in rows if row["model"] == model.name]


def measures(
    study: Study, model: ModelResult
) -> list[tuple[str, list[Fields], list[Strata], Finder]]:
    """Each measure that was tested: its name, rows, shuffles, and what counts as a finding."""
    design = study.design
    both = [
        ("SVCCA", own_rows(study.features, model), [*design.strata], passes),
        ("Prediction", own_rows(study.predictions, model), [*design.prediction_strata], is_found),
    ]
    return [each for each in both if each[1] and each[2]]  # type: ignore[misc]


def findings(rows: Sequence[Fields], strata: Strata, finder: Finder) -> dict[str, list[int]]:
    """The layers in which each feature is found, the clearest feature first."""
    found = collections.defaultdict(list)
    passing = [row for row in rows if finder(row, strata.prefix)]
    for row in sorted(passing, key=lambda row: -abs(row[f"{strata.prefix}effect"])):
        found[f"{row['feature']} {row['name']}"].append(row["layer"])
    return {name: sorted(layers) for name, layers in found.items()}


def summary_rows(study: Study, model: ModelResult) -> list[Fields]:
    return [
        {
            "measure": name,
            "shuffle": strata.title,
            "features": len({row["feature"] for row in rows}),
            "tested": len({x["feature"] for x in rows if x[f"{strata.prefix}p"] is not None}),
            "movable": statistics.median_low(x[f"{strata.prefix}movable"] for x in rows),
            "found": findings(rows, strata, finder),
            "is_strictest": strata == strictest(all_strata),
        }
        for name, rows, all_strata, finder in measures(study, model)
        for strata in all_strata
    ]


def strictest(strata: Sequence[Strata]) -> Strata:
    return max(strata, key=lambda each: len(each.kinds))


def answer(study: Study, model: ModelResult) -> list[str]:
    rows = summary_rows(study, model)
    strict = [row for row in rows if row["is_strictest"] and row["shuffle"] != Strata().title]
    left = {name for row in strict for name in row["found"]}
    if not any(row["tested"] for row in strict):
        lines = ["These languages are too few to tell a feature from family, area and script."]
    else:
        amount = {0: "no feature stands", 1: "one feature stands"}.get(len(left))
        lines = [
            f"In {model.name}, {amount or f'{len(left)} features stand'} out once values are "
            f"shuffled only {strict[-1]['shuffle']} (p ≤ {ALPHA}, corrected for features and "
            "layers)."
        ]
    for row in strict:
        free = next(x for x in rows if x["measure"] == row["measure"])
        named = [f"{x} in layer {_spans(y)}" for x, y in row["found"].items()][:_NAMED]
        lines.append(
            f"{row['measure']} finds {len(free['found'])} of {free['features']} features against "
            f"free shuffles, and {len(row['found'])} of the {row['tested']} that can be tested "
            f"{row['shuffle']}{': ' * bool(named)}{'; '.join(named)}."
        )
    return lines + _accuracy(own_rows(study.predictions, model))


def _accuracy(rows: Sequence[Fields]) -> list[str]:
    if not rows:
        return []
    layers = sorted({row["layer"] for row in rows})
    means = [statistics.fmean(x["accuracy"] for x in rows if x["layer"] == n) for n in layers]
    majority = statistics.fmean(row["majority"] for row in rows)
    nearest = [row["neighbour"] for row in rows if row["neighbour"] is not None]
    geography = (
        f", and the nearest language of another family {statistics.fmean(nearest):.0%}"
        if nearest
        else ""
    )
    return [
        f"For a held-out family, values are predicted with a mean accuracy from {min(means):.0%} "
        f"(layer {means.index(min(means))}) to {max(means):.0%} (layer {means.index(max(means))}). "
        f"The majority value gets {majority:.0%}{geography}."
    ]


def _spans(layers: Sequence[int]) -> str:
    starts, ends = ([n for n in layers if n + step not in layers] for step in (-1, 1))
    return ", ".join(f"{a}–{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
