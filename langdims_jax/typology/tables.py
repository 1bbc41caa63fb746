"""From the scores of pairs to the rows of a study's tables."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from langdims_jax.store.files import Fields
from langdims_jax.typology import shuffles
from langdims_jax.typology.batched import Pair, PairScore, pairs_of
from langdims_jax.typology.design import Design, Group
from langdims_jax.typology.strata import KINDS, Room, Strata
from langdims_jax.typology.svcca import chance_level

Scores = Mapping[Pair, PairScore]


class Null(NamedTuple):
    """One way to shuffle. Its columns start with `prefix`."""

    prefix: str
    draws: list[list[list[Group]]]  # by draw, then feature
    rooms: list[Room]  # by feature

    @classmethod
    def of(cls, design: Design, strata: Strata, draws: int, seed: int) -> Null:
        blocks = strata.blocks(design.languages)
        real = [list(feature.values.values()) for feature in design.features]
        moves = (shuffles.permutation(blocks, seed, draw) for draw in range(draws))
        return cls(
            strata.prefix,
            [[shuffles.shuffle(groups, moved) for groups in real] for moved in moves],
            [strata.room(groups, blocks) for groups in real],
        )


def feature_rows(
    design: Design, nulls: Sequence[Null], by_layer: Mapping[int, Scores], samples: int, model: str
) -> list[Fields]:
    """A row for each layer and feature. The correction is for all of them."""

    def mean_scores(sets: Sequence[Sequence[Group]]) -> list[float]:
        return [
            statistics.fmean(scores[pair].score for pair in pairs_of(groups))
            for scores in by_layer.values()
            for groups in sets
        ]

    raw = np.array(mean_scores([list(feature.values.values()) for feature in design.features]))
    verdicts = {
        x.prefix: _judged(raw, np.array([*map(mean_scores, x.draws)]).T, x.rooms * len(by_layer))
        for x in nulls
    }
    rows = []
    for index, (layer, feature) in enumerate(itertools.product(by_layer, design.features)):
        groups = list(feature.values.values())
        ranks = [by_layer[layer][pair].ranks for pair in pairs_of(groups)]
        row: Fields = {"feature": feature.id, "name": feature.name, "group": feature.group}
        row |= {"model": model, "layer": layer, "svcca": float(raw[index])}
        for prefix, judged in verdicts.items():
            row |= {prefix + key: value for key, value in judged[index].items()}
        rows.append(
            row
            | {
                "chance": statistics.fmean(chance_level(each, samples) for each in ranks),
                "mean_rank": float(np.mean(ranks)),
                "values": len(groups),
                "languages": sum(map(len, groups)),
                "sizes": " + ".join(str(len(group)) for group in groups),
            }
        )
    return rows


def _judged(real: np.ndarray, draws: np.ndarray, rooms: Sequence[Room]) -> list[Fields]:
    """A feature that the shuffle hardly moves gets no p-value, and costs the others no power."""
    counts, refused = (
        [room.arrangements for room in rooms],
        dict.fromkeys(("effect", "p", "p_corrected")),
    )
    rows = [verdict._asdict() | refused for verdict in shuffles.judge(real, draws, counts)]
    if tested := [n for n, room in enumerate(rooms) if room.is_enough]:
        verdicts = shuffles.judge(real[tested], draws[tested], [counts[n] for n in tested])
        for index, verdict in zip(tested, verdicts, strict=True):
            rows[index] = verdict._asdict()
    return [row | {"movable": room.movable} for row, room in zip(rows, rooms, strict=True)]


def group_rows(features: Sequence[Fields], nulls: Sequence[Null]) -> Iterator[Fields]:
    """Means over each group's features, and how many of them differ from their shuffles."""
    members: dict[tuple, list[Fields]] = {}
    for row in features:
        members.setdefault((row["group"], row["model"], row["layer"]), []).append(row)
    for (group, model, layer), rows in members.items():
        summary = {"group": group, "model": model, "layer": layer, "features": len(rows)}
        summary["svcca"] = statistics.fmean(row["svcca"] for row in rows)
        for prefix in (null.prefix for null in nulls):
            for key in (f"{prefix}shuffled", f"{prefix}difference"):
                summary[key] = statistics.fmean(row[key] for row in rows)
            clear = [row for row in rows if shuffles.passes(row, prefix)]
            summary[f"{prefix}below"] = sum(row[f"{prefix}difference"] < 0 for row in clear)
            summary[f"{prefix}above"] = sum(row[f"{prefix}difference"] > 0 for row in clear)
        yield summary


def pair_rows(design: Design, scores: Scores, where: Fields) -> Iterator[Fields]:
    for feature in design.features:
        values = sorted(feature.values.items(), key=lambda item: item[1])
        for (a, first), (b, second) in itertools.combinations(values, 2):
            score, ranks = scores[first, second]
            yield {
                "feature": feature.id,
                **where,
                "svcca": score,
                **{"value_a": a, "languages_a": len(first), "rank_a": ranks[0]},
                **{"value_b": b, "languages_b": len(second), "rank_b": ranks[1]},
            }


def language_rows(design: Design) -> Iterator[Fields]:
    for language in design.languages:
        row = {
            "lang": language.name,
            "wals_code": language.wals.id,
            "wals_name": language.wals.name,
        }
        yield row | {kind: getattr(language.wals, kind) for kind in KINDS}
