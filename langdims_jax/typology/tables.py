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
from langdims_jax.typology.svcca import chance_level

Scores = Mapping[Pair, PairScore]


class Null(NamedTuple):
    """One way to shuffle. Its columns start with `prefix`."""

    prefix: str
    draws: list[list[list[Group]]]  # by draw, then feature
    arrangements: list[int]  # by feature

    @classmethod
    def of(cls, design: Design, within_families: bool, draws: int, seed: int) -> Null:
        blocks = [lang.wals.family if within_families else "" for lang in design.languages]
        real = [list(feature.values.values()) for feature in design.features]
        moves = (shuffles.permutation(blocks, seed, draw) for draw in range(draws))
        return cls(
            "family_" if within_families else "",
            [[shuffles.shuffle(groups, moved) for groups in real] for moved in moves],
            [shuffles.count_arrangements(groups, blocks) for groups in real],
        )


def feature_rows(
    design: Design, nulls: Sequence[Null], scores: Scores, samples: int, where: Fields
) -> list[Fields]:
    def mean_score(groups: Sequence[Group]) -> float:
        return statistics.fmean(scores[pair].score for pair in pairs_of(groups))

    real = [list(feature.values.values()) for feature in design.features]
    raw = np.array([mean_score(groups) for groups in real])
    verdicts = {
        null.prefix: shuffles.judge(
            raw, np.array([list(map(mean_score, draw)) for draw in null.draws]).T, null.arrangements
        )
        for null in nulls
    }
    rows = []
    for index, (feature, groups) in enumerate(zip(design.features, real, strict=True)):
        ranks = [scores[pair].ranks for pair in pairs_of(groups)]
        row = {"feature": feature.id, "name": feature.name, "group": feature.group, **where}
        row["svcca"] = float(raw[index])
        for prefix, judged in verdicts.items():
            row |= {prefix + key: value for key, value in judged[index]._asdict().items()}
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
            clear = [row for row in rows if row[f"{prefix}p_corrected"] <= shuffles.ALPHA]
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
    for name, row in design.languages:
        yield {"lang": name, "wals_code": row.id, "wals_name": row.name, "family": row.family}
