"""Outputs that record how they were made, survive a kill, and are never silently overwritten."""

import contextlib
import csv
import hashlib
import importlib.metadata
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

import langdims_jax
from langdims_jax import buckets
from langdims_jax.errors import InputError
from langdims_jax.storage import cache_folder, write_atomically

RECORD_VERSION = 1
Fields = dict[str, Any]


def versions() -> dict[str, str]:
    libraries = ("jax", "flax", "transformers", "tokenizers", "numpy", "sacrebleu")
    found = {name: importlib.metadata.version(name) for name in libraries}
    return {"langdims": langdims_jax.__version__, **found}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def require_same_settings(path: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if changed := [key for key in wanted if digest(stored.get(key)) != digest(wanted[key])]:
        raise InputError(
            f"{path} was made with other settings ({', '.join(changed)}). "
            "Choose another output, or delete this one."
        )


@contextlib.contextmanager
def locked(place: str) -> Iterator[None]:
    """Keeps other runs on this machine away from `place`."""
    lock = filelock.FileLock(cache_folder("locks") / digest(place), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(f"Another run is writing {place}.") from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Checks that `path` can be written, and that nothing else writes it."""
    import jax  # `score` reads rows with this module, and needs no JAX

    if jax.process_count() > 1 and not buckets.is_working_copy(path):
        raise InputError(f"On several hosts, write {path} inside `with shared_output(...)`.")
    if path.parts[:1] == ("gs:",):
        raise InputError("Write to a bucket inside `with shared_output(...)`.")
    if path.exists() and not path.is_file():
        raise InputError(f"The output {path} must be a regular file.")
    with locked(str(path.resolve())):
        try:
            probe = path.with_name(f".{path.name}.probe")
            write_atomically(probe, b"")
            probe.unlink()
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
        yield


def claim(path: Path, settings: Fields, about: Fields, taken: bool) -> None:
    """Records how `path` is made in `<path>.meta.json`. If it is `taken`, that must match."""
    record_path = path.with_name(f"{path.name}.meta.json")
    if not taken:
        record = {"version": RECORD_VERSION, "settings": settings, **about}
        write_atomically(record_path, json.dumps(record, indent=2).encode())
    elif record_path.exists():
        damaged = f"is damaged. Choose another output, or delete {path.name}"
        stored = read_record(record_path, RECORD_VERSION, damaged)["settings"]
        require_same_settings(path, stored, settings)
    else:
        raise InputError(f"{path} exists already. Choose another output, or delete it.")


def read_record(path: Path, version: int, if_unreadable: str) -> Fields:
    """A JSON object of this format version. `if_unreadable` follows the path in that message."""
    try:
        record = json.loads(path.read_bytes())
        found = record["version"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} {if_unreadable}.") from error
    if found != version:
        raise InputError(f"{path} has format version {found}; upgrade langdims to read it.")
    return record


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def is_unfinished(path: Path) -> bool:
    return _journal_path(path).exists()


class RowWriter:
    """Writes JSON Lines in input order, from rows that finish in any order.

    A row that finishes before an earlier one waits in `<out>.partial`, which is removed when the
    file is whole. `<out>.meta.json` holds the settings that a resumed run must match.
    """

    def __init__(self, path: Path, total: int, settings: Fields, about: Fields) -> None:
        self._path, self._journal, self._total = path, _journal_path(path), total
        taken = path.exists() and (has_content(path) or has_content(self._journal))
        claim(path, settings, about, taken)
        if not taken:
            self._journal.write_bytes(b"")
        for file in (path, self._journal):
            prepare_to_append(file)
        self._written = sum(1 for _ in whole_lines(path))
        self._early: dict[int, Fields] = dict(
            json.loads(line) for _, line in whole_lines(self._journal)
        )
        self._drain()

    @property
    def missing(self) -> list[int]:
        return [index for index in range(self._written, self._total) if index not in self._early]

    def add(self, index: int, row: Fields) -> None:
        if index != self._written:
            append_row(self._journal, [index, row])
        self._early[index] = row
        self._drain()

    def _drain(self) -> None:
        while self._written in self._early:
            append_row(self._path, self._early.pop(self._written))
            self._written += 1
        if self._written >= self._total:
            self._journal.unlink(missing_ok=True)


def write_rows(
    path: Path,
    rows: Sequence[Fields],
    settings: Fields,
    about: Fields,
    make_outputs: Callable[[list[int]], Iterable[tuple[int, str]]],
    progress: Callable[[int], object],
) -> int:
    """Writes each row that `path` lacks with its `output`, and returns how many it had already."""
    with exclusive(path):
        writer = RowWriter(path, len(rows), settings, about | {"versions": versions()})
        missing = writer.missing
        progress(len(rows) - len(missing))
        for index, output in make_outputs(missing):
            writer.add(index, {**rows[index], "output": output})
            progress(1)
    return len(rows) - len(missing)


def _journal_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def append_row(path: Path, value: Any) -> int:
    """Adds a line of JSON, and returns its offset."""
    line = json.dumps(value, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # some readers end a line at these
        line = line.replace(separator, json.dumps(separator).strip('"'))
    with path.open("ab") as file:
        offset = file.tell()
        file.write(f"{line}\n".encode())
    return offset


def whole_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line and its offset. A last line that a kill cut short is left out."""
    offset = 0
    with path.open("rb") if path.exists() else io.BytesIO() as file:
        for line in file:
            if line.endswith(b"\n"):
                yield offset, line
                offset += len(line)


def prepare_to_append(path: Path) -> None:
    """Creates the file if need be, and removes a last line that a kill cut short."""
    with path.open("ab") as file:
        file.truncate(sum(len(line) for _, line in whole_lines(path)))


def write_csv(path: Path, rows: Iterable[Fields]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    content = io.StringIO()
    writer = csv.writer(content)
    for number, row in enumerate(rows):
        if not number:
            writer.writerow(row)
        writer.writerow(f"'{x}" if _is_formula(x) else x for x in row.values())
    write_atomically(path, content.getvalue().encode())


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(" \n").startswith(tuple("=+-@\t\r"))
