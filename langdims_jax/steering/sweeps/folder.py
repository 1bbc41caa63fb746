"""A sweep's folder. Generations are only ever appended, and everything else follows from them."""

import array
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from langdims_jax.errors import InputError
from langdims_jax.runtime.outputs import (
    Fields,
    append_row,
    prepare_to_append,
    require_same_settings,
    whole_lines,
)
from langdims_jax.steering.grid import Cell
from langdims_jax.storage import write_atomically

FORMAT, VERSION = "langdims-sweep", 1
TEST, VALIDATION = "test", "validation"
RECORD, GENERATIONS, RESULTS, REPORT = (
    "sweep.json",
    "generations.jsonl",
    "results.csv",
    "report.html",
)


class SweepFolder:
    """Memory holds only where each row is in the file."""

    def __init__(self, path: str | os.PathLike[str], record: Fields | None = None) -> None:
        """Opens a sweep, or with a `record` begins one."""
        self.path = Path(path).expanduser()
        try:
            self.record: Fields = record or json.loads((self.path / RECORD).read_bytes())
            version = self.record["version"] if self.record["format"] == FORMAT else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path} holds no readable sweep: {error}") from error
        if version is None or version > VERSION:
            raise InputError(f"{self.path} is no sweep, or comes from a newer langdims.")
        self._offsets: dict[tuple[Cell, str], array.array] = {}
        self._file = self.path / GENERATIONS
        for number, (offset, line) in enumerate(whole_lines(self._file), 1):
            try:
                self._index(json.loads(line), offset)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{self._file}, line {number} is damaged; delete it.") from error

    @classmethod
    def claim(cls, path: Path, settings: Fields, run: Fields) -> SweepFolder:
        """Begins a sweep, or takes up one with the same `settings`, which a run may add to."""
        if (path / RECORD).exists():
            folder = cls(path)
            stored = folder.record["settings"]
            require_same_settings(path, stored, {k: v for k, v in settings.items() if k in stored})
        elif taken := [name for name in (GENERATIONS, RESULTS, REPORT) if (path / name).exists()]:
            raise InputError(f"{path / taken[0]} exists already. Choose another output.")
        else:
            empty: Fields = {"settings": {}, "runs": [], "test_sizes": {}, "chosen": [], "lens": []}
            folder = cls(path, {"format": FORMAT, "version": VERSION, **empty})
        runs, run = folder.record["runs"], json.loads(json.dumps(run))
        folder.update(
            settings=folder.record["settings"] | settings, runs=runs + [run] * (run not in runs)
        )
        prepare_to_append(path / GENERATIONS)
        return folder

    def update(self, **fields: Any) -> None:
        self.record |= fields
        text = json.dumps(self.record, indent=1, ensure_ascii=False)
        write_atomically(self.path / RECORD, text.encode())

    def add(self, row: Fields) -> None:
        self._index(row, append_row(self._file, row))

    def numbers(self, cell: Cell, split: str) -> list[int]:
        """The examples that a cell has an output for."""
        return [n for n, offset in enumerate(self._offsets.get((cell, split), ())) if offset >= 0]

    def rows(self, cell: Cell, split: str, count: int | None = None) -> Iterator[Fields]:
        """A cell's rows for its first `count` examples, in their order."""
        with self._file.open("rb") as file:
            for offset in self._offsets[cell, split][:count]:
                if offset >= 0:
                    file.seek(offset)
                    yield json.loads(file.readline())

    def cells(self, split: str) -> list[Cell]:
        """In no set order. Test cells that an interrupted run left unfinished are left out."""
        begun = [cell for cell, each in self._offsets if each == split]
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
    def differences(self) -> dict[str, np.ndarray]:
        """ "<lang>.<setting>" is what dimensions are ranked by, and "<lang>.barred" is left out."""
        path = self.path / "differences.safetensors"
        return safetensors.numpy.load_file(path) if path.exists() else {}

    def add_differences(self, arrays: Mapping[str, np.ndarray]) -> None:
        content = safetensors.numpy.save(self.differences | dict(arrays))
        write_atomically(self.path / "differences.safetensors", content)

    def _index(self, row: Fields, offset: int) -> None:
        cell = Cell(*(row[name] for name in Cell._fields))
        offsets = self._offsets.setdefault((cell, row["split"]), array.array("q"))
        offsets.extend([-1] * (row["example"] + 1 - len(offsets)))
        offsets[row["example"]] = offset
