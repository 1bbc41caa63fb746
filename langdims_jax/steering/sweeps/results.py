"""A sweep's scores: a row for each cell, and the paper's Table 1."""

import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from langdims_jax.metrics.intervals import Bootstrap
from langdims_jax.metrics.questions import question_bootstrap
from langdims_jax.metrics.scores import HEADLINE, pool
from langdims_jax.steering.measure.cost import COST_MEASURES
from langdims_jax.steering.recipe import SETTINGS
from langdims_jax.steering.search.choosing import TEST, VALIDATION
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.sweeps.folder import RESULTS, SweepFolder
from langdims_jax.steering.sweeps.task import GOLD, OPEN
from langdims_jax.store.files import Fields, write_csv
from langdims_jax.store.generations import LENGTH

OVERALL = "overall"
COST_COLUMNS = [f"{side}_{name}" for side in ("target", "source") for name in COST_MEASURES]
AlphaRank = tuple[int, float]  # (0, a listed alpha) or (1, its rank)


class TableRow(NamedTuple):
    """One method at one setting, or at its chosen settings, pooled over seeds."""

    key: Cell  # without language and seed
    cells: list[Cell]
    scores: dict[str, Bootstrap]  # by language, and OVERALL if it has them all


def in_order(cells: Iterable[Cell]) -> list[Cell]:
    def rank(cell: Cell) -> tuple:
        numbers = cell.sentences, cell.k, cell.anchor, cell.layer, cell.alpha, cell.seed
        method = cell.kind.rank, cell.method, (None, *SETTINGS).index(cell.setting)
        return *method, cell.lang, *(number or 0 for number in numbers)

    return sorted(cells, key=rank)


def reported_cells(folder: SweepFolder) -> list[Cell]:
    """The test cells, but for those that a later, larger search no longer chooses."""
    tested = set(folder.cells(TEST))
    return in_order(tested.intersection(folder.chosen) if folder.selects else tested)


def resample(folder: SweepFolder, cells: Sequence[Cell], split: str = TEST) -> Bootstrap:
    rows = (row for cell in cells for row in folder.rows(cell, split))
    return Bootstrap((row["source"], np.array(row["counts"])) for row in rows)


def resample_answers(folder: SweepFolder, cells: Sequence[Cell], split: str = TEST) -> Bootstrap:
    rows = (row for cell in cells for row in folder.rows(cell, split))
    return question_bootstrap([(row["source"], row["success"], row["correct"]) for row in rows])


def results(folder: SweepFolder, splits: Sequence[str] = (TEST, VALIDATION)) -> Iterator[Fields]:
    """The rows of results.csv: each cell's scores, with 95% intervals."""
    chosen, costs, relevance = set(folder.chosen), folder.costs, folder.relevance
    for split in splits:
        for cell in in_order(folder.cells(split)):
            bootstrap = resample(folder, [cell], split)
            row = {**cell._asdict(), "split": split, "chosen": cell in chosen}
            row |= dataclasses.asdict(pool(bootstrap.totals))
            del row["signatures"], row["unreferenced"]
            row |= folder.record.get("identifiers", {}).get(cell.lang, {})
            if split != TEST:
                row["reference_acc"] = None
            ends = [(x["quality"], x.get("finish_reason")) for x in folder.rows(cell, split)]
            qualities, reasons = zip(*ends, strict=True)
            row["cut"] = 100 * reasons.count(LENGTH) / len(reasons) if all(reasons) else None
            row["quality"] = statistics.fmean(qualities)
            for name in HEADLINE:
                _, row[f"{name}_low"], row[f"{name}_high"] = bootstrap.estimate(name)
            if folder.kind == GOLD:
                answers = resample_answers(folder, [cell], split)
                for name in ("correct", "both_right"):
                    row[name], row[f"{name}_low"], row[f"{name}_high"] = answers.estimate(name)
            elif folder.kind == OPEN:
                judged = relevance.get(cell, {}) if split == TEST else {}
                row |= {name: judged.get(name) for name in ("relevance", "steering_score")}
            cost = costs.get(cell, {}) if split == TEST else {}
            yield row | {name: cost.get(name) for name in COST_COLUMNS}


def write_results(folder: SweepFolder) -> None:
    write_csv(folder.path / RESULTS, results(folder))


def table(folder: SweepFolder, with_setting: bool = False) -> Iterator[TableRow]:
    """As in the paper, "overall" pools sentences; it is no mean of languages."""
    cells = reported_cells(folder)
    codes = [code for code in folder.record["test_sizes"] if any(c.lang == code for c in cells)]
    for (key, _), members in by_setting(folder, cells, TEST).items():
        if with_setting and not key.setting:  # only the paper's method has one
            continue
        groups = {code: [cell for cell in members if cell.lang == code] for code in codes}
        # Languages with more seeds than others would weigh more.
        groups[OVERALL] = members if len({len(group) for group in groups.values()}) == 1 else []
        scores = {name: resample(folder, group) for name, group in groups.items() if group}
        yield TableRow(key, members, scores)


def mean_cost(costs: Mapping[Cell, Fields], cells: Sequence[Cell]) -> dict[str, float]:
    """The measures that all these cells have. Perplexities get a geometric mean."""
    columns: dict[str, list] = {
        name: [costs.get(cell, {}).get(name) for cell in cells] for name in COST_COLUMNS
    }
    return {
        name: (statistics.fmean if name.endswith("kl") else statistics.geometric_mean)(values)
        for name, values in columns.items()
        if None not in values
    }


def by_setting(
    folder: SweepFolder, cells: Sequence[Cell], split: str
) -> dict[tuple[Cell, AlphaRank], list[Cell]]:
    """Groups cells over languages and seeds. A method's chosen cells count as one setting."""
    ranks, are_chosen = _alpha_ranks(folder, cells), folder.selects and split == TEST
    groups: dict[tuple[Cell, AlphaRank], list[Cell]] = {}
    for cell in cells:
        key, rank = (cell.contest, (0, 0.0)) if are_chosen else (cell, ranks[cell])
        groups.setdefault((key.without("seed", "alpha")._replace(lang=""), rank), []).append(cell)
    return groups


def _alpha_ranks(folder: SweepFolder, cells: Iterable[Cell]) -> dict[Cell, AlphaRank]:
    """What lines alphas up across cells: a listed one's value, or else its rank from the weakest.

    Alphas that were not listed follow from measurements, and differ by language, layer and seed.
    """
    grids = [run["grid"] for run in folder.record["runs"]]
    listed = {
        alpha for grid in grids for key in ("alphas", "neuron_alphas") for alpha in grid[key] or ()
    }
    siblings: dict[Cell, list[Cell]] = {}
    for cell in cells:
        siblings.setdefault(cell._replace(alpha=None), []).append(cell)
    ranks = {}
    for group in siblings.values():
        is_listed = all(cell.alpha in listed for cell in group)
        for rank, cell in enumerate(sorted(group, key=lambda cell: cell.alpha or 0)):
            ranks[cell] = (0, cell.alpha or 0.0) if is_listed else (1, rank)
    return ranks
