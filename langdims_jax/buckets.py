"""Files at gs:// paths, through fsspec. A bucket cannot append or rename, so a command works in a
local copy, whose changes are uploaded every minute and at the end."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from langdims_jax.errors import InputError
from langdims_jax.storage import cache_folder

CHECKPOINTS = "checkpoints"  # a folder that Orbax reads and writes in its real place
_UPLOAD_SECONDS = 60.0
_log = logging.getLogger(__name__)
_originals: dict[str, str] = {}  # by the local path that stands in for each
_mirrors: list[_Mirror] = []


def is_url(place: str) -> bool:
    return place.startswith(("gs://", "file://"))


def original(text: str) -> str:
    """The text, with each local copy named as the user named it."""
    for local, place in _originals.items():
        text = text.replace(local, place)
    return text


def is_working_copy(path: Path) -> bool:
    return any(Path(local).parent in path.parents for local in _originals)


def flush() -> None:
    for mirror in _mirrors:
        mirror.upload()


def fetch(url: str) -> str:
    """A file or folder to read. It is downloaded again only if it has changed."""
    store = _Store(url)
    if not (files := store.files(store.name)):
        raise InputError(f"{url} does not exist.")
    stamp = hashlib.sha256(repr([url, *map(store.stamp, sorted(files))]).encode()).hexdigest()
    root = cache_folder("buckets") / stamp[:16]
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            store.download(files, Path(scratch) / "whole")
            with contextlib.suppress(OSError):  # another process was quicker
                (Path(scratch) / "whole").rename(root)
    _originals[str(root / store.name)] = url.rstrip("/")
    return str(root / store.name)


@contextlib.contextmanager
def working_copy(place: str, keep: bool) -> Iterator[str]:
    """Where to write `place`. Unless `keep`, what is written there is thrown away."""
    with contextlib.ExitStack() as stack:
        local = place
        if is_url(place) or not keep:
            store, scratch = _Store(place), Path(tempfile.mkdtemp(prefix="langdims-")).resolve()
            root, table = scratch / "copy", f"{PurePosixPath(store.name).stem}.csv"
            local = str(root / store.name)
            names = store.name, f"{store.name}.partial", f"{store.name}.meta.json"
            store.download(store.files(*names, table, f"{table}.meta.json"), root)
            stack.enter_context(_Mirror(store, root).running() if keep else _removing(scratch))
        _originals[local] = place.rstrip("/")
        yield local


@contextlib.contextmanager
def probe(beside: str, name: str, make: bool) -> Iterator[Path]:
    """A file that shows whether a folder is shared."""
    path = Path(beside).with_name(f".{name}.probe")
    try:
        if make:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        yield path
    finally:
        if make:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _removing(folder: Path) -> Iterator[None]:
    try:
        yield
    finally:
        shutil.rmtree(folder)


class _Store:
    """The folder that holds a place. Files are named relative to it."""

    def __init__(self, place: str) -> None:
        import fsspec  # kept off the path of --help

        protocol, _, path = place.partition("://") if is_url(place) else ("file", "", place)
        folder, _, self.name = path.rstrip("/").rpartition("/")
        if not self.name or (protocol == "gs" and not folder):
            raise InputError(f"{place} must name a file or folder inside a bucket.")
        self.place, self._folder = place, PurePosixPath(folder or "/")
        options = {"auto_mkdir": True} if protocol == "file" else {"use_listings_cache": False}
        self._system = fsspec.filesystem(protocol, **options)

    def files(self, *names: str) -> list[PurePosixPath]:
        found = (path for name in names for path in self._call("find", name) if path[-1] != "/")
        files = {PurePosixPath(path).relative_to(self._folder) for path in found}
        return [file for file in files if ".." not in file.parts and not _is_draft(file)]

    def stamp(self, file: PurePosixPath) -> str:
        return "" if CHECKPOINTS in file.parts[1:] else f"{file} {self._call('ukey', file)}"

    def download(self, files: list[PurePosixPath], root: Path) -> None:
        """Checkpoints leave only their folders, which show that the output is taken."""
        root.mkdir()
        for file in files:
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            if file.suffix == ".npy" and not is_url(self.place):  # large, and never changed
                (root / file).symlink_to(self._folder / file)
            elif CHECKPOINTS not in file.parts[1:]:
                self._call("get_file", file, str(root / file))

    def upload(self, source: Path, file: PurePosixPath) -> None:
        self._call("put_file", file, source=source)

    def delete(self, file: PurePosixPath) -> None:
        self._call("rm_file", file)

    def _call(self, method: str, file: object, *rest: str, source: Path | None = None) -> Any:
        first = [str(source)] if source else []
        try:
            return getattr(self._system, method)(*first, str(self._folder / str(file)), *rest)
        except Exception as error:  # each of the library's backends has errors of its own
            raise InputError(f"Cannot reach {self.place}: {error}") from error


class _Mirror:
    def __init__(self, store: _Store, root: Path) -> None:
        self._store, self._root, self._lock = store, root, threading.Lock()
        self._sent = self._scan()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """If the last upload fails, the local copy stays."""
        stop, probe = threading.Event(), PurePosixPath(f".{self._store.name}.probe")
        (self._root / probe).touch()
        self._store.upload(self._root / probe, probe)  # so that a read-only bucket fails now
        self._store.delete(probe)

        def repeat() -> None:
            while not stop.wait(_UPLOAD_SECONDS):
                try:
                    self.upload()
                except (InputError, OSError) as error:
                    _log.warning("An upload failed, and will be tried again. %s", error)

        threading.Thread(target=repeat, daemon=True).start()
        _mirrors.append(self)
        try:
            yield
        finally:
            stop.set()
            _mirrors.remove(self)
            try:
                self.upload()
            except InputError as error:
                raise InputError(f"{error} The output is kept in {self._root}.") from error
            shutil.rmtree(self._root.parent)

    def upload(self) -> None:
        """In the order of writing, and deletions last, so that what a kill leaves resumes."""
        with self._lock:
            now, snapshot = self._scan(), self._root.with_name("snapshot")
            for file in sorted(now, key=lambda file: (file.suffix != ".partial", now[file])):
                if self._sent.get(file) != now[file]:
                    try:
                        shutil.copyfile(self._root / file, snapshot)  # it may be growing
                    except FileNotFoundError:  # renamed meanwhile: the next pass is in order again
                        return
                    self._store.upload(snapshot, file)
                    self._sent[file] = now[file]
            for file in self._sent.keys() - now.keys():
                self._store.delete(file)
                del self._sent[file]

    def _scan(self) -> dict[PurePosixPath, tuple[int, int]]:
        found = {}
        for folder, _, names in os.walk(self._root):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    file = PurePosixPath(path.relative_to(self._root))
                    found[file] = status.st_mtime_ns, status.st_size
        return {file: stamp for file, stamp in found.items() if not _is_draft(file)}


def _is_draft(file: PurePosixPath) -> bool:
    return file.name.startswith(".")
