"""A study's folder: study.json says how it is made, and scores.jsonl keeps every pair's score."""

import collections
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from langdims_jax.errors import InputError
from langdims_jax.runtime.outputs import (
    Fields,
    append_row,
    prepare_to_append,
    read_record,
    require_same_settings,
    whole_lines,
    write_csv,
)
from langdims_jax.storage import write_atomically
from langdims_jax.typology.batched import Pair, PairScore

VERSION = 1
RECORD, SCORES, REPORT = "study.json", "scores.jsonl", "report.html"
TABLES = ("features", "groups", "pairs", "languages", "similarity", "left_out")


class StudyFolder:
    """Resumes a study, or extends it with more layers and draws. Other settings are refused."""

    def __init__(self, path: Path, settings: Fields, extent: Fields, about: Fields) -> None:
        self.path, self._has_begun, runs = path, False, []
        if (path / RECORD).exists():
            stored = read_record(path / RECORD, VERSION, "is damaged, or not the record of a study")
            require_same_settings(path, stored["settings"], settings)
            _require_no_less(path, stored["extent"], extent)
            runs = [run for run in stored["runs"] if run != json.loads(json.dumps(about))]
        else:
            names = (SCORES, REPORT, *(f"{table}.csv" for table in TABLES))
            if taken := [name for name in names if (path / name).exists()]:
                raise InputError(f"{path / taken[0]} exists already. Choose another output.")
        self.record = {
            "version": VERSION,
            "settings": settings,
            "extent": extent,
            "runs": [*runs, about],
        }
        self._scores: dict[tuple[int, int], dict[Pair, PairScore]] = collections.defaultdict(dict)
        for number, (_, line) in enumerate(whole_lines(path / SCORES), 1):
            try:
                row = json.loads(line)
                groups = [tuple(group) for group in row["groups"]]
                self._scores[row["model"], row["layer"]] |= {
                    (groups[a], groups[b]): PairScore(score, (row["ranks"][a], row["ranks"][b]))
                    for a, b, score in row["pairs"]
                }
            except (ValueError, LookupError, TypeError) as error:
                raise InputError(
                    f"{path / SCORES}, line {number} is damaged; delete it."
                ) from error

    def scores(self, model: int, layer: int) -> dict[Pair, PairScore]:
        return self._scores[model, layer]

    def save_tables(self, **tables: Iterable[Fields]) -> None:
        self._begin()
        for name in TABLES:
            write_csv(self.path / f"{name}.csv", tables[name])

    def _begin(self) -> None:
        """The folder is claimed by its first result, so a refused run leaves it free."""
        if not self._has_begun:
            write_atomically(self.path / RECORD, json.dumps(self.record).encode())
            prepare_to_append(self.path / SCORES)
            self._has_begun = True

    def add(self, model: int, layer: int, scores: Mapping[Pair, PairScore]) -> None:
        self._begin()
        ranks = {
            g: rank for pair, x in scores.items() for g, rank in zip(pair, x.ranks, strict=True)
        }
        index = {group: number for number, group in enumerate(ranks)}
        pairs = [[index[a], index[b], found.score] for (a, b), found in scores.items()]
        row = {"groups": list(ranks), "ranks": list(ranks.values()), "pairs": pairs}
        append_row(self.path / SCORES, {"model": model, "layer": layer, **row})
        self._scores[model, layer] |= scores


def _require_no_less(path: Path, stored: Fields, wanted: Fields) -> None:
    """The tables are rewritten, so a smaller study would lose rows of the stored one."""
    layers = zip(stored["layers"], wanted["layers"], strict=True)
    less = ["layers"] * any(set(old) - set(new) for old, new in layers)
    less += [key for key in ("draws", "within_families") if wanted[key] < stored[key]]
    if less:
        had = ", ".join(f"{key}={stored[key]}" for key in less)
        raise InputError(
            f"{path} holds a larger study ({had}). Ask for at least that, or choose another output."
        )
