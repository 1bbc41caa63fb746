"""An output's record of how it was made. A run that matches it resumes; any other is refused."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from langdims_jax.errors import InputError
from langdims_jax.store import buckets
from langdims_jax.store.files import Fields, has_content, remove_drafts, write_json
from langdims_jax.store.identity import Identity, versions
from langdims_jax.store.lock import locked

VERSION = 2  # version 1 knew a model by two of its tensors
_OF_FIRST_RUN = ("model", "flags", "versions")


def record_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.meta.json")


def read_record(path: Path, if_unreadable: str, version: int = VERSION) -> Fields:
    """A JSON object of at most this format version. `if_unreadable` follows the path."""
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["version"] > version
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} {if_unreadable}.") from error
    if is_newer:
        raise InputError(f"{path} comes from a newer langdims; upgrade to read it.")
    return record


def peek(path: Path) -> Fields:
    """A record's fields, or none if it cannot be read."""
    with contextlib.suppress(InputError):
        return read_record(path, "is unreadable")
    return {}


class Record:
    """Making one checks the output, and writes nothing. Hold the output's lock.

    Args:
        path: where the record is kept; by default beside the output.
        results: the files and folders that hold finished work; by default the output itself.
        derived: others that must go too, if the user starts again.
    """

    def __init__(
        self,
        output: Path,
        identity: Identity,
        path: Path | None = None,
        results: Sequence[Path] = (),
        derived: Sequence[Path] = (),
    ) -> None:
        self.path, self._results = path or record_path(output), results or [output]
        taken = list(filter(has_content, self._results))
        self.stored: Fields = {}  # as an earlier run left it
        if taken:
            if not self.path.exists():
                raise InputError(f"{taken[0]} exists already. Choose another output, or delete it.")
            files = ", ".join(map(str, [*taken, *filter(has_content, derived)]))
            damaged = f"is damaged. Choose another output, or delete {files}"
            self.stored = read_record(self.path, damaged)
            if not isinstance(self.stored.get("settings"), dict):
                raise InputError(f"{self.path} {damaged}.")
            identity.require_same(output, self.stored["settings"], files)
        run = json.loads(json.dumps(identity.about | {"versions": versions()}))
        runs = self.stored.get("runs", [])
        self.fields: Fields = {key: run[key] for key in _OF_FIRST_RUN if key in run} | self.stored
        self.fields |= {
            "version": VERSION,
            "settings": self.stored.get("settings", {}) | identity.settings,
            "runs": runs + [run] * (run not in runs),
        }

    def update(self, **fields: Any) -> None:
        self.fields |= fields
        write_json(self.path, self.fields)

    @contextlib.contextmanager
    def kept(self, **fields: Any) -> Iterator[Record]:
        """Writes the record. A run that fails before its first result leaves none behind."""
        for path in (self.path, *self._results):
            remove_drafts(path)
        self.update(**fields)
        try:
            yield self
        except BaseException:
            if not any(map(has_content, self._results)):
                self.path.unlink(missing_ok=True)
            raise


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Checks that the file `path` can be written here, and that nothing else writes it."""
    jax = sys.modules.get("jax")  # without it, this process is not one of several hosts
    if jax and jax.process_count() > 1 and not buckets.is_working_copy(path):
        raise InputError(f"On several hosts, write {path} inside `with shared_output(...)`.")
    if path.parts[:1] == ("gs:",):
        raise InputError("Write to a bucket inside `with shared_output(...)`.")
    if path.is_dir():
        raise InputError(f"The output {path} must be a regular file.")
    with locked(path):
        yield


@contextlib.contextmanager
def claim(
    output: Path,
    identity: Identity,
    path: Path | None = None,
    results: Sequence[Path] = (),
    derived: Sequence[Path] = (),
) -> Iterator[Record]:
    """Locks an output, checks it against its record, and keeps that. The arguments are Record's."""
    with (
        exclusive(path or output),
        Record(output, identity, path, results, derived).kept() as record,
    ):
        yield record
