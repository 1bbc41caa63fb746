"""A file of generations: each input row with its output, as JSON Lines in input order."""

import collections
import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from langdims_jax.errors import InputError
from langdims_jax.store.files import Fields
from langdims_jax.store.identity import Identity, digest
from langdims_jax.store.journal import Journal, Sink, absorb_parts, as_they_come, parts_of
from langdims_jax.store.record import claim, record_path

STOP, LENGTH = "stop", "length"
_ADDED = ("output", "finish_reason", "output_tokens", "output_log_probs")
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".tmx", ".gz", ".zip")


class Output(str):
    """A generated text. Its `finish_reason` is "stop", or "length" if a limit cut it short.

    If they were asked for, it has its `tokens` and their `log_probs`.
    """

    finish_reason: str
    tokens: list[int] | None
    log_probs: list[float] | None

    def __new__(
        cls,
        text: str,
        finish_reason: str = STOP,
        tokens: list[int] | None = None,
        log_probs: list[float] | None = None,
    ) -> Self:
        output = super().__new__(cls, text)
        output.finish_reason, output.tokens, output.log_probs = finish_reason, tokens, log_probs
        return output

    @property
    def parts(self) -> list[Any]:
        """The arguments that make it again."""
        scores = [] if self.log_probs is None else [self.tokens, self.log_probs]
        return [str(self), self.finish_reason, *scores]


def with_output(row: Fields, output: Output) -> Fields:
    """An input column named like one that is added is kept, as `input_output`, say."""
    row, added = dict(row), dict(zip(_ADDED, output.parts, strict=False))
    for name in filter(row.__contains__, added):
        free = next(x for n in itertools.count(1) if (x := "input_" * n + name) not in row)
        row[free] = row.pop(name)
    return row | added


def is_unfinished(path: Path) -> bool:
    return _partial(path).exists()


def require_json_lines(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS and not record_path(path).exists():
        raise InputError(f"Outputs are written as JSON Lines; name {path} {path.stem}.jsonl.")


def read_generations(path: Path) -> Iterable[Fields]:
    return as_they_come(path).rows(None)


type Pool = Callable[[Path, Sink], contextlib.AbstractContextManager[Callable[[Any], None]]]
"""Gives the function that takes this process's rows of a file. In the end the sink has them all."""


def write_generations(
    path: Path,
    inputs: Sequence[Fields],
    identity: Identity,
    make_outputs: Callable[[list[int]], Iterable[tuple[int, Output]]],
    pool: Pool = lambda path, sink: contextlib.nullcontext(sink.add_if_new),
    progress: Callable[[int], object] = lambda count: None,
) -> int:
    """Makes the rows that `path` lacks, and returns how many it had already."""
    require_json_lines(path)
    # Deleting the file starts again.
    results = [path, _partial(path), parts_of(path)] if path.exists() else [path]
    with claim(path, identity, results=results) as record:
        if not record.stored:
            _partial(path).unlink(missing_ok=True)
            shutil.rmtree(parts_of(path), ignore_errors=True)
        absorb_parts(path, writer := RowWriter(path, inputs))
        missing = writer.missing
        progress(len(inputs) - len(missing))
        with pool(path, writer) as add:
            for index, output in make_outputs(missing):
                add([index, with_output(inputs[index], output)])
                progress(1)
    return len(inputs) - len(missing)


class RowWriter:
    """A row that finishes before an earlier one waits in `<out>.partial`, which is there for as
    long as the file is unfinished."""

    def __init__(self, path: Path, inputs: Sequence[Fields]) -> None:
        self._total, self._file = len(inputs), as_they_come(path)
        self._journal = Journal(_partial(path), lambda entry: (None, entry[0]))
        stored = list(self._file.rows(None))
        places = _places(path, stored, inputs)
        self._written = sum(place == number for number, place in enumerate(places))
        for place, row in list(zip(places, stored, strict=True))[self._written :]:
            self._journal.add([place, row])
        self._journal.sync()
        if self._written < len(stored):  # rows were deleted, so those after them wait again
            self._file.replace(stored[: self._written])
        self._file.sync()
        self._early: dict[int, Fields] = dict(self._journal.rows(None))
        self._drain()

    @property
    def missing(self) -> list[int]:
        return [index for index in range(self._written, self._total) if index not in self._early]

    def add(self, index: int, row: Fields) -> None:
        if index != self._written:
            self._journal.add([index, row])
        self._early[index] = row
        self._drain()

    def add_if_new(self, row: Any) -> None:
        if row[0] >= self._written and row[0] not in self._early:
            self.add(*row)

    def sync(self) -> None:
        self._file.sync()
        if self._written < self._total:
            self._journal.sync()

    def _drain(self) -> None:
        while self._written in self._early:
            self._file.add(self._early.pop(self._written))
            self._written += 1
        if self._written == self._total:
            self._file.sync()
            self._journal.path.unlink()


def _places(path: Path, stored: Sequence[Fields], inputs: Sequence[Fields]) -> list[int]:
    """Which input each stored row answers."""

    def key(row: Fields) -> str:
        return digest({k: v for k, v in row.items() if k.replace("input_", "") not in _ADDED})

    found, keys = list(map(key, stored)), list(map(key, inputs)) if stored else []
    waiting = enumerate(keys)
    places = [next((n for n, own in waiting if own == each), -1) for each in found]
    doubtful = [line for line, place in enumerate(places) if place < 0]
    if not is_unfinished(path):  # of inputs that are alike, there is no telling which row is gone
        gone = collections.Counter(keys) - collections.Counter(found)
        doubtful += [line for line, each in enumerate(found) if each in gone]
    if doubtful:
        raise InputError(
            f"{path} was edited: its rows no longer follow the prompts from line "
            f"{min(doubtful) + 1} on. Delete those lines, or choose another output."
        )
    return places


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")
