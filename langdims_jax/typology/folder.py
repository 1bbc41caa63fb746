"""A study's folder: study.json says how it is made, and scores.jsonl keeps every pair's score."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from langdims_jax.errors import InputError
from langdims_jax.store.files import Fields, write_csv
from langdims_jax.store.identity import Identity
from langdims_jax.store.journal import Journal
from langdims_jax.store.record import Record
from langdims_jax.typology.batched import Pair, PairScore

RECORD, SCORES, REPORT = "study.json", "scores.jsonl", "report.html"
TABLES = ("features", "groups", "predictions", "pairs", "languages", "similarity", "left_out")


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._scores: dict[tuple[int, int], dict[Pair, PairScore]] = collections.defaultdict(dict)
        self.journal = Journal(path / SCORES, self._take_in)

    def scores(self, model: int, layer: int) -> dict[Pair, PairScore]:
        return self._scores[model, layer]

    def save_tables(self, **tables: Iterable[Fields]) -> None:
        self.journal.sync()
        for name in TABLES:
            write_csv(self.path / f"{name}.csv", tables[name])

    def _take_in(self, row: Fields) -> tuple[None, None]:
        groups, ranks = [tuple(group) for group in row["groups"]], row["ranks"]
        self._scores[row["model"], row["layer"]] |= {
            (groups[a], groups[b]): PairScore(score, (ranks[a], ranks[b]))
            for a, b, score in row["pairs"]
        }
        return None, None

    def add(self, model: int, layer: int, scores: Mapping[Pair, PairScore]) -> None:
        ranks = {
            g: rank for pair, x in scores.items() for g, rank in zip(pair, x.ranks, strict=True)
        }
        index = {group: number for number, group in enumerate(ranks)}
        pairs = [[index[a], index[b], found.score] for (a, b), found in scores.items()]
        row = {"groups": list(ranks), "ranks": list(ranks.values()), "pairs": pairs}
        self.journal.add({"model": model, "layer": layer, **row})


@contextlib.contextmanager
def kept_study(
    path: Path, identity: Identity, extent: Fields, vectors: Sequence[Path]
) -> Iterator[Record]:
    """Resumes a study, or extends it with more layers and draws. Other settings are refused."""
    results = [path / name for name in (SCORES, REPORT, *(f"{table}.csv" for table in TABLES))]
    record = Record(path, identity, path / RECORD, results, vectors)
    if record.stored:
        _require_no_less(path, record.stored["extent"], extent)
    with record.kept(extent=extent):
        yield record


def _require_no_less(path: Path, stored: Fields, wanted: Fields) -> None:
    """The tables are rewritten, so a smaller study would lose rows of the stored one."""
    layers = zip(stored["layers"], wanted["layers"], strict=True)
    less = ["layers"] * any(set(old) - set(new) for old, new in layers)
    within = stored.get("within", ["family"] * stored.get("within_families", False))
    stored = stored | {"within": within}
    less += ["draws"] * (wanted["draws"] < stored["draws"])
    less += ["within"] * bool(set(within) - set(wanted["within"]))
    if less:
        had = ", ".join(f"{key}={stored[key]}" for key in less)
        raise InputError(
            f"{path} holds a larger study ({had}). Ask for at least that, or choose another output."
        )
