"""Files at gs:// paths, through fsspec. A bucket cannot append or rename, so a command works in a
local copy, whose changes are uploaded every minute and at the end."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from langdims_jax.errors import InputError
from langdims_jax.store.cache import cache_folder
from langdims_jax.store.files import publish_folder
from langdims_jax.store.lock import locked

CHECKPOINTS = "checkpoints"  # a folder that Orbax reads and writes in its real place
_UPLOAD_SECONDS = 60.0
_RENEW_SECONDS = 15.0  # a lock in a bucket is stale once it has missed three renewals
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
    files += store.files(*_companions(store.name))
    stamp = hashlib.sha256(repr([url, *map(store.stamp, sorted(files))]).encode()).hexdigest()
    root = cache_folder("buckets") / stamp[:16]
    if not root.exists():
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            store.download(files, Path(scratch) / "whole")
            with contextlib.suppress(OSError):  # another process was quicker
                publish_folder(Path(scratch) / "whole", root)
    _originals[str(root / store.name)] = url.rstrip("/")
    return str(root / store.name)


@contextlib.contextmanager
def working_copy(place: str, keep: bool) -> Iterator[str]:
    """Where to write `place`. Unless `keep`, what is written there is thrown away."""
    with contextlib.ExitStack() as stack:
        local = place
        if is_url(place) or not keep:
            store = _Store(place)
            if keep:
                stack.enter_context(store.locked())
            scratch = Path(tempfile.mkdtemp(prefix="langdims-")).resolve()
            root, table = scratch / "copy", f"{PurePosixPath(store.name).stem}.csv"
            local = str(root / store.name)
            names = store.name, *_companions(store.name), table, *_companions(table)
            store.download(store.files(*names), root)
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


def _companions(name: str) -> tuple[str, str]:
    """What says whether a file is finished, and how it was made."""
    return f"{name}.partial", f"{name}.meta.json"


@contextlib.contextmanager
def _repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            try:
                action()
            except (InputError, OSError) as error:
                _log.warning("An upload failed, and will be tried again. %s", error)

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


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

    def locked(self) -> contextlib.AbstractContextManager[None]:
        is_bucket = self.place.startswith("gs://")
        return self._leased() if is_bucket else locked(Path(self._folder / self.name))

    @contextlib.contextmanager
    def _leased(self) -> Iterator[None]:
        """No lock in a bucket ends with its process, so the holder keeps rewriting it."""
        file = PurePosixPath(f".{self.name}.lock")

        def renew(mode: str = "overwrite") -> None:
            self._call("pipe_file", file, uuid.uuid4().bytes, mode=mode)

        def holder() -> bytes | None:
            return self._call("cat_file", file) if self._call("exists", file) else None

        if seen := holder():
            _log.info("Checking whether another run is still writing %s.", self.place)
            for _ in range(15):
                time.sleep(_RENEW_SECONDS / 5)
                if holder() != seen:
                    raise InputError(f"Another run is writing {self.place}.")
            self.delete(file)
        renew("create")  # which fails now if the bucket is read-only, or another run was quicker
        try:
            with _repeating(renew, _RENEW_SECONDS):
                yield
        finally:
            with contextlib.suppress(InputError):
                self.delete(file)

    def _call(
        self, method: str, file: object, *rest: object, source: Path | None = None, **options: str
    ) -> Any:
        paths = *([str(source)] if source else []), str(self._folder / str(file))
        try:
            return getattr(self._system, method)(*paths, *rest, **options)
        except FileExistsError as error:
            raise InputError(f"Another run is writing {self.place}.") from error
        except Exception as error:  # each of the library's backends has errors of its own
            raise InputError(f"Cannot reach {self.place}: {error}") from error


class _Mirror:
    def __init__(self, store: _Store, root: Path) -> None:
        self._store, self._root, self._lock = store, root, threading.Lock()
        self._sent = self._scan()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """If the last upload fails, the local copy stays."""
        _mirrors.append(self)
        try:
            with _repeating(self.upload, _UPLOAD_SECONDS):
                yield
        finally:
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
