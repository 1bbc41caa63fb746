"""Finished rows, appended as JSON Lines and found again by their key."""

import array
import io
import json
import os
import shutil
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from langdims_jax.errors import InputError
from langdims_jax.store import buckets
from langdims_jax.store.files import open_atomically, sync

_SYNC_SECONDS = 1.0  # of work that a power cut may cost
_ABSENT = -1


class Journal[Group: Hashable]:
    """Memory holds only where each row is. A last line that a kill cut short does not count.

    Args:
        key: a row's group, and its number there; None numbers rows as they come.
    """

    def __init__(self, path: Path, key: Callable[[Any], tuple[Group, int | None]]) -> None:
        self.path, self._key, self._synced = path, key, time.monotonic()
        buckets.catch_up(path)
        self._read()

    @property
    def groups(self) -> list[Group]:
        return list(self._offsets)

    def numbers(self, group: Group) -> list[int]:
        return [n for n, offset in enumerate(self._offsets.get(group, ())) if offset != _ABSENT]

    def has(self, group: Group, number: int) -> bool:
        offsets = self._offsets.get(group, ())
        return number < len(offsets) and offsets[number] != _ABSENT

    def rows(self, group: Group, stop: int | None = None, start: int = 0) -> Iterator[Any]:
        """Those of a range of numbers that are there, in their order."""
        if group not in self._offsets:
            return
        with self.path.open("rb") as file:
            for offset in self._offsets[group][start:stop]:
                if offset != _ABSENT:
                    file.seek(offset)
                    yield json.loads(file.readline())

    def add(self, row: Any) -> None:
        line = _encode(row)
        with self.path.open("ab") as file:
            if file.tell() != self._size:
                file.truncate(self._size)
            file.write(line)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                file.flush()
                os.fsync(file.fileno())
                self._synced = time.monotonic()
        self._index(row, len(line))

    def add_if_new(self, row: Any) -> None:
        group, number = self._key(row)
        if number is None or not self.has(group, number):
            self.add(row)

    def sync(self) -> None:
        """Leaves the file, even an empty one, whole on the disk."""
        with self.path.open("ab") as file:
            if file.tell() != self._size:
                file.truncate(self._size)
        sync(self.path)

    def replace(self, rows: Iterable[Any]) -> None:
        with open_atomically(self.path) as file:
            file.writelines(map(_encode, rows))
        self._read()

    def _read(self) -> None:
        self._offsets: dict[Group, array.array] = {}
        self._size = 0
        with self.path.open("rb") if self.path.exists() else io.BytesIO() as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.endswith(b"\n"):
                        self._index(json.loads(line), len(line))
                except (ValueError, LookupError, TypeError) as error:
                    raise InputError(
                        f"{self.path}, line {number} is damaged; delete that line."
                    ) from error

    def _index(self, row: Any, size: int) -> None:
        group, number = self._key(row)
        offsets = self._offsets.setdefault(group, array.array("q"))
        number = len(offsets) if number is None else number
        offsets.extend([_ABSENT] * (number + 1 - len(offsets)))
        offsets[number], self._size = self._size, self._size + size


class Sink(Protocol):
    def add_if_new(self, row: Any) -> None: ...
    def sync(self) -> None: ...


def as_they_come(path: Path) -> Journal[None]:
    return Journal(path, lambda row: (None, None))


def parts_of(path: Path) -> Path:
    """The folder in which each of several hosts keeps its own rows of a file."""
    return path.with_name(path.name + buckets.PARTS)


def absorb_parts(path: Path, into: Sink) -> None:
    """A kill may leave rows in both places, so those that are there already are passed over."""
    if (folder := parts_of(path)).is_dir():
        for part in sorted(folder.glob("*.jsonl")):
            for row in as_they_come(part).rows(None):
                into.add_if_new(row)
        into.sync()
        shutil.rmtree(folder)


def _encode(row: Any) -> bytes:
    line = json.dumps(row, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # some readers end a line at these
        line = line.replace(separator, json.dumps(separator).strip('"'))
    return f"{line}\n".encode()
