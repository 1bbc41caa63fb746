"""Where caches live, how a file is written whole or not at all, and how arrays are opened."""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import platformdirs

from langdims_jax.errors import InputError

if TYPE_CHECKING:
    import numpy as np


def cache_folder(name: str) -> Path:
    root = os.environ.get("LANGDIMS_CACHE") or platformdirs.user_cache_path("langdims")
    folder = Path(root) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}; set LANGDIMS_CACHE to a folder.") from error
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Those that a killed writer left. Nothing else may be writing `path`."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}"):
        draft.unlink()


def open_array(path: Path) -> np.ndarray:
    """Maps a .npy file. It is never unpickled."""
    import numpy as np  # kept off the path of --help

    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing, damaged or not a .npy array: {error}") from error
