"""The real place of an input or output: a bucket, through fsspec, or a folder that hosts share."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from langdims_jax.errors import InputError
from langdims_jax.store.lock import locked

CHECKPOINTS = "checkpoints"  # a folder that Orbax reads and writes in its real place
TAILS = ".more"  # ends the name of a folder with what was appended to a file, by offset
_RENEW_SECONDS = 15.0  # a lock in a bucket is stale once it has missed three renewals
_log = logging.getLogger(__name__)


def is_url(place: str) -> bool:
    return place.startswith(("gs://", "file://"))


def is_draft(file: PurePosixPath) -> bool:
    return file.name.startswith(".")


def base_of(file: PurePosixPath) -> PurePosixPath | None:
    """The file that this one continues, if it is a tail."""
    is_tail = file.parent.suffix == TAILS and file.name.isdigit()
    return file.parent.with_suffix("") if is_tail else None


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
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


class Remote:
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
        both = (each for name in names for each in (name, name + TAILS))
        found = (path for name in both for path in self._call("find", name) if path[-1] != "/")
        files = {PurePosixPath(path).relative_to(self._folder) for path in found}
        return [file for file in files if ".." not in file.parts and not is_draft(file)]

    def stamp(self, file: PurePosixPath) -> str:
        return "" if CHECKPOINTS in file.parts[1:] else f"{file} {self._call('ukey', file)}"

    def download(self, files: list[PurePosixPath], root: Path) -> None:
        """Checkpoints leave only their folders, which show that the output is taken."""
        root.mkdir(exist_ok=True)
        for file in sorted(files):  # so a file comes before its tails, and they in their order
            if base := base_of(file):
                if base in files and (root / base).stat().st_size == int(file.name):
                    with (root / base).open("ab") as whole:
                        whole.write(self._call("cat_file", file))
                continue
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            if file.suffix == ".npy" and not is_url(self.place):  # large, and never changed
                (root / file).unlink(missing_ok=True)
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
            with repeating(renew, _RENEW_SECONDS):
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
