"""Files that are written whole or not at all, even across a power cut."""

import contextlib
import csv
import glob
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from langdims_jax.errors import InputError

if TYPE_CHECKING:
    import numpy as np

type Fields = dict[str, Any]


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` once the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    with drafting(path) as draft, draft.open("wb") as file:
        yield file


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


def publish_folder(draft: Path, folder: Path) -> None:
    """Gives a finished folder its name."""
    for path in (*draft.rglob("*"), draft):
        sync(path)
    draft.rename(folder)
    sync(folder.parent)


def remove_drafts(path: Path) -> None:
    """Those that a killed writer left. Nothing else may be writing `path`."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}"):
        draft.unlink()


def has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.is_file() and path.stat().st_size > 0


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=1, ensure_ascii=False).encode())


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


def open_array(path: Path) -> np.ndarray:
    """Maps a .npy file. It is never unpickled."""
    import numpy as np  # kept off the path of --help

    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is missing, damaged or not a .npy array: {error}") from error
