"""Files at gs:// paths, through fsspec. A bucket cannot append or rename, so a command works in a
local copy, whose changes are uploaded every minute and at the end."""

import contextlib
import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from langdims_jax.errors import InputError
from langdims_jax.store.cache import cache_folder
from langdims_jax.store.files import publish_folder
from langdims_jax.store.mirror import Mirror
from langdims_jax.store.remote import Remote, is_url, repeating

PARTS = ".parts"  # ends the name of the folder in which hosts leave their parts of a file
_UPLOAD_SECONDS = 60.0
_originals: dict[str, str] = {}  # by the local path that stands in for each
_copies: list[Mirror] = []
_uploaded: list[Mirror] = []  # those copies that are kept
_behind: set[Path] = set()  # in a copy, what other hosts have changed since


def original(text: str) -> str:
    """The text, with each local copy named as the user named it."""
    for local, place in _originals.items():
        text = text.replace(local, place)
    return text


def is_working_copy(path: Path) -> bool:
    return any(Path(local).parent in path.parents for local in _originals)


def flush() -> None:
    for mirror in _uploaded:
        mirror.upload()


def fall_behind(path: Path) -> None:
    """Notes that other hosts have changed a file or folder, which is fetched if it is needed."""
    _behind.add(path)


def catch_up(under: Path) -> None:
    for path in [each for each in _behind if each.is_relative_to(under)]:
        _behind.remove(path)
        for mirror in (each for each in _copies if path.is_relative_to(each.root)):
            mirror.download(str(path.relative_to(mirror.root)))


def fetch(url: str) -> str:
    """A file or folder to read. It is downloaded again only if it has changed."""
    store = Remote(url)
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
            store = Remote(place)
            if keep:
                stack.enter_context(store.locked())
            mirror = stack.enter_context(_mirrored(store, keep))
            local, table = str(mirror.root / store.name), f"{PurePosixPath(store.name).stem}.csv"
            mirror.download(store.name, *_companions(store.name), table, *_companions(table))
        _originals[local] = place.rstrip("/")
        yield local


@contextlib.contextmanager
def contribution(path: Path) -> Iterator[Path]:
    """Where a process whose copy is thrown away writes new files, to be kept as `path`."""
    if not is_url(place := original(str(path))):
        yield Path(place)
        return
    with _mirrored(store := Remote(place), keep=True) as mirror:
        yield mirror.root / store.name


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


def _companions(name: str) -> tuple[str, ...]:
    """What says whether a file is finished and how it was made, and holds its further rows."""
    return f"{name}.partial", f"{name}.meta.json", name + PARTS


@contextlib.contextmanager
def _mirrored(store: Remote, keep: bool) -> Iterator[Mirror]:
    """If the last upload fails, the local copy stays."""
    mirror = Mirror(store, Path(tempfile.mkdtemp(prefix="langdims-")).resolve() / "copy")
    lists = [_copies, _uploaded] if keep else [_copies]
    for each in lists:
        each.append(mirror)
    try:
        with repeating(mirror.upload, _UPLOAD_SECONDS) if keep else contextlib.nullcontext():
            yield mirror
    finally:
        for each in lists:
            each.remove(mirror)
        try:
            if keep:
                mirror.upload(is_last=True)
        except InputError as error:
            raise InputError(f"{error} The output is kept in {mirror.root}.") from error
        shutil.rmtree(mirror.root.parent)
