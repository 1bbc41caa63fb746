"""A local copy of an output, whose changes are uploaded. Of a file that grows, only its tail is."""

import contextlib
import hashlib
import os
import shutil
import threading
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from langdims_jax.store.remote import TAILS, Remote, base_of, is_draft

_FEWEST_BYTES = 1 << 16  # a smaller file is sent whole
_NEVER_GROW = (".npy", ".safetensors")
type Stamp = tuple[int, int]  # the time of the last change, and the size


class _Sent(NamedTuple):
    stamp: Stamp
    size: int
    digest: bytes | None  # if it may get tails


class Mirror:
    def __init__(self, remote: Remote, root: Path) -> None:
        self.remote, self.root, self._lock = remote, root, threading.Lock()
        self._sent: dict[PurePosixPath, _Sent] = {}
        self._tails: dict[PurePosixPath, set[PurePosixPath]] = {}

    def download(self, *names: str) -> None:
        with self._lock:
            self.remote.download(files := self.remote.files(*names), self.root)
            for file in files:
                if base := base_of(file):
                    self._tails.setdefault(base, set()).add(file)
                elif (path := self.root / file).exists():
                    self._sent[file] = _describe(path, file, _stamp(path))

    def upload(self, is_last: bool = False) -> None:
        """In the order of writing, and deletions last, so that what a kill leaves resumes."""
        with self._lock:
            now, snapshot = self._scan(), self.root.with_name("snapshot")
            for file in sorted(now, key=lambda file: (file.suffix != ".partial", now[file])):
                sent = self._sent.get(file)
                if not sent or sent.stamp != now[file] or (is_last and self._tails.get(file)):
                    try:
                        shutil.copyfile(self.root / file, snapshot)  # it may be growing
                    except FileNotFoundError:  # renamed meanwhile: the next pass is in order again
                        return
                    described = _describe(snapshot, file, now[file])
                    self._send(snapshot, file, is_last)
                    self._sent[file] = described
            for file in (self._sent.keys() | self._tails.keys()) - now.keys():
                self._delete_tails(file)
                if file in self._sent:
                    self.remote.delete(file)
                    del self._sent[file]

    def _send(self, snapshot: Path, file: PurePosixPath, whole: bool) -> None:
        sent = self._sent.get(file)
        if not (sent and sent.digest and _digest(snapshot, sent.size) == sent.digest):
            self._sent.pop(file, None)
            self._delete_tails(file)  # they continue another content
            self.remote.upload(snapshot, file)
        elif whole:
            self.remote.upload(snapshot, file)
            self._delete_tails(file)
        elif snapshot.stat().st_size > sent.size:
            with snapshot.open("rb") as content:
                content.seek(sent.size)
                snapshot.with_name("tail").write_bytes(content.read())
            tail = file.with_name(file.name + TAILS) / f"{sent.size:015}"
            self.remote.upload(snapshot.with_name("tail"), tail)
            self._tails.setdefault(file, set()).add(tail)

    def _delete_tails(self, file: PurePosixPath) -> None:
        for tail in sorted(self._tails.get(file, ()), reverse=True):
            self.remote.delete(tail)
            self._tails[file].remove(tail)

    def _scan(self) -> dict[PurePosixPath, Stamp]:
        found = {}
        for folder, _, names in os.walk(self.root):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    found[PurePosixPath(path.relative_to(self.root))] = _stamp(path)
        return {file: stamp for file, stamp in found.items() if not is_draft(file)}


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def _describe(path: Path, file: PurePosixPath, stamp: Stamp) -> _Sent:
    size = path.stat().st_size
    may_grow = size >= _FEWEST_BYTES and file.suffix not in _NEVER_GROW
    return _Sent(stamp, size, _digest(path, size) if may_grow else None)


def _digest(path: Path, size: int) -> bytes:
    """Of the first `size` bytes."""
    found = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(min(1 << 20, size - file.tell())):
            found.update(block)
    return found.digest()
