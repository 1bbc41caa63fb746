"""The cache: what can be made again, and so never stops a run."""

import atexit
import contextlib
import functools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from langdims_jax.store.files import write_json

logger = logging.getLogger(__name__)


def cache_folder(name: str) -> Path:
    """If the cache cannot be written, this is a folder that lasts as long as the process."""
    root = os.environ.get("LANGDIMS_CACHE") or platformdirs.user_cache_path("langdims")
    folder = Path(root).expanduser() / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    (folder := _temporary_cache(str(root)) / name).mkdir(exist_ok=True)
    return folder


@functools.cache
def _temporary_cache(root: str) -> Path:
    logger.warning("%s cannot be written, so nothing is cached. Set LANGDIMS_CACHE.", root)
    folder = tempfile.mkdtemp(prefix="langdims-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def remembered(kind: str, key: str, compute: Callable[[], Any]) -> Any:
    """A JSON value that is computed once, and again if its entry is damaged."""
    entry = cache_folder(kind) / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(entry.read_bytes())
    value = compute()
    with contextlib.suppress(OSError):
        write_json(entry, value)
    return value
