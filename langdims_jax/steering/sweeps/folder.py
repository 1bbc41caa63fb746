"""A sweep's folder. Generations are only ever appended, and everything else follows from them."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from langdims_jax.errors import InputError
from langdims_jax.steering.search.choosing import TEST, VALIDATION
from langdims_jax.steering.search.grid import Cell
from langdims_jax.steering.search.search import (
    GENERATIONS,
    MEASUREMENTS,
    open_trials,
)
from langdims_jax.steering.search.trials import Trials
from langdims_jax.steering.sweeps.task import TRANSLATIONS
from langdims_jax.store.files import Fields, write_atomically
from langdims_jax.store.identity import Identity
from langdims_jax.store.journal import absorb_parts, parts_of
from langdims_jax.store.record import Record, claim, read_record

FORMAT, _DIFFERENCES = "langdims-sweep", "differences.safetensors"
RECORD, RESULTS, REPORT = "sweep.json", "results.csv", "report.html"


class SweepFolder:
    """A stored sweep: its `cells`, their `rows`, the `chosen` ones and its `record`."""

    def __init__(self, path: str | os.PathLike[str], claimed: Record | None = None) -> None:
        """Opens a sweep to read it, or with the record that a run has `claimed`, to add to it."""
        self.path, self._claimed = Path(path).expanduser(), claimed
        unreadable = "is missing or damaged, so that is no readable sweep"
        self.record = claimed.fields if claimed else read_record(self.path / RECORD, unreadable)
        if self.record.get("format") != FORMAT:
            raise InputError(f"{self.path} is no sweep.")

    @functools.cached_property
    def journal(self) -> Trials:
        return open_trials(self.path)

    def update(self, **fields: Any) -> None:
        assert self._claimed
        self._claimed.update(**fields)

    def numbers(self, cell: Cell, split: str) -> list[int]:
        """The examples that a cell has an output for."""
        return self.journal.numbers((cell, split))

    def rows(self, cell: Cell, split: str, count: int | None = None) -> Iterator[Fields]:
        """A cell's rows for its first `count` examples, in their order."""
        return self.journal.rows((cell, split), count)

    def cells(self, split: str) -> list[Cell]:
        """In no set order. Test cells that an interrupted run left unfinished are left out."""
        begun = [cell for cell, each in self.journal.groups if each == split]
        if split == VALIDATION:
            return begun
        sizes = self.record["test_sizes"]
        return [cell for cell in begun if len(self.numbers(cell, TEST)) == sizes[cell.lang]]

    @property
    def selects(self) -> bool:
        return self.record["settings"].get("select", False)

    @property
    def chosen(self) -> list[Cell]:
        """The cell that won each contest on the validation sentences."""
        return [Cell(**fields) for fields in self.record["chosen"]]

    @property
    def costs(self) -> dict[Cell, Fields]:
        """Of the tested cells whose cost was measured."""
        return {Cell(**cell): cost for cell, cost in self.record.get("costs", ())}

    @property
    def relevance(self) -> dict[Cell, Fields]:
        """Of the tested cells, if the test is of open prompts."""
        return {Cell(**cell): scores for cell, scores in self.record.get("relevance", ())}

    @property
    def kind(self) -> str:
        """Of its test."""
        return self.record.get("kind", TRANSLATIONS)

    @property
    def differences(self) -> dict[str, np.ndarray]:
        """ "<lang>.<setting>" is what dimensions are ranked by, and "<lang>.barred" is left out."""
        with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError):
            return safetensors.numpy.load_file(self.path / _DIFFERENCES)
        return {}  # a run remakes it

    def add_differences(self, arrays: Mapping[str, np.ndarray]) -> None:
        content = safetensors.numpy.save(self.differences | dict(arrays))
        write_atomically(self.path / _DIFFERENCES, content)


@contextlib.contextmanager
def claim_sweep(path: Path, identity: Identity) -> Iterator[SweepFolder]:
    """Begins a sweep, or takes up one with the same settings, which a run may add to."""
    results = [path / x for x in (GENERATIONS, RESULTS, REPORT, _DIFFERENCES, MEASUREMENTS)]
    results.append(parts_of(path / GENERATIONS))
    with claim(path, identity, path / RECORD, results) as record:
        empty: Fields = {"test_sizes": {}, "chosen": [], "lens": [], "identifiers": {}}
        record.update(**{"format": FORMAT} | empty | record.fields)
        folder = SweepFolder(path, record)
        absorb_parts(folder.journal.path, folder.journal)
        yield folder
        folder.journal.sync()
