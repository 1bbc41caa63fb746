"""Keeps a second run away from an output. The lock lies beside it, so every user meets it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from langdims_jax.errors import InputError


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Checks that `path` can be written. Folders that this makes go again if they stay empty."""
    if path.exists() and not path.is_file() and not path.is_dir():
        raise InputError(f"The output {path} must be a regular file or a folder.")
    made, real = [folder for folder in path.parents if not folder.exists()], path.resolve()
    lock = filelock.FileLock(file := real.with_name(f".{real.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(f"Another run is writing {path}.") from error
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield
    finally:
        file.unlink(missing_ok=True)  # while it is held; filelock knows a deleted file for stale
        lock.release()
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()
