"""What an output was made from: everything that can change it, by content and not by name."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import langdims_jax
from langdims_jax.errors import InputError
from langdims_jax.store.cache import remembered
from langdims_jax.store.files import Fields

_QUICK_TO_HASH = 1 << 24  # bytes
logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Identity:
    """
    Attributes:
        settings: all that can change the result. A run that resumes must match them.
        about: what is only recorded, such as names and flags.
        former: what releases up to 0.4 stored for some settings, so that their work resumes.
    """

    settings: Fields
    about: Fields = dataclasses.field(default_factory=dict)
    former: Fields = dataclasses.field(default_factory=dict)

    def changed_from(self, stored: Mapping[str, Any]) -> list[str]:
        """A setting that was not stored is new, as when a sweep gains a language."""
        return [
            key
            for key, value in self.settings.items()
            if key in stored
            and digest(stored[key]) not in (digest(value), digest(self.former.get(key, value)))
        ]

    def require_same(self, output: Path, stored: Mapping[str, Any], files: str = "it") -> None:
        if changed := self.changed_from(stored):
            raise InputError(
                f"{output} was made with other settings ({', '.join(changed)}). "
                f"Choose another output, or delete {files}."
            )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_hash(path: Path) -> str:
    """SHA-256. A large file's is remembered for as long as its size and times stay the same."""

    def compute() -> str:
        if status.st_size > 1 << 30:
            logger.info("Hashing %s, once.", path)
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    status = path.stat()
    if status.st_size <= _QUICK_TO_HASH:
        return compute()
    # The time of change gives away an edit that puts the time of modification back.
    stamp = str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return remembered("hashes", digest(stamp), compute)


@functools.cache
def versions() -> dict[str, str]:
    libraries = ("jax", "flax", "transformers", "tokenizers", "numpy", "sacrebleu")
    found = {name: importlib.metadata.version(name) for name in libraries}
    return {"langdims": langdims_jax.__version__, **found}
