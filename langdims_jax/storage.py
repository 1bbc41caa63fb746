"""Where caches live, and how a file is written whole or not at all."""

import os
import uuid
from pathlib import Path

import platformdirs

from langdims_jax.errors import InputError


def cache_folder(name: str) -> Path:
    root = os.environ.get("LANGDIMS_CACHE") or platformdirs.user_cache_path("langdims")
    folder = Path(root) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}; set LANGDIMS_CACHE to a folder.") from error
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
